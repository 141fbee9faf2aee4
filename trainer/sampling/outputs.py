"""For sample.py: the mp4 files to write, what each records, the time that they take, and a comparison's grid."""

import itertools
import textwrap
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from ..console import duration, say
from ..errors import UserError
from ..model.cogvideox import Shape
from ..toolbox import devices
from .cells import Cell, is_several, output_folder
from .sampler import VideoRequest

_LARGEST = (2160, 3840)  # what most players can decode
_LONGEST_SIDE = 8192  # beyond which few play at all
_LEAST_WIDTH = 208  # of a cell, for its label to be readable
_GAP = 4


class Output(NamedTuple):
    """One mp4: a single video, or the grid of a comparison."""

    path: Path
    grid: list[list[Cell]]
    video: VideoRequest  # what its cells share

    @property
    def cells(self) -> list[Cell]:
        return list(dict.fromkeys(cell for row in self.grid for cell in row))


def list_outputs(args: Namespace, grids: list[list[list[Cell]]], inputs: Sequence[VideoRequest]) -> list[Output]:
    """List an mp4 for each combination of a grid, a seed and one of `inputs`, which differ in their images."""
    outputs, folder = [], output_folder(args)
    stem = f"{args.output.stem}-" if folder != args.output else ""
    for number, (grid, given) in enumerate(itertools.product(grids, inputs)):
        prompts = dict.fromkeys(row[0].prompt for row in grid)
        for seed in args.seed:
            video = given._replace(number=number, prompt=" | ".join(prompts), seed=seed)
            outputs.append(Output(folder / f"{stem}{video.name}.mp4" if is_several(args) else args.output, grid, video))
    return outputs


def time_estimator(steps: int, device: torch.device) -> Callable[..., dict[str, Any]]:
    """Make a pipeline's callback that times the second of all these steps, and says how long they will take."""
    ends: list[float] = []

    def after_step(*arguments: Any) -> dict[str, Any]:
        if len(ends) < 2:  # the first step also warms up
            devices.synchronize(device)
            ends.append(time.monotonic())
            if len(ends) == 2:
                say(f"at this pace, the sampling takes about {duration(steps * (ends[1] - ends[0]))}")
        return {}

    return after_step


def check_grid_size(grid: list[list[Cell]], shape: Shape) -> None:
    """Refuse a comparison that would be too large to write or to play."""
    rows, columns = len(grid), len(grid[0])
    blank = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    height, width = labelled(blank, ["", ""], cell_size(rows, columns, shape.height, shape.width)).shape[2:]
    if columns > 1 and columns * width > _LONGEST_SIDE:
        raise UserError(
            f"--compare has {columns - 1} adapters, and a grid holds {_LONGEST_SIDE // (_LEAST_WIDTH + _GAP) - 1}: "
            "name fewer checkpoints, as in --compare RUN/checkpoint-*000"
        )
    if columns > 1 and rows * height > _LONGEST_SIDE:
        raise UserError(
            f"--compare has {rows} rows, and a grid holds {_LONGEST_SIDE // height}: give fewer prompts or strengths"
        )


def cell_size(rows: int, columns: int, height: int, width: int) -> tuple[int, int]:
    """Choose the height and width of each video in a grid. Both are even, as H.264 needs."""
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
    """Join rows of equally sized videos into one."""
    return torch.cat([torch.cat(list(row), dim=3) for row in rows], dim=2)
