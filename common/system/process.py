"""Set the process up for a script, and turn the way that it ends into a message and an exit status."""

import logging
import os
import sys
import warnings
from collections.abc import Callable

from .errors import RunError, UserError

_DISK_FULL = ("No space left on device", "Disk quota exceeded", "File too large")
_LIBRARIES = ("torch", "torchao", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "huggingface_hub")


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
    """Only the libraries: a script's own logging and warnings are printed as in any program."""
    if os.environ.get("COGTUNE_VERBOSE"):
        return
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("WANDB_QUIET", "true")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch."):  # torch gives many of its loggers a level of their own
            logging.getLogger(name).setLevel(logging.ERROR)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)})\b")
