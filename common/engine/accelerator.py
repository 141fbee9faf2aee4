"""Hand the adapter to accelerate: one device, DDP, or DeepSpeed, whichever the launcher set up."""

from argparse import Namespace
from typing import Any

import torch

from .deepspeed_zero import Zero, uses_deepspeed


def accelerate_model(args: Namespace, model: Any, optimizer: Any, device: torch.device) -> tuple[Any, Any, Any]:
    """(accelerator, the model to call in training, the optimizer to step)."""
    if uses_deepspeed():
        zero = Zero(model, optimizer, args.train_batch_size, args.gradient_accumulation_steps, args.max_grad_norm)
        return zero, zero.engine, zero

    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=device.type == "cpu",  # without it, processes on a CPU run unconnected
        # The model already computes in the half type. Autocast would run every norm in fp32 and keep its copies.
        mixed_precision="no",
        dynamo_backend="no",  # --compile works block by block
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    accelerator.gradient_accumulation_steps = args.gradient_accumulation_steps  # set here, it overrules the launcher's
    return accelerator, accelerator.prepare(model), optimizer
