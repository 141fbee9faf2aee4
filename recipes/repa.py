"""Representation alignment (REPA, Yu et al. 2024): one block's tokens learn to predict a frozen image encoder's.

    python -m recipes.repa --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips

The encoder sees each clip once, and its features are cached. The head is needed only in training: it is exported as
extra_weights.safetensors, and the adapter works without it.
"""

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
    UserError,
    encoded,
    make_inputs,
    masked_mean,
    number,
    pad_frames,
    run_script,
)

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def add_flags(flag: Callable[..., None]) -> None:
    flag("encoder", str, "facebook/dinov2-small", "a DINOv2 model: a Hub name or a folder")
    flag("align_block", number(int, 0), None, "the block whose output is aligned, from 0 (a third of the way in)")
    flag("align_weight", number(float, 0), 0.5, "of the alignment beside the diffusion loss")


def load_encoder(device: torch.device, name: str) -> Callable[[Tensor], Tensor]:
    from torchvision.transforms.functional import normalize
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(name).to(device).eval()

    def encode(frames: Tensor) -> Tensor:
        """(latent frames, tokens of a frame, features), from the last frame of each latent frame."""
        rows, columns = frames.shape[2] // 16, frames.shape[3] // 16  # one of the encoder's patches for each token
        size = (rows * encoder.config.patch_size, columns * encoder.config.patch_size)
        pixels = F.interpolate(frames[::4].to(device) / 255, size, mode="bicubic", antialias=True)
        tokens = encoder(normalize(pixels, IMAGENET_MEAN, IMAGENET_STD)).last_hidden_state
        return tokens[:, -rows * columns :].half()  # without the class token, and at half the size on disk

    return encode


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"features": encoded(load_encoder, args.encoder)}


def aligned_block(args: Namespace, model: Any) -> nn.Module:
    blocks = model.transformer_blocks
    index = len(blocks) // 3 if args.align_block is None else args.align_block
    if index >= len(blocks):
        raise UserError(f"--align_block can be at most {len(blocks) - 1}")
    return blocks[index]


def make_model(setup: Setup) -> Any:
    from transformers import AutoConfig

    model = train_cogvideox_lora.make_model(setup)
    width = model.config.num_attention_heads * model.config.attention_head_dim
    features = AutoConfig.from_pretrained(setup.args.encoder).hidden_size
    model.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, features))
    return model


def step_loss(setup: Setup, model: Any, batch: Batch) -> dict[str, Tensor]:
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype, setup.args.image_latent_scale)
    seen: list[Tensor] = []
    with aligned_block(setup.args, model).register_forward_hook(lambda block, args, output: seen.append(output[0])):
        diffusion = masked_mean(F.mse_loss(model(**inputs).sample.float(), target, reduction="none"), batch.mask)

    features = pad_frames(setup.base, batch.extras["features"].to(setup.device))
    if frames_per_token := model.config.patch_size_t:  # a token of 1.5 covers two latent frames
        features = features.unflatten(1, (-1, frames_per_token)).mean(dim=2)
    alignment = F.cosine_similarity(model.head(seen[0]).float(), features.flatten(1, 2), dim=-1).mean()
    loss = diffusion + setup.args.align_weight * (1 - alignment)
    return {"loss": loss, "diffusion": diffusion, "alignment": alignment}


def main(argv: list[str] | None = None) -> None:
    train_cogvideox_lora.main(argv, Script(make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras))


if __name__ == "__main__":
    run_script(main)
