"""Find each clip's paired files, such as its mask or control video. No file is opened here."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ..console import warn
from ..errors import UserError
from ..files.text import column_name, normalize_accents
from ..files.video import STILL_SUFFIXES, VIDEO_SUFFIXES
from ..files.weights import TENSOR_SUFFIXES
from ..model.cogvideox import MASK
from .clips import MASK_ENDING, Clip, is_mask_label, is_system_file, locate
from .extras import Extra

LAST_IMAGE_COLUMNS = ("last_image", "last_frame")
LAST_IMAGE_LIST = "last_images.txt"


class _NoneGiven(UserError):
    """No file is paired with a clip."""


def source_kind(source: str, root: Path, listings: Path) -> tuple[str, Path | None]:
    """Whether a source is a list, one file for all clips, a folder or a column, with its path.

    Names are looked for beside the data first.
    """
    given = Path(source).expanduser()
    for path in (listings / given, root / given, given):
        if path.is_file():
            return "file" if path.suffix.lower() in VIDEO_SUFFIXES | STILL_SUFFIXES else "list", path
        if path.is_dir():
            return "folder", path
    return "column", None


def pair_clips(clips: Sequence[Clip], extras: Mapping[str, Extra], root: Path, listings: Path) -> list[Clip]:
    """Give each clip the paths of its paired files, or a fault. A list file has already been read as a column."""
    for name, extra in extras.items():
        if extra.kind == "last frame":
            clips = [_with_last_image(clip, name, extra, root) for clip in clips]
        if not extra.source:
            continue
        kind, place = source_kind(extra.source, root, listings)
        column = str(place) if kind == "list" else column_name(extra.source)
        find: Callable[[Clip], Path]
        if any(column in clip.columns for clip in clips):
            find = partial(_in_column, column, root, place or root)
        elif kind == "file" and place:
            clips, find = [clip for clip in clips if clip.path.resolve() != place.resolve()], partial(_always, place)
        elif kind == "folder" and place:
            clips = [clip for clip in clips if not is_mask_label(clip.name)]
            find = _in_folder(place, clips, is_tensor=extra.kind == "tensor", is_beside=place.samefile(root))
        elif kind == "list":
            raise UserError(f"{place} can be read only line for line with videos.txt: use a column or a folder instead")
        else:
            columns = ", ".join(dict.fromkeys(key for clip in clips for key in clip.columns)) or "none"
            raise UserError(f"{extra.source} is no file or folder in {root}, and no column (there are: {columns})")
        clips = [_paired(clip, name, find, extra) for clip in clips]
        if extra.optional and not any(name in dict(clip.paired_files) for clip in clips):
            warn(f"none of the clips in {root} has a mask in {extra.source}, so all of each one counts")
    return list(clips)


def _with_last_image(clip: Clip, name: str, extra: Extra, root: Path) -> Clip:
    """Pair the clip with the last frame that its row names. Without one, its own last frame is used."""
    for column, cell in clip.columns.items():
        if (column in LAST_IMAGE_COLUMNS or column.endswith(LAST_IMAGE_LIST)) and str(cell or "").strip():
            return _paired(clip, name, partial(_in_column, column, root, root), extra)
    return clip


def _paired(clip: Clip, name: str, find: Callable[[Clip], Path], extra: Extra) -> Clip:
    try:
        return replace(clip, paired_files=(*clip.paired_files, (name, find(clip))))
    except _NoneGiven as error:
        advice = ". With --allow_missing_masks, all of the clip would count" if name == MASK else ""
        return clip if extra.optional else replace(clip, fault=clip.fault or f"its {name} {error}{advice}")
    except UserError as error:
        return replace(clip, fault=clip.fault or f"its {name} {error}")


def _always(path: Path, clip: Clip) -> Path:
    return path


def _in_column(column: str, root: Path, other_root: Path, clip: Clip) -> Path:
    listed = str(clip.columns.get(column) or "").strip()
    if not listed:
        raise _NoneGiven(f"is not named: its entry in {column} is empty")
    path, other = locate(root, listed), locate(other_root, listed)
    return other if other.exists() and not path.exists() else path


def _in_folder(folder: Path, clips: Sequence[Clip], is_tensor: bool, is_beside: bool) -> Callable[[Clip], Path]:
    """Make a function that pairs `videos/a.mp4` with `videos/a.*` there, or `a.*` if all clips are in `videos/`.

    `a-masklabel.*` comes before those, and is the only picture that fits if the folder `is_beside` the clips. Only the
    subfolders that clips name are listed, so links cannot lead it in circles.
    """
    shared = os.path.commonprefix([clip.name.split("/")[:-1] for clip in clips if not clip.fault])
    endings = [""] if is_tensor else [MASK_ENDING] if is_beside else [MASK_ENDING, ""]

    @cache
    def files_in(*subfolders: str) -> dict[str, list[Path]]:
        files, parent = defaultdict(list), locate(folder, "/".join(subfolders))
        for path in sorted(parent.iterdir()) if parent.is_dir() else ():
            suffix = path.suffix.lower()
            fits = (suffix in TENSOR_SUFFIXES) == is_tensor and suffix not in (".txt", ".json")
            if fits and not is_system_file(path.name) and not path.is_dir():
                files[normalize_accents(path.stem)].append(path)
        return files

    def find(clip: Clip) -> Path:
        *subfolders, stem = os.path.splitext(clip.name)[0].split("/")
        for skipped, ending in itertools.product(range(len(shared) + 1), endings):
            found = files_in(*subfolders[skipped:]).get(stem + ending, [])
            if len(found) > 1:
                raise UserError(f"could be {found[0]} or {found[1].name}: remove one")
            if found:
                return found[0]
        name = "/".join([*subfolders[len(shared) :], stem + endings[-1]])
        raise _NoneGiven(f"is missing: there is no {name}.* in {folder}")

    return find
