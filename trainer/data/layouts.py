"""Find a dataset's clips and their captions, in list files, a table or text files beside them."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError, first_few, user_input, without_keys
from ..files.run_files import CONFIG, METRICS, SAMPLE_NAME, run_outputs
from ..files.text import column_name, normalize_accents, read_lines, read_table, read_text
from ..files.video import STILL_SUFFIXES, VIDEO_SUFFIXES, scan_video
from .clips import Clip, is_system_file, locate, unquote
from .columns import (
    CAPTION_COLUMNS,
    OPTION_COLUMNS,
    VIDEO_COLUMNS,
    cell_text,
    check_range_columns,
    find_columns,
    row_options,
    tidy_caption,
    with_trigger_word,
)

LAYOUTS = ("lists", "table", "beside")
MAX_CAPTION_CHARACTERS = 20_000
NO_CAPTION = "has no caption: give it one (a .txt beside it with exactly its name), or pass --id_token"
_VIDEO_LISTS = ("videos.txt", "video.txt")
_CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
_NEVER_MEDIA = (
    ".txt",
    ".caption",
    ".json",
    ".jsonl",
    ".csv",
    ".md",
    ".npy",
    ".npz",
    ".pt",
    ".safetensors",
    ".thm",
    ".lrv",
)
_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.json")


def find_clips(
    root: Path,
    *,
    dataset_file: Path | None = None,
    video_column: str | None = None,
    caption_column: str | None = None,
    id_token: str | None = None,
    layout: str | None = None,
    listing_root: Path | None = None,
    more_lists: Sequence[Path] = (),
    not_clips: Sequence[Path] = (),
    encoding: str | None = None,
    variants: bool = False,
    usual_caption: str | None = None,
    needs_files: bool = True,
    tries_all: bool = False,
    update: Callable[[Clip], Clip] | None = None,
) -> list[Clip]:
    """List the clips under `root`, sorted by name so that every layout trains alike.

    List files and tables are looked for in `listing_root` (by default `root`); the paths in them start at `root`.
    `more_lists` are read line for line with the list of clips, as columns. The folders in `not_clips` are passed over.
    `encoding` is for text files that are not Unicode. With `variants`, each line of a caption is a caption.
    A clip without one gets `usual_caption`. Unless it `needs_files`, a table's row may name no file.
    Files of unusual types are tried if they would have a caption, or if it `tries_all`.
    `update` may change each clip before it gets its final caption.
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

    columns = (video_column, caption_column)
    readers: dict[str, Callable[[], list[Clip]]] = {}
    if layout == "lists" or (not layout and _present(listings, _VIDEO_LISTS)):
        readers["--dataset_layout lists"] = partial(_from_lists, root, listings, *columns, more_lists, encoding)
    if layout in (None, "table"):
        for table in [dataset_file] if dataset_file else _present(listings, _TABLES):
            read = partial(_from_table, root, table, *columns, encoding, variants, needs_files)
            readers[f"--dataset_file {table.name}"] = read
    if layout in (None, "beside"):
        tries_all = tries_all or bool(id_token or usual_caption)
        beside = _beside(root, not_clips, encoding, is_only_layout=not readers, tries_all=tries_all)
        if not (beside or readers):
            beside = _beside(root, not_clips, encoding, is_only_layout=True, tries_all=tries_all, takes_samples=True)
        if readers:  # a file without a caption may be a paired file that the table or a list names
            beside = [clip for clip in beside if clip.caption]
        if beside or not readers:
            readers["--dataset_layout beside"] = lambda: beside
    if not readers:
        raise UserError(f"{listings} has no {' or '.join(_TABLES)} to take columns from: name it with --dataset_file")
    clips = _agreed_clips(root, readers)
    if update:
        clips = sorted(map(update, clips), key=_order)
    clips = [replace(clip, caption=clip.caption or tidy_caption(usual_caption or "")) for clip in clips]
    return [_with_final_caption(clip, id_token, variants) for clip in clips]


def _agreed_clips(root: Path, readers: Mapping[str, Callable[[], list[Clip]]]) -> list[Clip]:
    """Read every layout in the folder, and raise if they disagree. Each reader is keyed by the flag that chooses it."""
    choice = f"{root} fits more than one layout. Choose one: {' or '.join(readers)}"
    try:
        found = [sorted(read(), key=_order) for read in readers.values()]
    except UserError as error:
        raise UserError(f"{choice}. One of them fails: {error}" if len(readers) > 1 else str(error)) from error
    # A table of ranges, as prepare.py writes, was made from the other layouts, which cannot say as much.
    first, *others = [clips for clips in found if any("start_seconds" in c.columns for c in clips)] or found
    for other in others:
        if list(map(_name_and_caption, other)) != list(map(_name_and_caption, first)):
            raise UserError(f"{choice} (they give different clips or captions)")
        first = [
            replace(_with_row(clip, {**twin.columns, **clip.columns}), listed_in=clip.listed_in + twin.listed_in)
            for clip, twin in zip(first, other)
        ]
    if not first:
        there = first_few(sorted(name for name in os.listdir(root) if not is_system_file(name)), 5) or "nothing"
        raise UserError(f"found no clips in {root}, which holds {there}: it needs videos with captions (docs/data.md)")
    return first


def _from_lists(
    root: Path,
    listings: Path,
    video_list: str | None,
    caption_list: str | None,
    more_lists: Sequence[Path],
    encoding: str | None,
) -> list[Clip]:
    """Read videos.txt and the list files that go with it line for line."""

    def choose(given: str | None, usual: Sequence[str], flag: str) -> Path | None:
        found = [listings / given] if given else _present(listings, usual)
        if len(found) > 1:
            raise UserError(f"{listings} has both {found[0].name} and {found[1].name}: choose with {flag}")
        return found[0] if found else None

    videos = choose(video_list, _VIDEO_LISTS, "--video_column") or listings / _VIDEO_LISTS[0]
    captions = choose(caption_list, _CAPTION_LISTS, "--caption_column")
    images = next((path for path in _present(listings, ["images.txt"]) if path != videos), None)
    columns = {path: read_lines(path, encoding) for path in (videos, captions, images, *more_lists) if path}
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
        if listed and not is_title and not is_system_file(listed):
            clip = replace(_listed_clip(root, listed, caption), columns={str(p): columns[p][i] for p in more_lists})
            clip = replace(clip, image=locate(root, image) if image else None)
            clips.append(replace(clip, listed_in=tuple(columns), line=i + 1))
    return clips


def _from_table(
    root: Path,
    path: Path,
    video_column: str | None,
    caption_column: str | None,
    encoding: str | None,
    variants: bool,
    needs_files: bool,
) -> list[Clip]:
    """Read a CSV or JSON table."""
    titles = [column_name(video_column)] if video_column else list(VIDEO_COLUMNS)
    captions = [column_name(caption_column)] if caption_column else list(CAPTION_COLUMNS)
    rows = read_table(path, titles if needs_files else titles + captions, encoding)
    columns = list(dict.fromkeys(name for _, row in rows for name in row if name))

    records = [row for _, row in rows]
    has_other_columns = len(set(columns) - set(OPTION_COLUMNS)) > 1  # one of which must then be the captions
    with user_input(f"{path} "):
        check_range_columns(records)
        files = []
        if needs_files or set(titles) & set(columns):
            files = find_columns(records, video_column, VIDEO_COLUMNS, "--video_column", is_needed=True)
        captions = find_columns(records, caption_column, CAPTION_COLUMNS, "--caption_column", has_other_columns)
    clips = []
    for line, row in rows:
        with user_input(f"{path}, line {line}: "):
            listed = cell_text(row, files)
            caption = cell_text(row, captions, joins_lists=variants)
        if listed.startswith('"'):  # every cell is in a second pair of quotes, as diffusers' example shows
            caption = unquote(caption)
        if not (listed or needs_files):
            listed = f"line-{line:04}"  # a file that is not there
        if not listed:
            clips.append(Clip(f"{path.name}, line {line}", path, caption, fault="names no file"))
        elif not is_system_file(listed):
            cells = {name: row.get(name) for name in columns}
            clips.append(replace(_with_row(_listed_clip(root, listed, caption), cells), listed_in=(path,), line=line))
    return clips


def _beside(
    root: Path,
    not_clips: Sequence[Path],
    encoding: str | None,
    is_only_layout: bool,
    tries_all: bool,
    takes_samples: bool = False,
) -> list[Clip]:
    """Find clips with a text file of the same name.

    Files of unusual types are tried only if this is the only layout. Our own videos in a subfolder samples/ are passed
    over, unless it `takes_samples`.
    """
    clips, seen = [], {os.path.realpath(folder) for folder in not_clips} - {os.path.realpath(root)}
    for folder, children, files in os.walk(root, followlinks=True):
        is_run = CONFIG in files and METRICS in files and Path(folder) != root  # its samples are not data
        if is_run or os.path.realpath(folder) in seen:
            children.clear()
            continue
        seen.add(os.path.realpath(folder))
        outputs = run_outputs(folder, [*children, *files])
        if takes_samples or Path(folder) == root:
            outputs = {name for name in outputs if not SAMPLE_NAME.fullmatch(name)}
        children[:] = sorted(child for child in children if not is_system_file(child) and child not in outputs)
        files = [name for name in files if not is_system_file(name) and name not in outputs]
        texts: dict[str, str] = {}
        for ending in (".caption", ".txt") if is_only_layout else (".txt",):  # the later one wins
            texts |= {normalize_accents(name[: -len(ending)]): name for name in files if name.lower().endswith(ending)}
        usual = {name for name in files if os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES | STILL_SUFFIXES}
        taken = {os.path.splitext(name)[0] for name in usual}
        for name in files:
            stem, path = os.path.splitext(name)[0], Path(folder, name)
            text = texts.get(normalize_accents(name)) or texts.get(normalize_accents(stem))
            may_be_clip = is_only_layout and (text or tries_all) and stem not in taken
            if name in usual or (may_be_clip and _opens(path)):
                clips.append(_captioned(root, path, Path(folder, text) if text else None, encoding))
    return clips


def _with_row(clip: Clip, row: Mapping[str, Any]) -> Clip:
    try:
        return replace(clip, columns=row, **row_options(row))
    except UserError as error:
        return replace(clip, columns=row, fault=clip.fault or str(error))


def _order(clip: Clip) -> tuple[str, str, float]:
    return *_name_and_caption(clip), clip.start or 0


def _name_and_caption(clip: Clip) -> tuple[str, str]:
    return clip.name, clip.caption.replace("\n", " ")


def _with_final_caption(clip: Clip, id_token: str | None, variants: bool) -> Clip:
    """Put the token before the caption, split it into variants, and check its length."""
    lines = clip.caption.split("\n") if variants else [_name_and_caption(clip)[1]]
    captions = [with_trigger_word(line, id_token) for line in lines]
    caption, fault = max(captions, key=len), None
    if not caption:
        fault = _no_caption(clip)
    elif len(caption) > MAX_CAPTION_CHARACTERS:
        fault = f"its caption has {len(caption):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}"
    several = tuple(captions) if len(captions) > 1 else ()
    return replace(clip, caption=captions[0][:MAX_CAPTION_CHARACTERS], variants=several, fault=clip.fault or fault)


def _no_caption(clip: Clip) -> str:
    """Say where its caption goes. A text file beside a clip counts only where no table or list names it."""
    if clip.line is None:
        return NO_CAPTION
    listing = clip.listed_in[0].name
    where = f"the prompts beside {listing}" if listing.lower().endswith(".txt") else f"the caption column of {listing}"
    return f"has no caption: write one on line {clip.line} of {where}, or pass --id_token"


def _opens(path: Path) -> bool:
    if path.suffix.lower() in _NEVER_MEDIA:
        return False
    try:
        return bool(scan_video(path, seconds=0))
    except (UserError, OSError):
        return False


def _captioned(root: Path, path: Path, text: Path | None, encoding: str | None) -> Clip:
    clip = Clip(normalize_accents(path.relative_to(root).as_posix()), path, "", listed_in=(text,) if text else ())
    try:
        return replace(clip, caption=tidy_caption(read_text(text, 2**20, encoding))) if text else clip
    except (UserError, PermissionError) as error:
        return replace(clip, fault=str(error))


def _listed_clip(root: Path, listed: str, caption: str) -> Clip:
    if "://" in listed:
        return Clip(
            without_keys(listed), root, tidy_caption(caption), fault="is a URL: download it and list the local file"
        )
    path = locate(root, listed)
    name = path.relative_to(root) if path.is_relative_to(root) else path
    return Clip(normalize_accents(name.as_posix()), path, tidy_caption(caption))


def _present(folder: Path, names: Collection[str]) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if name.lower() in names]
