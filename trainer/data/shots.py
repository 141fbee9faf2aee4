"""From what was seen of a video to its shots, their windows, and the stretches that are left out."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .flaws import NO_BARS, crop_text, shot_bars, sudden_changes
from .frames import usual_gap
from .watching import Seen

SHORTEST = 1.05  # seconds: nine frames at 8 fps
_FROZEN_SECONDS = 1.5


class Stretch(NamedTuple):
    start: float
    end: float
    problem: str = ""  # why it is left out
    crop: str = ""
    signature: bytes = b""  # five small pictures, by which a repeat is known


def find_stretches(seen: Seen, seconds: float) -> list[Stretch]:
    """The whole video in order, as windows of at most `seconds` and as what is left out."""
    problems = _problems(seen)
    cuts = seen.cuts | sudden_changes(seen.pictures, 5, by_colour=True)  # fast motion hides some from the detector
    starts = [
        i for i in range(len(problems)) if i == 0 or problems[i] != problems[i - 1] or (i in cuts and not problems[i])
    ]
    runs = [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(problems)])]

    edges = {run: [seen.edges[look] for look in run if look in seen.edges] for run in runs}
    counts = Counter(shot_bars(edges[run]) for run in runs if not problems[run.start] for _ in run)
    usual = next((bars for bars, _ in counts.most_common() if any(bars)), NO_BARS)
    ends = [*seen.times[1:], seen.times[-1] + usual_gap(seen.times[-20:])]
    stretches = []
    for run in runs:
        start, end = seen.times[seen.frames[run[0]]], ends[seen.frames[run[-1]]]
        if problems[run.start]:
            stretches.append(Stretch(start, end, problems[run.start]))
        else:
            crop = crop_text(shot_bars(edges[run], usual), seen.size)
            stretches += [window._replace(crop=crop) for window in _windows(seen, start, end, seconds)]
    return stretches


def is_repeat(signature: bytes, earlier: bytes) -> bool:
    """Whether two windows differ far less than either changes as it plays. Two takes of one set do not count."""
    if len(signature) != len(earlier):
        return False
    ours, theirs = (np.frombuffer(data, np.uint8).reshape(-1, 432).astype(np.float32) for data in (signature, earlier))
    motion = np.abs(ours - ours.mean(axis=0)).mean()
    return bool(np.abs(ours - theirs).mean() <= (0.25 * motion if len(ours) > 1 else 1))  # a photo may be saved anew


def _windows(seen: Seen, start: float, end: float, seconds: float) -> Iterator[Stretch]:
    """Whole windows from the start of a shot, and then what remains."""
    while end - start > 1e-3:
        stop = min(end, start + seconds)
        if stop - start < min(SHORTEST, seconds - 1e-3):
            yield Stretch(start, stop, "too short")
        else:
            frames = [bisect_left(seen.times, time) for time in np.linspace(start + 0.1, stop - 0.2, 5)]
            looks = [min(bisect_left(seen.frames, frame), len(seen.frames) - 1) for frame in frames]
            yield Stretch(start, stop, signature=seen.pictures[looks].tobytes())
        start = stop


def _problems(seen: Seen) -> list[str]:
    """For each look, what is wrong with it, if anything."""
    problems, count = ["black" if is_black else "" for is_black in seen.is_black], len(seen.frames)
    for look in _dissolves(seen.pictures):
        problems[look] = problems[look] or "a fade"
    brightness = seen.pictures.mean(axis=1)
    for black, step in itertools.product(np.flatnonzero(seen.is_black).tolist(), (-1, 1)):
        look = black + step
        while 0 <= look + step < count and 0 <= look < count and not seen.is_black[look]:
            if brightness[look + step] <= 1.02 * brightness[look]:
                break
            problems[look], look = "a fade", look + step
    moves = [*np.flatnonzero(seen.has_moved).tolist(), count]
    for first, stop in itertools.pairwise(moves):
        end = seen.times[min(seen.frames[stop - 1] + 1, len(seen.times) - 1)]
        if end - seen.times[seen.frames[first]] >= _FROZEN_SECONDS:
            problems[first:stop] = [problem or "frozen" for problem in problems[first:stop]]
    return problems


def _dissolves(pictures: np.ndarray) -> Iterator[int]:
    """Find the looks inside a dissolve: each is the mean of two unlike pictures around it, and paler than those."""
    for reach, first in itertools.product((2, 4, 8), range(0, len(pictures), 512)):
        part = pictures[first : first + 512 + 2 * reach].astype(np.float32)
        before, middle, after = part[: -2 * reach], part[reach:-reach], part[2 * reach :]
        if not len(before):
            continue
        apart = np.abs(after - before).mean(axis=1)
        is_mean = np.abs(middle - (before + after) / 2).mean(axis=1) < 0.2 * apart
        is_paler = middle.var(axis=1) < 0.8 * (before.var(axis=1) + after.var(axis=1)) / 2
        for index in np.flatnonzero((apart > 15) & is_mean & is_paler):
            yield from range(first + index, first + index + 2 * reach + 1)
