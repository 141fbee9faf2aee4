"""CogVideoX's 3D rotary tables, equal to the pipelines' at every size. Imports no sibling: it can be copied alone."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def rotary_tables(
    config: Mapping[str, Any], frames: int, height: int, width: int, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor] | None:
    """fp32 (cos, sin) for latents of this size, from the transformer's config. Made once per shape; None for 2b."""
    if not config["use_rotary_positional_embeddings"]:
        return None
    patch, patch_t = config["patch_size"], config["patch_size_t"]
    grid = (height // patch, width // patch)
    base = None if patch_t else (config["sample_height"] // patch, config["sample_width"] // patch)
    return _tables(config["attention_head_dim"], -(-frames // (patch_t or 1)), grid, base, torch.device(device))


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a table that a reference pass made is used in training too
def _tables(
    head_dim: int, frames: int, grid: tuple[int, int], base: tuple[int, int] | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    from diffusers.models.embeddings import get_3d_rotary_pos_embed
    from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid

    if base is None:  # 1.5 counts whole positions, so the grid is its own limit and portrait works
        return get_3d_rotary_pos_embed(head_dim, None, grid, frames, grid_type="slice", max_size=grid, device=device)
    region = get_resize_crop_region_for_grid(grid, base[1], base[0])  # 1.0 stretches the grid onto its base size
    return get_3d_rotary_pos_embed(head_dim, region, grid, frames, device=device)
