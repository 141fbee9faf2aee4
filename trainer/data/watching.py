"""Decode a video once, and keep only small facts about some of its frames."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from scenedetect import AdaptiveDetector, FrameTimecode

from ..files.decoding import Frame, glance
from ..files.video import Region
from .bars import Edges, find_edges

THUMBNAIL = (16, 9)
_SMALL = (36, 64)  # what cuts and motion are judged on
_LOOK_EVERY = 0.079  # seconds. The one or two frames between two looks are dropped at a cut
_BARS_EVERY = 0.9
_HELD = 0.5
_END: Any = (None, np.inf)
Activity = tuple[np.ndarray, np.ndarray]  # how much detail and motion a picture has in each row, and in each column


@dataclass
class Seen:
    """What one pass over a video found. A look is a frame that was examined, about one in every 0.08 seconds.

    All fields but `times`, `cuts`, `edges` and `activity` have an entry for each look.
    """

    size: tuple[int, int] = (0, 0)  # height and width, as displayed
    times: list[float] = field(default_factory=list)  # of every frame, in seconds from the first
    frames: list[int] = field(default_factory=list)
    thumbnails: bytearray = field(default_factory=bytearray)
    is_black: list[bool] = field(default_factory=list)
    has_moved: list[bool] = field(default_factory=list)
    cuts: set[int] = field(default_factory=set)  # the looks that begin a new shot
    edges: dict[int, Edges] = field(default_factory=dict)  # by look
    activity: dict[int, Activity] = field(default_factory=dict)  # by look

    @property
    def pictures(self) -> np.ndarray:
        return np.frombuffer(self.thumbnails, np.uint8).reshape(len(self.frames), -1)


def watch(
    frames: Iterator[tuple[Frame, float]], region: Region | None, on_progress: Callable[[float], object] = float
) -> Seen:
    """Note the cuts, black frames, motion and bars in a region of these frames. `on_progress` gets the seconds done."""
    seen, detector = Seen(), AdaptiveDetector(min_scene_len=0, min_content_val=10)
    to_small, to_full = VideoReformatter(), VideoReformatter()
    still, moved_at, measured_at = None, 0.0, -_BARS_EVERY
    previous = None
    for look, (frame, time) in enumerate(_in_a_thread(_looks(frames, seen))):
        if region:
            whole = glance(frame, frame.video.size, "bgr24", to_small)
            small = cv2.resize(_part(whole, region), _SMALL[::-1], interpolation=cv2.INTER_AREA)
        else:
            small = glance(frame, _SMALL, "bgr24", to_small)
        seen.thumbnails += cv2.resize(small, THUMBNAIL, interpolation=cv2.INTER_AREA).tobytes()
        seen.is_black.append(is_black(small))
        seen.has_moved.append(still is None or _differs(small, still))
        if seen.has_moved[-1]:
            still, moved_at = small.copy(), time
        # Animation holds each drawing for a few frames, which would make every new drawing look like a cut.
        if seen.has_moved[-1] or time > moved_at + 0.3:
            seen.cuts.update(cut.frame_num for cut in detector.process_frame(FrameTimecode(look, 1.0), small))
        if time >= measured_at + _BARS_EVERY and not seen.is_black[-1]:
            grey = glance(frame, frame.video.size, "gray", to_full)
            seen.edges[look], measured_at = find_edges(_part(grey, region) if region else grey), time
            seen.activity[look] = measure_activity(small, previous)
            on_progress(time)
        previous = small.copy()
    first = min(seen.times[:32])
    seen.times = sorted(time - first for time in seen.times)
    return seen


def measure_activity(picture: np.ndarray, previous: np.ndarray | None = None) -> Activity:
    """Measure where a picture of (height, width, 3) has edges, and where it differs from the one before."""
    small = cv2.resize(picture, _SMALL[::-1], interpolation=cv2.INTER_AREA).astype(np.float32)
    down, across = np.gradient(small, axis=(0, 1))
    activity = np.abs(down) + np.abs(across)
    if previous is not None:
        activity += np.abs(small - previous)
    return activity.mean(axis=(1, 2)), activity.mean(axis=(0, 2))


def is_black(pixels: np.ndarray) -> bool:
    """Whether a picture shows nothing. A dark scene does not count, but black stored with the wrong range does."""
    brightest = int(pixels.max())
    return brightest <= 10 or (brightest < 30 and brightest - int(pixels.min()) <= 4)


def _part(pixels: np.ndarray, region: Region) -> np.ndarray:
    return np.ascontiguousarray(pixels[region.slices(*pixels.shape[:2])])


def _looks(frames: Iterator[tuple[Frame, float]], seen: Seen) -> Iterator[tuple[Frame, float]]:
    """The frames to look at, with the last one and any that stays on screen for long. It notes every frame's time."""
    looked_at = -np.inf
    for index, ((frame, time), (_, next_time)) in enumerate(itertools.pairwise(itertools.chain(frames, [_END]))):
        seen.times.append(time)
        if abs(time - looked_at) >= _LOOK_EVERY or next_time - time > _HELD:
            seen.size, looked_at = frame.video.size, time
            seen.frames.append(index)
            yield frame, time - seen.times[0]


def _in_a_thread(items: Iterator[Any]) -> Iterator[Any]:
    """The next few frames are decoded while the last few are looked at."""

    def take() -> list[Any]:
        return list(itertools.islice(items, 6))

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(take)
        while some := coming.result():
            coming = pool.submit(take)
            yield from some


def _differs(now: np.ndarray, before: np.ndarray) -> bool:
    """By more than compression would, in a picture of this contrast."""
    return cv2.norm(now, before, cv2.NORM_INF) > min(6, max(2, int(now.max()) // 8))
