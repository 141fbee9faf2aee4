"""Make the table follow a file that is gone, and whose content has appeared under one new name."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from trainer.console import say
from trainer.data.clips import Clip
from trainer.data.prepared import Entry, Record, copied_captions, read_entries
from trainer.errors import UserError, bullets

from .record import add_to_record
from .table import CANNOT_HOLD, COLUMNS, Table, change_table, name_of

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
    arrived = defaultdict(list)
    for name in content.keys() - record.keys():
        arrived[content[name]["bytes"]].append(name)
    renamed: dict[str, str] = {}
    for old in sorted(record.keys() - files.keys()):
        entry = record[old]
        same = [name for name in arrived[entry["bytes"]] if is_same(entry, content[name])]
        if len(same) == 1 and ("digest" in entry or looks_like(files[same[0]], entry)):
            renamed[old] = same[0]
            arrived[entry["bytes"]].remove(same[0])

    if change_table(root, encoding, lambda table: _rename_cells(root, table, renamed)).new_cells:
        say(f"the table follows these renamed files:{bullets([f'{old} is now {new}' for old, new in renamed.items()])}")
    copied = copied_captions(root) if renamed else {}
    for old, new in renamed.items():
        if old in copied:
            add_to_record(root, [{"source_of": new, "text": copied[old]}])
        entry = record[old] | {"rows": [row | {"file_name": new} for row in record[old].get("rows", ())]}
        add_to_record(root, [{"name": new} | entry, {"name": old, "forgotten": True}])
    return read_entries(root) if renamed else record


def is_same(entry: Entry, now: Entry) -> bool:
    """Whether a file has an entry's content. The first records have only its size."""
    return entry["digest"] == now["digest"] if "digest" in entry else entry["bytes"] == now["bytes"]


def _rename_cells(root: Path, table: Table, renamed: dict[str, str]) -> None:
    for index, row in enumerate(table.rows if renamed else ()):
        cells = {
            column: renamed[cell] for column, cell in row.items() if column not in ("", *COLUMNS) and cell in renamed
        }
        if (name := name_of(root, row)) in renamed:
            cells["file_name"] = renamed[name]
        if not table.can_hold(cells):
            raise UserError(f"the new name of {name} {CANNOT_HOLD}")
        if cells:
            table.new_cells[index] = cells
