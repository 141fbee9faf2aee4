"""How a script ends: plain messages for what a user can mend, tracebacks for the rest."""

import difflib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_DISK_FULL = ("No space left on device", "Disk quota exceeded", "File too large")


class UserError(ValueError):
    """Bad flags or bad input. The message names the cause and the mend. Exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a reason that needs no traceback. Exit status 1."""


@contextmanager
def user_input(prefix: str = "") -> Iterator[None]:
    """Blame a ValueError in the block on the input. The toolbox files import no sibling, so they raise that."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{prefix}{error}") from error


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" (did you mean {close[0]}?)" if close else ""


def run_script(main: Callable[[], object]) -> None:
    """Run `main` without the libraries' chatter, and turn the expected failures into a message and an exit status."""
    _quiet_libraries()
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # keeps fragmentation within the memory plan's margin
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    try:
        main()
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BaseException as error:  # torch.distributed.checkpoint raises one that is no Exception
        story = f"{error} {error.__context__}"
        if reason := next((reason for reason in _DISK_FULL if reason in story), None):
            sys.exit(
                f"error: the disk is full ({reason}). Earlier checkpoints and cached encodings are whole: "
                "free some space and run again with --resume_from_checkpoint latest"
            )
        if isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
            print(f"error: cannot use {error.filename}: {error.strerror}", file=sys.stderr)
            sys.exit(2)
        raise


def _quiet_libraries() -> None:
    if os.environ.get("COGTUNE_VERBOSE"):
        return
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("WANDB_QUIET", "true")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"(torch|torchao|diffusers|transformers|peft|accelerate|bitsandbytes)\b")
