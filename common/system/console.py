"""What a person sees: messages and progress bars, once for all ranks."""

import sys
from functools import cache
from typing import Any

from tqdm import tqdm

from .parallel import rank


def say(message: str) -> None:
    """Print once, clear of any progress bar."""
    if rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str) -> None:
    if rank() == 0:
        tqdm.write(f"warning: {message}", file=sys.stderr)


def progress(label: str, total: int, **options: Any) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs no animation
    return tqdm(desc=label, total=total, disable=rank() > 0, mininterval=interval, dynamic_ncols=True, **options)


@cache
def warn_once(message: str) -> None:
    warn(message)
