"""Set the process up for a script, and turn the way that it ends into a message and an exit status."""

import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

from .console import forgiving_output
from .errors import RunError, UserError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LIBRARIES = ("torch", "torchao", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "huggingface_hub")
_NO_MEMORY = ("can't allocate memory", "not enough memory", "out of memory")


def run_script(main: Callable[[], object]) -> None:
    """Run `main` without the libraries' chatter, and turn the expected failures into a message and an exit status."""
    _quiet_libraries()
    if "PYTORCH_ALLOC_CONF" not in os.environ and sys.platform == "linux":  # less fragmentation; only Linux has it
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    try:
        with forgiving_output():
            main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, RunError) as error:
        _end(str(error), 2 if isinstance(error, UserError) else 1)
    except SystemExit:
        raise
    except BaseException as error:  # torch.distributed.checkpoint raises one that is no Exception
        _explain(error)
        raise
    finally:
        _drop_broken_streams()


def system_error(error: BaseException | None) -> OSError | None:
    """The operating system's error behind a library's. Those written in Rust only quote its number."""
    while error:
        if isinstance(error, OSError) and error.errno and error.errno > 0:
            return error
        if quoted := re.search(r"\(os error (\d+)\)", str(error)):
            return OSError(int(quoted[1]), os.strerror(int(quoted[1])))
        error = error.__cause__ or error.__context__
    return None


def _explain(error: BaseException) -> None:
    """End with a message if the cause lies in the machine. A traceback is for the rest."""
    if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
        first_line = str(error).strip().partition("\n")[0][-160:]
        _end(f"out of memory ({first_line}): free some, or ask for a smaller size, batch or rank", 1)
    cause = system_error(error)
    if cause is None:
        return
    if cause.errno in _DISK_FULL:
        sys.exit(
            f"error: the disk is full ({cause.strerror}). Earlier checkpoints and cached encodings are whole: "
            "free some space and run again with --resume_from_checkpoint latest"
        )
    path = cause.filename2 or cause.filename
    if path and str(path).endswith(".partial"):
        path = os.path.dirname(path)
    is_mendable = cause.errno not in (errno.EIO, errno.ESTALE, errno.EPIPE)
    _end(f"cannot use {path or 'a file'}: {cause.strerror}", 2 if is_mendable else 1)


def _end(message: str, status: int) -> NoReturn:
    with forgiving_output():
        print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _drop_broken_streams() -> None:
    """Python would fail to flush them as it exits, and report that in the exit status."""
    for stream in (sys.__stdout__, sys.__stderr__):
        try:
            if stream and not stream.closed:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # type: ignore[union-attr]


def _quiet_libraries() -> None:
    """Only the libraries: a script's own logging and warnings are printed as in any program."""
    if os.environ.get("COGTUNE_VERBOSE"):
        return
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("WANDB_QUIET", "true")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    for name in list(logging.root.manager.loggerDict):
        if (
            name.startswith("torch.") and "TORCH_LOGS" not in os.environ
        ):  # torch gives many of its loggers a level of their own
            logging.getLogger(name).setLevel(logging.ERROR)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)})\b")
