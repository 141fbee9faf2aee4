"""Textured, moving clips for the benchmark of work to quality: a patterned disc drifts over a panning background."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from common.samplers import keyed_generator
from trainer.model.cogvideox import Shape
from trainer.video import write_video

COLOURS = {"red": (0.9, 0.2, 0.2), "green": (0.2, 0.8, 0.2), "blue": (0.2, 0.3, 0.9)}
PATTERNS = ("stripes", "checks", "dots")
NEW_CONCEPT = (
    "zump"  # rings of yellow and purple, which circle. The base has seen neither these colours nor this motion
)


def textured_clip(shape: Shape, colour: str, pattern: str, key: object) -> Tensor:
    """uint8 (frames, 3, height, width). Lengths are shares of the height, and a pattern's period is a sixth of it."""
    frames, height, width = shape
    generator = keyed_generator("texture", key)
    start_x, start_y, heading, pan, turn = torch.rand(5, generator=generator).tolist()
    time = torch.linspace(0, 1, frames).view(-1, 1, 1)
    y, x = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / height, indexing="ij")

    coarse, fine = (torch.randn(1, 3, cells, 2 * cells, generator=generator) for cells in (3, 10))
    field = sum(
        w * F.interpolate(noise, (height, 2 * height), mode="bicubic") for w, noise in ((0.1, coarse), (0.05, fine))
    )
    lefts = (0.1 + 0.15 * (2 * pan - 1) * time.flatten() + 0.15) * height
    background = 0.4 + torch.cat([field[..., left : left + width] for left in lefts.int().tolist()])  # type: ignore[index]

    is_new = pattern == NEW_CONCEPT
    angle = 2 * math.pi * (heading + 0.5 * time * is_new)
    reach = 0.15 if is_new else 0.3 * (time - 0.5)
    u, v = x - (0.55 + 0.4 * start_x + reach * angle.cos()), y - (0.4 + 0.2 * start_y + reach * angle.sin())
    radius, tilt = torch.hypot(u, v), turn * math.pi
    a, b = (torch.sin(12 * math.pi * (u * math.cos(t) + v * math.sin(t))) for t in (tilt, tilt + math.pi / 2))
    waves = {"stripes": a, "checks": a * b, "dots": a + b - 1, NEW_CONCEPT: torch.sin(12 * math.pi * radius)}
    ink = torch.sigmoid(6 * waves[pattern])[:, None]
    inks = ((0.95, 0.85, 0.1), (0.5, 0.1, 0.6)) if is_new else (COLOURS[colour], (0.9, 0.9, 0.9))
    first, second = (torch.tensor(rgb).view(3, 1, 1) for rgb in inks)
    inside = torch.sigmoid(100 * (0.38 - radius))[:, None]
    return (255 * torch.lerp(background, torch.lerp(second, first, ink), inside).clamp(0, 1)).byte()


def write_clips(folder: Path, shape: Shape, count: int, is_new: bool) -> Path:
    for index in range(count):
        colour, pattern = list(COLOURS)[index % 3], NEW_CONCEPT if is_new else PATTERNS[index // 3 % 3]
        write_video(folder / f"{index}.mp4", textured_clip(shape, colour, pattern, (folder.name, index)), fps=8)
        (folder / f"{index}.txt").write_text(NEW_CONCEPT if is_new else f"{colour} {pattern}")
    return folder
