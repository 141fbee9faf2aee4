"""A clip that has been checked, with the frames that training takes of it and of its paired files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..files.video import Region
from ..model.cogvideox import Shape
from .clips import Clip


class PairedFile(NamedTuple):
    """A usable file that is paired with a clip, such as its mask."""

    path: Path
    digest: str
    size: tuple[int, ...]  # height and width as displayed, or a tensor's shape
    frames: tuple[int, ...]  # its frames at the moments of the clip's
    is_black: bool = False  # a mask in which nothing counts
    stamps: tuple[float, ...] | None = None  # timestamps to seek to
    region: Region | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """A usable clip, or one window of it, with its shape and frames chosen."""

    clip: Clip
    digest: str
    image_digest: str | None
    size: tuple[int, int]  # height and width as displayed, after its row's crop
    shape: Shape
    frames: tuple[int, ...] = ()  # the indices in its file of the frames that are taken
    frames_seen: int = 0  # all that it has, unless it is longer than any shape needs
    slowdown: float = 1.0  # how many times slower than life its frames play
    hdr: bool = False
    paired_files: tuple[tuple[str, PairedFile], ...] = ()
    blank: bool = False  # of one flat colour throughout
    is_window: bool = False  # its frames were chosen from the timeline of the whole file
    stamps: tuple[float, ...] | None = None  # their timestamps, if they are reached by seeking
    region: Region | None = None  # its row's crop
    span: tuple[float, float] = (0.0, 0.0)  # the seconds of its file that it covers
    file_seconds: float = 0.0  # 0 for a still
    has_exact_count: bool = False  # it is a whole file, with just as many frames as one of the shapes
    read_row: Callable[[], dict[str, Any]] | None = None  # of a script's dataset, which has no file

    @property
    def full_size(self) -> tuple[int, int]:
        """Its height and width before its row's crop."""
        if not self.region:
            return self.size
        height, width = self.size
        return round(height / self.region.height), round(width / self.region.width)

    @property
    def label(self) -> str:
        """Its name, with its seconds if it is a window."""
        if not self.is_window:
            return self.clip.name
        start, end = self.span
        return f"{self.clip.name} ({start:.1f} to {end:.1f} s)"


def content_of(source: Source) -> str:
    """Return the digest of a clip's file, without what `marked_digest` has added."""
    return source.digest.partition("+")[0]
