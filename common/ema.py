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
    """Return the decay at `step` (from 0): the share of the average that an update keeps.

    With a `power`, the decay warms up from 0 towards `max_value`, so that the average soon forgets the first weights.
    Without a `power`, the decay is `max_value` throughout.
    """
    if not power:
        return max_value
    steps_taken = max(0, step - start_at)
    decay = 1 - (1 + steps_taken / inv_gamma) ** -power
    return min(max_value, max(min_value, decay))


@torch.no_grad()
def update_ema(ema: Mapping[str, Tensor], params: Mapping[str, Tensor], decay: float) -> None:
    """Move the average towards the parameters, in place."""
    for name, average in ema.items():
        weight = _local(params[name]).float()
        _local(average).lerp_(weight, 1 - decay)  # decay * average + (1 - decay) * weight


def smooth(average: float | None, value: float, step: int) -> float:
    """Return the updated moving average of one number, such as the loss on a progress bar."""
    if average is None:
        return value
    decay = ema_decay(step, max_value=0.98, power=1.0)
    return average + (value - average) * (1 - decay)


@contextmanager
def ema_weights(ema: Mapping[str, Tensor] | None, params: Mapping[str, Tensor]) -> Iterator[None]:
    """Put the average in the model for the length of the block. Does nothing when `ema` is None."""
    averages = ema or {}
    # The training weights wait in CPU RAM, so that sampling needs no more device memory than training.
    backups = {name: _local(params[name].detach()).to("cpu", copy=True) for name in averages}
    try:
        for name, average in averages.items():
            _local(params[name].detach()).copy_(_local(average))
        yield
    finally:
        for name, backup in backups.items():
            _local(params[name].detach()).copy_(backup)


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a sharded tensor, or a plain tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
