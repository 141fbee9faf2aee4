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
    contents: dict[str, Entry],
    looks_like: LooksLike,
) -> Record:
    """Give the rows and the entries of renamed files their new names. Returns the record as it then is."""
    renamed = _find_renamed(record, files, contents, looks_like)
    table = change_table(root, encoding, lambda table: _rename_cells(root, table, renamed))
    if table.new_cells:
        lines = [f"{old} is now {new}" for old, new in renamed.items()]
        say(f"the table follows these renamed files:{bullets(lines)}")
    if not renamed:
        return record

    copied = copied_captions(root)
    for old, new in renamed.items():
        if old in copied:
            add_to_record(root, [{"source_of": new, "text": copied[old]}])
        rows = [row | {"file_name": new} for row in record[old].get("rows", ())]
        entry = {"name": new} | record[old] | {"rows": rows}
        add_to_record(root, [entry, {"name": old, "forgotten": True}])
    return read_entries(root)


def _find_renamed(
    record: Record, files: dict[str, Clip], contents: dict[str, Entry], looks_like: LooksLike
) -> dict[str, str]:
    """Return the new name of each file that is gone, if exactly one new file has its content."""
    new_files_by_size = defaultdict(list)
    for name in contents.keys() - record.keys():
        new_files_by_size[contents[name]["bytes"]].append(name)

    renamed = {}
    for old in sorted(record.keys() - files.keys()):
        entry = record[old]
        candidates = new_files_by_size[entry["bytes"]]
        matches = [name for name in candidates if has_same_content(entry, contents[name])]
        if len(matches) != 1:
            continue
        new = matches[0]
        if "digest" in entry or looks_like(files[new], entry):  # the size alone is no proof
            renamed[old] = new
            candidates.remove(new)
    return renamed


def has_same_content(entry: Entry, content: Entry) -> bool:
    """Whether a file's content, as `identify` gives it, is an entry's. The first records have only the size."""
    field = "digest" if "digest" in entry else "bytes"
    return entry[field] == content[field]


def _rename_cells(root: Path, table: Table, renamed: dict[str, str]) -> None:
    """Change the cells that name a renamed file, be it a row's clip or one of its paired files."""
    if not renamed:
        return
    for index, row in enumerate(table.rows):
        cells = {}
        for column, cell in row.items():
            if column and column not in COLUMNS and cell in renamed:
                cells[column] = renamed[cell]
        name = name_of(root, row)
        if name in renamed:
            cells["file_name"] = renamed[name]
        if not table.can_hold(cells):
            raise UserError(f"the new name of {name} {CANNOT_HOLD}")
        if cells:
            table.new_cells[index] = cells
