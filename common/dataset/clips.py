"""From a dataset's layout to its clips: which file has which caption. No video is opened here."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..formats.textfiles import column_name, read_lines, read_table, read_text
from ..formats.video import STILL_SUFFIXES, VIDEO_SUFFIXES
from ..system.errors import UserError

LAYOUTS = ("lists", "table", "beside")
VIDEO_COLUMNS = ("file_name", "video", "video_path", "image_path", "file_path", "filename")
CAPTION_COLUMNS = ("text", "caption", "prompt")
MAX_CAPTION_CHARACTERS = 20_000
_VIDEO_LISTS = ("videos.txt", "video.txt")
_CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.json")


@dataclass(frozen=True, slots=True)
class Clip:
    name: str  # for messages: relative to the dataset, with forward slashes
    path: Path
    caption: str
    image: Path | None = None  # an I2V condition to use in place of the first frame
    fault: str | None = None  # why it cannot be used
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)  # its row of the table
    partners: tuple[tuple[str, Path], ...] = ()  # the files that a script pairs with it, by the extra's name


def find_clips(
    root: Path,
    dataset_file: Path | None = None,
    video_column: str | None = None,
    caption_column: str | None = None,
    id_token: str | None = None,
    layout: str | None = None,
    listing_root: Path | None = None,
    more_lists: Sequence[Path] = (),
    not_clips: Sequence[Path] = (),
) -> list[Clip]:
    """The clips under `root`, sorted by name so that every layout trains alike.

    List files and tables are looked for in `listing_root` (by default `root`); the paths in them start at `root`.
    `more_lists` are read line for line with the list of clips, as columns. The folders in `not_clips` are passed over.
    """
    listings = listing_root or root
    if not root.is_dir():
        raise UserError(f"there is no data folder {root}")
    named = [column for column in (video_column, caption_column) if column]
    if dataset_file:
        layout = "table"
    elif named and not layout:
        is_list = any(name.lower().endswith(".txt") or (listings / name).is_file() for name in named)
        layout = "lists" if is_list else "table"

    readers: dict[str, Callable[[], list[Clip]]] = {}
    if layout == "lists" or (not layout and _present(listings, _VIDEO_LISTS)):
        readers["--dataset_layout lists"] = lambda: _from_lists(
            root, listings, video_column, caption_column, more_lists
        )
    for table in [dataset_file] if dataset_file else _present(listings, _TABLES) if layout in (None, "table") else []:
        readers[f"--dataset_file {table.name}"] = lambda t=table: _from_table(root, t, video_column, caption_column)  # type: ignore[misc]
    if layout in (None, "beside"):
        beside = _beside(root, not_clips)
        if not readers or any(clip.caption for clip in beside):
            readers["--dataset_layout beside"] = lambda: beside
    if not readers:
        raise UserError(f"{listings} has no {' or '.join(_TABLES)} to take columns from: name it with --dataset_file")

    choice = f"{root} fits more than one layout. Choose one: {' or '.join(readers)}"
    try:
        first, *others = (sorted(read(), key=lambda clip: (clip.name, clip.caption)) for read in readers.values())
    except UserError as error:
        raise UserError(f"{choice}. One of them fails: {error}" if len(readers) > 1 else str(error)) from error
    if any([(c.name, c.caption) for c in other] != [(c.name, c.caption) for c in first] for other in others):
        raise UserError(f"{choice} (they give different clips or captions)")
    if not first:
        raise UserError(f"found no clips in {root}: it needs video files with captions, as docs/data.md shows")
    return [_with_final_caption(clip, id_token) for clip in first]


def _with_final_caption(clip: Clip, id_token: str | None) -> Clip:
    caption, fault = f"{id_token or ''} {clip.caption}".strip(), None
    if not caption:
        fault = "has no caption: give it one, or pass --id_token"
    elif len(caption) > MAX_CAPTION_CHARACTERS:
        fault = f"its caption has {len(caption):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}"
    return replace(clip, caption=caption[:MAX_CAPTION_CHARACTERS], fault=clip.fault or fault)


def _from_lists(
    root: Path, listings: Path, video_list: str | None, caption_list: str | None, more_lists: Sequence[Path]
) -> list[Clip]:
    def choose(given: str | None, usual: Sequence[str], flag: str) -> Path | None:
        found = [listings / given] if given else _present(listings, usual)
        if len(found) > 1:
            raise UserError(f"{listings} has both {found[0].name} and {found[1].name}: choose with {flag}")
        return found[0] if found else None

    videos = choose(video_list, _VIDEO_LISTS, "--video_column") or listings / _VIDEO_LISTS[0]
    captions = choose(caption_list, _CAPTION_LISTS, "--caption_column")
    images = next((path for path in _present(listings, ["images.txt"]) if path != videos), None)
    columns = {path: read_lines(path) for path in (videos, captions, images, *more_lists) if path}
    count = len(columns[videos])
    for path, lines in columns.items():
        if len(lines) != count:
            longer, line = path if len(lines) > count else videos, min(count, len(lines)) + 1
            raise UserError(
                f"{videos} has {count} lines but {path.name} has {len(lines)}: line {line} of {longer.name} "
                f"({columns[longer][line - 1][:60]!r}) has no partner. Each clip needs exactly one line in each file"
            )
    clips = []
    for i, listed in enumerate(columns[videos]):
        caption, image = (columns[path][i] if path else "" for path in (captions, images))
        if not listed and caption:
            raise UserError(f"{videos}, line {i + 1} is blank, but that line has a caption: the files are out of step")
        is_title = i == 0 and column_name(listed).removesuffix("s") in VIDEO_COLUMNS
        if listed and not is_title and not is_litter(listed):
            clip = replace(_listed_clip(root, listed, caption), columns={str(p): columns[p][i] for p in more_lists})
            clips.append(replace(clip, image=locate(root, image)) if image else clip)
    return clips


def _from_table(root: Path, path: Path, video_column: str | None, caption_column: str | None) -> list[Clip]:
    rows = read_table(path, [column_name(video_column)] if video_column else VIDEO_COLUMNS)
    columns = list(dict.fromkeys(name for _, row in rows for name in row if name))

    def choose(given: str | None, usual: Sequence[str], flag: str) -> list[str]:
        found = [name for name in ([column_name(given)] if given else usual) if name in columns]
        # Columns that are never filled in the same row, such as one for stills and one for clips, do not compete.
        if any(len({str(row[name]) for name in found if row.get(name)}) > 1 for _, row in rows):
            raise UserError(f"{path} has the columns {' and '.join(found)}, which both fit: choose with {flag}")
        if rows and not found and (given or usual is VIDEO_COLUMNS or len(columns) > 1):
            wanted = given or " or ".join(usual)
            raise UserError(f"{path} has no column {wanted}, only {', '.join(columns)}: name one with {flag}")
        return found

    def cell(line: int, row: dict[str, object], names: list[str]) -> str:
        value = next((row[name] for name in names if row.get(name) not in (None, "")), "")
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, str | int | float):
            raise UserError(f"{path}, line {line}: {names[0]} should be one piece of text, not {str(value)[:60]}")
        return str(value).strip()

    files = choose(video_column, VIDEO_COLUMNS, "--video_column")
    captions = choose(caption_column, CAPTION_COLUMNS, "--caption_column")
    clips = []
    for line, row in rows:
        listed, caption = cell(line, row, files), cell(line, row, captions)
        if listed.startswith('"'):  # every cell is in a second pair of quotes, as diffusers' example shows
            caption = _unquote(caption)
        if not listed:
            clips.append(Clip(f"{path.name}, line {line}", path, caption, fault="names no file"))
        elif not is_litter(listed):
            cells = {name: row.get(name) for name in columns}
            clips.append(replace(_listed_clip(root, listed, caption), columns=cells))
    return clips


def _beside(root: Path, not_clips: Sequence[Path]) -> list[Clip]:
    clips, seen = [], {os.path.realpath(folder) for folder in not_clips}
    for folder, children, files in os.walk(root, followlinks=True):
        is_run = "config.yaml" in files and "metrics.csv" in files  # its samples are not data
        if is_run or os.path.realpath(folder) in seen:
            children.clear()
            continue
        seen.add(os.path.realpath(folder))
        children[:] = sorted(child for child in children if not is_litter(child))
        texts = {normal(name[:-4]): name for name in files if name.lower().endswith(".txt")}
        for name in files:
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in VIDEO_SUFFIXES | STILL_SUFFIXES and not is_litter(name):
                path, text = Path(folder, name), texts.get(normal(name)) or texts.get(normal(stem))
                try:
                    caption, fault = read_text(Path(folder, text), 2**20) if text else "", None
                except (UserError, PermissionError) as error:
                    caption, fault = "", str(error)
                clips.append(Clip(normal(path.relative_to(root).as_posix()), path, _tidy(caption), fault=fault))
    return clips


def _listed_clip(root: Path, listed: str, caption: str) -> Clip:
    if "://" in listed:
        return Clip(listed, root, _tidy(caption), fault="is a URL: download it and list the local file")
    path = locate(root, listed)
    name = path.relative_to(root) if path.is_relative_to(root) else path
    return Clip(normal(name.as_posix()), path, _tidy(caption))


def locate(root: Path, listed: str) -> Path:
    """macOS and Windows spell the same name with other accents' forms, other slashes and other extensions' case."""
    if os.path.exists(root / listed):
        return root / listed
    plain = _unquote(listed).replace("\\", "/")
    stem, suffix = os.path.splitext(plain)
    spellings = (
        root / unicodedata.normalize(form, stem + ending)
        for form in ("NFC", "NFD")
        for ending in (suffix, suffix.lower(), suffix.upper())
    )
    return next((path for path in spellings if os.path.exists(path)), root / plain)


def _present(folder: Path, names: Collection[str]) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if name.lower() in names]


def is_litter(path: str) -> bool:
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _tidy(caption: str) -> str:
    caption = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\0", "", caption)  # a captioner's terminal output, sent to a file
    return normal(" ".join(caption.split())).encode("utf-8", "replace").decode()  # JSON can hold half a character
