"""Videos side by side, each under its label."""

import textwrap
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

_LARGEST = (2160, 3840)  # what most players can decode
_LEAST_WIDTH = 208  # of a cell, for its label to be readable
_GAP = 4


def cell_size(rows: int, columns: int, height: int, width: int) -> tuple[int, int]:
    """The height and width at which each video is shown. Both are even, as H.264 needs."""
    scale = min(1, _LARGEST[0] / (1.2 * rows * height), _LARGEST[1] / (columns * (width + _GAP)))
    scale = max(scale, _LEAST_WIDTH / width)
    return 2 * round(scale * height / 2), 2 * round(scale * width / 2)


def labelled(frames: Tensor, lines: Sequence[str], size: tuple[int, int]) -> Tensor:
    """uint8 frames (frames, 3, height, width) at this size, with the lines above them."""
    font_size = 2 * max(6, size[1] // 80)
    label = Image.new("RGB", (size[1], (font_size + 4) * len(lines) + _GAP))
    for index, line in enumerate(lines):
        short = textwrap.wrap(line, int(1.9 * size[1] / font_size), max_lines=1, placeholder="...") or [""]
        ImageDraw.Draw(label).text((2, 2 + index * (font_size + 4)), short[0], fill="white", font_size=font_size)
    top = torch.from_numpy(np.array(label)).permute(2, 0, 1).expand(len(frames), -1, -1, -1)
    video = F.interpolate(frames, size, mode="bilinear", antialias=True)
    return F.pad(torch.cat([top, video], dim=2), (0, _GAP))


def video_grid(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.cat([torch.cat(list(row), dim=3) for row in rows], dim=2)
