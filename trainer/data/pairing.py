"""Find each clip's paired files, such as its mask or control video. No file is opened here."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import UserError
from ..text import column_name
from ..weights import TENSOR_SUFFIXES
from .clips import Clip, is_system_file, locate, normalize_accents
from .extras import Extra

LAST_IMAGE_COLUMNS = ("last_image", "last_frame")
LAST_IMAGE_LIST = "last_images.txt"


def source_kind(source: str, root: Path, listings: Path) -> tuple[str, Path | None]:
    """Whether a source is a list, a folder or a column, with its path. Names are looked for beside the data first."""
    given = Path(source).expanduser()
    for path in (listings / given, root / given, given):
        if path.is_file():
            return "list", path
        if path.is_dir():
            return "folder", path
    return "column", None


def pair_clips(clips: Sequence[Clip], extras: Mapping[str, Extra], root: Path, listings: Path) -> list[Clip]:
    """Give each clip the paths of its paired files, or a fault. A list file has already been read as a column."""
    for name, extra in extras.items():
        if extra.kind == "last frame":
            clips = [_with_last_image(clip, name, root) for clip in clips]
        if not extra.source:
            continue
        kind, place = source_kind(extra.source, root, listings)
        column = str(place) if kind == "list" else column_name(extra.source)
        find: Callable[[Clip], Path]
        if any(column in clip.columns for clip in clips):
            find = partial(_in_column, column, root, place or root)
        elif kind == "folder" and place:
            find = _in_folder(place, clips, is_tensor=extra.kind == "tensor")
        elif kind == "list":
            raise UserError(f"{place} can be read only line for line with videos.txt: use a column or a folder instead")
        else:
            columns = ", ".join(dict.fromkeys(key for clip in clips for key in clip.columns)) or "none"
            raise UserError(f"{extra.source} is no file or folder in {root}, and no column (there are: {columns})")
        clips = [_paired(clip, name, find) for clip in clips]
    return list(clips)


def _with_last_image(clip: Clip, name: str, root: Path) -> Clip:
    """Pair the clip with the last frame that its row names. Without one, its own last frame is used."""
    for column, cell in clip.columns.items():
        if (column in LAST_IMAGE_COLUMNS or column.endswith(LAST_IMAGE_LIST)) and str(cell or "").strip():
            return _paired(clip, name, partial(_in_column, column, root, root))
    return clip


def _paired(clip: Clip, name: str, find: Callable[[Clip], Path]) -> Clip:
    try:
        return replace(clip, partners=(*clip.partners, (name, find(clip))))
    except UserError as error:
        return replace(clip, fault=clip.fault or f"its {name} {error}")


def _in_column(column: str, root: Path, other_root: Path, clip: Clip) -> Path:
    listed = str(clip.columns.get(column) or "").strip()
    if not listed:
        raise UserError(f"is not named: its entry in {column} is empty")
    path, other = locate(root, listed), locate(other_root, listed)
    return other if other.exists() and not path.exists() else path


def _in_folder(folder: Path, clips: Sequence[Clip], is_tensor: bool) -> Callable[[Clip], Path]:
    """Make a function that pairs `videos/a.mp4` with `videos/a.*` there, or `a.*` if all clips are in `videos/`."""
    files: dict[str, list[Path]] = defaultdict(list)
    for parent, _, names in os.walk(folder, followlinks=True):
        for path in (Path(parent, name) for name in sorted(names) if not is_system_file(name)):
            if (path.suffix.lower() in TENSOR_SUFFIXES) == is_tensor and path.suffix.lower() not in (".txt", ".json"):
                files[normalize_accents(path.relative_to(folder).with_suffix("").as_posix())].append(path)
    shared = os.path.commonprefix([clip.name.split("/")[:-1] for clip in clips if not clip.fault])

    def find(clip: Clip) -> Path:
        parts = os.path.splitext(clip.name)[0].split("/")
        for skipped in range(len(shared) + 1):
            found = files.get("/".join(parts[skipped:]), [])
            if len(found) > 1:
                raise UserError(f"could be {found[0]} or {found[1].name}: remove one")
            if found:
                return found[0]
        raise UserError(f"is missing: there is no {'/'.join(parts[len(shared) :])}.* in {folder}")

    return find
