"""diffusers' own pipeline, made from parts that are already loaded."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import warn
from ..files.video import read_picture, to_pil
from ..library_types import VAE, Pipeline, Transformer
from ..toolbox import rope
from .cogvideox import Base, Shape
from .loading import release_memory
from .solvers import guided_steps, make_scheduler

DEFAULT_STEPS = 50  # this and the next are the stock pipeline's
DEFAULT_GUIDANCE = 6.0
BATCHED_INPUTS = ("hidden_states", "encoder_hidden_states", "timestep")  # of the transformer's, those with a batch axis
SMALLER_TILES = ((144, 200), (96, 120))  # their overlaps are whole latents, as the VAE's blending needs


def make_pipeline(
    base: Base, transformer: Transformer, vae: VAE, device: torch.device, image_latent_scale: float | None = None
) -> Pipeline:
    """Make the stock pipeline without T5. It takes prompts that are already encoded, and has the run's solver."""
    import diffusers

    stock = diffusers.CogVideoXImageToVideoPipeline if base.takes_image else diffusers.CogVideoXPipeline

    class Pipeline(stock):  # type: ignore[valid-type,misc]
        _execution_device = device  # the stock pipeline asks the weights, which may be waiting in CPU RAM

        def _prepare_rotary_positional_embeddings(
            self, height: int, width: int, frames: int, device: torch.device
        ) -> tuple[Tensor, Tensor] | None:
            # The same values, but 1.5's stock tables end at its sample size, which rules out portrait.
            return rope.rotary_tables(base.transformer, frames, height // 8, width // 8, device)

    scheduler = make_scheduler(base, base.sampler_options.get("solver", "stock"))
    pipeline = Pipeline(tokenizer=None, text_encoder=None, vae=vae, transformer=transformer, scheduler=scheduler)
    pipeline.run_options = {name: value for name, value in base.sampler_options.items() if name != "solver"}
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
    share = options.pop("guidance_share", 1.0)
    steps = options.get("num_inference_steps", DEFAULT_STEPS)
    with _guided_for(pipeline.transformer, guided_steps(steps, share)):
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


@contextmanager
def _guided_for(transformer: Transformer, steps: int) -> Iterator[None]:
    """Let a pipeline guide only its first steps, for one video.

    The pipeline calls the transformer once a step, on a batch of the negative prompt and the prompt. Later calls run
    only the prompt, and return its prediction twice. Guidance follows their difference, so it then changes nothing.
    """
    calls = 0
    is_halved = False

    def before(module: Transformer, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        nonlocal calls, is_halved
        calls += 1
        is_halved = calls > steps and len(inputs["hidden_states"]) == 2
        if is_halved:
            inputs.update({name: inputs[name][1:] for name in BATCHED_INPUTS})

    def after(module: Transformer, args: tuple[Any, ...], output: tuple[Tensor]) -> tuple[Tensor]:
        return (torch.cat([output[0], output[0]]),) if is_halved else output

    with transformer.register_forward_pre_hook(before, with_kwargs=True), transformer.register_forward_hook(after):
        yield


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


def in_tiles_that_fit(vae: VAE, decode: Callable[[VAE], Tensor]) -> Tensor:
    """Return `decode(vae)`. Each time that the GPU runs out of memory, try again with a VAE of smaller tiles."""
    for tile_height, tile_width in SMALLER_TILES:
        with suppress(torch.OutOfMemoryError):
            return decode(vae)
        warn(f"out of memory in decoding: trying tiles of {tile_width}x{tile_height}")
        release_memory()
        vae = copy.copy(vae)  # the caller's keeps its own tiles
        vae.enable_tiling(tile_height, tile_width)
    return decode(vae)
