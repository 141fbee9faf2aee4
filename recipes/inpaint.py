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
    denoise,
    edited_video,
    encoded,
    keep_frames,
    make_inputs,
    masked_mean,
    rewritten_caption,
    run_script,
)

BOXES = 6  # for each clip, without --paint
PIXEL_NOISE = 0.0563  # what VideoX-Fun's pipeline adds to the kept pixels, for models that were trained so


def add_flags(flag: Callable[..., None]) -> None:
    flag("paint", str, None, "each clip's mask, white where to paint: a column, a list file or a folder")


# The source of the next four functions is part of the cache's keys: edit one, and the clips are encoded again.
def random_box(frames: Tensor, number: int) -> Tensor:
    """Draw the mask of a box that moves in a straight line, and may appear late or vanish early.

    The seed comes from the clip's pixels and `number`, so a clip always gets the same boxes.
    """
    generator = torch.Generator().manual_seed(BOXES * int(frames.sum()) + number)
    # Places, sizes and times are all shares, from 0 to 1. The first three are (y, x) pairs.
    size, start, end, timing = torch.rand(4, 2, generator=generator)
    length, _, height, width = frames.shape
    time = torch.linspace(0, 1, length)
    centres = torch.lerp(start, end, time[:, None])  # (frames, 2)
    radius_y, radius_x = 0.1 + 0.7 * size
    appears = 1.2 * timing[0] - 0.5
    vanishes = 0.7 + timing[1]

    is_on = (time > appears) & (time < vanishes)
    in_rows = (torch.linspace(0, 1, height) - centres[:, :1]).abs() < radius_y  # (frames, height)
    in_columns = (torch.linspace(0, 1, width) - centres[:, 1:]).abs() < radius_x  # (frames, width)
    in_box = is_on[:, None, None, None] & in_rows[:, None, :, None] & in_columns[:, None, None, :]
    return 255 * in_box


def is_painted(mask: Tensor) -> Tensor:
    return mask.amax(dim=1, keepdim=True) > 127


def hide(frames: Tensor, mask: Tensor, noise: float) -> Tensor:
    """Return the video from -1 to 1, with -1 where it is to be painted, and some noise on the rest."""
    hidden = (frames / 127.5 - 1).masked_fill(is_painted(mask), -1)
    is_visible = hidden != -1
    generator = torch.Generator().manual_seed(int(frames.sum()))
    return hidden + noise * torch.randn(hidden.shape, generator=generator) * is_visible


def shrink(mask: Tensor) -> Tensor:
    """Return what is kept, at the latents' size. The first latent frame covers one frame, and each later one four."""
    frames, _, height, width = mask.shape
    size = (height // 8, width // 8)
    kept = (~is_painted(mask)).float()
    kept = kept.transpose(0, 1)[None]  # F.interpolate takes (1, channels, frames, height, width)
    parts = [F.interpolate(kept[:, :, :1], (1, *size), mode="trilinear")]
    if frames > 1:
        parts.append(F.interpolate(kept[:, :, 1:], (frames // 4, *size), mode="trilinear"))
    return torch.cat(parts, dim=2)[0].transpose(0, 1)


def clip_extras(args: Namespace) -> dict[str, Extra]:
    from diffusers import CogVideoXTransformer3DModel  # here, after run_script has silenced its import notices

    config = CogVideoXTransformer3DModel.load_config(
        args.pretrained_model_name_or_path,
        subfolder="transformer",
        revision=args.revision,
        cache_dir=args.cache_dir,
        token=args.hub_token,
    )
    noise = PIXEL_NOISE if config.get("add_noise_in_inpaint_model") else 0.0

    # Each mask gives two extras: the latents of the hidden video, and the mask at the latents' size.
    # `encoded` takes a loader, which gets the device and returns the function to run on each clip.
    extras = {"no_text": rewritten_caption(lambda text: "")}
    if args.paint:
        extras["hidden0"] = edited_video(hide, noise, source=args.paint)
        extras["kept0"] = encoded(lambda device: shrink, source=args.paint)
        return extras
    for box in range(BOXES):
        extras[f"hidden{box}"] = edited_video(lambda x, box: hide(x, random_box(x, box), noise), box)
        extras[f"kept{box}"] = encoded(lambda device, box: lambda x: shrink(random_box(x, box)), box)
    return extras


def make_model(setup: Setup) -> Transformer:
    model = train_cogvideox_lora.make_model(setup)
    if model.config.in_channels == 16:
        widen_input(model)
    if model.config.in_channels != 33:
        raise UserError("inpainting needs a text-to-video base or one of CogVideoX-Fun's InP models, and no --controls")
    return model


def widen_input(model: Transformer) -> None:
    """Give the model 17 more input channels. Their weights are zero, so training starts from the base model."""
    layer = model.patch_embed.proj  # a convolution, or in 1.5 a linear layer; in both the channels vary slowest
    width, columns, *kernel = layer.weight.shape
    columns_per_channel = columns // 16
    new_columns = layer.weight.new_zeros(width, 17 * columns_per_channel, *kernel)
    layer.weight = nn.Parameter(torch.cat([layer.weight, new_columns], dim=1))
    model.register_to_config(in_channels=33)


def condition(setup: Setup, batch: Batch) -> Tensor:
    """Return the 17 channels that follow the noisy video's: the mask, and the hidden video."""
    rows = []
    for index, row in enumerate(batch.samples):
        box = 0 if setup.args.paint else int(torch.randint(BOXES, (), generator=row.generator))
        kept = batch.extras[f"kept{box}"][index]
        hidden = batch.extras[f"hidden{box}"][index]
        channels = torch.cat([kept, hidden], dim=1)
        rows.append(channels * kept.any())  # all zero when nothing is kept
    scaled = clean_latents(setup.base, torch.stack(rows), setup.device)  # the mask is scaled too
    return scaled.to(setup.dtype)


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype)
    inputs["hidden_states"] = torch.cat([inputs["hidden_states"], condition(setup, batch)], dim=2)
    batch, inputs, target = keep_frames(setup.base, batch, inputs, target)
    prediction = model(**inputs).sample.float()
    errors = F.mse_loss(prediction, target, reduction="none")
    return {"loss": masked_mean(errors, batch.mask)}


def sample(setup: Setup, model: Transformer, batch: Batch) -> Tensor:
    """Sample as the stock text-to-video pipeline does, with the condition appended to each of the model's inputs."""
    args = setup.args
    channels = condition(setup, batch)
    if args.sample_only and not args.paint:
        logging.warning("painting a random box: name the masks with --paint")
    if args.paint and batch.extras["kept0"].min() == 1:
        logging.warning("this clip's mask has nothing to paint: --paint takes white where to paint")

    def predict(setup: Setup, model: Transformer, inputs: dict[str, Any], batch: Batch) -> Tensor:
        return model(**inputs | {"hidden_states": torch.cat([inputs["hidden_states"], channels], dim=2)}).sample

    return denoise(setup, model, batch, predict, negative=batch.extras["no_text"])


def main(argv: list[str] | None = None) -> None:
    script = Script(make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras, sample=sample)
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
