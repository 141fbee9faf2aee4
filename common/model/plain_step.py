"""Stand-ins for the planner and the eval loss, where a script hands them no model and loss of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Batch
from .cogvideox import Base, make_inputs
from .loading import load_transformer
from .lora import add_lora


def plain_model(base: Base, rank: int | None, targets: Sequence[str]) -> Any:
    model = load_transformer(replace(base, weightless=True)).train()
    if rank:
        add_lora(model, rank, rank, targets)
        return model
    return model.requires_grad_(True)


def plain_loss(
    base: Base, model: Any, batch: Batch, device: torch.device, dtype: torch.dtype, image_scale: float | None = None
) -> Tensor:
    inputs, target = make_inputs(base, batch, device, dtype, image_scale)
    return F.mse_loss(model(**inputs).sample.float(), target)
