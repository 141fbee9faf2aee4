"""The files that condition a sample, read and encoded as training does it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .cogvideox import Base, pad_frames


@dataclass(frozen=True)
class SampleConditions:
    """Scaled latents on the device, for what the stock pipelines cannot pass to every model."""

    control: Tensor | None = None
    last_image: Tensor | None = None

    def added_to(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The transformer's arguments with these in them. Both halves of guidance get the same."""
        hidden = inputs["hidden_states"]
        if self.control is not None:
            hidden = torch.cat([hidden, self.control.to(hidden).expand_as(hidden)], dim=2)
        if self.last_image is not None:
            hidden = hidden.clone()
            hidden[:, -1:, -self.last_image.shape[2] :] = self.last_image
        return {**inputs, "hidden_states": hidden}


@torch.no_grad()
def encode_conditions(
    base: Base, vae: Any, control: Tensor | None, last_image: Tensor | None, image_scale: float | None = None
) -> SampleConditions:
    """From uint8 frames (frames, 3, height, width). The VAE must be on the device."""

    def mode(pixels: Tensor) -> Tensor:
        video = (pixels / 127.5 - 1).transpose(0, 1)[None].to(vae.device, vae.dtype)
        return vae.encode(video).latent_dist.mode().transpose(1, 2)

    return SampleConditions(
        control=None if control is None else pad_frames(base, mode(control) * base.vae["scaling_factor"]),
        last_image=None if last_image is None else mode(last_image) * (image_scale or base.image_latent_scale),
    )
