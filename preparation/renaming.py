"""Make the table follow renamed files, unless the person has changed its names already."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainer.console import say, warn
from trainer.data.clips import Clip, read_seconds
from trainer.errors import UserError, bullets

from .record import TABLE, Entry, Record, add_to_record, read_entries
from .table import CANNOT_HOLD, COLUMNS, Row, Table, change_table, name_of, rows_by_name

LooksLike = Callable[[Clip, Entry], bool]  # whether a file shows what an entry's windows did


def follow_renamed(
    root: Path,
    encoding: str | None,
    record: Record,
    files: dict[str, Clip],
    content: dict[str, Entry],
    looks_like: LooksLike,
) -> Record:
    """Give the rows and the entries of renamed files their new names. Returns the record as it then is."""
    renamed = _find_renamed(record, files, content, looks_like)
    listing = bullets([f"{old} is now {new}" for old, new in renamed.items()])

    def follow(table: Table) -> None:
        rows = rows_by_name(root, table.rows)
        if not renamed:
            return _rename_cells(root, table, _undone(record, files, rows), record)
        moves = renamed
        if any(old in files for old in renamed):  # names have been reused, so the table may mean the old or the new
            votes = sum(
                _likeness(record[a], rows.get(a)) - _likeness(record[a], rows.get(b)) for a, b in renamed.items()
            )
            renamed_at = max(content[new]["stamp"][2] for new in renamed.values())
            is_unsure = votes == 0 and table.rows and (root / TABLE).stat().st_mtime_ns > renamed_at
            if is_unsure:
                warn(f"{TABLE} was saved after these were renamed. If it has their old names, change those:{listing}")
            if votes < 0 or is_unsure:
                moves = {old: new for old, new in renamed.items() if old not in files and new not in rows}
        _rename_cells(root, table, moves, record)

    if change_table(root, encoding, follow).new_cells:
        say(f"the table follows these renamed files:{listing}" if renamed else "the table had older names of files")
    moved: Record = {new: record[old] | {"was": old} for old, new in renamed.items()}
    for name, entry in moved.items():
        entry["rows"] = [row | {"file_name": name} for row in entry.get("rows", ())]
    forgotten = [{"name": old, "forgotten": True} for old in renamed if old not in moved]
    add_to_record(root, [*({"name": name} | entry for name, entry in moved.items()), *forgotten])
    return {name: entry for name, entry in record.items() if name not in renamed} | moved


def note_rows(root: Path, rows: list[Row]) -> None:
    """Record marks of each file's rows, by which they are known whatever name they stand under."""
    by_name, entries = rows_by_name(root, rows), read_entries(root)
    marks = {name: sorted(_marks(by_name[name])) for name in entries if name in by_name}
    changed = [name for name in marks if marks[name] != entries[name].get("marks", [])]
    add_to_record(root, [{"name": name, "marks": marks[name]} for name in changed])


def is_same(entry: Entry, now: Entry) -> bool:
    """Whether a file has an entry's content. The first records have only its size."""
    return entry["digest"] == now["digest"] if "digest" in entry else entry["bytes"] == now["bytes"]


def _find_renamed(
    record: Record, files: dict[str, Clip], content: dict[str, Entry], looks_like: LooksLike
) -> dict[str, str]:
    """Find the new name of each file whose content is no longer under its old one."""
    in_place = {name for name, now in content.items() if name in record and is_same(record[name], now)}
    arrived: dict[object, list[str]] = defaultdict(list)
    for name in sorted(content.keys() - in_place):
        for key in (content[name]["digest"], content[name]["bytes"]):
            arrived[key].append(name)
    renamed, taken = {}, set()
    for old in sorted(record.keys() - in_place):
        entry = record[old]
        for name in arrived[entry.get("digest", entry["bytes"])]:
            if name not in taken and ("digest" in entry or looks_like(files[name], entry)):
                renamed[old] = name
                taken.add(name)
                break
    return renamed


def _marks(rows: list[Row]) -> set[int]:
    """Hash the rows' captions, crops and ends one by one, so that an edit to some leaves the others."""
    values = [text for row in rows for text in (row["caption"], row["crop"].strip()) if text]
    for row in rows:
        with suppress(UserError):  # a spreadsheet writes numbers in its own way
            values += [f"{end:.2f}"] if (end := read_seconds("", row["end_seconds"].strip())) else []
    return {zlib.crc32(value.encode(errors="replace")) for value in values}


def _likeness(entry: Entry, rows: list[Row] | None) -> int:
    return len(_marks(rows or []).intersection(entry.get("marks", ())))


def _undone(record: Record, files: dict[str, Clip], rows: dict[str, list[Row]]) -> dict[str, str]:
    """Find the earlier renamings that are no longer in the table, because an older copy of it was saved."""
    undone = {}
    for name, entry in record.items():
        if (old := entry.get("was")) in rows and name in files:
            is_back = _likeness(entry, rows[old]) > _likeness(entry, rows.get(name))
            is_anothers = old in files and _likeness(record.get(old, {}), rows[old]) >= _likeness(entry, rows[old])
            if (is_back and not is_anothers) or (old not in files and name not in rows):
                undone[old] = name
    return undone


def _rename_cells(root: Path, table: Table, renamed: dict[str, str], record: Record) -> None:
    # A file that is gone may have left rows under a name that is another file's now.
    moves = {name: f"{name} (gone)" for name in renamed.values() if name in record} | renamed
    for index, row in enumerate(table.rows if moves else ()):
        cells = {column: moves[cell] for column, cell in row.items() if column not in ("", *COLUMNS) and cell in moves}
        if (name := name_of(root, row)) in moves:
            cells["file_name"] = moves[name]
        if not table.can_hold(cells):
            raise UserError(f"the new name of {name} {CANNOT_HOLD}")
        if cells:
            table.new_cells[index] = cells
