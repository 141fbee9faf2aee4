"""Compare the folder with its table and its record: which files are new, renamed, changed or gone."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterator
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
from .renaming import LooksLike, follow_renamed, is_same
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
    """Update the table for renamed files and new captions. Returns the record of the files, and those to cut.

    `rules` stands for whatever decides the windows, beside `seconds`. An empty `cut_again` stands for every file whose
    rows are gone.
    """
    files, record = _footage(root, encoding), read_record(root)
    if not (root / TABLE).exists():
        earlier = _rows_of_other_layouts(root, encoding)
        change_table(root, encoding, lambda table: table.new_rows.extend(earlier))
    content = _identify_all(files, record)
    record = follow_renamed(root, encoding, record, files, content, looks_like)
    _follow_own_captions(root, encoding)

    rows = rows_by_name(root, read_rows(root, encoding))
    again = {name_of(root, {"file_name": _inside(root, name)}) for name in cut_again or ()}
    if cut_again is not None and not cut_again:
        again = {name for name in _without_rows(record, rows) if name in files}
    _check_cut_again(again, files, rows)
    updates: Record = {}
    changed = []
    for name, now in content.items():
        entry = record.get(name)
        is_other = entry and not is_same(entry, now) and not looks_like(files[name], entry)
        if is_other and name in rows and entry and entry["seconds"] is not None:
            changed.append(name)
        elif not entry or is_other or name in again or _may_give_rows_now(entry, seconds, rules, files):
            updates[name] = _NOT_CUT | now
        elif entry.get("stamp") != now["stamp"]:
            updates[name] = entry | now
    add_to_record(root, [{"name": name} | entry for name, entry in updates.items()])
    record |= updates
    record = {name: entry for name, entry in record.items() if name in files}
    _tell(root, files, record, rows, changed, seconds, rules)

    settled = {name for name, entry in record.items() if entry["seconds"] is not None}
    settled |= {name for name, own in rows.items() if any(map(has_range, own))}
    if several := [name for name, own in rows.items() if len(own) > 1 and name in files and name not in settled]:
        warn(f"these have several rows but no start_seconds, and are left as they are: {first_few(several, 10)}")
    settled |= {*several, *changed, *_paired_files(rows, files)}
    for name in _without_rows(record, rows) if again else ():  # or their copies could not be brought in
        del record[name]
    return record, [clip for name, clip in files.items() if name not in settled]


def _footage(root: Path, encoding: str | None) -> dict[str, Clip]:
    """Every video and still by its name, with the caption that lies beside it."""
    clips = find_clips(root, layout="beside", encoding=encoding, variants=True, tries_all=True)
    unread = [f"{clip.name}: {clip.fault}" for clip in clips if clip.fault and clip.fault != NO_CAPTION]
    too_long = [clip for clip in clips if not clip.fault and len(caption_of(clip)) > MAX_CAPTION_CHARACTERS]
    unread += [f"{clip.listed_in[0]} has over {MAX_CAPTION_CHARACTERS:,} characters: shorten it" for clip in too_long]
    if unread:
        raise UserError(f"these captions cannot be read:{bullets(unread)}")
    _warn_of_code_pages(clips, encoding)
    if unused := [name for name, _ in unused_files(root, clips, [root / TABLE])]:
        warn(f"these files are not footage, and get no rows: {first_few(unused, 5)}")
    if misnamed := {clip.name for clip in clips if not _can_be_listed(clip.name)}:
        names = first_few([ascii(name) for name in sorted(misnamed)], 10)
        warn(f"rename these, as a table cannot hold a name that is not UTF-8 or has a space at one end: {names}")
    return {clip.name: clip for clip in clips if clip.name not in misnamed}


def _warn_of_code_pages(clips: list[Clip], encoding: str | None) -> None:
    """The table is UTF-8, so training could no longer tell that a caption's code page was guessed."""
    if files := [] if encoding else [file for file, _ in encoding_warnings(clips)]:
        warn(f"{first_few(files)} {NOT_UNICODE}")


def _can_be_listed(name: str) -> bool:
    return name == name.encode(errors="ignore").decode().strip() and "\r" not in name


def _rows_of_other_layouts(root: Path, encoding: str | None) -> list[Row]:
    """What lists or a JSON table say, with all of its columns, since the new table will take their place."""
    found = find_clips(root, encoding=encoding, variants=True, tries_all=True)
    clips = [clip for clip in found if clip.columns or len(clip.listed_in) > 1]
    _warn_of_code_pages(clips, encoding)
    if any(clip.image for clip in clips) or (clips and (root / LAST_IMAGE_LIST).exists()):
        raise UserError(f"{root} pairs pictures with its clips by line, which a table cannot: train from it as it is")
    if ranged := next((clip for clip in clips if "start_seconds" in clip.columns), None):
        raise UserError(f"{ranged.listed_in[0]} names its own ranges already: train from it as it is")
    rows = []
    for clip in clips:
        cells = {name: cell for name, cell in clip.columns.items() if name not in (*VIDEO_COLUMNS, *CAPTION_COLUMNS)}
        texts = {
            name: cell if isinstance(cell, str) else json.dumps(cell)
            for name, cell in cells.items()
            if cell is not None
        }
        row = dict.fromkeys(COLUMNS, "") | texts | {"file_name": clip.name, "caption": caption_of(clip)}
        if max(map(len, row.values())) > 5 * MAX_CAPTION_CHARACTERS:
            raise UserError(f"{clip.listed_in[0]} has a value for {clip.name} that is too long for a cell: shorten it")
        rows.append(row)
    return rows


def _identify_all(files: dict[str, Clip], record: Record) -> dict[str, Entry]:
    """Tell each file's content. One that cannot be read is left out here, and is named when it is to be cut."""
    content = {}
    for name, clip in each("reading files", files.items(), is_quick=True):
        if clip.path.is_file() and os.access(clip.path, os.R_OK):
            content[name] = identify(clip.path, record.get(name, {}))
    return content


def _follow_own_captions(root: Path, encoding: str | None) -> None:
    """Copy the person's own captions into the cells that are empty, or are still as prepare.py wrote them."""
    current, copied = user_captions(root, encoding), copied_captions(root)
    by_the_model = {caption["text"] for caption in read_captions(root).values()}
    followed: dict[str, str] = {}

    def follow(table: Table) -> None:
        followed.clear()
        for index, row in enumerate(table.rows):
            name = name_of(root, row)
            is_ours = row["caption"] in ("", copied.get(name), current.get(name)) or row["caption"] in by_the_model
            if name not in current or not is_ours:
                continue
            followed[name] = current[name]
            if row["caption"] != current[name]:
                table.new_cells[index] = {"caption": current[name]}
                if not table.can_hold(table.new_cells[index]):
                    raise UserError(f"the caption of {name} {CANNOT_HOLD}")

    change_table(root, encoding, follow)
    lines = [{"source_of": name, "text": text} for name, text in followed.items() if text != copied.get(name)]
    add_to_record(root, lines)


def _inside(root: Path, name: str) -> str:
    """Take a name as the table has it, or as a shell completes it."""
    return name if (root / name).exists() or not os.path.exists(name) else os.path.relpath(name, root)


def _without_rows(record: Record, rows: dict[str, list[Row]]) -> list[str]:
    """The files whose rows were added once, and are gone."""
    added = (name for name, entry in record.items() if entry["signatures"] and not entry.get("rows"))
    return [name for name in added if name not in rows]


def _check_cut_again(names: set[str], files: dict[str, Clip], rows: dict[str, list[Row]]) -> None:
    if unknown := sorted(names - files.keys()):
        raise UserError(f"--cut_again: the folder has no footage named {first_few(unknown, 10)}")
    if kept := sorted(name for name in names if any(map(has_range, rows.get(name, ())))):
        raise UserError(f"--cut_again: first delete the rows of {first_few(kept, 10)}, as prepare.py never deletes any")


def _is_cut_otherwise(entry: Entry, seconds: float, rules: object) -> bool:
    return entry["seconds"] is not None and (entry["seconds"], entry.get("rules")) != (seconds, rules)


def _may_give_rows_now(entry: Entry, seconds: float, rules: object, files: dict[str, Clip]) -> bool:
    """Whether a file that gave no rows was cut by other rules, or was a copy of a file that has gone since."""
    originals = [why.removeprefix(COPY_OF) for *_, why in entry["left_out"] if why.startswith(COPY_OF)]
    has_no_original = any(text not in files and text.rpartition(" at ")[0] not in files for text in originals)
    return not entry["signatures"] and (has_no_original or _is_cut_otherwise(entry, seconds, rules))


def _paired_files(rows: dict[str, list[Row]], files: dict[str, Clip]) -> set[str]:
    """Those that a column names, and those in a folder such as masks/ that have the name of another file."""
    stems = Counter(Path(name).stem for name in files)
    found = {name for name in files if is_in_paired_folder(name) and stems[Path(name).stem] > 1}
    found |= set(filter(is_mask_label, files))
    found = (found | (files.keys() & _other_cells(rows))) - rows.keys()
    if found:
        say(f"these look like other clips' masks or control videos, and get no rows: {first_few(sorted(found), 5)}")
    return found


def _other_cells(rows: dict[str, list[Row]]) -> Iterator[str]:
    return (cell for own in rows.values() for row in own for column, cell in row.items() if column not in COLUMNS)


def _tell(
    root: Path,
    files: dict[str, Clip],
    record: Record,
    rows: dict[str, list[Row]],
    changed: list[str],
    seconds: float,
    rules: object,
) -> None:
    """Say where the table and the folder disagree."""
    if gone := [name for name in rows if name not in files and not os.path.isfile(root / name)]:
        warn(f"these files are gone, so delete their rows: {first_few(gone, 10)}")
    if changed:
        warn(f"these have changed since they were cut, so delete their rows to cut them anew: {first_few(changed, 10)}")
    videos = [name for name in record if any(map(has_range, rows.get(name, ())))]
    if other := [name for name in videos if _is_cut_otherwise(record[name], seconds, rules)]:
        say(
            f"these were cut with other flags, and keep their rows: {first_few(other)}. "
            "To change that, delete a file's rows and pass --cut_again FILE"
        )
    if lost := _without_rows(record, rows):
        say(
            f"the rows of {plural(len(lost), 'file')} are no longer in the table: {first_few(lost, 10)}. "
            "If you did not mean to delete them, --cut_again FILE brings them back, and --cut_again alone all of them"
        )
