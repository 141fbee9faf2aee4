"""Decode a video once, and keep only small facts about some of its frames."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from scenedetect import AdaptiveDetector, FrameTimecode

from ..files.decoding import Frame, glance
from ..files.video import Region
from .bars import Edges, find_edges

THUMBNAIL = (16, 9)  # width and height, as OpenCV takes them
_SMALL = (36, 64)  # height and width of what cuts and motion are judged on
_LOOK_EVERY = 0.079  # seconds. The one or two frames between two looks are dropped at a cut
_BARS_EVERY = 0.9  # seconds between two measurements of the bars and the activity
_HELD = 0.5  # seconds. A frame that stays on screen for longer is always looked at
_END: Any = (None, np.inf)  # what follows the last frame, so that it counts as held
T = TypeVar("T")
Activity = tuple[np.ndarray, np.ndarray]  # how much detail and motion a picture has in each row, and in each column


@dataclass
class Seen:
    """What one pass over a video found. A look is a frame that was examined, about one in every 0.08 seconds.

    All fields but `times`, `cuts`, `edges` and `activity` have an entry for each look.
    """

    size: tuple[int, int] = (0, 0)  # height and width, as displayed
    times: list[float] = field(default_factory=list)  # of every frame, in seconds from the first
    frames: list[int] = field(default_factory=list)  # the index of each look's frame
    thumbnails: bytearray = field(default_factory=bytearray)
    is_black: list[bool] = field(default_factory=list)
    has_moved: list[bool] = field(default_factory=list)
    cuts: set[int] = field(default_factory=set)  # the looks that begin a new shot
    edges: dict[int, Edges] = field(default_factory=dict)  # by look
    activity: dict[int, Activity] = field(default_factory=dict)  # by look

    @property
    def pictures(self) -> np.ndarray:
        """The thumbnails, as one uint8 row for each look."""
        return np.frombuffer(self.thumbnails, np.uint8).reshape(len(self.frames), -1)


def watch(
    frames: Iterator[tuple[Frame, float]], region: Region | None, on_progress: Callable[[float], object] = float
) -> Seen:
    """Note the cuts, black frames, motion and bars in a region of these frames. `on_progress` gets the seconds done."""
    seen = Seen()
    detector = AdaptiveDetector(min_scene_len=0, min_content_val=10)
    to_small = VideoReformatter()
    to_full = VideoReformatter()
    previous = None  # the picture at the look before
    after_last_move = None  # the picture when it last moved
    moved_at = 0.0
    measured_at = -_BARS_EVERY

    for look, (frame, time) in enumerate(_in_a_thread(_looks(frames, seen))):
        small = _small_picture(frame, region, to_small)
        seen.thumbnails += cv2.resize(small, THUMBNAIL, interpolation=cv2.INTER_AREA).tobytes()
        seen.is_black.append(is_black(small))

        has_moved = after_last_move is None or _differs(small, after_last_move)
        seen.has_moved.append(has_moved)
        if has_moved:
            after_last_move = small.copy()
            moved_at = time

        # Animation holds each drawing for a few frames, which would make every new drawing look like a cut.
        if has_moved or time > moved_at + 0.3:
            cuts = detector.process_frame(FrameTimecode(look, 1.0), small)
            seen.cuts.update(cut.frame_num for cut in cuts)

        if time >= measured_at + _BARS_EVERY and not seen.is_black[-1]:
            grey = glance(frame, frame.video.size, "gray", to_full)
            seen.edges[look] = find_edges(_crop_to(grey, region) if region else grey)
            seen.activity[look] = measure_activity(small, previous)
            measured_at = time
            on_progress(time)
        previous = small.copy()

    first_time = min(seen.times[:32])  # the timestamps may be out of order
    seen.times = sorted(time - first_time for time in seen.times)
    return seen


def _small_picture(frame: Frame, region: Region | None, reformatter: VideoReformatter) -> np.ndarray:
    """Shrink a frame, or a region of it, to a small BGR picture."""
    if not region:
        return glance(frame, _SMALL, "bgr24", reformatter)
    whole = glance(frame, frame.video.size, "bgr24", reformatter)
    return cv2.resize(_crop_to(whole, region), _SMALL[::-1], interpolation=cv2.INTER_AREA)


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


def _crop_to(pixels: np.ndarray, region: Region) -> np.ndarray:
    return np.ascontiguousarray(pixels[region.slices(*pixels.shape[:2])])


def _looks(frames: Iterator[tuple[Frame, float]], seen: Seen) -> Iterator[tuple[Frame, float]]:
    """Yield the frames to look at, with the last one and any that is held. Every frame's time is noted in `seen`."""
    looked_at = -np.inf
    with_next = itertools.pairwise(itertools.chain(frames, [_END]))
    for index, ((frame, time), (_, next_time)) in enumerate(with_next):
        seen.times.append(time)
        is_due = abs(time - looked_at) >= _LOOK_EVERY
        is_held = next_time - time > _HELD
        if is_due or is_held:
            looked_at = time
            seen.size = frame.video.size
            seen.frames.append(index)
            yield frame, time - seen.times[0]


def _in_a_thread(items: Iterator[T]) -> Iterator[T]:
    """Yield the items, while a thread takes the next few. So frames are decoded while others are looked at."""

    def take() -> list[T]:
        return list(itertools.islice(items, 6))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(take)
        while taken := future.result():
            future = pool.submit(take)
            yield from taken


def _differs(now: np.ndarray, before: np.ndarray) -> bool:
    """Whether any pixel has changed by more than compression would change it, in a picture of this contrast."""
    tolerance = min(6, max(2, int(now.max()) // 8))
    return cv2.norm(now, before, cv2.NORM_INF) > tolerance
