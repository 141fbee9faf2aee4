"""metadata.csv, which is the person's. Rows are added at its end and single cells are set; all other bytes stay."""

import codecs
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainer.console import warn_once
from trainer.data.clips import locate
from trainer.data.columns import CAPTION_COLUMNS, VIDEO_COLUMNS, check_range_columns
from trainer.data.prepared import RECORD, Record, read_entries
from trainer.errors import UserError, user_input
from trainer.files.text import LINE_END, decode_text, delimited_rows, find_header, normalize_accents

from .record import TABLE
from .swapping import finish_swaps, replace_if_unchanged

COLUMNS = ("file_name", "start_seconds", "end_seconds", "crop", "caption")
CANNOT_HOLD = f"has characters that {TABLE} cannot hold: save the table as CSV in UTF-8"
Row = dict[str, str]
_SPELLINGS = {"file_name": VIDEO_COLUMNS, "caption": CAPTION_COLUMNS}
_EMPTY_TABLE = codecs.BOM_UTF8 + ",".join(COLUMNS).encode() + b"\r\n"  # Excel needs the mark
_SETTLE_SECONDS = 0.25  # for which a table must stay the same before it counts as completely saved
_SAVE_SECONDS = 2
_settled: dict[Path, bytes | None] = {}  # what each table was last known to hold


@dataclass
class Table:
    """A table as it was read, and the changes that are to be made to it."""

    text: str  # exactly as stored, with its byte order mark and its line endings
    encoding: str
    delimiter: str
    header: list[str]
    header_line: int
    lines: list[int]  # where each row begins
    rows: list[Row]  # with the usual names for the columns of files and captions
    file_columns: list[str]  # the column in which each row names its file
    new_cells: dict[int, Row] = field(default_factory=dict)  # by the index of a row
    new_rows: list[Row] = field(default_factory=list)

    def can_hold(self, row: Row) -> bool:
        """Whether its encoding has all the characters of these cells."""
        text = "".join(row.values())
        return text.encode(self.encoding, "ignore").decode(self.encoding) == text


def read_rows(root: Path, encoding: str | None = None) -> list[Row]:
    """Read the table's rows, with the usual names for the columns of files and captions."""
    return _parse(root / TABLE, _read_settled(root / TABLE), encoding).rows


def read_record(root: Path) -> Record:
    """Read the record's entries. Without the table the record is discarded, so deleting the table starts afresh."""
    if _read_settled(root / TABLE) is None:
        (root / RECORD).unlink(missing_ok=True)
    return read_entries(root)


def change_table(root: Path, encoding: str | None, change: Callable[[Table], None], attempts: int = 20) -> Table:
    """Let `change` set `new_cells` and `new_rows` on the table as it is now, and store those.

    If the person saves the table meanwhile, it starts again from what they saved. Returns the table as it was read.
    """
    path = Path(os.path.realpath(root / TABLE))
    finish_swaps(path)
    for _ in range(attempts):
        before = _read_settled(path)
        table = _parse(root / TABLE, before, encoding)
        change(table)
        if not (table.new_cells or table.new_rows):
            return table
        after = _changed(table).encode(table.encoding)
        if replace_if_unchanged(path, before, after):
            _settled[path] = after
            return table
        time.sleep(_SETTLE_SECONDS)
    raise UserError(f"{root / TABLE} is open in another program, or is read-only: close it")


@contextmanager
def saving_now_and_then(save: Callable[[int], object]) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each piece of work. It calls `save(attempts)` at times, and so does the exit.

    Saving gets a twentieth of the time at most, however long the table. What cannot be saved waits in the record.
    """
    due = time.monotonic() + _SAVE_SECONDS

    def save_if_due() -> None:
        nonlocal due
        if (started := time.monotonic()) >= due:
            try:
                save(1)
            except UserError as error:
                warn_once(f"{error}. The work goes on, and is added when the table can be changed")
            due = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - started))

    try:
        yield save_if_due
    except BaseException:
        with suppress(UserError, OSError):
            save(2)
        raise
    try:
        save(20)
    except UserError as error:
        raise UserError(f"{error}. Then run this again: all results are kept, and will be added") from error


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


def rows_by_name(root: Path, rows: list[Row]) -> dict[str, list[Row]]:
    by_name = defaultdict(list)
    for row in rows:
        by_name[name_of(root, row)].append(row)
    return dict(by_name)


def has_range(row: Row) -> bool:
    return bool(row["start_seconds"].strip() or row["end_seconds"].strip())


def _parse(path: Path, raw: bytes | None, encoding: str | None) -> Table:
    raw = _EMPTY_TABLE if raw is None else raw
    text, codec = decode_text(raw, path, encoding)
    if raw.isascii() and encoding:
        codec = encoding
    skipped, delimiter, header = find_header(path, text, VIDEO_COLUMNS)
    table = Table(raw.decode(codec), codec, delimiter, header, skipped + 1, [], [], [])
    rows = delimited_rows(path, text, VIDEO_COLUMNS)
    with user_input(f"{path} "):
        check_range_columns([cells for _, cells in rows])
    for line, cells in rows:
        table.lines.append(line)
        table.file_columns.append(next((name for name in VIDEO_COLUMNS if cells.get(name, "").strip()), "file_name"))
        for name, spellings in _SPELLINGS.items():
            values = {value for spelling in spellings if (value := cells.pop(spelling, "").strip())}
            if len(values) > 1:
                raise UserError(f"{path}, line {line}: two columns could be its {name}. Rename one of them")
            cells[name] = values.pop() if values else ""
        table.rows.append(dict.fromkeys(COLUMNS, "") | cells)
    return table


def _changed(table: Table) -> str:
    """Return the table's text with its new cells and rows, written as the table writes its own."""
    text, starts = table.text, _line_starts(table.text)
    header_cells = _cell_spans(text, starts[table.header_line - 1], table.delimiter)
    header = table.header + [""] * (len(header_cells) - len(table.header))
    stored = {name: next((s for s in spellings if s in header), name) for name, spellings in _SPELLINGS.items()}
    used = (name for row in [*table.new_cells.values(), *table.new_rows] for name, cell in row.items() if name and cell)
    added = [name for name in dict.fromkeys(used) if stored.get(name, name) not in header]
    header += added
    write_cell = _cell_writer(table, all(text[start:end].endswith('"') for start, end in header_cells))

    edits = [(header_cells[-1][1], header_cells[-1][1], table.delimiter + write_cell("", name)) for name in added]
    for index, cells in table.new_cells.items():
        spans = _cell_spans(text, starts[table.lines[index] - 1], table.delimiter)
        columns = stored | {"file_name": table.file_columns[index]}
        placed = {header.index(columns.get(name, name)): write_cell(name, cell) for name, cell in cells.items() if cell}
        edits += [(*spans[place], cell) for place, cell in placed.items() if place < len(spans)]
        beyond = range(len(spans), max(placed, default=0) + 1)  # a row may end before its last cells
        edits += [(spans[-1][1], spans[-1][1], table.delimiter + placed.get(place, "")) for place in beyond]
    if table.new_rows:
        newline, end = next(iter(re.findall(LINE_END, text[:65536])), "\n"), len(text.removesuffix("\x1a"))
        names = [next((usual for usual, own in stored.items() if own == name), name) for name in header]
        lines = (table.delimiter.join(write_cell(name, row.get(name, "")) for name in names) for row in table.new_rows)
        edits.append((end, end, newline * (text[end - 1] not in "\r\n") + "".join(line + newline for line in lines)))

    pieces, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[0]):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def _cell_writer(table: Table, quotes_all: bool) -> Callable[[str, str], str]:
    """Make a function from a column's name and a value to the cell's text."""
    times = "".join(row["start_seconds"] + row["end_seconds"] for row in table.rows)
    has_decimal_comma = "," in times or (table.delimiter == ";" and "." not in times)

    def write_cell(column: str, value: str) -> str:
        if column in ("start_seconds", "end_seconds") and has_decimal_comma:
            value = value.replace(".", ",")
        if value.startswith(("=", "+", "-", "@")):  # a spreadsheet would run it. Training reads the result the same
            value = f"./{value}" if column == "file_name" else f" {value}"
        needs_quotes = quotes_all or any(character in value for character in f'{table.delimiter}"\r\n')
        return '"' + value.replace('"', '""') + '"' if needs_quotes else value

    return write_cell


def _line_starts(text: str) -> list[int]:
    return [int(text.startswith("\ufeff")), *(found.end() for found in re.finditer(LINE_END, text)), len(text)]


def _cell_spans(text: str, start: int, delimiter: str) -> list[tuple[int, int]]:
    """Find where each cell of the row at `start` begins and ends. The csv module gives only their values."""
    cell, spans = re.compile(rf' *"(?:[^"]+|"")*+" *|[^{re.escape(delimiter)}\r\n\x1a]*'), []
    while found := cell.match(text, start):
        spans.append(found.span())
        start = found.end() + 1
        if not text.startswith(delimiter, found.end()):
            break
    return spans


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _read_settled(path: Path) -> bytes | None:
    """Read the table. If it is not as it was last seen, wait a few seconds at most until its saving has ended."""
    path = Path(os.path.realpath(path))
    content = _read(path)
    for _ in range(20):
        if path in _settled and content == _settled[path]:
            break
        time.sleep(_SETTLE_SECONDS)
        _settled[path], content = content, _read(path)
    return content
