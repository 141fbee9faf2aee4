"""Facts about one file, such as its size and its frames' times. The cache keeps a memo of each."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..files.video import (
    Timeline,
    VideoScan,
    header_seconds,
    inspect_frames,
    is_still,
    read_timeline,
    scan_with_corrections,
)
from .cache import file_digest, marked_digest, remember


class ScannedStart(NamedTuple):
    """What the start of a file shows."""

    scan: VideoScan
    digest: str  # of the whole file
    blank: bool  # every frame that was scanned is of one flat colour


class ScannedFrames(NamedTuple):
    """What some chosen frames of a file show."""

    digest: str  # of the whole file
    blank: bool


def check_readable(path: Path) -> None:
    """Raise unless the path is a regular file that can be read."""
    if not os.path.isfile(path):
        raise UserError("is not a regular file" if os.path.exists(path) else "is missing")
    if not os.access(path, os.R_OK):
        raise UserError("cannot be read: permission denied")


def scan_start(
    path: Path, cache: Path, seconds: float = 0, frames: int = 0, skip_start: int = 0, skip_end: int = 0
) -> ScannedStart:
    """Scan a file until both `seconds` and `frames` are covered, beside the skipped frames. The result is cached."""

    def compute() -> tuple[VideoScan, str, bool]:
        digest = file_digest(cache, path)
        scan, corrections = scan_with_corrections(path, seconds, frames, skip_start, skip_end)
        scanned = range(skip_start, skip_start + len(scan.times))
        blank, _ = inspect_frames(path, scanned[:1])
        if blank:  # only then are the other frames worth decoding
            blank, _ = inspect_frames(path, scanned)
        return scan, marked_digest(digest, corrections), blank

    check_readable(path)
    topic = ("start as displayed", seconds, frames, skip_start, skip_end)
    scan, digest, blank = remember(cache, path, topic, compute)
    return ScannedStart(VideoScan(*scan), digest, blank)


def scan_frames(path: Path, cache: Path, frames: Sequence[int], stamps: Sequence[float] | None) -> ScannedFrames:
    """Decode these frames of a file, and raise if they are damaged. The result is cached."""

    def compute() -> tuple[str, bool]:
        digest = file_digest(cache, path)
        blank, corrections = inspect_frames(path, frames, stamps)
        return marked_digest(digest, corrections), blank

    digest, blank = remember(cache, path, ("frames as displayed", frames, stamps), compute)
    return ScannedFrames(digest, blank)


def timeline_of(path: Path, cache: Path) -> Timeline:
    """Return the times of all of a file's frames, cached."""
    if is_still(path):
        return Timeline([0.0], None)
    return _timeline(path, cache, file_digest(cache, path))


def stated_seconds(path: Path, cache: Path) -> float:
    """Return the length in the file's header, cached."""
    return remember(cache, path, "seconds", lambda: header_seconds(path))


@lru_cache(maxsize=16)  # all the windows of a file share it
def _timeline(path: Path, cache: Path, digest: str) -> Timeline:
    """Read a file's timeline from its memo. `digest` is there so that `lru_cache` notices a changed file."""
    times, origin = remember(cache, path, "timeline as played", lambda: read_timeline(path))
    return Timeline(times, origin)
