"""What a step needs for paired conditions: an input that takes a control video, and a loss that heeds a mask."""

from typing import Any

import torch
from torch import Tensor, nn


def accept_control(model: Any) -> None:
    """Give a text-to-video model 16 more input channels, and train its input projection.

    The new columns are zero, so it starts as the base model. One that takes a control video already is left as it is.
    """
    if model.config.in_channels != model.config.out_channels:
        return
    layer = model.patch_embed.proj  # a convolution, or in 1.5 a linear layer; in both the channels vary slowest
    layer.weight = nn.Parameter(torch.cat([layer.weight, torch.zeros_like(layer.weight)], dim=1))
    setattr(layer, "in_features" if isinstance(layer, nn.Linear) else "in_channels", layer.weight.shape[1])
    layer.requires_grad_(True)
    model.register_to_config(in_channels=2 * model.config.in_channels)


def masked_mean(errors: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of each sample's errors where its mask is white. No mask, or a full one, gives the plain mean.

    Each sample is normalised by itself, so the result does not depend on how a batch is split over ranks.
    """
    if mask is None:
        return errors.mean()
    weights = mask.to(errors.device)
    area = weights.flatten(1).mean(dim=1).clamp(min=1e-12)  # an all-black mask gives 0, not NaN
    return ((weights * errors).flatten(1).mean(dim=1) / area).mean()
