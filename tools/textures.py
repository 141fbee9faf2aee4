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
    """Draw a clip as uint8 (frames, 3, height, width). The same `key` gives the same background and motion.

    Lengths are shares of the height, and time runs from 0 to 1.
    """
    frames, height, width = shape
    generator = keyed_generator("texture", key)
    start_x, start_y, heading, pan, turn = torch.rand(5, generator=generator).tolist()
    time = torch.linspace(0, 1, frames).view(-1, 1, 1)
    background = _panning_background(shape, pan, time, generator)

    # The disc moves in a straight line. (u, v) is each pixel's place from the disc's centre.
    angle = 2 * math.pi * heading
    travelled = 0.3 * (time - 0.5)
    centre_x = 0.55 + 0.4 * start_x + travelled * math.cos(angle)
    centre_y = 0.4 + 0.2 * start_y + travelled * math.sin(angle)
    y, x = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / height, indexing="ij")
    u = x - centre_x
    v = y - centre_y

    white = torch.tensor((0.9, 0.9, 0.9)).view(3, 1, 1)
    ink = torch.tensor(COLOURS[colour]).view(3, 1, 1)
    disc = torch.lerp(white, ink, _ink_share(pattern, u, v, tilt=turn * math.pi))
    inside = torch.sigmoid(100 * (0.38 - torch.hypot(u, v)))[:, None]  # a soft edge at a radius of 0.38
    video = torch.lerp(background, disc, inside).clamp(0, 1)
    return (255 * video).byte()


def _panning_background(shape: Shape, pan: float, time: Tensor, generator: torch.Generator) -> Tensor:
    """Slide a window over smooth coloured noise. A `pan` of 0 goes left, 0.5 stays, and 1 goes right."""

    def smooth_noise(cells: int) -> Tensor:
        noise = torch.randn(1, 3, cells, 2 * cells, generator=generator)
        return F.interpolate(noise, (shape.height, 2 * shape.height), mode="bicubic")

    field = 0.1 * smooth_noise(3) + 0.05 * smooth_noise(10)
    lefts = (0.1 + 0.15 * (2 * pan - 1) * time.flatten() + 0.15) * shape.height
    windows = [field[..., left : left + shape.width] for left in lefts.int().tolist()]
    return 0.4 + torch.cat(windows)


def _ink_share(pattern: str, u: Tensor, v: Tensor, tilt: float) -> Tensor:
    """Return how much of each pixel the pattern covers, from 0 to 1. Its period is a sixth of the height."""

    def wave(angle: float) -> Tensor:
        return torch.sin(12 * math.pi * (u * math.cos(angle) + v * math.sin(angle)))

    along = wave(tilt)
    across = wave(tilt + math.pi / 2)
    waves = {"stripes": along, "checks": along * across, "dots": along + across - 1}
    return torch.sigmoid(6 * waves[pattern])[:, None]
