"""Stand-ins for the planner and the eval loss, where a script hands them no model and loss of its own."""

import json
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
from .parts import replace_parameters

_last: dict[object, Any] = {}


def plain_model(base: Base, rank: int | None, targets: Sequence[str]) -> Any:
    """With a `rank` of None all weights train, and with 0 none does. The last one made is kept: do not change it."""
    key = (json.dumps(base.transformer), rank, tuple(targets))
    if key not in _last:
        model = load_transformer(replace(base, weightless=True)).train().requires_grad_(rank is None)
        if rank:
            add_lora(model, rank, rank, targets)
        replace_parameters(model, lambda p: torch.empty_like(p, device="meta"))
        _last.clear()
        _last[key] = model
    return _last[key]


def plain_loss(
    base: Base, model: Any, batch: Batch, device: torch.device, dtype: torch.dtype, image_scale: float | None = None
) -> Tensor:
    inputs, target = make_inputs(base, batch, device, dtype, image_scale)
    return F.mse_loss(model(**inputs).sample.float(), target)
