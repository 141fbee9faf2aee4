"""What keeps a run from being lost between checkpoints: a polite stop, and a check for non-finite updates."""

import math
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..dataset.batches import Feed, sources_at
from ..system.console import warn
from ..system.errors import Diverged, first_few, must_end

MAX_BAD_STEPS = 5  # in a row
# Ctrl-C; a scheduler or `kill`; a closed terminal; schedulers' warnings of a time limit; Windows' Ctrl-Break.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a signal has asked the run to stop. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield lambda: False
        return
    numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    # Beyond the first two, one that is ignored (as by nohup) or that the script handles keeps its meaning.
    numbers[2:] = [number for number in numbers[2:] if signal.getsignal(number) == signal.SIG_DFL]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        with _announced(numbers):
            yield lambda: bool(received)
    except Exception as error:
        if received:
            must_end(error)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _announced(numbers: Collection[int]) -> Iterator[None]:
    """Answer the first of these signals from a thread: the main one may be inside a backward pass for many seconds."""

    def listen() -> None:
        while heard := reader.recv(1):
            if heard[0] in numbers:
                return warn(
                    f"{signal.Signals(heard[0]).name}: finishing this step, then saving and stopping. "
                    "A second Ctrl-C stops at once, and loses every step since the last checkpoint"
                )

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.shutdown(socket.SHUT_WR)
        listener.join()
        writer.close()
        reader.close()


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
        clips = first_few(list(dict.fromkeys(source.clip.name for source in sources_at(feed, step))), 16)
        warn(f"step {step + 1} is skipped: loss {loss:.4g}, gradient norm {norm:.4g}. Its clips: {clips}")
        if in_a_row == MAX_BAD_STEPS:
            raise Diverged(
                f"{in_a_row} steps in a row had a non-finite loss or gradient (the last on {clips}). Check those "
                f"clips, or resume from a checkpoint before step {step + 1 - in_a_row} with a lower --learning_rate "
                "or --mixed_precision bf16 (or no, on a card without it)"
            )
        return False

    return is_sound
