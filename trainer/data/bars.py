"""Find black bars in grey pictures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Bars = tuple[int, ...]  # their thickness at the top, bottom, left and right
NO_BARS = (0, 0, 0, 0)
_SLACK = 4  # pixels
_LEAST_SPAN = 0.58  # of the frame's height or width, that a picture between bars covers
# How much of a line is lit, as a share of the most that any line has:
_PICTURE = 0.6  # a line that is clearly picture
_DIM_PICTURE = 0.35  # one that still counts as picture, next to such a line
_SHARP_EDGE = 0.7  # the line just inside a bar's edge


class Edges(NamedTuple):
    """What one frame shows of black bars."""

    dark: Bars  # how far the picture is black from each side
    is_sharp: tuple[bool, ...]  # whether it then begins along a straight line, as it does after a bar
    size: tuple[int, ...]  # of the frame


def find_edges(brightness: np.ndarray) -> Edges:
    """Measure how far a grey picture is black from each side."""
    corner = brightness[:4, :4]
    has_wrong_range = corner.min() >= 15 and corner.max() <= 17  # then the bars' black is stored as 16
    black = 16 if has_wrong_range else 0

    def is_lit(pixels: np.ndarray) -> np.ndarray:
        return np.abs(pixels.astype(np.int16) - black) > 4

    # The share of each row and of each column that is lit, by every fourth pixel.
    rows = is_lit(brightness[:, ::4]).mean(axis=1)
    columns = is_lit(brightness[::4]).mean(axis=0)
    sides = [_edge(lit) for lit in (rows, rows[::-1], columns, columns[::-1])]
    dark, is_sharp = zip(*sides)
    return Edges(dark, is_sharp, brightness.shape)


def shot_bars(edges: Sequence[Edges], video_bars: Bars = NO_BARS) -> Bars:
    """Find a shot's bars, which are black in every frame and sharp-edged in most.

    `video_bars` are the commonest bars in the whole video. A shot that is too dark to show its bars takes those.
    """
    is_framed = any(map(_is_framed, edges))
    bars = []
    for side, video_bar in enumerate(video_bars):
        dark = min((frame.dark[side] for frame in edges), default=video_bar)
        sharp_frames = sum(frame.is_sharp[side] and frame.dark[side] <= dark + _SLACK for frame in edges)
        shows_bar = is_framed and dark > 2 and sharp_frames >= max(1, len(edges) / 2)
        if not shows_bar:
            has_room_for_bar = dark >= video_bar - _SLACK  # then the video's bar may be there, only unseen
            bars.append(video_bar if has_room_for_bar else 0)
        elif video_bar and abs(dark - video_bar) <= _SLACK:
            bars.append(video_bar)  # so that the shots of one video share a crop
        else:
            bars.append(dark + dark % 2)  # rounded up to an even number
    return tuple(bars)


def crop_text(bars: Bars, size: tuple[int, int]) -> str:
    """Format bars as the table's crop. It is empty for no bars, and for bars that would leave hardly any picture."""
    if not any(bars):
        return ""
    top, bottom, left, right = bars
    height = size[0] - top - bottom
    width = size[1] - left - right
    share_left = min(height / size[0], width / size[1])
    return f"{width}:{height}:{left}:{top}" if share_left > 0.2 else ""


def _is_framed(frame: Edges) -> bool:
    """Whether the picture spans most of the height or the width, as between bars. An object on black does not."""
    top, bottom, left, right = frame.dark
    height, width = frame.size
    return max(1 - (top + bottom) / height, 1 - (left + right) / width) > _LEAST_SPAN


def _edge(lit: np.ndarray) -> tuple[int, bool]:
    """Return how many lines a bar covers and whether its edge is sharp, from the share of each line that is lit.

    A logo or subtitles in a bar light only a little.
    """
    # Find the first line that is clearly picture, and go back over dimmer lines before it.
    dark = int(np.argmax(lit >= _PICTURE * lit.max()))
    while dark and lit[dark - 1] >= _DIM_PICTURE * lit.max():
        dark -= 1
    is_clean = dark <= _SLACK or lit[:dark].min() < 0.02
    just_inside = min(dark + _SLACK, len(lit) - 1)
    is_sharp = is_clean and lit[just_inside] >= _SHARP_EDGE * lit.max()
    return dark, bool(is_sharp)
