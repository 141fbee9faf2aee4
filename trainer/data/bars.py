"""Find black bars in grey pictures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Bars = tuple[int, ...]  # their thickness at the top, bottom, left and right
NO_BARS = (0, 0, 0, 0)
_SLACK = 4  # pixels


class Edges(NamedTuple):
    """What one frame shows of black bars."""

    dark: Bars  # how far the picture is black from each side
    is_sharp: tuple[bool, ...]  # whether it then begins along a straight line, as it does after a bar
    size: tuple[int, ...]  # of the frame


def find_edges(brightness: np.ndarray) -> Edges:
    """Measure how far a grey picture is black from each side."""
    corner = brightness[:4, :4]
    black = 16 if corner.min() >= 15 and corner.max() <= 17 else 0  # bars that were stored with the wrong range
    rows, columns = (np.abs(part.astype(np.int16) - black) > 4 for part in (brightness[:, ::4], brightness[::4]))
    across, down = rows.mean(axis=1), columns.mean(axis=0)
    sides = [_edge(lit) for lit in (across, across[::-1], down, down[::-1])]
    return Edges(tuple(dark for dark, _ in sides), tuple(is_sharp for _, is_sharp in sides), brightness.shape)


def shot_bars(edges: Sequence[Edges], usual: Bars = NO_BARS) -> Bars:
    """Find a shot's bars, which are black in every frame and sharp-edged in most.

    A dark shot takes the `usual` ones.
    """
    bars, is_framed = [], _is_framed(edges)
    for side in range(4):
        dark = min((found.dark[side] for found in edges), default=usual[side])
        sharp = sum(found.is_sharp[side] and found.dark[side] <= dark + _SLACK for found in edges)
        if is_framed and dark > 2 and sharp >= max(1, len(edges) / 2):
            bars.append(usual[side] if abs(dark - usual[side]) <= _SLACK and usual[side] else dark + dark % 2)
        else:
            bars.append(usual[side] if dark >= usual[side] - _SLACK else 0)
    return tuple(bars)


def crop_text(bars: Bars, size: tuple[int, int]) -> str:
    """Format bars as the table's crop. It is empty for no bars, and for bars that would leave hardly any picture."""
    top, bottom, left, right = bars
    height, width = size[0] - top - bottom, size[1] - left - right
    return f"{width}:{height}:{left}:{top}" if any(bars) and min(height / size[0], width / size[1]) > 0.2 else ""


def _is_framed(edges: Sequence[Edges]) -> bool:
    """Whether the picture spans most of the height or the width, as between bars. An object on black does not."""
    return any(max(1 - sum(e.dark[:2]) / e.size[0], 1 - sum(e.dark[2:]) / e.size[1]) > 0.58 for e in edges)


def _edge(lit: np.ndarray) -> tuple[int, bool]:
    """Find where a bar ends, from the share of each line that is lit.

    A logo or subtitles in a bar light only a little.
    """
    dark = int(np.argmax(lit >= 0.6 * lit.max()))
    while dark and lit[dark - 1] >= 0.35 * lit.max():
        dark -= 1
    is_clean = dark <= _SLACK or lit[:dark].min() < 0.02
    return dark, bool(is_clean and lit[min(dark + _SLACK, len(lit) - 1)] >= 0.7 * lit.max())
