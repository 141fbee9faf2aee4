"""Compare the folder with its table and its record: which files are new, renamed, changed or gone."""

import json
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from trainer.console import each, say, warn
from trainer.data.checks import NOT_UNICODE, encoding_warnings, is_in_paired_folder, unused_files
from trainer.data.clips import Clip, is_mask_label
from trainer.data.columns import CAPTION_COLUMNS, VIDEO_COLUMNS
from trainer.data.layouts import MAX_CAPTION_CHARACTERS, NO_CAPTION, find_clips
from trainer.data.pairing import LAST_IMAGE_LIST
from trainer.data.prepared import Entry, Record, caption_of, copied_captions, user_captions
from trainer.errors import UserError, bullets, first_few, plural

from .record import COPY_OF, TABLE, add_to_record, identify, read_captions
from .renaming import LooksLike, follow_renamed, has_same_content
from .table import (
    CANNOT_HOLD,
    COLUMNS,
    Row,
    Table,
    change_table,
    has_range,
    name_of,
    read_record,
    read_rows,
    rows_by_name,
)

_NOT_CUT: Entry = {"seconds": None, "signatures": [], "left_out": []}


def take_inventory(
    root: Path,
    seconds: float,
    encoding: str | None,
    rules: object = None,
    cut_again: Collection[str] | None = None,
    looks_like: LooksLike = lambda clip, entry: False,
) -> tuple[Record, list[Clip]]:
    """Update the table for renamed files and new captions. Returns the record of the files, and the files to cut.

    `rules` stands for whatever decides the windows, beside `seconds`. An empty `cut_again` stands for every file whose
    rows are gone.
    """
    files = _find_footage(root, encoding)
    record = read_record(root)
    if not (root / TABLE).exists():
        earlier_rows = _rows_of_other_layouts(root, encoding)
        change_table(root, encoding, lambda table: table.new_rows.extend(earlier_rows))
    contents = _identify_all(files, record)
    record = follow_renamed(root, encoding, record, files, contents, looks_like)
    _follow_user_captions(root, encoding)
    rows = rows_by_name(root, read_rows(root, encoding))
    to_cut_again = _names_to_cut_again(root, cut_again, record, files, rows)

    updates: Record = {}
    changed = []  # files whose rows were cut from other content
    for name, content in contents.items():
        entry = record.get(name)
        if not entry:
            updates[name] = _NOT_CUT | content
            continue
        has_changed = not has_same_content(entry, content) and not looks_like(files[name], entry)
        if has_changed and name in rows and _is_cut(entry):
            changed.append(name)
        elif has_changed or name in to_cut_again or _may_give_rows_now(entry, seconds, rules, files):
            updates[name] = _NOT_CUT | content
        elif entry.get("stamp") != content["stamp"]:
            updates[name] = entry | content
    add_to_record(root, [{"name": name} | entry for name, entry in updates.items()])
    record |= updates
    record = {name: entry for name, entry in record.items() if name in files}
    _report_disagreements(root, files, record, rows, changed, seconds, rules)

    to_cut = _files_to_cut(files, record, rows, changed)
    if to_cut_again:
        for name in _without_rows(record, rows):  # or their copies could not be brought in
            del record[name]
    return record, to_cut


def _files_to_cut(files: dict[str, Clip], record: Record, rows: dict[str, list[Row]], changed: list[str]) -> list[Clip]:
    """List the clips that neither prepare.py nor the user has cut."""
    already_cut = {name for name, entry in record.items() if _is_cut(entry)}
    already_cut |= {name for name in rows if _has_ranges(rows, name)}
    uncut = files.keys() - already_cut
    with_several_rows = [name for name in rows if name in uncut and len(rows[name]) > 1]
    if with_several_rows:
        names = first_few(with_several_rows, 10)
        warn(f"these have several rows but no start_seconds, and are left as they are: {names}")
    uncut -= {*with_several_rows, *changed, *_paired_files(rows, files)}
    return [clip for name, clip in files.items() if name in uncut]


def _find_footage(root: Path, encoding: str | None) -> dict[str, Clip]:
    """Return every video and still by its name, with the caption that lies beside it."""
    clips = find_clips(root, layout="beside", encoding=encoding, variants=True, tries_all=True)
    unread = [f"{clip.name}: {clip.fault}" for clip in clips if clip.fault and clip.fault != NO_CAPTION]
    too_long = [clip for clip in clips if not clip.fault and len(caption_of(clip)) > MAX_CAPTION_CHARACTERS]
    unread += [f"{clip.listed_in[0]} has over {MAX_CAPTION_CHARACTERS:,} characters: shorten it" for clip in too_long]
    if unread:
        raise UserError(f"these captions cannot be read:{bullets(unread)}")
    _warn_of_code_pages(clips, encoding)

    unused = [name for name, _ in unused_files(root, clips, not_data=[root / TABLE])]
    if unused:
        warn(f"these files are not footage, and get no rows: {first_few(unused, 5)}")
    misnamed = {clip.name for clip in clips if not _can_be_listed(clip.name)}
    if misnamed:
        names = first_few([ascii(name) for name in sorted(misnamed)], 10)
        warn(f"rename these, as a table cannot hold a name that is not UTF-8 or has a space at one end: {names}")
    return {clip.name: clip for clip in clips if clip.name not in misnamed}


def _warn_of_code_pages(clips: list[Clip], encoding: str | None) -> None:
    """Warn of captions whose code page was guessed. Once they are in the UTF-8 table, training cannot tell."""
    if encoding:
        return
    files = [file for file, _ in encoding_warnings(clips)]
    if files:
        warn(f"{first_few(files)} {NOT_UNICODE}")


def _can_be_listed(name: str) -> bool:
    """Whether a file's name would be read back the same from a table."""
    read_back = name.encode(errors="ignore").decode().strip()
    return read_back == name and "\r" not in name


def _rows_of_other_layouts(root: Path, encoding: str | None) -> list[Row]:
    """Make rows of what lists or a JSON table say, with all their columns. The new table will take their place."""
    clips = find_clips(root, encoding=encoding, variants=True, tries_all=True)
    clips = [clip for clip in clips if clip.columns or len(clip.listed_in) > 1]  # from a table, or from lists
    _warn_of_code_pages(clips, encoding)
    if not clips:
        return []
    if any(clip.image for clip in clips) or (root / LAST_IMAGE_LIST).exists():
        raise UserError(f"{root} pairs pictures with its clips by line, which a table cannot: train from it as it is")
    for clip in clips:
        if "start_seconds" in clip.columns:
            raise UserError(f"{clip.listed_in[0]} names its own ranges already: train from it as it is")
    return [_row_of(clip) for clip in clips]


def _row_of(clip: Clip) -> Row:
    """Make a row of the table from a clip of another layout."""
    row = dict.fromkeys(COLUMNS, "")
    for column, cell in clip.columns.items():
        if cell is not None and column not in (*VIDEO_COLUMNS, *CAPTION_COLUMNS):
            row[column] = cell if isinstance(cell, str) else json.dumps(cell)
    row["file_name"] = clip.name
    row["caption"] = caption_of(clip)
    if max(map(len, row.values())) > 5 * MAX_CAPTION_CHARACTERS:
        raise UserError(f"{clip.listed_in[0]} has a value for {clip.name} that is too long for a cell: shorten it")
    return row


def _identify_all(files: dict[str, Clip], record: Record) -> dict[str, Entry]:
    """Identify each file's content. A file that cannot be read is left out here, and is named when it is to be cut."""
    contents = {}
    for name, clip in each("reading files", files.items(), is_quick=True):
        if clip.path.is_file() and os.access(clip.path, os.R_OK):
            contents[name] = identify(clip.path, record.get(name, {}))
    return contents


def _follow_user_captions(root: Path, encoding: str | None) -> None:
    """Copy the user's own captions into the cells that are empty, or are still as prepare.py wrote them."""
    current = user_captions(root, encoding)
    copied = copied_captions(root)
    model_captions = {caption["text"] for caption in read_captions(root).values()}
    followed: dict[str, str] = {}

    def follow(table: Table) -> None:
        followed.clear()  # this runs again if the user saves the table meanwhile
        for index, row in enumerate(table.rows):
            name = name_of(root, row)
            if name not in current:
                continue
            cell = row["caption"]
            is_unedited = cell in ("", copied.get(name), current[name])
            replaces_model_caption = cell in model_captions and current[name] != ""
            if not (is_unedited or replaces_model_caption):
                continue
            followed[name] = current[name]
            if cell != current[name]:
                table.new_cells[index] = {"caption": current[name]}
                if not table.can_hold(table.new_cells[index]):
                    raise UserError(f"the caption of {name} {CANNOT_HOLD}")

    change_table(root, encoding, follow)
    lines = [{"source_of": name, "text": text} for name, text in followed.items() if text != copied.get(name)]
    add_to_record(root, lines)


def _names_to_cut_again(
    root: Path, cut_again: Collection[str] | None, record: Record, files: dict[str, Clip], rows: dict[str, list[Row]]
) -> set[str]:
    """Return the names of the files that --cut_again stands for, or raise if one of them cannot be cut again."""
    if cut_again is None:
        return set()
    if not cut_again:
        return {name for name in _without_rows(record, rows) if name in files}

    names = {name_of(root, {"file_name": _relative_to_root(root, name)}) for name in cut_again}
    unknown = sorted(names - files.keys())
    if unknown:
        raise UserError(f"--cut_again: the folder has no footage named {first_few(unknown, 10)}")
    kept = sorted(name for name in names if _has_ranges(rows, name))
    if kept:
        raise UserError(f"--cut_again: first delete the rows of {first_few(kept, 10)}, as prepare.py never deletes any")
    return names


def _relative_to_root(root: Path, name: str) -> str:
    """Return a file's path from `root`. It may be given so already, or from here, as a shell completes it."""
    if not (root / name).exists() and os.path.exists(name):
        return os.path.relpath(name, root)
    return name


def _without_rows(record: Record, rows: dict[str, list[Row]]) -> list[str]:
    """List the files whose rows were added to the table once, and are gone."""
    names = []
    for name, entry in record.items():
        rows_were_added = entry["signatures"] and not entry.get("rows")  # an entry holds rows only while they wait
        if rows_were_added and name not in rows:
            names.append(name)
    return names


def _has_ranges(rows: dict[str, list[Row]], name: str) -> bool:
    """Whether any of a file's rows has a time range."""
    return any(has_range(row) for row in rows.get(name, ()))


def _is_cut(entry: Entry) -> bool:
    return entry["seconds"] is not None


def _is_cut_otherwise(entry: Entry, seconds: float, rules: object) -> bool:
    return _is_cut(entry) and (entry["seconds"] != seconds or entry.get("rules") != rules)


def _may_give_rows_now(entry: Entry, seconds: float, rules: object, files: dict[str, Clip]) -> bool:
    """Whether a file that gave no rows was cut by other rules, or was a copy of a file that has gone since."""
    if entry["signatures"]:  # it gave rows
        return False
    for *_, problem in entry["left_out"]:
        if problem.startswith(COPY_OF):
            original = problem.removeprefix(COPY_OF)  # "a.mp4", or "a.mp4 at 6.1 s"
            if original not in files and original.rpartition(" at ")[0] not in files:
                return True
    return _is_cut_otherwise(entry, seconds, rules)


def _paired_files(rows: dict[str, list[Row]], files: dict[str, Clip]) -> set[str]:
    """Find the files that have no row and seem to belong to another clip, and say so.

    They are in a folder such as masks/ under the name of another file, or are named as masks, or a column names them.
    """
    stems = Counter(Path(name).stem for name in files)
    paired = {name for name in files if is_in_paired_folder(name) and stems[Path(name).stem] > 1}
    paired |= {name for name in files if is_mask_label(name)}
    paired |= files.keys() & _cells_of_other_columns(rows)
    paired -= rows.keys()
    if paired:
        say(f"these look like other clips' masks or control videos, and get no rows: {first_few(sorted(paired), 5)}")
    return paired


def _cells_of_other_columns(rows: dict[str, list[Row]]) -> set[str]:
    """Return what the table holds in the columns that are not prepare.py's own."""
    cells: set[str] = set()
    for file_rows in rows.values():
        for row in file_rows:
            cells.update(cell for column, cell in row.items() if column not in COLUMNS)
    return cells


def _report_disagreements(
    root: Path,
    files: dict[str, Clip],
    record: Record,
    rows: dict[str, list[Row]],
    changed: list[str],
    seconds: float,
    rules: object,
) -> None:
    """Say where the table and the folder disagree."""
    gone = [name for name in rows if name not in files and not os.path.isfile(root / name)]
    if gone:
        warn(f"these files are gone, so delete their rows: {first_few(gone, 10)}")
    if changed:
        warn(f"these have changed since they were cut, so delete their rows to cut them anew: {first_few(changed, 10)}")
    videos = [name for name in record if _has_ranges(rows, name)]
    cut_otherwise = [name for name in videos if _is_cut_otherwise(record[name], seconds, rules)]
    if cut_otherwise:
        say(
            f"these were cut with other flags, and keep their rows: {first_few(cut_otherwise)}. "
            "To change that, delete a file's rows and pass --cut_again FILE"
        )
    lost = _without_rows(record, rows)
    if lost:
        say(
            f"the rows of {plural(len(lost), 'file')} are no longer in the table: {first_few(lost, 10)}. "
            "If you did not mean to delete them, --cut_again FILE brings them back, and --cut_again alone all of them"
        )
