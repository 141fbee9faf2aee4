"""From what was seen of a video to its shots, their windows, and the stretches that are left out.

prepare.py cuts by these, and the data report flags by them. Only those two import this file, as it needs PySceneDetect.
"""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor

from .bars import NO_BARS, Bars, crop_text, find_edges, shot_bars
from .frames import SHORTEST, usual_gap
from .transitions import dissolves, flashes, slow_transitions, sudden_changes
from .watching import THUMBNAIL, Seen, is_black

_FROZEN_SECONDS = 1.5


class Stretch(NamedTuple):
    start: float
    end: float
    problem: str = ""  # why it is left out
    crop: str = ""
    signature: bytes = b""  # five small pictures, by which a repeat is known


def find_stretches(seen: Seen, seconds: float, shortest: float = SHORTEST) -> list[Stretch]:
    """The whole video in order, as windows of at most `seconds` and as what is left out."""
    cuts, problems = _cuts_and_problems(seen)
    starts = [
        i for i in range(len(problems)) if i == 0 or problems[i] != problems[i - 1] or (i in cuts and not problems[i])
    ]
    runs = [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(problems)])]

    edges = {run: [seen.edges[look] for look in run if look in seen.edges] for run in runs}
    counts: Counter[Bars] = Counter()
    for run in runs:
        if not problems[run.start]:
            counts[shot_bars(edges[run])] += len(run)
    usual = next((bars for bars, _ in counts.most_common() if any(bars)), NO_BARS)
    ends = [*seen.times[1:], seen.times[-1] + usual_gap(seen.times[-20:])]
    stretches = []
    for run in runs:
        start, end = seen.times[seen.frames[run[0]]], ends[seen.frames[run[-1]]]
        if problems[run.start]:
            stretches.append(Stretch(start, end, problems[run.start]))
        else:
            crop = crop_text(shot_bars(edges[run], usual), seen.size)
            stretches += [window._replace(crop=crop) for window in _windows(seen, start, end, seconds, shortest)]
    return stretches


def whole_stretch(seen: Seen) -> Stretch:
    """All of a video as one window, without the bars that it has throughout."""
    end = seen.times[-1] + usual_gap(seen.times[-20:])
    return Stretch(0, end, "", crop_text(shot_bars(list(seen.edges.values())), seen.size), _signature(seen, 0, end))


def photo_stretch(frame: Tensor) -> Stretch:
    """A still as a window, from uint8 (3, height, width)."""
    pixels = frame.permute(1, 2, 0).contiguous().numpy()
    crop = crop_text(shot_bars([find_edges(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))]), pixels.shape[:2])
    small = cv2.resize(pixels, THUMBNAIL, interpolation=cv2.INTER_AREA)
    return Stretch(0, 0, "black" if is_black(pixels) else "", crop, small.tobytes())


def describe_flaws(stretches: Sequence[Stretch], moments: Sequence[float]) -> list[str]:
    """Say what prepare.py would have left out of a clip, by the numbers of its frames at these moments."""
    spans = [(s, bisect_left(moments, s.start - 1e-4), bisect_left(moments, s.end - 1e-4)) for s in stretches]
    if all(stretch.problem == "black" for stretch in stretches):
        return ["all black"]
    black = sum(stop - first for stretch, first, stop in spans if stretch.problem == "black")
    flaws = [f"{black} black frames"] * bool(black) + ["black bars"] * any(stretch.crop for stretch in stretches)
    for before, (stretch, first, stop) in zip([None, *stretches], spans):
        if stretch.problem in ("a fade", "frozen") and stop > first:
            flaws.append(f"{stretch.problem} from frame {first + 1} to {stop}")
        elif before and not before.problem and not stretch.problem:
            flaws.append(f"may have a cut at frame {first + 1}")  # a jolt of the camera looks the same
    return flaws


def is_repeat(signature: bytes, earlier: bytes) -> bool:
    """Whether two windows differ far less than either changes as it plays. Two takes of one set do not count."""
    if len(signature) != len(earlier):
        return False
    ours, theirs = (np.frombuffer(data, np.uint8).astype(np.int16) for data in (signature, earlier))
    return bool(np.abs(ours - theirs).mean() <= repeat_tolerance(signature))


def repeat_tolerance(signature: bytes) -> float:
    """How much a copy of a window may differ from it, of 255."""
    ours = np.frombuffer(signature, np.uint8).reshape(-1, 432).astype(np.float32)
    return 0.25 * float(np.abs(ours - ours.mean(axis=0)).mean()) if len(ours) > 1 else 1  # a photo may be saved anew


def _windows(seen: Seen, start: float, end: float, seconds: float, shortest: float) -> Iterator[Stretch]:
    """Whole windows from the start of a shot, and then what remains."""
    while end - start > 1e-3:
        stop = min(end, start + seconds)
        if stop - start < min(shortest, seconds - 1e-3):
            yield Stretch(start, stop, "too short")
        else:
            yield Stretch(start, stop, signature=_signature(seen, start, stop))
        start = stop


def _signature(seen: Seen, start: float, stop: float) -> bytes:
    frames = [bisect_left(seen.times, time) for time in np.linspace(start + 0.1, stop - 0.2, 5)]
    return seen.pictures[[min(bisect_left(seen.frames, frame), len(seen.frames) - 1) for frame in frames]].tobytes()


def _cuts_and_problems(seen: Seen) -> tuple[set[int], list[str]]:
    """The looks that begin a new shot, and what is wrong with each look. A flash within a shot is neither."""
    lit, is_plain = list(flashes(seen.pictures)), np.ones(len(seen.frames), bool)
    for flash in lit:
        is_plain[flash] = False
    plain = np.flatnonzero(is_plain)
    pictures = seen.pictures[plain] if lit else seen.pictures
    cuts = seen.cuts - {look for flash in lit for look in (*flash, flash.stop)}
    cuts |= {int(plain[index]) for index in sudden_changes(pictures, 5, by_colour=True)}  # those beside fast motion
    is_fade = np.zeros(len(seen.frames), bool)
    for looks in [*slow_transitions(pictures), *(range(look, look + 1) for look in dissolves(pictures))]:
        is_fade[plain[looks[0]] : plain[looks[-1]] + 1] = True
    for flash in lit:
        is_fade[flash] |= flash.stop in cuts or (is_fade[flash.start - 1] and is_fade[flash.stop])
    return cuts, _problems(seen, is_fade)


def _problems(seen: Seen, is_fade: np.ndarray) -> list[str]:
    """For each look, what is wrong with it, if anything."""
    problems = ["black" if black else "a fade" if fade else "" for black, fade in zip(seen.is_black, is_fade)]
    count = len(problems)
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
