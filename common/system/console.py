"""What a person sees: messages and progress bars, once for all ranks. Printing never ends a run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from typing import Any

from tqdm import tqdm

from .parallel import rank


def say(message: str) -> None:
    """Print once, clear of any progress bar."""
    _print(message, sys.stdout)


def warn(message: str) -> None:
    _print(f"warning: {message}", sys.stderr)


@cache
def warn_once(message: str) -> None:
    warn(message)


def progress(label: str, total: int, **options: Any) -> tqdm:
    stream = _Forgiving(sys.stderr)
    interval = 0.1 if stream.isatty() else 10  # a log file needs no animation
    options |= {"file": stream, "disable": rank() > 0, "mininterval": interval, "dynamic_ncols": True}
    return tqdm(desc=label, total=total, **options)


@contextmanager
def never_fatal(consequence: str) -> Iterator[None]:
    """For work that a run can do without, such as a report. A failure is said once, and the run goes on."""
    try:
        yield
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        warn_once(f"{consequence} ({reason or type(error).__name__})")


@contextmanager
def forgiving_output() -> Iterator[None]:
    """Let anyone's `print` outlive a closed pipe or terminal, as when Ctrl-C ends `tee` first."""
    with redirect_stdout(_Forgiving(sys.stdout)), redirect_stderr(_Forgiving(sys.stderr)):  # type: ignore[type-var]
        yield


def _print(message: str, stream: Any) -> None:
    if rank() == 0:
        stream = _Forgiving(stream)
        with tqdm.external_write_mode(stream):
            stream.write(f"{message}\n")
            stream.flush()


class _Forgiving:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream._stream if isinstance(stream, _Forgiving) else stream  # type: ignore[has-type]

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError, AttributeError):  # broken, closed, or not there at all
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError, AttributeError):
            self._stream.flush()

    def isatty(self) -> bool:
        with suppress(OSError, ValueError, AttributeError):
            return self._stream.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:  # tqdm clears the bars whose stream equals the one written to
        return self._stream is getattr(other, "_stream", other)

    def __hash__(self) -> int:
        return id(self._stream)
