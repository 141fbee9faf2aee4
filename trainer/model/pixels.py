"""Go between pixels and latents inside a loss. Gradients pass through the frozen VAE, which keeps little for them.

A plain backward pass would keep every activation of the VAE, which is hundreds of GiB for one clip. The VAE already
works in tiles, and within a tile on eight frames at a time. So here each tile is recomputed in the backward pass, and
within it each group of frames once more. What is held at once is one group's activations, and the frames that each
group of that tile hands to the next.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from ..errors import UserError
from ..library_types import VAE
from .sampling import in_tiles_that_fit

_ALL_FRAMES = 10**6  # as the size of a group of frames, it makes one group of them all


def encode_pixels(vae: VAE, pixels: Tensor) -> Tensor:
    """Return the latents of videos (batch, frames, 3, height, width), which are uint8 or floats from -1 to 1.

    The result is like `batch.latents`, but on the VAE's device. It is the mode of the VAE's posterior, and not a draw.
    """
    if pixels.ndim != 5 or pixels.shape[2] != 3:
        raise UserError(f"encode_pixels takes (batch, frames, 3, height, width), and not {list(pixels.shape)}")
    pixels = pixels.to(vae.device)
    if pixels.dtype == torch.uint8:
        pixels = pixels / 127.5 - 1
    videos = pixels.to(vae.dtype).transpose(1, 2)  # the VAE has channels before frames
    if torch.is_grad_enabled() and videos.requires_grad:
        vae = _recomputing(vae, "encoder", run=lambda vae, tile: vae._encode(tile))
    latents = [vae.encode(video).latent_dist.mode() for video in videos.split(1)]
    return torch.cat(latents).transpose(1, 2).float()


def decode_pixels(vae: VAE, latents: Tensor) -> Tensor:
    """Return the videos (batch, frames, 3, height, width) of latents like `batch.latents`, in fp32 from about -1 to 1.

    The transformer's latents, such as those from `denoise`, must first go through `vae_latents`.
    """
    channels = vae.config.latent_channels
    if latents.ndim != 5 or latents.shape[2] != channels:
        raise UserError(f"decode_pixels takes (batch, frames, {channels}, h, w), and not {list(latents.shape)}")
    if latents.shape[1] % 2 == 0:
        raise UserError(
            f"decode_pixels got {latents.shape[1]} latent frames, and a clip has an odd number. "
            "If these are the transformer's latents, pass them through vae_latents first"
        )
    latents = latents.to(vae.device, vae.dtype).transpose(1, 2)

    def decode(vae: VAE) -> Tensor:
        videos = [vae.decode(clip).sample for clip in latents.split(1)]
        return torch.cat(videos).transpose(1, 2).float()

    if torch.is_grad_enabled() and latents.requires_grad:
        return decode(_recomputing(vae, "decoder", run=lambda vae, tile: vae.decode(tile).sample))
    return in_tiles_that_fit(vae, decode)


def to_uint8(pixels: Tensor) -> Tensor:
    """Turn pixels from -1 to 1 into uint8, as videos are written."""
    return ((pixels.detach() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def _recomputing(vae: VAE, network: str, run: Callable[[VAE, Tensor], Tensor]) -> VAE:
    """Return a view of the VAE whose "encoder" or "decoder" is recomputed. `run` passes a whole tile through a VAE."""
    # `by_tile` only cuts and blends the tiles. It hands each whole tile to `by_group`, which does all the rest.
    # Both copies share the VAE's layers. An entry in `vars` hides the layer of that name from one copy alone.
    by_group = copy.copy(vae)
    by_group.use_tiling = False
    vars(by_group)[network] = partial(_recomputed_group, getattr(vae, network))

    def whole_tile(tile: Tensor, conv_cache: None) -> tuple[Tensor, None]:
        return checkpoint(run, by_group, tile, use_reentrant=False), None

    by_tile = copy.copy(vae)
    by_tile.num_sample_frames_batch_size = by_tile.num_latent_frames_batch_size = _ALL_FRAMES
    vars(by_tile).update({network: whole_tile, "quant_conv": None, "post_quant_conv": None})
    return by_tile


def _recomputed_group(network: nn.Module, frames: Tensor, conv_cache: Any) -> tuple[Tensor, Any]:
    """Pass one group of frames through the network. `conv_cache` is what the group before has handed on."""
    # The tile's own checkpoint can drop only those inputs that are plain arguments, and none inside a dict.
    handed_on, layout = tree_flatten(conv_cache)

    def run(frames: Tensor, *handed_on: Tensor) -> tuple[Tensor, Any]:
        return network(frames, conv_cache=tree_unflatten(handed_on, layout))

    return checkpoint(run, frames, *handed_on, use_reentrant=False)
