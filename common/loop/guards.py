"""What keeps a run from being lost between checkpoints: a polite stop, and a check for non-finite updates."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..dataset.batches import Feed, sources_at
from ..system.console import warn
from ..system.errors import RunError

MAX_BAD_STEPS = 5  # in a row


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether SIGTERM or Ctrl-C has come. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def update_guard(feed: Feed, scaler: torch.amp.GradScaler | None = None) -> Callable[[int, float, float], bool]:
    """A function of (step, loss, gradient norm) that says whether the update may be applied.

    Give it values that are the same on all ranks, and they all decide alike.
    """
    in_a_row = 0

    def is_sound(step: int, loss: float, norm: float) -> bool:
        nonlocal in_a_row
        if math.isfinite(loss) and math.isfinite(norm):
            in_a_row = 0
            return True
        if math.isfinite(loss) and scaler and scaler.get_scale() > 1:
            return False  # fp16's loss scale was too high, which is how the scaler finds its level
        in_a_row += 1
        clips = ", ".join(dict.fromkeys(source.clip.name for source in sources_at(feed, step)))
        warn(f"step {step + 1} is skipped: loss {loss:.4g}, gradient norm {norm:.4g}. Its clips: {clips}")
        if in_a_row == MAX_BAD_STEPS:
            raise RunError(
                f"{in_a_row} steps in a row had a non-finite loss or gradient (the last on {clips}). Check those "
                "clips, or resume from a checkpoint with a lower --learning_rate or --mixed_precision bf16"
            )
        return False

    return is_sound
