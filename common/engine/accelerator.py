"""Hand the adapter to accelerate: one device, DDP, or DeepSpeed, whichever the launcher set up."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..model.batch import Batch
from .deepspeed_zero import Zero, uses_deepspeed
from .precision import compute_in


class LossModule(nn.Module):
    """A script's whole loss as one forward pass, so that DDP sees every use of the model in it."""

    def __init__(self, model: nn.Module, losses: Callable[[Any, Batch], dict[str, Tensor]]) -> None:
        super().__init__()
        self.model, self.losses = model, losses

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.losses(self.model, batch)


def accelerate_model(args: Namespace, model: Any, optimizer: Any, device: torch.device) -> tuple[Any, Any, Any]:
    """(accelerator, the model to call in training, the optimizer to step)."""
    if half := {"fp16": torch.float16, "bf16": torch.bfloat16}.get(args.mixed_precision):
        compute_in(model.model if isinstance(model, LossModule) else model, half)  # for scripts without place_model
    if uses_deepspeed():
        zero = Zero(model, optimizer, args.train_batch_size, args.gradient_accumulation_steps, args.max_grad_norm)
        return zero, zero.engine, zero

    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=device.type == "cpu",  # without it, processes on a CPU run unconnected
        # The model already computes in the half type. Autocast would run every norm in fp32 and keep its copies.
        mixed_precision="no",
        dynamo_backend="no",  # --compile works block by block
        # A script may leave a branch out of some steps.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True)],
    )
    accelerator.gradient_accumulation_steps = args.gradient_accumulation_steps  # set here, it overrules the launcher's
    wrapped = accelerator.prepare(model)
    if isinstance(model, LossModule) and wrapped is not model:
        wrapped.device_ids = None  # or DDP would move the batch to the card, and lose what is not a tensor
    return accelerator, wrapped, optimizer
