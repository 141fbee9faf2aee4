"""Facts about a file that take time to find. Each is remembered in the cache for as long as the file is unchanged."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from ..formats.seeking import Timeline, header_seconds, read_moments, read_timeline
from ..formats.video import Scan, is_blank, is_flat, scan_video
from ..system.errors import UserError
from .cache import file_digest, remember


def check_readable(path: Path) -> None:
    if not os.path.isfile(path):
        raise UserError("is not a regular file" if os.path.exists(path) else "is missing")
    if not os.access(path, os.R_OK):
        raise UserError("cannot be read: permission denied")


def scan_start(
    path: Path, cache: Path, seconds: float = 0, frames: int = 0, skip_start: int = 0, skip_end: int = 0
) -> tuple[Scan, str, bool]:
    """The scan, the file's digest and whether it is blank. They share a note, which a warm start opens once."""

    def compute() -> tuple[Scan, str, bool]:
        digest = file_digest(cache, path)
        scan = scan_video(path, seconds, frames, skip_start, skip_end)
        return scan, digest, is_blank(path, _five_of(range(skip_start, skip_start + len(scan.times))))

    check_readable(path)
    scan, digest, blank = remember(cache, path, ("scan, digest, blank", seconds, frames, skip_start, skip_end), compute)
    return Scan(*scan), digest, blank


def timeline_of(path: Path, cache: Path) -> Timeline:
    return _timeline(path, cache, file_digest(cache, path))


def stated_seconds(path: Path, cache: Path) -> float:
    return remember(cache, path, "seconds", lambda: header_seconds(path))


def is_window_blank(path: Path, cache: Path, frames: Sequence[int], stamps: Sequence[float] | None) -> bool:
    """It decodes the whole window, and so finds any damage in it."""

    def compute() -> bool:
        return is_flat(read_moments(path, _five_of(frames), stamps and _five_of(stamps), (64, 64)))

    return remember(cache, path, ("window is blank", frames), compute)


@lru_cache(maxsize=16)  # all the windows of a file share it
def _timeline(path: Path, cache: Path, digest: str) -> Timeline:
    return Timeline(*remember(cache, path, "timeline", lambda: read_timeline(path)))


def _five_of(items: Sequence) -> list:
    return sorted({items[(len(items) - 1) * k // 4] for k in range(5)})
