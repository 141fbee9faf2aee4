"""Generate a video with diffusers' own pipeline, from parts that are already loaded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..console import warn
from ..toolbox import rotary_tables
from ..video import read_picture, to_pil
from .cogvideox import Base, Shape, pad_frames
from .loading import release_memory

SMALLER_TILES = ((144, 200), (96, 120))  # their overlaps are whole latents, as the VAE's blending needs


@dataclass(frozen=True)
class SampleConditions:
    """A control video and a last frame as scaled latents. The stock pipelines cannot pass these to every model."""

    control: Tensor | None = None
    last_image: Tensor | None = None

    def added_to(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The transformer's arguments with these in them. Both halves of guidance get the same."""
        hidden = inputs["hidden_states"]
        if self.control is not None:
            hidden = torch.cat([hidden, self.control.to(hidden).expand_as(hidden)], dim=2)
        if self.last_image is not None:
            hidden = hidden.clone()
            hidden[:, -1:, -self.last_image.shape[2] :] = self.last_image.to(hidden)
        return {**inputs, "hidden_states": hidden}


@torch.no_grad()
def encode_conditions(
    base: Base, vae: Any, control: Tensor | None, last_image: Tensor | None, image_scale: float | None = None
) -> SampleConditions:
    """Encode uint8 frames (frames, 3, height, width). The VAE must be on the device."""
    control, last_image = (None if pixels is None else latent_mode(vae, pixels) for pixels in (control, last_image))
    return scaled_conditions(base, control, last_image, image_scale)


def scaled_conditions(
    base: Base, control: Tensor | None, last_image: Tensor | None, image_scale: float | None
) -> SampleConditions:
    """Scale and pad the VAE's latents."""
    return SampleConditions(
        control=None if control is None else pad_frames(base, control * base.vae["scaling_factor"]),
        last_image=None if last_image is None else last_image * (image_scale or base.image_latent_scale),
    )


def latent_mode(vae: Any, pixels: Tensor) -> Tensor:
    """Encode uint8 frames to their posterior's mode, as a batch of one."""
    video = (pixels / 127.5 - 1).transpose(0, 1)[None].to(vae.device, vae.dtype)
    return vae.encode(video).latent_dist.mode().transpose(1, 2)


class TransformerProxy(nn.Module):
    """Takes the transformer's place in a pipeline, and passes each call to a function. It shows the base's config."""

    def __init__(
        self,
        call: Callable[[dict[str, Any]], Tensor],
        model: Any,
        base: Base,
        split: bool = False,
        conditions: SampleConditions | None = None,
    ) -> None:
        """With `split`, the two halves of guidance run one after the other, in half the memory."""
        super().__init__()
        self.split, self.conditions = split, conditions or SampleConditions()
        self.call, self.cache_context, self.config = call, model.cache_context, SimpleNamespace(**base.transformer)
        if not base.takes_image:  # the pipeline makes the noisy channels, and `conditions` or `call` adds any others
            self.config.in_channels = base.vae["latent_channels"]

    def forward(self, return_dict: bool = False, **inputs: Any) -> tuple[Tensor]:
        inputs.pop("attention_kwargs", None)  # the pipeline has none, and a script may pass its own
        inputs = self.conditions.added_to(inputs)
        if not self.split:
            return (self.call(inputs),)
        batched = ("hidden_states", "encoder_hidden_states", "timestep")
        rows = range(len(inputs["hidden_states"]))
        return (torch.cat([self.call(inputs | {name: inputs[name][i : i + 1] for name in batched}) for i in rows]),)


def make_pipeline(
    base: Base, transformer: Any, vae: Any, device: torch.device, image_latent_scale: float | None = None
) -> Any:
    """Make the stock pipeline without T5. It takes prompts that are already encoded."""
    import diffusers

    stock = diffusers.CogVideoXImageToVideoPipeline if base.takes_image else diffusers.CogVideoXPipeline

    class Pipeline(stock):  # type: ignore[valid-type,misc]
        _execution_device = device  # the stock one asks the weights, which may be waiting in CPU RAM

        def _prepare_rotary_positional_embeddings(self, height: int, width: int, frames: int, device: Any) -> Any:
            # The same values, but 1.5's stock tables end at its sample size, which rules out portrait.
            return rotary_tables(base.transformer, frames, height // 8, width // 8, device)

    is_dpm = base.scheduler.get("_class_name") == "CogVideoXDPMScheduler"
    stock_scheduler = diffusers.CogVideoXDPMScheduler if is_dpm else diffusers.CogVideoXDDIMScheduler

    class Scheduler(stock_scheduler):  # type: ignore[valid-type,misc]
        def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
            """For some counts, the stock schedule has a step too many, or ends before all the noise is gone."""
            super().set_timesteps(num_inference_steps, device)
            self.timesteps: Tensor = self.timesteps[:num_inference_steps]
            if self.config.timestep_spacing == "trailing":
                self.timesteps[-1] = self.config.num_train_timesteps // num_inference_steps - 1

    pipeline = Pipeline(None, None, vae, transformer, Scheduler.from_config(base.scheduler))
    if scale := image_latent_scale:
        pipeline.vae_scaling_factor_image = 1 / scale if base.vae["invert_scale_latents"] else scale
    return pipeline


def generate_latents(
    pipeline: Any, shape: Shape, text: Tensor, negative: Tensor, image: Path | None, seed: int, **options: Any
) -> Tensor:
    """Denoise one video. `text` and `negative` are T5's output on the device. An image is cropped as in training."""
    if image:
        options["image"] = to_pil(read_picture(image, shape.height, shape.width)[0])
    return pipeline(
        prompt_embeds=text,
        negative_prompt_embeds=negative,
        num_frames=shape.frames,
        height=shape.height,
        width=shape.width,
        generator=torch.Generator().manual_seed(seed),
        output_type="latent",  # the pipeline would decode with the factor that was changed for the image
        **options,
    ).frames


@torch.no_grad()
def decode_latents(base: Base, vae: Any, latents: Tensor, shape: Shape) -> Tensor:
    """Decode to uint8 (frames, 3, height, width), without 1.5's padding."""
    latents = latents[:, -shape.latent_frames :].transpose(1, 2) / base.vae["scaling_factor"]
    video = vae.decode(latents.to(vae.dtype)).sample[0].cpu().float()
    if not video.isfinite().all():
        warn(f"the sample is not finite in {vae.dtype}, so its video is blank: try another --mixed_precision")
    return video.transpose(0, 1).add_(1).mul_(127.5).round_().clamp_(0, 255).to(torch.uint8)  # in place: it is large


def decode_within_memory(base: Base, vae: Any, latents: Tensor, shape: Shape) -> Tensor:
    """Call `decode_latents`, and retry in smaller tiles if the GPU runs out of memory."""
    for tile in SMALLER_TILES:
        with suppress(torch.OutOfMemoryError):
            return decode_latents(base, vae, latents, shape)
        warn(f"out of memory in decoding: trying tiles of {tile[1]}x{tile[0]}")
        release_memory()
        vae.enable_tiling(*tile)
    return decode_latents(base, vae, latents, shape)
