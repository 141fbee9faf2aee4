"""Read and change metadata.csv. The user edits it too, so we only add rows and set cells, and all other bytes stay."""

import codecs
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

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
_SAVE_SECONDS = 2  # between two saves, at least
_END_OF_FILE = "\x1a"  # which some DOS programs append
_settled: dict[Path, bytes | None] = {}  # what each table was last known to hold


@dataclass
class Table:
    """A table as it was read, and the changes that are to be made to it."""

    text: str  # exactly as stored, with its byte order mark and its line endings
    encoding: str
    delimiter: str
    header: list[str]
    header_line: int
    lines: list[int]  # the line on which each row begins
    rows: list[Row]  # with the usual names for the columns of files and captions
    file_columns: list[str]  # the column in which each row names its file
    new_cells: dict[int, Row] = field(default_factory=dict)  # by the index of a row
    new_rows: list[Row] = field(default_factory=list)

    def can_hold(self, row: Row) -> bool:
        """Whether its encoding has all the characters of these cells."""
        text = "".join(row.values())
        return text.encode(self.encoding, "ignore").decode(self.encoding) == text


class _Edit(NamedTuple):
    """A span of the table's text, and what replaces it. An empty span is an insertion."""

    start: int
    end: int
    text: str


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

    If the user saves the table meanwhile, it starts again from what they saved. Returns the table as it was read.
    """
    path = Path(os.path.realpath(root / TABLE))
    finish_swaps(path)
    for _ in range(attempts):
        before = _read_settled(path)
        table = _parse(root / TABLE, before, encoding)
        change(table)
        if not (table.new_cells or table.new_rows):
            return table
        after = _changed_text(table).encode(table.encoding)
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
        started = time.monotonic()
        if started < due:
            return
        try:
            save(1)
        except UserError as error:
            warn_once(f"{error}. The work goes on, and is added when the table can be changed")
        finished = time.monotonic()
        due = finished + max(_SAVE_SECONDS, 20 * (finished - started))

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
    """Make a row without a caption. A still has an `end` of 0, and gets no times.

    Times get four decimals, or a spreadsheet that groups thousands with a point would read 6.125 as 6125.
    """
    return {
        "file_name": name,
        "start_seconds": f"{start:.4f}" if end else "",
        "end_seconds": f"{end:.4f}" if end else "",
        "crop": crop,
        "caption": "",
    }


def name_of(root: Path, row: Row) -> str:
    """Return the name by which training knows a row's file."""
    path = locate(root, row["file_name"])
    if path.is_relative_to(root):
        path = path.relative_to(root)
    return normalize_accents(path.as_posix())


def rows_by_name(root: Path, rows: list[Row]) -> dict[str, list[Row]]:
    by_name = defaultdict(list)
    for row in rows:
        by_name[name_of(root, row)].append(row)
    return dict(by_name)


def has_range(row: Row) -> bool:
    return bool(row["start_seconds"].strip() or row["end_seconds"].strip())


def _parse(path: Path, raw: bytes | None, encoding: str | None) -> Table:
    """Parse a table's bytes. A missing table, which is None, is read as one with only our header."""
    if raw is None:
        raw = _EMPTY_TABLE
    text, codec = decode_text(raw, path, encoding)
    if raw.isascii() and encoding:
        codec = encoding
    skipped, delimiter, header = find_header(path, text, VIDEO_COLUMNS)
    table = Table(
        text=raw.decode(codec),
        encoding=codec,
        delimiter=delimiter,
        header=header,
        header_line=skipped + 1,
        lines=[],
        rows=[],
        file_columns=[],
    )
    numbered_rows = delimited_rows(path, text, VIDEO_COLUMNS)
    with user_input(f"{path} "):
        check_range_columns([cells for _, cells in numbered_rows])
    for line, cells in numbered_rows:
        filled = [column for column in VIDEO_COLUMNS if cells.get(column, "").strip()]
        table.lines.append(line)
        table.file_columns.append(filled[0] if filled else "file_name")
        table.rows.append(_with_our_names(cells, where=f"{path}, line {line}"))
    return table


def _with_our_names(cells: Row, where: str) -> Row:
    """Return a row that has all of COLUMNS, with its file and its caption under our names for those columns."""
    row = dict.fromkeys(COLUMNS, "") | cells
    for name, spellings in _SPELLINGS.items():
        values = {cells.get(spelling, "").strip() for spelling in spellings} - {""}
        if len(values) > 1:
            raise UserError(f"{where}: two columns could be its {name}. Rename one of them")
        for spelling in spellings:
            if spelling != name:
                row.pop(spelling, None)
        row[name] = values.pop() if values else ""
    return row


def _changed_text(table: Table) -> str:
    """Return the table's text with its new cells and rows, written as the table writes its own."""
    text = table.text
    line_starts = _line_starts(text)
    header_spans = _cell_spans(text, line_starts[table.header_line - 1], table.delimiter)
    header = table.header + [""] * (len(header_spans) - len(table.header))
    titles = _titles_in(header)
    quotes_all = all(text[start:end].endswith('"') for start, end in header_spans)
    write_cell = _cell_writer(table, quotes_all)

    edits = []
    _, header_end = header_spans[-1]
    for name in _columns_in_changes(table):
        if titles.get(name, name) not in header:
            header.append(name)
            edits.append(_Edit(header_end, header_end, table.delimiter + write_cell("", name)))

    for index, cells in table.new_cells.items():
        row_titles = titles | {"file_name": table.file_columns[index]}
        texts = {}  # by the place of their column
        for name, cell in cells.items():
            if cell or table.rows[index].get(name):  # an empty value clears a filled cell
                texts[header.index(row_titles.get(name, name))] = write_cell(name, cell)
        spans = _cell_spans(text, line_starts[table.lines[index] - 1], table.delimiter)
        edits += _set_cells(spans, texts, table.delimiter)

    if table.new_rows:
        our_names = {title: name for name, title in titles.items()}
        names = [our_names.get(title, title) for title in header]
        lines = []
        for row in table.new_rows:
            lines.append(table.delimiter.join(write_cell(name, row.get(name, "")) for name in names))
        edits.append(_append_lines(text, lines))
    return _apply_edits(text, edits)


def _titles_in(header: list[str]) -> dict[str, str]:
    """Return what this header calls the columns that we call file_name and caption."""
    titles = {}
    for name, spellings in _SPELLINGS.items():
        present = [spelling for spelling in spellings if spelling in header]
        titles[name] = present[0] if present else name
    return titles


def _columns_in_changes(table: Table) -> list[str]:
    """List the columns in which the new cells and rows hold anything."""
    columns = []
    for row in [*table.new_cells.values(), *table.new_rows]:
        columns += [name for name, cell in row.items() if name and cell]
    return list(dict.fromkeys(columns))


def _set_cells(spans: list[tuple[int, int]], texts: dict[int, str], delimiter: str) -> list[_Edit]:
    """Make the edits that put texts at these places of one row, whose cells lie at `spans`."""
    edits = [_Edit(*spans[place], text) for place, text in texts.items() if place < len(spans)]
    # A row may end before its last cells, which are then added.
    _, row_end = spans[-1]
    for place in range(len(spans), max(texts, default=0) + 1):
        edits.append(_Edit(row_end, row_end, delimiter + texts.get(place, "")))
    return edits


def _append_lines(text: str, lines: list[str]) -> _Edit:
    """Make the edit that adds lines at the end of a text, with the line ending that the text uses."""
    line_ends = re.findall(LINE_END, text[:65536])
    newline = line_ends[0] if line_ends else "\n"
    end = len(text.removesuffix(_END_OF_FILE))
    added = "".join(line + newline for line in lines)
    if text[end - 1] not in "\r\n":
        added = newline + added
    return _Edit(end, end, added)


def _apply_edits(text: str, edits: list[_Edit]) -> str:
    """Return the edited text. Edits at the same place go in in the order of the list."""
    pieces = []
    copied_to = 0
    for edit in sorted(edits, key=lambda edit: edit.start):
        pieces += [text[copied_to : edit.start], edit.text]
        copied_to = edit.end
    pieces.append(text[copied_to:])
    return "".join(pieces)


def _cell_writer(table: Table, quotes_all: bool) -> Callable[[str, str], str]:
    """Make a function from a column's name and a value to the cell's text."""
    times = "".join(row["start_seconds"] + row["end_seconds"] for row in table.rows)
    has_decimal_comma = "," in times or (table.delimiter == ";" and "." not in times)

    def write_cell(column: str, value: str) -> str:
        if column in ("start_seconds", "end_seconds") and has_decimal_comma:
            value = value.replace(".", ",")
        # A spreadsheet would run such a cell as a formula. Training reads it the same with the prefix.
        if value.startswith(("=", "+", "-", "@")):
            prefix = "./" if column == "file_name" else " "
            value = prefix + value
        special_characters = (table.delimiter, '"', "\r", "\n")
        if quotes_all or any(character in value for character in special_characters):
            return '"' + value.replace('"', '""') + '"'
        return value

    return write_cell


def _line_starts(text: str) -> list[int]:
    """Return where each line begins, and then where the text ends."""
    first = 1 if text.startswith("\ufeff") else 0  # after the byte order mark
    others = [line_end.end() for line_end in re.finditer(LINE_END, text)]
    return [first, *others, len(text)]


def _cell_spans(text: str, start: int, delimiter: str) -> list[tuple[int, int]]:
    """Find where each cell of the row at `start` begins and ends. The csv module gives only their values."""
    quoted = r' *"(?:[^"]+|"")*+" *'
    unquoted = rf"[^{re.escape(delimiter)}\r\n{_END_OF_FILE}]*"
    cell = re.compile(f"{quoted}|{unquoted}")
    spans = []
    while match := cell.match(text, start):
        spans.append(match.span())
        if not text.startswith(delimiter, match.end()):
            break
        start = match.end() + 1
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
        _settled[path] = content
        content = _read(path)
    return content
