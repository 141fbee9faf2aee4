"""Relation alignment (VideoREPA, Zhang et al. 2025): one block's tokens learn to relate as a frozen encoder's do.

    python -m recipes.repa --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips

The loss compares how alike any two tokens are, within a frame and between frames, and not the tokens themselves.
Matching those directly, as plain REPA does, took CogVideoX-5b's prompt adherence from 70.0 to 62.5 in that paper. This
loss gave 72.1 there, with VideoMAEv2 as the encoder. Here the encoder is DINOv2, which sees single frames.

The encoder sees each clip once, and its features are cached. The head is needed only in training: it is exported as
extra_weights.safetensors, and the adapter works without it.
"""

from argparse import Namespace
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import train_cogvideox_lora
from trainer import (
    Batch,
    Extra,
    Script,
    Setup,
    Transformer,
    UserError,
    encoded,
    make_inputs,
    masked_mean,
    number,
    pad_frames,
    run_script,
)

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]
# The number of pairs grows with the square of the tokens, so each frame's tokens are pooled into a grid of cells.
MAX_CELLS_PER_SIDE = 16


def add_flags(flag: Callable[..., None]) -> None:
    flag("encoder", str, "facebook/dinov2-small", "a DINOv2 model: a Hub name or a folder")
    flag("align_block", number(int, 0), None, "the block whose output is aligned, from 0 (a third of the way in)")
    flag("align_weight", number(float, 0), 0.5, "of the alignment beside the diffusion loss")
    flag("align_margin", number(float, 0), 0.1, "by how much two similarities may differ at no cost")


# This function's source is part of the cache's keys: edit it, and the clips are encoded again.
def load_encoder(device: torch.device, name: str) -> Callable[[Tensor], Tensor]:
    from torchvision.transforms.functional import normalize
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(name).to(device).eval()

    def encode(frames: Tensor) -> Tensor:
        """Encode the last frame of each latent frame. Return (latent frames, tokens of a frame, features)."""
        # One of the model's tokens covers 16 x 16 pixels. Resizing gives the encoder one patch for each token.
        rows = frames.shape[2] // 16
        columns = frames.shape[3] // 16
        size = (rows * encoder.config.patch_size, columns * encoder.config.patch_size)
        pixels = F.interpolate(frames[::4].to(device) / 255, size, mode="bicubic", antialias=True)
        tokens = encoder(normalize(pixels, IMAGENET_MEAN, IMAGENET_STD)).last_hidden_state
        return tokens[:, -rows * columns :].half()  # without the class token, and at half the size on disk

    return encode


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"features": encoded(load_encoder, args.encoder)}


def aligned_block(args: Namespace, model: Transformer) -> nn.Module:
    """Return the block whose output is aligned with the encoder's features."""
    blocks = model.transformer_blocks
    index = len(blocks) // 3 if args.align_block is None else args.align_block
    if index >= len(blocks):
        raise UserError(f"--align_block can be at most {len(blocks) - 1}")
    return blocks[index]


def make_model(setup: Setup) -> Transformer:
    from transformers import AutoConfig

    model = train_cogvideox_lora.make_model(setup)
    aligned_block(setup.args, model)  # so that a wrong number is refused before the clips are encoded
    width = model.config.num_attention_heads * model.config.attention_head_dim
    encoder_width = AutoConfig.from_pretrained(setup.args.encoder).hidden_size
    model.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, encoder_width))
    return model


def unit_cells(tokens: Tensor, rows: int, columns: int) -> Tensor:
    """Pool tokens (batch, frames * rows * columns, features) into unit vectors (batch, frames, features, cells)."""
    batch_size, _, features = tokens.shape
    grids = tokens.float().reshape(-1, rows, columns, features)
    grids = grids.permute(0, 3, 1, 2)  # (batch * frames, features, rows, columns)
    pooled_size = (min(rows, MAX_CELLS_PER_SIDE), min(columns, MAX_CELLS_PER_SIDE))
    cells = F.adaptive_avg_pool2d(grids, pooled_size).flatten(2)
    return F.normalize(cells, dim=1).unflatten(0, (batch_size, -1))


def relation_loss(model_cells: Tensor, encoder_cells: Tensor, margin: float) -> Tensor:
    """Return how far the cosines between the model's cells are from the cosines between the encoder's.

    The result is the mean over pairs within a frame, plus the mean over pairs from two frames.
    """

    def gaps_from(frame: int) -> Tensor:
        """Return the mean gap beyond the margin between this frame's cells and each frame's."""
        model_cosines = model_cells[:, frame, None].mT @ model_cells  # (batch, frames, cells, cells)
        encoder_cosines = encoder_cells[:, frame, None].mT @ encoder_cells
        return F.relu((model_cosines - encoder_cosines).abs() - margin).mean(dim=(0, 2, 3))

    # Each frame is recomputed in the backward pass, so only one frame's pairs are in memory at a time.
    frames = model_cells.shape[1]
    gaps = torch.stack([checkpoint(gaps_from, frame, use_reentrant=False) for frame in range(frames)])
    within = gaps.trace() / frames  # `gaps` is (frames, frames)
    between = (gaps.sum() - gaps.trace()) / max(1, frames * (frames - 1))
    return within + between


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    args = setup.args
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype)
    video_tokens: list[Tensor] = []

    def keep_video_tokens(block: nn.Module, positional: tuple, output: tuple[Tensor, Tensor]) -> None:
        video, _text = output
        video_tokens.append(video)

    with aligned_block(args, model).register_forward_hook(keep_video_tokens):
        prediction = model(**inputs).sample.float()
    diffusion = masked_mean(F.mse_loss(prediction, target, reduction="none"), batch.mask)

    features = pad_frames(setup.base, batch.extras["features"].to(setup.device))
    frames_per_token = model.config.patch_size_t
    if frames_per_token:  # a token of 1.5 covers two latent frames
        features = features.unflatten(1, (-1, frames_per_token)).mean(dim=2)
    rows = target.shape[3] // 2  # a token covers 2 x 2 latents
    columns = target.shape[4] // 2
    model_cells = unit_cells(model.head(video_tokens[0]), rows, columns)
    encoder_cells = unit_cells(features.flatten(1, 2), rows, columns)
    relation = relation_loss(model_cells, encoder_cells, args.align_margin)

    loss = diffusion + args.align_weight * relation
    return {"loss": loss, "diffusion": diffusion, "relation": relation}


def main(argv: list[str] | None = None) -> None:
    script = Script(make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras, refuses=["frame_schedule"])
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
