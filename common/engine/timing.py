"""Time a small piece of work, to choose between kernels at start-up."""

import time
from collections.abc import Callable

import torch

from ..device import synchronize


def best_seconds(work: Callable[[], object], device: torch.device, tries: int = 4) -> float:
    times = []
    for _ in range(tries):
        synchronize(device)
        started = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
