"""Account for every file in a data folder: it is used, it is known clutter, or it is named."""

import itertools
import mimetypes
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..formats.video import STILL_SUFFIXES, VIDEO_SUFFIXES
from .clips import Clip, is_litter, run_outputs

CAPTION_LIKE = "seem to hold captions"
_CAPTION_SUFFIXES: tuple[str, ...] = (
    ".txt",
    ".caption",
    ".captions",
    ".cap",
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".ndjson",
    ".rtf",
)
_CAPTION_SUFFIXES += (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".doc", ".docx", ".prompt", ".tags")
_CLUTTER = re.compile(r"(readme|licen[cs]e|citation)(\.\w+)?|__pycache__|.*\.(xmp|aae|thm|lrv|lrf|pyc)", re.I)
_MOST_FILES = 100_000  # a table's folder may be someone's whole home


def unused_files(root: Path, clips: Iterable[Clip], not_data: Collection[Path] = ()) -> list[tuple[str, str]]:
    """What lies under `root` and belongs to none of the clips, each with what it seems to be."""
    used = {os.path.abspath(path) for clip in clips for path in _files_of(clip)}
    passed_over = {os.path.realpath(path) for path in not_data} - {os.path.realpath(root)}
    unreadable: list[OSError] = []
    candidates = list(itertools.islice(_other_files(root, used, passed_over, unreadable), _MOST_FILES))
    # A link, or another case or form of accents, names the same file.
    identities = {_identity(path) for path in used} - {None} if candidates else set()
    found = [(_name(error.filename, root), "are folders that cannot be read") for error in unreadable]
    return found + [(_name(path, root), _guess(path)) for path in candidates if _identity(path) not in identities]


def _files_of(clip: Clip) -> list[Path]:
    return [clip.path, *clip.listed_in, *(path for _, path in clip.partners), *([clip.image] if clip.image else [])]


def _other_files(root: Path, used: set[str], passed_over: set[str], unreadable: list[OSError]) -> Iterator[str]:
    for folder, children, files in os.walk(os.path.abspath(root), followlinks=True, onerror=unreadable.append):
        real = os.path.realpath(folder)
        if real in passed_over:
            children.clear()
            continue
        passed_over.add(real)
        outputs = run_outputs(folder, [*children, *files])
        children[:] = sorted(name for name in children if not is_clutter(name) and name not in outputs)
        for name in sorted(files):
            path = os.path.join(folder, name)
            if not (path in used or name in outputs or is_clutter(name) or os.path.join(real, name) in passed_over):
                yield path


def is_clutter(name: str) -> bool:
    is_hidden_media = (
        re.fullmatch(r"\.[^_].*", name) and os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES | STILL_SUFFIXES
    )
    return (is_litter(name) and not is_hidden_media) or bool(_CLUTTER.fullmatch(name))  # as in `...and then.mp4`


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def _name(path: str, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def _guess(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if os.path.basename(path).startswith("."):
        return "are hidden, as their names begin with a dot"
    if suffix in _CAPTION_SUFFIXES:
        return CAPTION_LIKE
    kind = mimetypes.guess_type(f"a{suffix}")[0] or ""
    if suffix in VIDEO_SUFFIXES | STILL_SUFFIXES or kind.startswith(("video/", "image/")):
        return "seem to be videos or pictures, but are not listed, have no caption or do not open"
    return "are not clips with a caption"
