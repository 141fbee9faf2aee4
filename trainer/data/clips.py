"""A clip as the dataset lists it, and the rules for the names of its files. Nothing is decoded."""

import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MASK_ENDING = "-masklabel"  # as OneTrainer names the mask beside a clip


@dataclass(frozen=True, slots=True)
class Clip:
    """A file and its caption, as the dataset lists them."""

    name: str  # for messages: relative to the dataset, with forward slashes
    path: Path
    caption: str
    image: Path | None = None  # an I2V condition to use in place of the first frame
    fault: str | None = None  # why it cannot be used
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)  # its row of the table
    paired_files: tuple[tuple[str, Path], ...] = ()  # its paired files, by the extra's name
    listed_in: tuple[Path, ...] = ()  # the text files that name it or hold its caption
    start: float | None = None  # its row's range, in seconds from the file's first frame
    end: float | None = None
    crop: tuple[int, ...] | None = None  # its row's crop: width, height, left and top
    repeats: int = 1  # how often it comes up in an epoch
    keep_whole: bool = False  # --keep_whole for this row alone
    windows: int | None = None  # the most windows, for this row alone
    variants: tuple[str, ...] = ()  # its captions, where it has several; `caption` is the first
    line: int | None = field(default=None, compare=False)  # of its row, in the first file that it is listed in

    @property
    def label(self) -> str:
        """Its name, with its start if it is one of a file's several rows."""
        return self.name if self.start is None else f"{self.name} (from {self.start:g} s)"


def locate(root: Path, listed: str) -> Path:
    """Find a listed file, allowing for how macOS and Windows respell accents, slashes and the extension's case."""
    if os.path.exists(root / listed):
        return root / listed
    plain = unquote(listed).replace("\\", "/")
    stem, suffix = os.path.splitext(plain)
    for form in ("NFC", "NFD"):
        for ending in (suffix, suffix.lower(), suffix.upper()):
            path = root / unicodedata.normalize(form, stem + ending)
            if os.path.exists(path):
                return path
    return root / plain


def is_mask_label(name: str) -> bool:
    """Whether a file is named as the mask that lies beside a clip."""
    return os.path.splitext(name)[0].endswith(MASK_ENDING)


def is_system_file(path: str) -> bool:
    """Whether a file is hidden, or is one that an operating system leaves in folders."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


def unquote(text: str) -> str:
    """Remove a pair of double quotes around a text."""
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return text[1:-1] if is_quoted else text
