"""Video restoration: an adapter that recovers each clip from a blurred, shrunken and noisy copy of it.

    python -m recipes.restore --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips --eval_share 0.1
    python -m recipes.restore --config cogvideox-lora/config.yaml --init_lora cogvideox-lora --sample_only \\
        --data_root poor-clips --output_dir restored

Each step degrades its clips afresh, so the VAE runs in the loss. The degraded latents go in as 16 more channels.
Each eval restores the held-out clips and scores them, and the checkpoint with the highest PSNR is kept.
The second command restores clips as they are. This recipe needs `pip install torchmetrics`.
"""

import importlib.util
import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

import train_cogvideox_lora
import train_full_fsdp
import trainer
from trainer import Batch, Extra, Script, Setup, Transformer, UserError, number


def add_flags(flag: Callable[..., None]) -> None:
    flag("max_blur", number(float, 0, 10), 2.0, "the most blur, as a Gaussian's deviation in pixels")
    flag("max_shrink", number(float, 1, 16), 4.0, "the largest factor by which a clip loses resolution")
    flag("max_noise", number(float, 0), 25.0, "the most noise, as a deviation in pixel values of 0 to 255")
    flag("best_by", str, "psnr:max")
    flag("guidance_scale", float, 1.0, "of samples; the degraded clip says more than a caption does")
    flag("fsdp", bool, False, "train with the loop of train_full_fsdp.py")


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"pixels": trainer.pixels(), "no_text": trainer.rewritten_caption(lambda text: "")}


def make_model(setup: Setup) -> Transformer:
    if setup.base.takes_image or setup.base.takes_control:
        raise UserError(f"restoration needs a text-to-video model, and not {setup.base.kind}")
    # This suits both loops, as it adds an adapter if there is a --rank. It widens the input as for a control video.
    model = train_full_fsdp.make_model(replace(setup, has_controls=True))
    model.vae = trainer.load_vae(setup.base, torch.device("cpu"), setup.dtype, setup.args.enable_tiling)
    return model


def degrade(args: Namespace, frames: Tensor, generator: torch.Generator) -> Tensor:
    """Blur, shrink and noise one clip's uint8 frames by random amounts. The result has the clip's size again."""
    blur_share, shrink_share, noise_share = torch.rand(3, generator=generator).tolist()
    blur = max(0.1, blur_share * args.max_blur)
    shrink = 1 + shrink_share * (args.max_shrink - 1)

    blurred = gaussian_blur(frames.float(), kernel_size=2 * math.ceil(3 * blur) + 1, sigma=blur)
    small = F.interpolate(blurred, scale_factor=1 / shrink, mode="bilinear", antialias=True)
    noise = torch.randn(small.shape, generator=generator).to(small.device)
    noisy = small + noise_share * args.max_noise * noise
    return F.interpolate(noisy, frames.shape[-2:], mode="bicubic").round().clamp(0, 255).to(torch.uint8)


def degraded_pixels(setup: Setup, batch: Batch) -> Tensor:
    """Degrade each clip of a batch. A sample's generator makes that the same on any rank, and after a resume."""
    clips = batch.extras["pixels"].to(setup.device)
    return torch.stack([degrade(setup.args, clip, row.generator) for clip, row in zip(clips, batch.samples)])


def with_condition(setup: Setup, model: Transformer, batch: Batch, pixels: Tensor) -> Batch:
    """Return the batch with these pixels, encoded, as what the model restores."""
    condition = trainer.clean_latents(setup.base, trainer.encode_pixels(model.vae, pixels), setup.device)
    return batch.replace(extras={**batch.extras, "condition": condition.to(setup.dtype)})


def predict(setup: Setup, model: Transformer, inputs: dict[str, Any], batch: Batch) -> Tensor:
    hidden_states = torch.cat([inputs["hidden_states"], batch.extras["condition"]], dim=2)
    return model(**inputs | {"hidden_states": hidden_states}).sample


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    batch = with_condition(setup, model, batch, degraded_pixels(setup, batch))
    inputs, target = trainer.make_inputs(setup.base, batch, setup.device, setup.dtype)
    batch, inputs, target = trainer.keep_frames(setup.base, batch, inputs, target)
    errors = F.mse_loss(predict(setup, model, inputs, batch).float(), target, reduction="none")
    return {"loss": trainer.masked_mean(errors, batch.mask)}


def restore(setup: Setup, model: Transformer, batch: Batch, pixels: Tensor) -> Tensor:
    """Return the uint8 video that the model makes of these pixels."""
    batch = with_condition(setup, model, batch, pixels)
    latents = trainer.denoise(setup, model, batch, predict, negative=batch.extras["no_text"])
    return trainer.to_uint8(trainer.decode_pixels(model.vae, trainer.vae_latents(setup.base, latents)))


def sample(setup: Setup, model: Transformer, batch: Batch) -> Tensor:
    """Restore a clip as it is. A training clip is clean, so a preview degrades it first."""
    pixels = batch.extras["pixels"] if setup.args.sample_only else degraded_pixels(setup, batch)
    return restore(setup, model, batch, pixels)


def score(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

    degraded = degraded_pixels(setup, batch)
    restored = restore(setup, model, batch, degraded)
    truth = batch.extras["pixels"][0].to(setup.device).float()  # its frames serve the metrics as a batch of images
    return {
        "psnr": peak_signal_noise_ratio(restored[0].float(), truth, data_range=255.0),
        "ssim": structural_similarity_index_measure(restored[0].float(), truth, data_range=255.0),
        "input_psnr": peak_signal_noise_ratio(degraded[0].float(), truth, data_range=255.0),
        "degraded": degraded,
        "restored": restored,
    }


def main(argv: list[str] | None = None) -> None:
    args = trainer.parse_flags(argv, sharded=False, add_flags=add_flags)
    if not importlib.util.find_spec("torchmetrics"):
        raise UserError("this recipe needs one more package: pip install torchmetrics")
    script = Script(
        make_model,
        step_loss,
        add_flags=add_flags,
        clip_extras=clip_extras,
        sample=sample,
        score=score,
        extra_gib=trainer.vae_gib,
        refuses=["controls"],
    )
    loop = train_full_fsdp if args.fsdp else train_cogvideox_lora
    loop.main(argv, script)


if __name__ == "__main__":
    trainer.run_script(main)
