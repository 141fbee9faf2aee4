"""From what was seen of a video to its shots, their windows, and the stretches that are left out.

prepare.py cuts by these, and the data report flags by them. Only those two import this file, as it needs PySceneDetect.
A look is one of the frames that were examined: see `Seen`.
"""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor

from ..errors import plural
from .bars import NO_BARS, Bars, Edges, crop_text, find_edges, shot_bars
from .frames import SHORTEST, median_gap
from .transitions import dissolves, flashes, slow_transitions, sudden_changes
from .watching import THUMBNAIL, Seen, is_black

_FROZEN_SECONDS = 1.5
_THUMBNAIL_BYTES = THUMBNAIL[0] * THUMBNAIL[1] * 3


class Stretch(NamedTuple):
    """A part of a video, in seconds: a window to train on, or a part that is left out."""

    start: float
    end: float
    problem: str = ""  # why it is left out
    crop: str = ""
    signature: bytes = b""  # five small pictures, by which a repeat is known


def find_stretches(seen: Seen, seconds: float, shortest: float = SHORTEST) -> list[Stretch]:
    """Divide a whole video, in order, into windows of at most `seconds` and the stretches that are left out."""
    cuts, problems = _cuts_and_problems(seen)
    runs = _runs(cuts, problems)
    video_bars = _commonest_bars(seen, [run for run in runs if not problems[run.start]])
    frame_ends = [*seen.times[1:], _duration(seen)]

    stretches = []
    for run in runs:
        start = seen.times[seen.frames[run[0]]]
        end = frame_ends[seen.frames[run[-1]]]
        problem = problems[run.start]
        if problem:
            stretches.append(Stretch(start, end, problem))
            continue
        crop = crop_text(shot_bars(_edges_in(seen, run), video_bars), seen.size)
        for window in _windows(seen, start, end, seconds, shortest):
            stretches.append(window._replace(crop=crop))
    return stretches


def whole_stretch(seen: Seen) -> Stretch:
    """Return all of a video as one window, without the bars that it has throughout."""
    end = _duration(seen)
    bars = shot_bars(list(seen.edges.values()))
    return Stretch(0, end, crop=crop_text(bars, seen.size), signature=_signature(seen, 0, end))


def photo_stretch(frame: Tensor) -> Stretch:
    """Return a still as a window, from uint8 (3, height, width)."""
    pixels = frame.permute(1, 2, 0).contiguous().numpy()
    edges = find_edges(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    thumbnail = cv2.resize(pixels, THUMBNAIL, interpolation=cv2.INTER_AREA)
    return Stretch(
        start=0,
        end=0,
        problem="black" if is_black(pixels) else "",
        crop=crop_text(shot_bars([edges]), pixels.shape[:2]),
        signature=thumbnail.tobytes(),
    )


def describe_flaws(stretches: Sequence[Stretch], moments: Sequence[float]) -> dict[str, list[int]]:
    """Return what prepare.py would have left out of a clip: each flaw's words, with the places where it starts or ends.

    `moments` are the times of the clip's frames. A place is the index of the frame that comes after it.
    """
    if all(stretch.problem == "black" for stretch in stretches):
        return {"all black": []}

    def frames_in(stretch: Stretch) -> range:
        return range(bisect_left(moments, stretch.start - 1e-4), bisect_left(moments, stretch.end - 1e-4))

    flaws: dict[str, list[int]] = {}
    black_runs = [frames_in(stretch) for stretch in stretches if stretch.problem == "black"]
    if black_frames := sum(map(len, black_runs)):
        flaws[plural(black_frames, "black frame")] = [end for run in black_runs if run for end in (run.start, run.stop)]
    if any(stretch.crop for stretch in stretches):
        flaws["black bars"] = []
    for previous, stretch in zip([None, *stretches], stretches):
        frames = frames_in(stretch)
        if stretch.problem in ("a fade", "frozen") and frames:
            flaws[f"{stretch.problem} from frame {frames.start + 1} to {frames.stop}"] = [frames.start, frames.stop]
        elif previous and not previous.problem and not stretch.problem:
            # A jolt of the camera looks the same.
            flaws[f"may have a cut at frame {frames.start + 1}"] = [frames.start]
    return flaws


def is_repeat(signature: bytes, earlier: bytes) -> bool:
    """Whether two windows differ far less than either changes as it plays. Two takes of one set do not count."""
    if len(signature) != len(earlier):
        return False
    pixels = np.frombuffer(signature, np.uint8).astype(np.int16)
    earlier_pixels = np.frombuffer(earlier, np.uint8).astype(np.int16)
    return bool(np.abs(pixels - earlier_pixels).mean() <= repeat_tolerance(signature))


def repeat_tolerance(signature: bytes) -> float:
    """Return how much a copy of a window may differ from the window, of 255."""
    thumbnails = np.frombuffer(signature, np.uint8).reshape(-1, _THUMBNAIL_BYTES).astype(np.float32)
    if len(thumbnails) <= 1:
        return 1  # a photo may be saved anew
    change_over_time = float(np.abs(thumbnails - thumbnails.mean(axis=0)).mean())
    return 0.25 * change_over_time


def _duration(seen: Seen) -> float:
    """Return the time at which a video's last frame ends."""
    return seen.times[-1] + median_gap(seen.times[-20:])


def _runs(cuts: set[int], problems: Sequence[str]) -> list[range]:
    """Divide the looks into runs. A run is one shot, or else has one problem throughout, whatever cuts it holds."""
    starts = []
    for look, problem in enumerate(problems):
        is_new_shot = look in cuts and not problem
        if look == 0 or problem != problems[look - 1] or is_new_shot:
            starts.append(look)
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(problems)])]


def _edges_in(seen: Seen, looks: range) -> list[Edges]:
    return [seen.edges[look] for look in looks if look in seen.edges]


def _commonest_bars(seen: Seen, shots: Sequence[range]) -> Bars:
    """Return the bars that are on screen for longest, among the shots that have any."""
    looks_with: Counter[Bars] = Counter()
    for shot in shots:
        bars = shot_bars(_edges_in(seen, shot))
        if any(bars):
            looks_with[bars] += len(shot)
    return max(looks_with, key=lambda bars: looks_with[bars], default=NO_BARS)


def _windows(seen: Seen, start: float, end: float, seconds: float, shortest: float) -> Iterator[Stretch]:
    """Yield whole windows from the start of a shot, and then what remains."""
    while end - start > 1e-3:
        stop = min(end, start + seconds)
        if stop - start < min(shortest, seconds - 1e-3):
            yield Stretch(start, stop, "too short")
        else:
            yield Stretch(start, stop, signature=_signature(seen, start, stop))
        start = stop


def _signature(seen: Seen, start: float, stop: float) -> bytes:
    """Return the thumbnails at five moments, spread over a window."""
    last_look = len(seen.frames) - 1
    looks = []
    for time in np.linspace(start + 0.1, stop - 0.2, 5):
        frame = bisect_left(seen.times, time)
        looks.append(min(bisect_left(seen.frames, frame), last_look))
    return seen.pictures[looks].tobytes()


def _cuts_and_problems(seen: Seen) -> tuple[set[int], list[str]]:
    """Return the looks that begin a new shot, and what is wrong with each look. A flash within a shot is neither."""
    # Flashes would fool the other detectors, which therefore get only the looks between them.
    flash_runs = list(flashes(seen.pictures))
    is_outside_flash = np.ones(len(seen.frames), bool)
    cuts = set(seen.cuts)
    for flash in flash_runs:
        is_outside_flash[flash] = False
        cuts -= {*flash, flash.stop}
    steady_looks = np.flatnonzero(is_outside_flash)
    pictures = seen.pictures[steady_looks] if flash_runs else seen.pictures

    # PySceneDetect misses the cuts beside fast motion.
    cuts |= {int(steady_looks[index]) for index in sudden_changes(pictures, least=5, by_colour=True)}

    is_fade = np.zeros(len(seen.frames), bool)
    for transition in slow_transitions(pictures):
        is_fade[steady_looks[transition[0]] : steady_looks[transition[-1]] + 1] = True
    for index in dissolves(pictures):
        is_fade[steady_looks[index]] = True
    for flash in flash_runs:
        is_within_fade = is_fade[flash.start - 1] and is_fade[flash.stop]
        # A flash across which a cut was found again is a transition between two shots.
        if flash.stop in cuts or is_within_fade:
            is_fade[flash] = True
    return cuts, _problems(seen, is_fade)


def _problems(seen: Seen, is_fade: np.ndarray) -> list[str]:
    """Say what is wrong with each look: "black", "a fade", "frozen", or "" for nothing."""
    problems = [""] * len(seen.frames)
    for look in range(len(problems)):
        if seen.is_black[look]:
            problems[look] = "black"
        elif is_fade[look]:
            problems[look] = "a fade"
    for look in _fades_beside_black(seen):
        problems[look] = "a fade"
    for look in _frozen_looks(seen):
        problems[look] = problems[look] or "frozen"
    return problems


def _fades_beside_black(seen: Seen) -> Iterator[int]:
    """Walk away from each black look in both directions, and yield the looks while the brightness rises."""
    looks = range(len(seen.frames))
    brightness = seen.pictures.mean(axis=1)
    for black_look in np.flatnonzero(seen.is_black).tolist():
        for step in (-1, 1):
            look = black_look + step
            while look in looks and look + step in looks and not seen.is_black[look]:
                if brightness[look + step] <= 1.02 * brightness[look]:
                    break
                yield look
                look += step


def _frozen_looks(seen: Seen) -> Iterator[int]:
    """Yield the looks of every picture that stays on screen for too long."""
    moves = np.flatnonzero(seen.has_moved).tolist()
    last_frame = len(seen.times) - 1
    for first, stop in itertools.pairwise([*moves, len(seen.frames)]):
        start = seen.times[seen.frames[first]]
        end = seen.times[min(seen.frames[stop - 1] + 1, last_frame)]
        if end - start >= _FROZEN_SECONDS:
            yield from range(first, stop)
