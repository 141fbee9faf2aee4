"""Messages, progress bars and exit statuses. Only rank 0 prints, and a failure to print never ends a run."""

import errno
import io
import logging
import os
import platform
import re
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from tqdm import tqdm

from .distributed import rank
from .errors import RunError, UserError, first_line, without_keys

T = TypeVar("T")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
HOME = Path(__file__).resolve().parents[1]  # the checkout, or the installed package
_IS_INSTALLED = HOME.parent.name in ("site-packages", "dist-packages")
_COMMANDS = {"train_cogvideox_lora": "lora", "train_full_fsdp": "fsdp", "train_minimal": "minimal"}
_SCRIPT = rf"(?<![\w/\\.-])(?:python )?({'|'.join(_COMMANDS)}|prepare|sample|export|benchmark|recipes/\w+)\.py\b"
INSTALL_PREPARE = 'pip install "cogtune[prepare]"' if _IS_INSTALLED else "pip install -r requirements-prepare.txt"
_LIBRARIES = ("torch", "torchao", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "huggingface_hub")


def run_script(main: Callable[[], object]) -> None:
    """Run `main` with the libraries' logs silenced, and turn expected failures into a message and an exit status."""
    quiet_libraries()
    # For less fragmentation. Only Linux has it, and under WSL 2 it fails with some drivers.
    is_native_linux = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    if "PYTORCH_ALLOC_CONF" not in os.environ and is_native_linux:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    try:
        with ignore_broken_output():
            main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, RunError) as error:
        _end(str(error), 2 if isinstance(error, UserError) else 1)
    except FloatingPointError as error:
        _end(f"{error}. If it is only too large, run export.py on the last checkpoint with --save_dtype fp32", 1)
    except (MemoryError, torch.OutOfMemoryError) as error:
        _end(f"out of memory ({first_line(error)[-160:]}): free some, or ask for a smaller size, batch or rank", 1)
    except OSError as error:
        if not error.errno:  # a library's own, which needs its traceback
            raise
        if error.errno in DISK_FULL:
            then = "free some space and run again with --resume_from_checkpoint latest"
            _end(f"the disk is full ({error.strerror}). Earlier checkpoints and cached encodings are whole: {then}", 1)
        path = str(error.filename2 or error.filename or "a file")
        path = os.path.dirname(path) if path.endswith(".partial") else path
        _end(f"cannot use {path}: {error.strerror}", 1 if error.errno in (errno.EIO, errno.ESTALE, errno.EPIPE) else 2)
    finally:
        _drop_broken_streams()


def say(message: str) -> None:
    """Print on rank 0, above any progress bar."""
    _print(message, sys.stdout)


def warn(message: str) -> None:
    _print(f"warning: {message}", sys.stderr)


say_once, warn_once = cache(say), cache(warn)


def command_line(*words: object) -> str:
    """Join words into a command that can be pasted into this system's shell."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def as_installed(text: str) -> str:
    """In the installed package, name our scripts by their commands, and the manual's pages by their whole paths."""

    def command(found: re.Match[str]) -> str:
        return "python -m cogtune " + _COMMANDS.get(found[1], found[1].replace("recipes/", "recipe "))

    if not _IS_INSTALLED:
        return text
    return re.sub(r"(?<![\w/])docs/[\w-]+\.md", lambda page: str(HOME / page[0]), re.sub(_SCRIPT, command, text))


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


def progress(label: str, total: int | None = None, **options: Any) -> tqdm:
    """Make a progress bar that only rank 0 shows."""
    interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs no animation
    return tqdm(desc=label, total=total, disable=rank() > 0, mininterval=interval, dynamic_ncols=True, **options)


def each(label: str, items: Iterable[T], total: int | None = None, is_quick: bool = False) -> Iterable[T]:
    """Go through the items with a progress bar. For work that `is_quick`, it shows only while that takes long."""
    return progress(label, total, iterable=items, delay=2 * is_quick, leave=not is_quick)


@contextmanager
def warn_on_error(consequence: str) -> Iterator[None]:
    """Turn any error in the block into one warning. It is for work that a run can do without, such as a report."""
    try:
        yield
    except Exception as error:
        warn_once(f"{consequence} ({getattr(error, 'strerror', None) or first_line(error)})")


@contextmanager
def ignore_broken_output() -> Iterator[None]:
    """Keep `print` from raising when a pipe or terminal has closed, as when Ctrl-C ends `tee` first."""
    with redirect_stdout(_SafeStream(sys.stdout)), redirect_stderr(_SafeStream(sys.stderr)):  # type: ignore[type-var]
        yield


def _print(message: str, stream: Any) -> None:
    if rank() == 0:
        tqdm.write(as_installed(without_keys(message)), stream)
        stream.flush()


class _SafeStream:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream or io.StringIO()  # as under pythonw

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # broken or closed
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _end(message: str, status: int) -> NoReturn:
    with ignore_broken_output():
        print(f"error: {as_installed(without_keys(message))}", file=sys.stderr)
    sys.exit(status)


def _drop_broken_streams() -> None:
    """Point closed pipes at the null device, or Python would fail to flush them at exit and change the status."""
    for stream in (sys.__stdout__, sys.__stderr__):
        try:
            if stream and not stream.closed:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # type: ignore[union-attr]


def quiet_libraries() -> None:
    """Silence the libraries' logs and warnings. A script's own are printed as in any program."""
    if os.environ.get("COGTUNE_VERBOSE"):
        return
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("WANDB_QUIET", "true")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.") and "TORCH_LOGS" not in os.environ:  # many have a level of their own
            logging.getLogger(name).setLevel(logging.ERROR)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)})\b")
