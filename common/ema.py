"""An fp32 moving average of trainable parameters, plain or sharded. Imports no sibling, so it can be copied alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


def init_ema(params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the trainable parameters as the start of their average.

    The copy is always fp32. In bf16, a thousandth of a small difference rounds to nothing and the average never moves.
    """
    return {name: p.detach().to(torch.float32, copy=True) for name, p in params.items() if p.requires_grad}


def ema_decay(
    step: int,
    max_value: float = 0.999,
    power: float | None = None,
    inv_gamma: float = 1.0,
    min_value: float = 0.0,
    start_at: int = 0,
) -> float:
    """The decay at `step` (from 0): it warms up towards `max_value`, or without a `power` is constant."""
    if not power:
        return max_value
    value = 1 - (1 + max(0, step - start_at) / inv_gamma) ** -power
    return min(max_value, max(min_value, value))


@torch.no_grad()
def update_ema(ema: Mapping[str, Tensor], params: Mapping[str, Tensor], decay: float) -> None:
    """Move the average towards the parameters, in place."""
    for name, average in ema.items():
        _local(average).lerp_(_local(params[name]).float(), 1 - decay)


def smooth(average: float | None, value: float, step: int) -> float:
    """Update the same kind of average for one number, such as the loss on a progress bar."""
    return value if average is None else average + (value - average) * (1 - ema_decay(step, 0.98, power=1.0))


@contextmanager
def ema_weights(ema: Mapping[str, Tensor] | None, params: Mapping[str, Tensor]) -> Iterator[None]:
    """Put the average in the model for the length of the block. Does nothing when `ema` is None."""
    averages = ema or {}
    # The live weights wait in CPU RAM, so that sampling needs no more device memory than training.
    live = {name: _local(params[name].detach()).to("cpu", copy=True) for name in averages}
    try:
        for name, average in averages.items():
            _local(params[name].detach()).copy_(_local(average))
        yield
    finally:
        for name, value in live.items():
            _local(params[name].detach()).copy_(value)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
