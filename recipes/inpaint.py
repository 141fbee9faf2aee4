"""Inpainting in the layout of CogVideoX-Fun's InP models: on such a base, or on a text-to-video one, which is widened.

    python -m recipes.inpaint --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips
    python -m recipes.inpaint --config cogvideox-lora/config.yaml --init_lora cogvideox-lora --sample_only \\
        --data_root new-clips --paint masks --output_dir painted

The model takes 33 channels: the noisy video (16), a mask of what is kept (1), and the video with the rest hidden (16).
--paint names each clip's mask, a picture or a video that is white where to paint. Without it, each clip gets a few
random moving boxes. The hidden videos are encoded once, into the cache.
"""

import logging
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_cogvideox_lora
from trainer import (
    Batch,
    Extra,
    Script,
    Setup,
    Transformer,
    UserError,
    clean_latents,
    edited_video,
    encoded,
    keep_frames,
    make_inputs,
    make_pipeline,
    masked_mean,
    rewritten_caption,
    run_script,
)

BOXES = 6  # for each clip, without --paint
PIXEL_NOISE = 0.0563  # what VideoX-Fun's pipeline adds to the kept pixels, for models that were trained so


def add_flags(flag: Callable[..., None]) -> None:
    flag("paint", str, None, "each clip's mask, white where to paint: a column, a list file or a folder")


def random_box(frames: Tensor, number: int) -> Tensor:
    """A mask of a box that moves in a straight line, and may start late or end early. It follows from the pixels."""
    generator = torch.Generator().manual_seed(BOXES * int(frames.sum()) + number)
    size, start, end, span = torch.rand(4, 2, generator=generator)
    time, down, across = (torch.linspace(0, 1, frames.shape[axis]) for axis in (0, 2, 3))
    centres, radii = torch.lerp(start, end, time[:, None]), 0.1 + 0.7 * size
    rows, columns = (down - centres[:, :1]).abs() < radii[0], (across - centres[:, 1:]).abs() < radii[1]
    is_on = (time > 1.2 * span[0] - 0.5) & (time < 0.7 + span[1])
    return 255 * (is_on[:, None, None, None] & rows[:, None, :, None] & columns[:, None, None, :])


def is_painted(mask: Tensor) -> Tensor:
    return mask.amax(dim=1, keepdim=True) > 127


def hide(frames: Tensor, mask: Tensor, noise: float) -> Tensor:
    """The video from -1 to 1, with -1 where it is to be painted."""
    hidden = (frames / 127.5 - 1).masked_fill(is_painted(mask), -1)
    generator = torch.Generator().manual_seed(int(frames.sum()))
    return hidden + noise * torch.randn(hidden.shape, generator=generator) * (hidden != -1)


def shrink(mask: Tensor) -> Tensor:
    """What is kept, at the latents' size. The first latent frame covers one frame, and each later one four."""
    kept, size = (~is_painted(mask)).float().transpose(0, 1)[None], (mask.shape[2] // 8, mask.shape[3] // 8)
    parts = [F.interpolate(kept[:, :, :1], (1, *size), mode="trilinear")]
    if len(mask) > 1:
        parts.append(F.interpolate(kept[:, :, 1:], (len(mask) // 4, *size), mode="trilinear"))
    return torch.cat(parts, dim=2)[0].transpose(0, 1)


def clip_extras(args: Namespace) -> dict[str, Extra]:
    from diffusers import CogVideoXTransformer3DModel  # here, after run_script has silenced its import notices

    hub = {"revision": args.revision, "cache_dir": args.cache_dir, "token": args.hub_token}
    config = CogVideoXTransformer3DModel.load_config(args.pretrained_model_name_or_path, subfolder="transformer", **hub)
    noise = PIXEL_NOISE if config.get("add_noise_in_inpaint_model") else 0.0
    extras = {"no_text": rewritten_caption(lambda text: "")}
    if args.paint:
        extras["hidden0"] = edited_video(hide, noise, source=args.paint)
        extras["kept0"] = encoded(lambda device: shrink, source=args.paint)
    for box in range(0 if args.paint else BOXES):
        extras[f"hidden{box}"] = edited_video(lambda x, box: hide(x, random_box(x, box), noise), box)
        extras[f"kept{box}"] = encoded(lambda device, box: lambda x: shrink(random_box(x, box)), box)
    return extras


def make_model(setup: Setup) -> Transformer:
    model = train_cogvideox_lora.make_model(setup)
    if model.config.in_channels == 16:  # the new columns are zero, so it starts as the base model
        layer = model.patch_embed.proj  # a convolution, or in 1.5 a linear layer; in both the channels vary slowest
        more = layer.weight.new_zeros(len(layer.weight), layer.weight.shape[1] // 16 * 17, *layer.weight.shape[2:])
        layer.weight = nn.Parameter(torch.cat([layer.weight, more], dim=1))
        model.register_to_config(in_channels=33)
    if model.config.in_channels != 33:
        raise UserError("inpainting needs a text-to-video base or one of CogVideoX-Fun's InP models, and no --controls")
    return model


def condition(setup: Setup, batch: Batch) -> Tensor:
    """The 17 channels that follow the noisy video's."""
    rows = []
    for index, row in enumerate(batch.samples):
        box = 0 if setup.args.paint else int(torch.randint(BOXES, (), generator=row.generator))
        hidden, kept = batch.extras[f"hidden{box}"][index], batch.extras[f"kept{box}"][index]
        rows.append(torch.cat([kept, hidden], dim=1) * kept.any())  # all zero when nothing is kept
    return clean_latents(setup.base, torch.stack(rows), setup.device).to(setup.dtype)  # the mask is scaled too


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype)
    inputs["hidden_states"] = torch.cat([inputs["hidden_states"], condition(setup, batch)], dim=2)
    batch, inputs, target = keep_frames(setup.base, batch, inputs, target)
    errors = F.mse_loss(model(**inputs).sample.float(), target, reduction="none")
    return {"loss": masked_mean(errors, batch.mask)}


def sample(setup: Setup, model: Transformer, batch: Batch) -> Tensor:
    """The stock text-to-video pipeline, with the condition appended to each of its calls."""
    args, channels = setup.args, condition(setup, batch)
    _, frames, _, height, width = batch.latents.shape
    if args.sample_only and not args.paint:
        logging.warning("painting a random box: name the masks with --paint")
    if args.paint and batch.extras["kept0"].min() == 1:
        logging.warning("this clip's mask has nothing to paint: --paint takes white where to paint")

    def append(module: nn.Module, arguments: Any, inputs: dict[str, Any]) -> None:
        noisy = inputs["hidden_states"]  # with both halves of guidance
        inputs["hidden_states"] = torch.cat([noisy, channels.expand(len(noisy), -1, -1, -1, -1)], dim=2)

    pipeline = make_pipeline(setup.base, model, None, setup.device)
    pipeline.set_progress_bar_config(desc="sampling", leave=False, delay=2)
    with model.register_forward_pre_hook(append, with_kwargs=True):
        return pipeline(
            prompt_embeds=batch.text.to(setup.device, setup.dtype),
            negative_prompt_embeds=batch.extras["no_text"].to(setup.device, setup.dtype),
            latents=batch.noise.to(setup.dtype),
            num_frames=4 * frames - 3,
            height=8 * height,
            width=8 * width,
            num_inference_steps=args.num_inference_steps,
            guidance_scale=args.guidance_scale,
            use_dynamic_cfg=args.use_dynamic_cfg,
            generator=batch.samples[0].generator,
            output_type="latent",
        ).frames


def main(argv: list[str] | None = None) -> None:
    script = Script(make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras, sample=sample)
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
