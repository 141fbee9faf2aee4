"""What the check of the data finds out about a usable clip, and about the files that are paired with it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..formats.video import Region
from ..model.cogvideox import Shape
from .buckets import scaled_shape
from .clips import Clip


class Partner(NamedTuple):
    """A usable file that is paired with a clip."""

    path: Path
    digest: str
    size: tuple[int, ...]  # height and width as displayed, or a tensor's shape
    frames: tuple[int, ...]  # its frames at the moments of the clip's
    is_black: bool = False  # a mask in which nothing counts
    stamps: tuple[float, ...] | None = None  # as a source's
    region: Region | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """A usable clip, or one window of it."""

    clip: Clip
    digest: str
    image_digest: str | None
    size: tuple[int, int]  # height and width as displayed, after its row's crop
    shape: Shape
    frames: tuple[int, ...]
    frames_seen: int  # all that it has, unless it is longer than any shape needs
    slowdown: float
    hdr: bool
    partners: tuple[tuple[str, Partner], ...] = ()
    blank: bool = False  # of one flat colour throughout
    is_window: bool = False  # its frames were chosen from the timeline of the whole file
    stamps: tuple[float, ...] | None = None  # their timestamps, if they are reached by seeking
    region: Region | None = None  # its row's crop
    span: tuple[float, float] = (0.0, 0.0)  # the seconds of its file that it covers
    file_seconds: float = 0.0  # 0 for a still

    def scaled(self, scale: float) -> "Source":
        """The same frames, to be encoded smaller."""
        return replace(self, shape=scaled_shape(self.shape, scale))

    @property
    def full_size(self) -> tuple[int, int]:
        """Before its row's crop."""
        if not self.region:
            return self.size
        return round(self.size[0] / self.region.height), round(self.size[1] / self.region.width)

    @property
    def label(self) -> str:
        """Its name, with its seconds if it is a window."""
        return f"{self.clip.name} ({self.span[0]:.1f} to {self.span[1]:.1f} s)" if self.is_window else self.clip.name
