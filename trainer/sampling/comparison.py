"""For sample.py --compare: draw a grid of labelled videos."""

import textwrap
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from ..errors import UserError
from ..model.cogvideox import Shape
from .cells import Cell, Grid, cells_of

# In pixels
_MOST_HEIGHT = 2160  # most players can decode this height and this width
_MOST_WIDTH = 3840
_LONGEST_SIDE = 8192  # beyond which few play at all
_LEAST_CELL_WIDTH = 208  # for a label to be readable
_GAP = 4


def draw_grid(grid: Grid, shape: Shape, frames_of: Callable[[Cell], Tensor | None]) -> Tensor:
    """Join the cells' videos into one, with a label above each. A cell that has no frames stays black.

    `frames_of` is called for one cell at a time, so that only one video is in memory at its full size.
    """
    size = _cell_size(grid, shape)

    def draw_cell(cell: Cell) -> Tensor:
        frames = frames_of(cell)
        if frames is None:
            black = torch.zeros(shape.frames, 3, *size, dtype=torch.uint8)
            return _labelled(black, [cell.name, "not made"], size)
        return _labelled(frames, [cell.name, cell.prompt], size)

    videos = {cell: draw_cell(cell) for cell in cells_of([grid])}
    rows = []
    for row in grid:
        rows.append(torch.cat([videos[cell] for cell in row], dim=3))
    return torch.cat(rows, dim=2)


def check_grid_size(grid: Grid, shape: Shape) -> None:
    """Refuse a comparison that would be too large to write or to play."""
    rows = len(grid)
    columns = len(grid[0])
    if columns == 1:  # a single video
        return
    blank = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    height, width = _labelled(blank, ["", ""], _cell_size(grid, shape)).shape[2:]
    if columns * width > _LONGEST_SIDE:
        most_columns = _LONGEST_SIDE // (_LEAST_CELL_WIDTH + _GAP)
        raise UserError(  # the first column is the base model's
            f"--compare has {columns - 1} adapters, and a grid holds {most_columns - 1}: "
            "name fewer checkpoints, as in --compare RUN/checkpoint-*000"
        )
    if rows * height > _LONGEST_SIDE:
        most_rows = _LONGEST_SIDE // height
        raise UserError(f"--compare has {rows} rows, and a grid holds {most_rows}: give fewer prompts or strengths")


def _cell_size(grid: Grid, shape: Shape) -> tuple[int, int]:
    """Choose the height and width of each video in a grid. Both are even, as H.264 needs."""
    rows = len(grid)
    columns = len(grid[0])
    full_height = 1.2 * rows * shape.height  # with room for the labels
    full_width = columns * (shape.width + _GAP)
    scale = min(1, _MOST_HEIGHT / full_height, _MOST_WIDTH / full_width)
    scale = max(scale, _LEAST_CELL_WIDTH / shape.width)
    height = 2 * round(scale * shape.height / 2)
    width = 2 * round(scale * shape.width / 2)
    return height, width


def _labelled(frames: Tensor, lines: Sequence[str], size: tuple[int, int]) -> Tensor:
    """Resize uint8 frames (frames, 3, height, width), and add the lines of text above and a gap on the right."""
    label = _draw_label(lines, width=size[1])
    labels = label.expand(len(frames), -1, -1, -1)
    video = F.interpolate(frames, size, mode="bilinear", antialias=True)
    return F.pad(torch.cat([labels, video], dim=2), (0, _GAP))


def _draw_label(lines: Sequence[str], width: int) -> Tensor:
    """Draw white lines of text on black, as uint8 (3, height, width). A line that is too long is cut short."""
    font_size = 2 * max(6, width // 80)
    line_height = font_size + 4
    most_characters = int(1.9 * width / font_size)  # a character is about half as wide as it is high
    label = Image.new("RGB", (width, line_height * len(lines) + _GAP))
    for index, line in enumerate(lines):
        wrapped = textwrap.wrap(line, most_characters, max_lines=1, placeholder="...")
        text = wrapped[0] if wrapped else ""
        ImageDraw.Draw(label).text((2, 2 + index * line_height), text, fill="white", font_size=font_size)
    return torch.from_numpy(np.array(label)).permute(2, 0, 1)
