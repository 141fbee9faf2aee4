"""After a real out-of-memory error, go on from the last step with a leaner plan."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from ..checkpointing import list_checkpoints
from ..device import GIB
from ..model.loading import release_memory
from ..system.console import warn
from ..system.errors import RunError

_MOST_ATTEMPTS = 4


class OutOfMemory(RunError):
    """`peak_limit` is the peak, in bytes, of a leaner plan that it is safe to go on with, if there is one."""

    def __init__(self, message: str, peak_limit: int | None = None) -> None:
        super().__init__(message)
        self.peak_limit = peak_limit


def leaner_attempts(args: Namespace) -> Iterator[AbstractContextManager[None]]:
    """Yield a context for each attempt at the run, until one ends. The error has saved the steps that were finished."""
    goes_on = True

    @contextmanager
    def attempt(is_last: bool) -> Iterator[None]:
        nonlocal goes_on
        goes_on = False
        try:
            yield
        except OutOfMemory as error:
            if is_last or not error.peak_limit:
                raise
            goes_on, args._peak_limit = True, error.peak_limit
            warn(f"out of memory: going on with a leaner plan, of {error.peak_limit / GIB:.3g} GiB")

    for number in range(1, _MOST_ATTEMPTS + 1):
        yield attempt(number == _MOST_ATTEMPTS)
        if not goes_on:
            return
        release_memory()
        _empty_pinned_cache()
        # Until the folder has been prepared, its latest checkpoint may be one that this run was to leave behind.
        has_own = list_checkpoints(Path(args.output_dir)) or not args.resume_from_checkpoint
        if getattr(args, "_has_prepared_folder", False) and has_own:
            args.resume_from_checkpoint = "latest"


def _empty_pinned_cache() -> None:
    """Or the next plan would find that memory taken. torch has named this call only in its later releases."""
    empty = getattr(torch.accelerator, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None)
    if empty and torch.cuda.is_initialized():
        empty()
