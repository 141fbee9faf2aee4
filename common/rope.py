"""CogVideoX's 3D rotary tables, equal to the pipelines' at every size. Imports no sibling: it can be copied alone.

Rotary embeddings tell attention where a token is. Each pair of channels in a query or key is turned by an angle: the
token's position times that pair's frequency. A query's product with a key then depends only on how far apart they are.

A video token has three positions, so a head's 64 channels are split: 16 turn with time, 24 with the row and 24 with
the column. The tables hold the cosines and sines of those angles, as (frames * rows * columns, 64), where frames, rows
and columns count patches. Text tokens are not turned.

The two generations of the model number the rows and columns differently:

- 1.0 stretches the grid, in its own proportions, onto the middle of the base grid in the config (30 x 45 patches, for
  480 x 720 pixels). Positions may be fractions, and a picture spans about the same range of them at any resolution.
- 1.5 counts 0, 1, 2, ..., so a larger picture reaches larger positions.

At 480 x 720 the two rules agree. At other sizes the wrong rule raises no error, and trains on the wrong positions.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def rotary_tables(
    config: Mapping[str, Any], frames: int, height: int, width: int, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor] | None:
    """Return fp32 (cos, sin) for latents of this size, from the transformer's config. They are made once per shape.

    Returns None for 2b, which adds its positions to the tokens instead.
    """
    if not config["use_rotary_positional_embeddings"]:
        return None
    patch_size = config["patch_size"]
    grid = (height // patch_size, width // patch_size)
    if config["patch_size_t"]:  # only 1.5 has patches in time
        frames = math.ceil(frames / config["patch_size_t"])
        base_grid = None
    else:
        base_grid = (config["sample_height"] // patch_size, config["sample_width"] // patch_size)
    return _tables(config["attention_head_dim"], frames, grid, base_grid, torch.device(device))


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a table that a reference pass made is used in training too
def _tables(
    head_dim: int, frames: int, grid: tuple[int, int], base_grid: tuple[int, int] | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    from diffusers.models.embeddings import get_3d_rotary_pos_embed
    from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid

    if base_grid is None:
        # 1.5 counts whole positions. The grid is its own limit, since the config's limit would refuse portrait video.
        return get_3d_rotary_pos_embed(
            head_dim,
            crops_coords=None,
            grid_size=grid,
            temporal_size=frames,
            grid_type="slice",
            max_size=grid,
            device=device,
        )
    base_rows, base_columns = base_grid
    region = get_resize_crop_region_for_grid(grid, tgt_width=base_columns, tgt_height=base_rows)
    return get_3d_rotary_pos_embed(head_dim, crops_coords=region, grid_size=grid, temporal_size=frames, device=device)
