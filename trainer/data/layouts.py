"""Find a dataset's clips and their captions, in list files, a table or text files beside them."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError, first_few, plural, user_input, without_secrets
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
    column_names,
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
_Reader = Callable[[], list[Clip]]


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
    default_caption: str | None = None,
    needs_files: bool = True,
    tries_all: bool = False,
    update: Callable[[Clip], Clip] | None = None,
) -> list[Clip]:
    """List the clips under `root`, sorted by name so that every layout trains alike.

    If nothing names a layout, every layout in the folder is read, and all must agree. A table with ranges
    overrules the others, since prepare.py has made it from them.

    listing_root: where list files and tables are looked for, by default `root`. The paths in them start at `root`.
    more_lists: files that are read line for line with the list of clips, as columns.
    not_clips: folders to pass over.
    encoding: of the text files that are not Unicode.
    variants: whether each line of a caption is a caption of its own.
    default_caption: the caption for a clip that has none.
    needs_files: whether each row of a table must name a file.
    tries_all: whether to try every file of an unusual type, and not only those that would have a caption.
    update: may change each clip before it gets its final caption.
    """
    listings = listing_root or root
    if not root.is_dir():
        raise UserError(f"there is no data folder {root}")
    if dataset_file:
        layout = "table"
    elif not layout:
        layout = _layout_of_columns(listings, video_column, caption_column)

    # One reader for each layout that may apply, under the flag that would choose it.
    readers: dict[str, _Reader] = {}
    if layout == "lists" or (not layout and _files_named(listings, _VIDEO_LISTS)):
        readers["--dataset_layout lists"] = partial(
            _from_lists, root, listings, video_column, caption_column, more_lists, encoding
        )
    if layout in (None, "table"):
        tables = [dataset_file] if dataset_file else _files_named(listings, _TABLES)
        for table in tables:
            readers[f"--dataset_file {table.name}"] = partial(
                _from_table, root, table, video_column, caption_column, encoding, variants, needs_files
            )
    if layout in (None, "beside"):
        is_only_layout = not readers
        all_get_captions = bool(id_token or default_caption)
        beside = _from_beside(root, not_clips, encoding, is_only_layout, tries_all or all_get_captions)
        if beside or is_only_layout:
            readers["--dataset_layout beside"] = lambda: beside
    if not readers:
        raise UserError(f"{listings} has no {' or '.join(_TABLES)} to take columns from: name it with --dataset_file")

    clips = _agreed_clips(root, readers)
    if update:
        clips = sorted(map(update, clips), key=_sort_key)
    default_caption = tidy_caption(default_caption or "")
    clips = [replace(clip, caption=clip.caption or default_caption) for clip in clips]
    return [_with_final_caption(clip, id_token, variants) for clip in clips]


def _layout_of_columns(listings: Path, video_column: str | None, caption_column: str | None) -> str | None:
    """Tell the layout from --video_column and --caption_column, which name list files or a table's columns."""
    names = [name for name in (video_column, caption_column) if name]
    if not names:
        return None
    names_a_list = any(name.lower().endswith(".txt") or (listings / name).is_file() for name in names)
    return "lists" if names_a_list else "table"


def _files_named(folder: Path, names: Collection[str]) -> list[Path]:
    """List a folder's files that have one of these names, in upper or lower case."""
    return [folder / name for name in sorted(os.listdir(folder)) if name.lower() in names]


def _agreed_clips(root: Path, readers: Mapping[str, _Reader]) -> list[Clip]:
    """Read every layout and merge their clips, or raise if the layouts disagree."""
    ambiguous = f"{root} fits more than one layout. Choose one: {' or '.join(readers)}"
    try:
        layouts = [sorted(read(), key=_sort_key) for read in readers.values()]
    except UserError as error:
        message = f"{ambiguous}. One of them fails: {error}" if len(readers) > 1 else str(error)
        raise UserError(message) from error

    # A table of ranges, as prepare.py writes, was made from the other layouts, which cannot say as much.
    with_ranges = [clips for clips in layouts if _has_ranges(clips)]
    clips, *other_layouts = with_ranges or layouts
    for others in other_layouts:
        if list(map(_name_and_caption, others)) != list(map(_name_and_caption, clips)):
            raise UserError(f"{ambiguous} (they give different clips or captions)")
        clips = [_merged(clip, other) for clip, other in zip(clips, others)]

    if not clips:
        names = sorted(name for name in os.listdir(root) if not is_system_file(name))
        there = first_few(names, 5) or "nothing"
        raise UserError(f"found no clips in {root}, which holds {there}: it needs videos with captions (docs/data.md)")
    return clips


def _has_ranges(clips: Sequence[Clip]) -> bool:
    return any("start_seconds" in clip.columns for clip in clips)


def _merged(clip: Clip, other: Clip) -> Clip:
    """Join what two layouts say of one clip. Where both have a column, the first layout's cell counts."""
    clip = _with_row(clip, {**other.columns, **clip.columns})
    return replace(clip, listed_in=clip.listed_in + other.listed_in)


def _sort_key(clip: Clip) -> tuple[str, str, float]:
    name, caption = _name_and_caption(clip)
    return name, caption, clip.start or 0


def _name_and_caption(clip: Clip) -> tuple[str, str]:
    return clip.name, clip.caption.replace("\n", " ")


def _with_final_caption(clip: Clip, id_token: str | None, variants: bool) -> Clip:
    """Split a clip's caption into variants, put the trigger word before each, and check their lengths."""
    lines = clip.caption.split("\n") if variants else [clip.caption.replace("\n", " ")]
    captions = [with_trigger_word(line, id_token) for line in lines]
    longest = max(map(len, captions))
    fault = None
    if not longest:
        fault = _no_caption_fault(clip)
    elif longest > MAX_CAPTION_CHARACTERS:
        fault = f"its caption has {longest:,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}"
    return replace(
        clip,
        caption=captions[0][:MAX_CAPTION_CHARACTERS],
        variants=tuple(captions) if len(captions) > 1 else (),
        fault=clip.fault or fault,
    )


def _no_caption_fault(clip: Clip) -> str:
    """Say where a missing caption goes. A text file beside a clip counts only if no table or list names the clip."""
    if clip.line is None:
        return NO_CAPTION
    listing = clip.listed_in[0].name
    is_list = listing.lower().endswith(".txt")
    where = f"the prompts beside {listing}" if is_list else f"the caption column of {listing}"
    return f"has no caption: write one on line {clip.line} of {where}, or pass --id_token"


# The layout "lists": videos.txt, and files that go with it line for line.


def _from_lists(
    root: Path,
    listings: Path,
    video_list: str | None,
    caption_list: str | None,
    more_lists: Sequence[Path],
    encoding: str | None,
) -> list[Clip]:
    """Read videos.txt and the list files that go with it line for line."""
    videos = _choose_list(listings, video_list, _VIDEO_LISTS, "--video_column")
    videos = videos or listings / _VIDEO_LISTS[0]
    captions = _choose_list(listings, caption_list, _CAPTION_LISTS, "--caption_column")
    image_lists = [path for path in _files_named(listings, ["images.txt"]) if path != videos]
    images = image_lists[0] if image_lists else None

    lists = [path for path in (videos, captions, images, *more_lists) if path]
    lines = {path: read_lines(path, encoding) for path in lists}
    _check_line_counts(lines, videos)

    clips = []
    for i, listed in enumerate(lines[videos]):
        caption = lines[captions][i] if captions else ""
        image = lines[images][i] if images else ""
        if not listed and caption:
            raise UserError(f"{videos}, line {i + 1} is blank, but that line has a caption: the files are out of step")
        is_title = i == 0 and column_name(listed).removesuffix("s") in VIDEO_COLUMNS
        if not listed or is_title or is_system_file(listed):
            continue
        clip = replace(
            _listed_clip(root, listed, caption),
            columns={str(path): lines[path][i] for path in more_lists},
            image=locate(root, image) if image else None,
            listed_in=tuple(lines),
            line=i + 1,
        )
        clips.append(clip)
    return clips


def _choose_list(listings: Path, name: str | None, default_names: Sequence[str], flag: str) -> Path | None:
    """Return the list file that `flag` names, or else the one that has a default name, if there is one."""
    if name:
        return listings / name
    paths = _files_named(listings, default_names)
    if len(paths) > 1:
        raise UserError(f"{listings} has both {paths[0].name} and {paths[1].name}: choose with {flag}")
    return paths[0] if paths else None


def _check_line_counts(lines: Mapping[Path, Sequence[str]], videos: Path) -> None:
    """Raise unless every list has as many lines as the list of videos."""
    video_count = len(lines[videos])
    for path in lines:
        count = len(lines[path])
        if count == video_count:
            continue
        longer = path if count > video_count else videos
        line = min(count, video_count) + 1
        raise UserError(
            f"{videos} has {plural(video_count, 'line')} but {path.name} has {count}: line {line} of {longer.name} "
            f"({lines[longer][line - 1][:60]!r}) has no partner. Each clip needs exactly one line in each file"
        )


def _listed_clip(root: Path, listed: str, caption: str) -> Clip:
    """Make the clip that a line of a list or a row of a table names."""
    caption = tidy_caption(caption)
    if "://" in listed:
        fault = "is a URL: download it and list the local file"
        return Clip(without_secrets(listed), root, caption, fault=fault)
    path = locate(root, listed)
    name = path.relative_to(root) if path.is_relative_to(root) else path
    return Clip(normalize_accents(name.as_posix()), path, caption)


# The layout "table": a row for each clip.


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
    file_titles = [column_name(video_column)] if video_column else list(VIDEO_COLUMNS)
    caption_titles = [column_name(caption_column)] if caption_column else list(CAPTION_COLUMNS)
    header_titles = file_titles if needs_files else file_titles + caption_titles
    numbered_rows = read_table(path, header_titles, encoding)
    rows = [row for _, row in numbered_rows]
    columns = column_names(rows)

    # One column names the files. If there is another that is not an option, the table is meant to have captions.
    needs_captions = len(set(columns) - set(OPTION_COLUMNS)) > 1
    with user_input(f"{path} "):
        check_range_columns(rows)
        file_columns = []
        if needs_files or set(file_titles) & set(columns):
            file_columns = find_columns(rows, video_column, VIDEO_COLUMNS, "--video_column", is_needed=True)
        caption_columns = find_columns(
            rows, caption_column, CAPTION_COLUMNS, "--caption_column", is_needed=needs_captions
        )

    clips = []
    for line, row in numbered_rows:
        with user_input(f"{path}, line {line}: "):
            listed = cell_text(row, file_columns)
            caption = cell_text(row, caption_columns, joins_lists=variants)
        if listed.startswith('"'):  # every cell is in a second pair of quotes, as diffusers' example shows
            caption = unquote(caption)
        if not listed and not needs_files:
            listed = f"line-{line:04}"  # a file that is not there
        if not listed:
            clips.append(Clip(f"{path.name}, line {line}", path, caption, fault="names no file"))
        elif not is_system_file(listed):
            cells = {name: row.get(name) for name in columns}
            clip = _with_row(_listed_clip(root, listed, caption), cells)
            clips.append(replace(clip, listed_in=(path,), line=line))
    return clips


def _with_row(clip: Clip, row: Mapping[str, Any]) -> Clip:
    """Give a clip its row and the options in the row, or a fault if an option cannot be read."""
    try:
        return replace(clip, columns=row, **row_options(row))
    except UserError as error:
        return replace(clip, columns=row, fault=clip.fault or str(error))


# The layout "beside": a text file beside each clip.


def _from_beside(
    root: Path, not_clips: Sequence[Path], encoding: str | None, is_only_layout: bool, tries_all: bool
) -> list[Clip]:
    """Find the clips under `root`, each with the caption in the text file of the same name."""

    def search(takes_samples: bool) -> list[Clip]:
        clips = []
        for folder, files in _data_folders(root, not_clips, takes_samples):
            for path, caption_file in _clip_files(folder, files, is_only_layout, tries_all):
                clips.append(_captioned_clip(root, path, caption_file, encoding))
        return clips

    clips = search(takes_samples=False)
    if not is_only_layout:
        # A file without a caption may be a paired file that the table or a list names.
        return [clip for clip in clips if clip.caption]
    return clips or search(takes_samples=True)


def _data_folders(root: Path, not_clips: Sequence[Path], takes_samples: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder that may hold clips, with its files' names. Links are followed, to each folder once.

    What a run has written is passed over. With `takes_samples`, videos that sample.py has made in a subfolder are data.
    """
    visited = {os.path.realpath(folder) for folder in not_clips} - {os.path.realpath(root)}
    for folder, children, files in os.walk(root, followlinks=True):
        is_root = Path(folder) == root
        is_run = CONFIG in files and METRICS in files and not is_root  # its samples are not data
        if is_run or os.path.realpath(folder) in visited:
            children.clear()
            continue
        visited.add(os.path.realpath(folder))

        outputs = run_outputs(folder, [*children, *files])
        if takes_samples or is_root:
            outputs = {name for name in outputs if not SAMPLE_NAME.fullmatch(name)}
        children[:] = sorted(name for name in children if not is_system_file(name) and name not in outputs)
        yield folder, [name for name in files if not is_system_file(name) and name not in outputs]


def _clip_files(
    folder: str, files: Sequence[str], is_only_layout: bool, tries_all: bool
) -> Iterator[tuple[Path, Path | None]]:
    """Yield each of a folder's clips, with its caption file if it has one.

    Files of unusual types are tried only if this is the only layout.
    """
    endings = (".caption", ".txt") if is_only_layout else (".txt",)  # the later one wins
    caption_files = {}
    for ending in endings:
        for name in files:
            if name.lower().endswith(ending):
                caption_files[normalize_accents(name[: -len(ending)])] = Path(folder, name)

    media_suffixes = VIDEO_SUFFIXES | STILL_SUFFIXES
    media = {name for name in files if os.path.splitext(name)[1].lower() in media_suffixes}
    media_stems = {os.path.splitext(name)[0] for name in media}
    for name in files:
        path = Path(folder, name)
        stem = os.path.splitext(name)[0]
        # The caption of a.mp4 is in a.mp4.txt or in a.txt.
        caption_file = caption_files.get(normalize_accents(name)) or caption_files.get(normalize_accents(stem))
        is_worth_trying = is_only_layout and (caption_file or tries_all) and stem not in media_stems
        if name in media or (is_worth_trying and _opens_as_video(path)):
            yield path, caption_file


def _opens_as_video(path: Path) -> bool:
    if path.suffix.lower() in _NEVER_MEDIA:
        return False
    try:
        return bool(scan_video(path, seconds=0))
    except (UserError, OSError):
        return False


def _captioned_clip(root: Path, path: Path, caption_file: Path | None, encoding: str | None) -> Clip:
    """Make a clip with the caption in its file, or with a fault if the caption cannot be read."""
    name = normalize_accents(path.relative_to(root).as_posix())
    if not caption_file:
        return Clip(name, path, caption="")
    try:
        caption = tidy_caption(read_text(caption_file, 2**20, encoding))
    except (UserError, PermissionError) as error:
        return Clip(name, path, caption="", listed_in=(caption_file,), fault=str(error))
    return Clip(name, path, caption, listed_in=(caption_file,))
