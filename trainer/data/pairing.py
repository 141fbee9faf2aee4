"""Find each clip's paired files, such as its mask or control video. No file is opened here."""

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
from .columns import column_names
from .extras import Extra

LAST_IMAGE_COLUMNS = ("last_image", "last_frame")
LAST_IMAGE_LIST = "last_images.txt"


class _NotPaired(UserError):
    """No file is paired with a clip."""


_Finder = Callable[[Clip], Path]  # gives the path of a clip's paired file, or raises


def source_kind(source: str, root: Path, listings: Path) -> tuple[str, Path | None]:
    """Return what an extra's source is, and its path: a "list", one "file" for all clips, a "folder" or a "column".

    Names are looked for beside the data first.
    """
    name = Path(source).expanduser()
    for path in (listings / name, root / name, name):
        if path.is_file():
            is_media = path.suffix.lower() in VIDEO_SUFFIXES | STILL_SUFFIXES
            kind = "file" if is_media else "list"
            return kind, path
        if path.is_dir():
            return "folder", path
    return "column", None


def pair_clips(clips: Sequence[Clip], extras: Mapping[str, Extra], root: Path, listings: Path) -> list[Clip]:
    """Give each clip the paths of its paired files, or a fault. A list file has already been read as a column."""
    for name, extra in extras.items():
        if extra.kind == "last frame":
            clips = [_with_last_image(clip, name, extra, root) for clip in clips]
        if extra.source:
            clips = _pair_from_source(clips, name, extra, root, listings)
    return list(clips)


def _pair_from_source(clips: Sequence[Clip], name: str, extra: Extra, root: Path, listings: Path) -> list[Clip]:
    """Pair the clips with one extra's files. A paired file that was taken for a clip is dropped from the clips."""
    assert extra.source
    kind, place = source_kind(extra.source, root, listings)
    column = str(place) if kind == "list" else column_name(extra.source)

    find: _Finder
    if any(column in clip.columns for clip in clips):
        find = partial(_in_column, column, root, place or root)
    elif kind == "file" and place:
        clips = [clip for clip in clips if clip.path.resolve() != place.resolve()]
        find = partial(_same_for_all, place)
    elif kind == "folder" and place:
        clips = [clip for clip in clips if not is_mask_label(clip.name)]
        find = _folder_finder(place, clips, is_tensor=extra.kind == "tensor", is_beside=place.samefile(root))
    elif kind == "list":
        raise UserError(f"{place} can be read only line for line with videos.txt: use a column or a folder instead")
    else:
        columns = ", ".join(column_names([clip.columns for clip in clips])) or "none"
        raise UserError(f"{extra.source} is no file or folder in {root}, and no column (there are: {columns})")

    clips = [_with_paired_file(clip, name, find, extra) for clip in clips]
    if extra.optional and not any(name in dict(clip.paired_files) for clip in clips):
        warn(f"none of the clips in {root} has a mask in {extra.source}, so all of each one counts")
    return clips


def _with_last_image(clip: Clip, name: str, extra: Extra, root: Path) -> Clip:
    """Pair the clip with the last frame that its row names. Without one, its own last frame is used."""
    for column, cell in clip.columns.items():
        holds_last_images = column in LAST_IMAGE_COLUMNS or column.endswith(LAST_IMAGE_LIST)
        if holds_last_images and str(cell or "").strip():
            return _with_paired_file(clip, name, partial(_in_column, column, root, root), extra)
    return clip


def _with_paired_file(clip: Clip, name: str, find: _Finder, extra: Extra) -> Clip:
    """Add the file that `find` gives to the clip's paired files, or give the clip a fault."""
    try:
        path = find(clip)
    except _NotPaired as error:
        if extra.optional:
            return clip
        advice = ". With --allow_missing_masks, all of the clip would count" if name == MASK else ""
        return replace(clip, fault=clip.fault or f"its {name} {error}{advice}")
    except UserError as error:
        return replace(clip, fault=clip.fault or f"its {name} {error}")
    return replace(clip, paired_files=(*clip.paired_files, (name, path)))


def _same_for_all(path: Path, clip: Clip) -> Path:
    return path


def _in_column(column: str, root: Path, other_root: Path, clip: Clip) -> Path:
    """Return the file that a clip's cell names, under `root` or else under `other_root`."""
    listed = str(clip.columns.get(column) or "").strip()
    if not listed:
        raise _NotPaired(f"is not named: its entry in {column} is empty")
    path = locate(root, listed)
    other_path = locate(other_root, listed)
    return other_path if other_path.exists() and not path.exists() else path


def _folder_finder(folder: Path, clips: Sequence[Clip], is_tensor: bool, is_beside: bool) -> _Finder:
    """Make a function that pairs `videos/a.mp4` with `videos/a.*` in `folder`, or `a.*` if all clips are in `videos/`.

    `a-masklabel.*` comes before those, and is the only picture that fits if the folder `is_beside` the clips. Only the
    subfolders that clips name are listed, so links cannot lead the search in circles.
    """
    clip_folders = [clip.name.split("/")[:-1] for clip in clips if not clip.fault]
    shared_depth = len(os.path.commonprefix(clip_folders))
    if is_tensor:
        endings = [""]
    elif is_beside:
        endings = [MASK_ENDING]
    else:
        endings = [MASK_ENDING, ""]

    @cache
    def files_in(*subfolders: str) -> dict[str, list[Path]]:
        return _files_by_stem(locate(folder, "/".join(subfolders)), is_tensor)

    def find(clip: Clip) -> Path:
        *subfolders, stem = os.path.splitext(clip.name)[0].split("/")
        for skipped in range(shared_depth + 1):
            for ending in endings:
                matches = files_in(*subfolders[skipped:]).get(stem + ending, [])
                if len(matches) > 1:
                    raise UserError(f"could be {matches[0]} or {matches[1].name}: remove one")
                if matches:
                    return matches[0]
        name = "/".join([*subfolders[shared_depth:], stem + endings[-1]])
        raise _NotPaired(f"is missing: there is no {name}.* in {folder}")

    return find


def _files_by_stem(folder: Path, is_tensor: bool) -> dict[str, list[Path]]:
    """Group a folder's tensor files, or else its videos and pictures, by their names without the extension."""
    if not folder.is_dir():
        return {}
    files = defaultdict(list)
    for path in sorted(folder.iterdir()):
        suffix = path.suffix.lower()
        fits = (suffix in TENSOR_SUFFIXES) == is_tensor and suffix not in (".txt", ".json")
        if fits and not is_system_file(path.name) and not path.is_dir():
            files[normalize_accents(path.stem)].append(path)
    return files
