"""Facts about one file, such as its size and its frames' times. The cache keeps a memo of each."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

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


def check_readable(path: Path) -> None:
    """Raise unless the path is a regular file that can be read."""
    if not os.path.isfile(path):
        raise UserError("is not a regular file" if os.path.exists(path) else "is missing")
    if not os.access(path, os.R_OK):
        raise UserError("cannot be read: permission denied")


def scan_start(
    path: Path, cache: Path, seconds: float = 0, frames: int = 0, skip_start: int = 0, skip_end: int = 0
) -> tuple[VideoScan, str, bool]:
    """Scan the start of a file.

    Returns the scan, the file's digest and whether it is blank, all from one cached note.
    """

    def compute() -> tuple[VideoScan, str, bool]:
        digest = file_digest(cache, path)
        scan, corrections = scan_with_corrections(path, seconds, frames, skip_start, skip_end)
        scanned = range(skip_start, skip_start + len(scan.times))
        blank = inspect_frames(path, scanned[:1])[0] and inspect_frames(path, scanned)[0]
        return scan, marked_digest(digest, corrections), blank

    check_readable(path)
    scan, digest, blank = remember(cache, path, ("start as displayed", seconds, frames, skip_start, skip_end), compute)
    return VideoScan(*scan), digest, blank


def scan_frames(path: Path, cache: Path, frames: Sequence[int], stamps: Sequence[float] | None) -> tuple[str, bool]:
    """Decode a window, and raise if it is damaged. Returns its file's digest and whether it is blank, cached."""

    def compute() -> tuple[str, bool]:
        digest, (blank, corrections) = file_digest(cache, path), inspect_frames(path, frames, stamps)
        return marked_digest(digest, corrections), blank

    digest, blank = remember(cache, path, ("frames as displayed", frames, stamps), compute)
    return digest, blank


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
    return Timeline(*remember(cache, path, "timeline as played", lambda: read_timeline(path)))
