"""Look at every clip before any weights load: what it will become, or why it cannot be used."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..formats.video import STILL_SUFFIXES, Scan, scan_video
from ..model.cogvideox import Shape
from ..system.console import progress
from ..system.errors import UserError, user_input
from .buckets import choose_bucket, longest_shape, pick_frames
from .cache import file_digest, remember
from .clips import Clip


@dataclass(frozen=True)
class Framing:
    """The rules that turn a file into frames."""

    shapes: tuple[Shape, ...]
    bucketed: bool  # otherwise there is one shape, and its frame count is a limit
    fps: float
    skip_start: int = 0
    skip_end: int = 0


@dataclass(frozen=True, slots=True)
class Source:
    """A usable clip."""

    clip: Clip
    digest: str
    image_digest: str | None
    size: tuple[int, int]  # height and width, as displayed
    shape: Shape
    frames: tuple[int, ...]
    frames_seen: int  # all that it has, unless it is longer than any shape needs
    slowdown: float
    hdr: bool


Fault = tuple[str, str]  # a clip's name, and what is wrong with it


def survey(clips: Sequence[Clip], framing: Framing, cache: Path, workers: int = 1) -> tuple[list[Source], list[Fault]]:
    sources, faults = [], []

    def examine(clip: Clip) -> Source | Fault:
        try:
            return _examine(clip, framing, cache)
        except UserError as error:
            return clip.name, str(error)

    with ThreadPoolExecutor(max(workers, 1)) as pool, progress("checking", len(clips), delay=2, leave=False) as bar:
        for start in range(0, len(clips), 256):  # in parts, so that Ctrl-C need not wait for the whole set
            for result in (pool.map if workers > 1 else map)(examine, clips[start : start + 256]):
                sources.append(result) if isinstance(result, Source) else faults.append(result)
                bar.update()
    return sources, faults


def _examine(clip: Clip, framing: Framing, cache: Path) -> Source:
    if clip.fault:
        raise UserError(clip.fault)
    skips = (0, 0) if clip.path.suffix.lower() in STILL_SUFFIXES else (framing.skip_start, framing.skip_end)
    longest = max(shape.frames for shape in framing.shapes)
    scan, digest = _scan(clip.path, cache, longest / framing.fps, longest, *skips)
    size = (scan.height, scan.width)
    if framing.bucketed:
        shape = choose_bucket(scan.times, size, framing.shapes, framing.fps)
    else:
        shape = longest_shape(len(scan.times), framing.shapes[0])
    indices, slowdown = pick_frames(scan.times, shape.frames, framing.fps)
    with user_input(f"its image {clip.image} "):
        image_digest = _scan(clip.image, cache, 0, 0, 0, 0)[1] if clip.image else None
    frames = tuple(index + skips[0] for index in indices)
    return Source(clip, digest, image_digest, size, shape, frames, len(scan.times), slowdown, scan.hdr)


def _scan(path: Path, cache: Path, seconds: float, *counts: int) -> tuple[Scan, str]:
    """The scan and the file's digest, which share a note so that a warm start opens one file for both."""

    def compute() -> tuple[Scan, str] | str:
        try:
            return scan_video(path, seconds, *counts), file_digest(cache, path)
        except UserError as error:
            return str(error)

    if not os.path.isfile(path):
        raise UserError("is not a regular file" if os.path.exists(path) else "is missing")
    if not os.access(path, os.R_OK):
        raise UserError("cannot be read: permission denied")
    found = remember(cache, path, ("scan and digest", seconds, counts), compute)
    if isinstance(found, str):
        raise UserError(found)
    return Scan(*found[0]), found[1]
