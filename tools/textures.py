"""Textured, moving clips for measurements: a patterned disc drifts over a panning background."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from common.samplers import keyed_generator
from trainer.model.cogvideox import Shape

COLOURS = {"red": (0.9, 0.2, 0.2), "green": (0.2, 0.8, 0.2), "blue": (0.2, 0.3, 0.9)}
PATTERNS = ("stripes", "checks", "dots")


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

    angle, reach = 2 * math.pi * heading, 0.3 * (time - 0.5)
    u, v = x - (0.55 + 0.4 * start_x + reach * math.cos(angle)), y - (0.4 + 0.2 * start_y + reach * math.sin(angle))
    radius, tilt = torch.hypot(u, v), turn * math.pi
    a, b = (torch.sin(12 * math.pi * (u * math.cos(t) + v * math.sin(t))) for t in (tilt, tilt + math.pi / 2))
    waves = {"stripes": a, "checks": a * b, "dots": a + b - 1}
    ink = torch.sigmoid(6 * waves[pattern])[:, None]
    first, second = (torch.tensor(rgb).view(3, 1, 1) for rgb in (COLOURS[colour], (0.9, 0.9, 0.9)))
    inside = torch.sigmoid(100 * (0.38 - radius))[:, None]
    return (255 * torch.lerp(background, torch.lerp(second, first, ink), inside).clamp(0, 1)).byte()
