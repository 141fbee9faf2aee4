"""diffusers' own pipeline, made from parts that are already loaded."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import warn
from ..files.video import read_picture, to_pil
from ..library_types import VAE, Pipeline, Transformer
from ..toolbox import rope
from .cogvideox import Base, Shape

SMALLER_TILES = ((144, 200), (96, 120))  # their overlaps are whole latents, as the VAE's blending needs


def make_pipeline(
    base: Base, transformer: Transformer, vae: VAE, device: torch.device, image_latent_scale: float | None = None
) -> Pipeline:
    """Make the stock pipeline without T5. It takes prompts that are already encoded."""
    import diffusers

    stock = diffusers.CogVideoXImageToVideoPipeline if base.takes_image else diffusers.CogVideoXPipeline

    class Pipeline(stock):  # type: ignore[valid-type,misc]
        _execution_device = device  # the stock pipeline asks the weights, which may be waiting in CPU RAM

        def _prepare_rotary_positional_embeddings(
            self, height: int, width: int, frames: int, device: torch.device
        ) -> tuple[Tensor, Tensor] | None:
            # The same values, but 1.5's stock tables end at its sample size, which rules out portrait.
            return rope.rotary_tables(base.transformer, frames, height // 8, width // 8, device)

    is_dpm = base.scheduler.get("_class_name") == "CogVideoXDPMScheduler"
    stock_scheduler = diffusers.CogVideoXDPMScheduler if is_dpm else diffusers.CogVideoXDDIMScheduler

    class Scheduler(stock_scheduler):  # type: ignore[valid-type,misc]
        def set_timesteps(self, num_inference_steps: int, device: torch.device | None = None) -> None:
            """Set exactly this many timesteps, of which the last ends at the clean video.

            For some counts, the stock schedule has a step too many, or ends before all the noise is gone.
            """
            super().set_timesteps(num_inference_steps, device)
            self.timesteps: Tensor = self.timesteps[:num_inference_steps]
            if self.config.timestep_spacing == "trailing":
                self.timesteps[-1] = self.config.num_train_timesteps // num_inference_steps - 1

    scheduler = Scheduler.from_config(base.scheduler)
    pipeline = Pipeline(tokenizer=None, text_encoder=None, vae=vae, transformer=transformer, scheduler=scheduler)
    pipeline.run_options = base.sampler_options
    scale = image_latent_scale or base.chosen_image_scale
    if scale:  # with invert_scale_latents, the stock pipeline divides by this factor
        pipeline.vae_scaling_factor_image = 1 / scale if base.vae["invert_scale_latents"] else scale
    return pipeline


def generate_latents(
    pipeline: Pipeline, shape: Shape, text: Tensor, negative: Tensor, image: Path | None, seed: int, **options: Any
) -> Tensor:
    """Denoise one video. `text` and `negative` are T5's output on the device. An image is cropped as in training.

    `options` go to the pipeline. The steps and the guidance default to the run's.
    """
    options = {**getattr(pipeline, "run_options", {}), **options}
    if image:
        first_frame = read_picture(image, shape.height, shape.width)[0]
        options["image"] = to_pil(first_frame)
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
def decode_latents(base: Base, vae: VAE, latents: Tensor, shape: Shape) -> Tensor:
    """Decode to uint8 (frames, 3, height, width), without 1.5's padding."""
    latents = latents[:, -shape.latent_frames :]
    latents = latents.transpose(1, 2) / base.vae["scaling_factor"]  # the VAE takes the channels before the frames
    video = vae.decode(latents.to(vae.dtype)).sample[0].cpu().float()
    if not video.isfinite().all():
        warn(f"the sample is not finite in {vae.dtype}, so its video is blank: try another --mixed_precision")
    pixels = video.transpose(0, 1).add_(1).mul_(127.5)  # in place, since a video is large
    return pixels.round_().clamp_(0, 255).to(torch.uint8)
