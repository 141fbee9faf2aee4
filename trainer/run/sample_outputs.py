"""For sample.py: the mp4 files to write, what each records, the time that they take, and a comparison's grid."""

import itertools
import json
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
from ..toolbox import synchronize
from .sample import Cell, is_several, output_folder, sample_cells
from .videos import short_name

_LARGEST = (2160, 3840)  # what most players can decode
_LONGEST_SIDE = 8192  # beyond which few play at all
_LEAST_WIDTH = 208  # of a cell, for its label to be readable
_GAP = 4
_RECORDED = ("negative_prompt", "num_inference_steps", "guidance_scale", "use_dynamic_cfg", "transformer", "control")


class Output(NamedTuple):
    """One mp4: a single video, or the grid of a comparison."""

    path: Path
    grid: list[list[Cell]]
    image: Path | None
    seed: int

    @property
    def cells(self) -> list[Cell]:
        return list(dict.fromkeys(cell for row in self.grid for cell in row))


def list_outputs(args: Namespace, downloads: Path) -> list[Output]:
    """List an mp4 for each combination of prompt, image and seed. With --compare, the prompts share a grid."""
    if args.compare is None:
        ((first,),) = sample_cells(Namespace(**vars(args) | {"prompts": args.prompts[:1]}), downloads)
        grids = [[[first._replace(prompt=prompt)]] for prompt in args.prompts]
    else:
        grids = [sample_cells(args, downloads)]
    outputs, folder = [], output_folder(args)
    combinations = list(itertools.product(grids, args.images, args.seeds))
    for number, (grid, image, seed) in enumerate(combinations, 1):
        parts = [args.output.stem * (folder != args.output), str(number).zfill(len(str(len(combinations))))]
        parts += [short_name(grid[0][0].prompt), short_name(image.stem) if image else "", f"seed{seed}"]
        path = folder / f"{'-'.join(filter(None, parts))}.mp4" if is_several(args) else args.output
        outputs.append(Output(path, grid, image, seed))
    return outputs


def how_it_was_made(args: Namespace, output: Output) -> dict[str, str]:
    """Return an mp4's tags: its prompt as the title, and all that makes it again as JSON in the comment."""
    prompts = list(dict.fromkeys(cell.prompt for cell in output.cells))
    adapters = [(path, scale * cell.strength) for cell in output.cells for path, scale in cell.stack.adapters]
    facts = {
        "prompt": prompts[0] if len(prompts) == 1 else prompts,
        "seed": output.seed,
        "adapters": [{"file": path, "strength": strength} for path, strength in dict.fromkeys(adapters)],
        "image": output.image,
        "last_image": args.last_image,
        "model": args.pretrained_model_name_or_path,
    }
    facts |= {name: getattr(args, name) for name in _RECORDED}
    comment = json.dumps({name: value for name, value in facts.items() if value is not None}, default=str)
    return {"title": " | ".join(prompts).encode(errors="replace").decode(), "comment": comment}


def time_estimator(steps: int, device: torch.device) -> Callable[..., dict[str, Any]]:
    """Make a pipeline's callback that times the second of all these steps, and says how long they will take."""
    ends: list[float] = []

    def after_step(*arguments: Any) -> dict[str, Any]:
        if len(ends) < 2:  # the first step also warms up
            synchronize(device)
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
