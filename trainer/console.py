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
from typing import Any, NoReturn, TextIO, TypeVar

import torch
from tqdm import tqdm

from .distributed import rank
from .errors import RunError, UserError, first_line, without_secrets

T = TypeVar("T")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
HOME = Path(__file__).resolve().parents[1]  # the checkout, or the installed package
_IS_INSTALLED = HOME.parent.name in ("site-packages", "dist-packages")
INSTALL_PREPARE = 'pip install "cogtune[prepare]"' if _IS_INSTALLED else "pip install -r requirements-prepare.txt"
_LIBRARIES = ("torch", "torchao", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "huggingface_hub")

# How messages name our scripts and the manual's pages, for `as_installed`. Neither matches inside a longer path.
_COMMANDS = {"train_cogvideox_lora": "lora", "train_full_fsdp": "fsdp", "train_minimal": "minimal"}
_SCRIPT_NAMES = "|".join([*_COMMANDS, "prepare", "sample", "export", "benchmark", r"recipes/\w+"])
_SCRIPT = rf"(?<![\w/\\.-])(?:python )?({_SCRIPT_NAMES})\.py\b"
_MANUAL_PAGE = r"(?<![\w/])docs/[\w-]+\.md"


# Running a script


def run_script(main: Callable[[], object]) -> None:
    """Run `main` with the libraries' logs silenced, and turn expected failures into a message and an exit status.

    The status is 2 for bad flags or bad input, 1 for a run that failed, and 130 after Ctrl-C.
    """
    quiet_libraries()
    _use_expandable_segments()
    try:
        with ignore_broken_output():
            main()
    except KeyboardInterrupt:
        sys.exit(130)
    except UserError as error:
        _exit_with(str(error), status=2)
    except RunError as error:
        _exit_with(str(error), status=1)
    except FloatingPointError as error:
        advice = "If it is only too large, run export.py on the last checkpoint with --save_dtype fp32"
        _exit_with(f"{error}. {advice}", status=1)
    except (MemoryError, torch.OutOfMemoryError) as error:
        reason = first_line(error)[-160:]
        _exit_with(f"out of memory ({reason}): free some, or ask for a smaller size, batch or rank", status=1)
    except OSError as error:
        if not error.errno:  # a library's own error, which needs its traceback
            raise
        _exit_with_os_error(error)
    finally:
        _drop_broken_streams()


def quiet_libraries() -> None:
    """Silence the libraries' logs and warnings. A script's own warnings are printed as in any program."""
    if os.environ.get("COGTUNE_VERBOSE"):
        return
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("WANDB_QUIET", "true")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if "TORCH_LOGS" not in os.environ:
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("torch."):  # many of these have a level of their own
                logging.getLogger(name).setLevel(logging.ERROR)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)})\b")


def _use_expandable_segments() -> None:
    """Make CUDA's allocator fragment less. Only Linux has the option, and under WSL 2 it fails with some drivers."""
    is_native_linux = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    if is_native_linux and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _exit_with_os_error(error: OSError) -> NoReturn:
    if error.errno in DISK_FULL:
        _exit_with(
            f"the disk is full ({error.strerror}). Earlier checkpoints and cached encodings are whole: "
            "free some space and run again with --resume_from_checkpoint latest",
            status=1,
        )
    path = str(error.filename2 or error.filename or "a file")
    if path.endswith(".partial"):  # a temporary name, which would tell the user nothing
        path = os.path.dirname(path)
    is_system_failure = error.errno in (errno.EIO, errno.ESTALE, errno.EPIPE)
    _exit_with(f"cannot use {path}: {error.strerror}", status=1 if is_system_failure else 2)


def _exit_with(message: str, status: int) -> NoReturn:
    with ignore_broken_output():
        print(f"error: {as_installed(without_secrets(message))}", file=sys.stderr)
    sys.exit(status)


# Messages


def say(message: str) -> None:
    """Print on rank 0, above any progress bar."""
    _print(message, sys.stdout)


def warn(message: str) -> None:
    """Print a warning on rank 0, to stderr."""
    _print(f"warning: {message}", sys.stderr)


say_once = cache(say)
warn_once = cache(warn)


@contextmanager
def warn_on_error(consequence: str) -> Iterator[None]:
    """Turn any error in the block into one warning. Use this for work that a run can do without, such as a report."""
    try:
        yield
    except Exception as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        warn_once(f"{consequence} ({reason})")


def command_line(*words: object) -> str:
    """Join words into a command that can be pasted into this system's shell."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def as_installed(text: str) -> str:
    """In the installed package, name our scripts by their commands, and the manual's pages by their whole paths."""
    if not _IS_INSTALLED:
        return text
    text = re.sub(_SCRIPT, lambda match: _installed_command(match[1]), text)
    text = text.replace("python -m recipes.", "python -m cogtune recipe ")
    return re.sub(_MANUAL_PAGE, lambda match: str(HOME / match[0]), text)


def _installed_command(script: str) -> str:
    subcommand = _COMMANDS.get(script, script.replace("recipes/", "recipe "))
    return f"python -m cogtune {subcommand}"


def duration(seconds: float) -> str:
    """Format a length of time for a message, as in "45 s", "12 min" or "3 h 5 min"."""
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    if seconds >= 90:
        return f"{minutes} min"
    return f"{seconds:.0f} s"


def _print(message: str, stream: TextIO) -> None:
    if rank() == 0:
        tqdm.write(as_installed(without_secrets(message)), stream)
        stream.flush()


# Progress bars


def progress(label: str, total: int | None = None, **options: Any) -> tqdm:
    """Make a progress bar that only rank 0 shows."""
    interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs no animation
    return tqdm(desc=label, total=total, disable=rank() > 0, mininterval=interval, dynamic_ncols=True, **options)


def each(label: str, items: Iterable[T], total: int | None = None, is_quick: bool = False) -> Iterable[T]:
    """Go through the items with a progress bar. For work that `is_quick`, the bar shows only if the work takes long."""
    delay_seconds = 2 if is_quick else 0
    return progress(label, total, iterable=items, delay=delay_seconds, leave=not is_quick)


# Output that has closed


@contextmanager
def ignore_broken_output() -> Iterator[None]:
    """Keep `print` from raising when a pipe or terminal has closed, as when Ctrl-C ends `tee` first."""
    with redirect_stdout(_SafeStream(sys.stdout)), redirect_stderr(_SafeStream(sys.stderr)):  # type: ignore[type-var]
        yield


class _SafeStream:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # under pythonw there is no stream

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


def _drop_broken_streams() -> None:
    """Point closed pipes at the null device, or Python would fail to flush them at exit and change the status."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if not stream or stream.closed:
            continue
        try:
            stream.flush()
        except OSError:
            null_device = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_device, stream.fileno())
