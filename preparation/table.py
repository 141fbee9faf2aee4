"""metadata.csv, which a person may edit at any time, and the record of which files have been looked at."""

import csv
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.checkpointing import atomic_file
from trainer.data.clips import CAPTION_COLUMNS, VIDEO_COLUMNS, locate, normalize_accents
from trainer.errors import UserError
from trainer.text import read_table, read_text

TABLE, RECORD = "metadata.csv", ".prepared.jsonl"
COLUMNS = ("file_name", "start_seconds", "end_seconds", "crop", "caption")
COPY_OF = "a copy of "  # how the record names a window that another file has too
Row = dict[str, str]


def read_rows(root: Path, encoding: str | None = None) -> list[Row]:
    """Read the table, with the usual names for the columns of files and captions. Every other column is kept."""
    path = root / TABLE
    if not path.exists():
        return []
    rows = []
    for line, cells in read_table(path, VIDEO_COLUMNS, encoding):
        for name, spellings in (("file_name", VIDEO_COLUMNS), ("caption", CAPTION_COLUMNS)):
            values = {value for spelling in spellings if (value := cells.pop(spelling, "").strip())}
            if len(values) > 1:
                raise UserError(f"{path}, line {line}: two columns could be its {name}. Rename one of them")
            cells[name] = values.pop() if values else ""
        rows.append(dict.fromkeys(COLUMNS, "") | cells)
    return rows


def write_rows(root: Path, rows: list[Row], encoding: str | None = None) -> None:
    """Write the table with a UTF-8 mark for Excel, and with the delimiter that it was last saved with."""
    path = root / TABLE
    header = read_text(path, encoding=encoding).partition("\n")[0] if path.exists() else ""
    columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
    with atomic_file(path) as partial, open(partial, "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, columns, delimiter=max(",;\t", key=header.count))
        writer.writeheader()
        writer.writerows(row | {name: _as_text(name, row[name]) for name in ("file_name", "caption")} for row in rows)


def new_row(name: str, start: float, end: float, crop: str) -> Row:
    """Make a row.

    Times get four decimals, or a spreadsheet that groups thousands with a point would read 6.125 as 6125.
    """
    seconds = [f"{start:.4f}", f"{end:.4f}"] if end else ["", ""]  # a still has none
    return dict(zip(COLUMNS, [name, *seconds, crop, ""]))


def name_of(root: Path, row: Row) -> str:
    """The file's name as training knows it."""
    path = locate(root, row["file_name"])
    return normalize_accents((path.relative_to(root) if path.is_relative_to(root) else path).as_posix())


def read_record(root: Path) -> dict[str, dict[str, Any]]:
    """Read the record by file name. Without the table it is discarded, so deleting the table starts afresh."""
    if not (root / TABLE).exists():
        (root / RECORD).unlink(missing_ok=True)
    entries = {}
    for line in (root / RECORD).read_bytes().splitlines() if (root / RECORD).exists() else ():
        with suppress(ValueError, LookupError, TypeError):  # a line that was cut off
            entry = json.loads(line)
            entries[entry["name"]] = {key: entry[key] for key in ("bytes", "seconds", "signatures", "left_out")}
    return entries


def add_to_record(root: Path, entries: list[dict[str, Any]]) -> None:
    with open(root / RECORD, "a", encoding="utf-8") as file:
        file.writelines(f"\n{json.dumps(entry)}" for entry in entries)


def _as_text(column: str, cell: str) -> str:
    """Keep a spreadsheet from running a cell that begins like a formula. Training reads the result the same."""
    if not cell.startswith(("=", "+", "-", "@")):
        return cell
    return f"./{cell}" if column == "file_name" else f" {cell}"
