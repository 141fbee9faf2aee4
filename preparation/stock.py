"""Compare the folder with its table: which files are new, renamed, changed or gone."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from trainer.console import say, warn
from trainer.data.checks import is_in_paired_folder, unused_files
from trainer.data.clips import CAPTION_COLUMNS, NO_CAPTION, VIDEO_COLUMNS, Clip, find_clips
from trainer.data.pairing import LAST_IMAGE_LIST
from trainer.errors import UserError, bullets, first_few
from trainer.video import is_still

from .table import COLUMNS, COPY_OF, RECORD, TABLE, Row, add_to_record, name_of, read_record, read_rows, write_rows

Record = dict[str, dict[str, Any]]


def take_stock(root: Path, seconds: float, encoding: str | None) -> tuple[Record, list[Clip]]:
    """Update the table for renamed files and new captions. Returns the record of known files, and the files to cut."""
    files = _footage(root, encoding)
    record, before = read_record(root), read_rows(root, encoding)
    rows = [dict(row) for row in before] if (root / TABLE).exists() else _rows_of_other_layouts(root, encoding)
    renamed = _renamed(record, files)
    for row in rows:
        name = name_of(root, row)
        if name in renamed:
            row["file_name"] = name = renamed[name]
        if not row["caption"] and name in files:
            row["caption"] = caption_of(files[name])
    if rows != before:
        write_rows(root, rows, encoding)
    for old, name in renamed.items():
        record[name] = record[old]
        add_to_record(root, [{"name": name} | record[old]])
        say(f"{old} is now {name}, and keeps its rows")

    names = Counter(name_of(root, row) for row in rows)
    if gone := [name for name in names if not os.path.isfile(root / name) and name not in files]:
        warn(f"these files are gone, so delete their rows: {first_few(gone, 10)}")
    record = {name: entry for name, entry in record.items() if name in files and not _was_only_a_copy(entry, files)}
    _warn_of_changes(root, files, record, seconds)
    settled = {*record, *(name_of(root, row) for row in rows if row["start_seconds"] or row["end_seconds"])}
    if several := [name for name, count in names.items() if count > 1 and name not in settled]:
        warn(f"these have several rows but no start_seconds, and are left as they are: {first_few(several, 10)}")
    settled |= {*several, *_partner_files(rows, files)}
    return record, [clip for name, clip in files.items() if name not in settled]


def caption_of(clip: Clip) -> str:
    return "\n".join(clip.variants or [clip.caption])


def _footage(root: Path, encoding: str | None) -> dict[str, Clip]:
    """Every video and still by its name, with the caption that lies beside it."""
    clips = find_clips(root, layout="beside", encoding=encoding, variants=True)
    if unread := [clip.fault for clip in clips if clip.fault and clip.fault != NO_CAPTION]:
        raise UserError(f"these captions cannot be read:{bullets(unread)}")
    if unused := [name for name, _ in unused_files(root, clips, [root / TABLE])]:
        warn(f"these files are not footage, and get no rows: {first_few(unused, 5)}")
    return {clip.name: clip for clip in clips}


def _rows_of_other_layouts(root: Path, encoding: str | None) -> list[Row]:
    """What lists or a JSON table say, with all of its columns, since the new table will take their place."""
    clips = [c for c in find_clips(root, encoding=encoding, variants=True) if c.columns or len(c.listed_in) > 1]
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
        rows.append(dict.fromkeys(COLUMNS, "") | texts | {"file_name": clip.name, "caption": caption_of(clip)})
    return rows


def _renamed(record: Record, files: dict[str, Clip]) -> dict[str, str]:
    """The new name of each file that is gone, where just one new file has its very size."""
    sizes = {
        name: clip.path.stat().st_size for name, clip in files.items() if name not in record and clip.path.is_file()
    }
    counts, by_size = Counter(sizes.values()), {size: name for name, size in sizes.items()}
    gone = {name: entry["bytes"] for name, entry in record.items() if name not in files}
    return {name: by_size[size] for name, size in gone.items() if counts[size] == 1 and _is_compressed(name)}


def _is_compressed(name: str) -> bool:
    """Uncompressed pictures and videos of one shape all have the same size."""
    return not name.lower().endswith((".bmp", ".tif", ".tiff", ".y4m"))


def _was_only_a_copy(entry: dict[str, Any], files: dict[str, Clip]) -> bool:
    """Whether it was left out whole, for a file that has gone since."""
    originals = [why.removeprefix(COPY_OF) for *_, why in entry["left_out"] if why.startswith(COPY_OF)]
    return not entry["signatures"] and any(
        text not in files and text.rpartition(" at ")[0] not in files for text in originals
    )


def _partner_files(rows: list[Row], files: dict[str, Clip]) -> set[str]:
    """Those that a column names, and those in a folder such as masks/ that have the name of another file."""
    named = {cell for row in rows for column, cell in row.items() if column not in COLUMNS and cell in files}
    stems = Counter(Path(name).stem for name in files)
    found = named | {name for name in files if is_in_paired_folder(name) and stems[Path(name).stem] > 1}
    found -= {row["file_name"] for row in rows}
    if found:
        say(f"these look like other clips' masks or control videos, and get no rows: {first_few(sorted(found), 5)}")
    return found


def _warn_of_changes(root: Path, files: dict[str, Clip], record: Record, seconds: float) -> None:
    afresh = f"To cut a file again, delete its rows, and its lines in {root / RECORD}"
    there = {name: entry for name, entry in record.items() if files[name].path.is_file()}
    if changed := [name for name, entry in there.items() if files[name].path.stat().st_size != entry["bytes"]]:
        warn(f"these have changed since they were cut, and keep their rows: {first_few(changed)}. {afresh}")
    if other := [
        name for name, entry in there.items() if entry["seconds"] != seconds and not is_still(files[name].path)
    ]:
        warn(f"these were cut with another --seconds, and keep their rows: {first_few(other)}. {afresh}")
