"""Read the text files and tables that people save, and tell whether a file that a run wrote has been edited."""

import codecs
import csv
import io
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit

from ..console import warn_once
from ..errors import UserError

MAX_TEXT_BYTES = 2**30
LINE_END = r"\r*\n|\r"
Row = tuple[int, dict[str, Any]]  # its line (in a .json file, its place), and its cells by `column_name`
_DELIMITERS = ",;\t|"
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HEADER_SEARCH_LINES = 20
_STAMP = "cogtune replaces this file unless you edit it"


class Header(NamedTuple):
    """The header of a delimited table."""

    lines_above: int
    delimiter: str
    columns: list[str]  # as `column_name` spells them


# Text


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES, encoding: str | None = None) -> str:
    """Read a file's text, with every line ending as a newline. `encoding` is for a file that is not Unicode."""
    if not os.path.isfile(path):
        raise UserError(f"there is no file {path}")
    size = path.stat().st_size
    if size > max_bytes:
        raise UserError(f"{path} is {size:,} bytes; the limit for such a file is {max_bytes:,}")
    text, _ = decode_text(path.read_bytes(), path, encoding)
    return text


def decode_text(raw: bytes, path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the text of a file's bytes, as `read_text` does, and the name of the encoding that they are in."""
    if raw in _EMPTY_FILES:  # UnicodeDammit would log that it could not decode them
        return "", "utf-8"
    code_page = codecs.lookup(encoding or "cp1252").name  # one name for each, whatever the user calls it
    # Bytes with zeros may be UTF-16, which would pass for UTF-8. So for those, the user's encoding is tried first.
    candidates = [code_page, "utf-8"] if b"\0" in raw else ["utf-8", code_page]
    decoded = UnicodeDammit(raw, user_encodings=candidates)
    text = decoded.unicode_markup or ""
    codec = codecs.lookup(decoded.original_encoding or "utf-8").name
    is_expected_codec = codec.startswith("utf-") or codec == code_page
    if "\0" in text or not is_expected_codec:
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16 or {encoding or 'Windows-1252'}: save it as UTF-8 text, "
            "or name the encoding of captions with --caption_encoding, such as gbk, cp932, cp1251 or utf-16-le"
        )
    text = re.sub(LINE_END, "\n", text)
    text = text.replace("\ufeff", "")  # joined files carry byte order marks in the middle
    text = text.removesuffix("\x1a")  # old tools end a file with Ctrl-Z
    return text, codec


def is_encoding_guessed(path: Path) -> bool:
    """Return whether the file is in no Unicode form, so that nothing in the file says which code page it uses."""
    _, codec = decode_text(path.read_bytes(), path, encoding=None)
    return codec == "cp1252"


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Read stripped lines, without the blank ones at the end. `splitlines` would also break inside a caption."""
    text = read_text(path, encoding=encoding).rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


def normalize_accents(text: str) -> str:
    """Spell each accented letter as one character. In file names, macOS stores such a letter as two."""
    return unicodedata.normalize("NFC", text)


# Tables


def column_name(header: str) -> str:
    """Normalise a header to lower case with underscores."""
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def read_table(path: Path, wanted: Collection[str], encoding: str | None = None) -> list[Row]:
    """Read the rows of a CSV, TSV, JSON or JSON Lines file.

    A delimited file's header is its first line that names one of the `wanted` columns.
    """
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".arrow", ".xlsx", ".xls"):
        raise UserError(f"{path} is not a text table: save it as CSV or JSON Lines")
    text = read_text(path, encoding=encoding)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, text)
    return delimited_rows(path, text, wanted)


def delimited_rows(path: Path, text: str, wanted: Collection[str]) -> list[Row]:
    """Read the rows of a delimited table. Blank rows and repeats of the header are left out."""
    lines_above, delimiter, columns = find_header(path, text, wanted)
    body = (text + "\n").split("\n", lines_above + 1)[-1]
    # Spaces after a closing quote are harmless; anything else there means that a quote has swallowed a delimiter.
    lines = (re.sub(r'" +$', '"', line) for line in io.StringIO(body))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    rows = []
    first_body_line = lines_above + 2
    line_number = first_body_line  # where the next row starts. A quoted cell may span several lines
    try:
        for cells in reader:
            extra_cells = cells[len(columns) :]
            if any(cell.strip() for cell in extra_cells):
                raise UserError(
                    f"{path}, line {line_number}: {len(cells)} cells under {len(columns)} headers. "
                    f"Put double quotes around a caption that contains {delimiter!r}"
                )
            is_blank = not any(cell.strip() for cell in cells)
            is_header = [column_name(cell) for cell in cells] == columns
            if not is_blank and not is_header:
                row = dict.fromkeys(columns, "")
                row.update(zip(columns, cells))
                rows.append((line_number, row))
            line_number = first_body_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: {error}. Check the quotes; one inside a cell is written twice"
        ) from error
    return rows


def find_header(path: Path, text: str, wanted: Collection[str]) -> Header:
    """Find a delimited table's header, which is near the top and names one of the `wanted` columns."""
    top_lines = (text + "\n").split("\n", _HEADER_SEARCH_LINES)[:-1]
    candidates = _header_candidates(top_lines, wanted)
    if not candidates:
        raise UserError(
            f"{path} has no header with a column of files ({', '.join(wanted)}); its first line is "
            f"{top_lines[0][:200]!r}. Add a header, or name the column with --video_column"
        )
    lines_above, delimiter, columns = max(candidates, key=_header_preference)

    if any(re.search(r"\.(mp4|mov|mkv|webm|png|jpe?g)\b", line, re.I) for line in top_lines[:lines_above]):
        warn_once(f"{path} names a file above its header. Those lines are taken for a title, and are not used")
    while not columns[-1]:  # after a last delimiter there is no column, or it would swallow half a caption
        columns.pop()
    for name in columns:
        if name and columns.count(name) > 1:
            raise UserError(f"{path} has two columns named {name}: remove or rename one")
    return Header(lines_above, delimiter, columns)


def _header_candidates(lines: list[str], wanted: Collection[str]) -> list[Header]:
    """Split each line at each delimiter, and return the splits that name one of the `wanted`."""
    candidates = []
    for lines_above, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            columns = [column_name(cell).strip('"') for cell in cells]
            if any(name in wanted for name in columns):
                candidates.append(Header(lines_above, delimiter, columns))
    return candidates


def _header_preference(header: Header) -> tuple[bool, int, int]:
    """Rank a candidate: several columns beat one, then an earlier line wins, and then the split with more columns."""
    return len(header.columns) > 1, -header.lines_above, len(header.columns)


def _json_rows(path: Path, text: str) -> list[Row]:
    """Read the rows of a JSON or JSON Lines file."""
    rows = []
    for number, record in _json_records(path, text):
        if not isinstance(record, dict):
            raise UserError(f'{path}, entry {number}: expected an object such as {{"file_name": ..., "text": ...}}')
        cells = {column_name(key): value for key, value in record.items()}
        if len(cells) < len(record):
            warn_once(f"{path} has keys that differ only in case or spacing: the last of each is used")
        rows.append((number, cells))
    return rows


def _json_records(path: Path, text: str) -> list[tuple[int, Any]]:
    """Return each record with its line, or with its place in a list. The text decides the format, and not the name."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return []
    _, first_line = lines[0]
    is_json_lines = len(lines) > 1 and re.fullmatch(r"\s*\{.*\}\s*", first_line)
    if is_json_lines:
        return [(number, _parse_json(path, line, first_line=number)) for number, line in lines]

    document = _parse_json(path, text, first_line=1)
    records = document if isinstance(document, list) else [document]
    if isinstance(document, dict):  # one record, or a wrapper such as {"data": [...]}
        record_lists = [value for value in document.values() if _is_list_of_objects(value)]
        if len(record_lists) == 1:
            records = record_lists[0]
    return list(enumerate(records, 1))


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)


def _parse_json(path: Path, source: str, first_line: int) -> Any:
    """Parse JSON that starts at this line of the file, which an error then names."""
    try:
        return json.loads(source)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: nested too deeply, or a number is too long") from error


# Stamps, which tell whether a file that a run wrote has been edited


def stamped(text: str, comment: str) -> str:
    """Append a line with the text's checksum, to tell later whether the text was edited.

    `comment` is the form of a comment in that kind of file, such as `# {}`.
    """
    checksum = zlib.crc32(text.encode(errors="replace"))
    stamp = comment.format(f"{_STAMP} ({checksum:08x})")
    return f"{text}{stamp}\n"


def has_stamp(text: str) -> bool:
    return _STAMP in text


def is_as_stamped(text: str, comment: str) -> bool:
    """Return whether the text still matches its checksum line."""
    body = text.removesuffix("\n").rpartition("\n")[0] + "\n"
    return text == stamped(body, comment)
