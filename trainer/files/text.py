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
from typing import Any

from bs4 import UnicodeDammit

from ..console import warn_once
from ..errors import UserError

MAX_TEXT_BYTES = 2**30
LINE_END = r"\r*\n|\r"
Row = tuple[int, dict[str, Any]]  # its line (in a .json file, its place), and its cells by `column_name`
_STAMP = "cogtune replaces this file unless you edit it"


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES, encoding: str | None = None) -> str:
    """Read a file's text, with every line ending as a newline. `encoding` is for a file that is not Unicode."""
    if not os.path.isfile(path):
        raise UserError(f"there is no file {path}")
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} is {path.stat().st_size:,} bytes; the limit for such a file is {max_bytes:,}")
    return decode_text(path.read_bytes(), path, encoding)[0]


def decode_text(raw: bytes, path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the text of a file's bytes, as `read_text` does, and the encoding that it is in."""
    code_page = codecs.lookup(encoding or "cp1252").name  # one name for each, whatever the user calls it
    tried = [code_page, "utf-8"] if b"\0" in raw else ["utf-8", code_page]  # UTF-16 passes for UTF-8
    reading = UnicodeDammit(raw, user_encodings=tried)
    text = reading.unicode_markup or ""
    codec = codecs.lookup(reading.original_encoding or "utf-8").name
    if "\0" in text or not (codec.startswith("utf-") or codec == code_page):
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16 or {encoding or 'Windows-1252'}: save it as UTF-8 text, "
            "or name the encoding of captions with --caption_encoding, such as gbk, cp932, cp1251 or utf-16-le"
        )
    # Joined files carry marks in the middle, and old tools end a file with Ctrl-Z.
    return re.sub(LINE_END, "\n", text).replace("\ufeff", "").removesuffix("\x1a"), codec


def is_encoding_guessed(path: Path) -> bool:
    """Whether the file is in no Unicode form, so that nothing in it says which code page it is in."""
    return decode_text(path.read_bytes(), path, None)[1] == "cp1252"


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Read stripped lines, without the blank ones at the end. `splitlines` would also break inside a caption."""
    text = read_text(path, encoding=encoding).rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


def normalize_accents(text: str) -> str:
    """Spell each accented letter as one character. macOS stores it as two in file names."""
    return unicodedata.normalize("NFC", text)


def column_name(header: str) -> str:
    """Normalise a header to lower case with underscores."""
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def read_table(path: Path, wanted: Collection[str], encoding: str | None = None) -> list[Row]:
    """The rows of a CSV, TSV, JSON or JSON Lines file. A delimited file's header is its first line with a `wanted`."""
    if path.suffix.lower() in (".parquet", ".arrow", ".xlsx", ".xls"):
        raise UserError(f"{path} is not a text table: save it as CSV or JSON Lines")
    text = read_text(path, encoding=encoding)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, text)
    return delimited_rows(path, text, wanted)


def _json_rows(path: Path, text: str) -> list[Row]:
    def parse(source: str, first_line: int) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {first_line}: nested too deeply, or a number is too long") from error

    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) != 1 and all(re.fullmatch(r"\s*\{.*\}\s*", line) for _, line in lines[:1]):
        records = [(number, parse(line, number)) for number, line in lines]
    else:
        whole = parse(text, 1)
        if isinstance(whole, dict):  # one record, or a wrapper such as {"data": [...]}
            lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
            whole = lists[0] if len(lists) == 1 else [whole]
        records = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    for number, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{path}, entry {number}: expected an object such as {{"file_name": ..., "text": ...}}')
        if len({column_name(key) for key in record}) < len(record):
            warn_once(f"{path} has keys that differ only in case or spacing: the last of each is used")
    return [(number, {column_name(key): value for key, value in record.items()}) for number, record in records]


def find_header(path: Path, text: str, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """Find a delimited table's header. Returns the number of lines above it, the delimiter and the columns' names."""
    *top, _ = (text + "\n").split("\n", 20)
    headers = (
        (skipped, delimiter, [column_name(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])])
        for skipped, line in enumerate(top)
        for delimiter in ",;\t|"
    )
    fitting = [(skipped, d, names) for skipped, d, names in headers if any(name.strip('"') in wanted for name in names)]
    if not fitting:
        raise UserError(
            f"{path} has no header with a column of files ({', '.join(wanted)}); its first line is "
            f"{top[0][:200]!r}. Add a header, or name the column with --video_column"
        )
    skipped, delimiter, header = max(fitting, key=lambda found: (len(found[2]) > 1, -found[0], len(found[2])))
    header = [name.strip('"') for name in header]
    if any(re.search(r"\.(mp4|mov|mkv|webm|png|jpe?g)\b", line, re.I) for line in top[:skipped]):
        warn_once(f"{path} names a file above its header. Those lines are taken for a title, and are not used")
    while not header[-1]:  # after a last delimiter there is no column, or it would swallow half a caption
        header.pop()
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise UserError(f"{path} has two columns named {repeated}: remove or rename one")
    return skipped, delimiter, header


def delimited_rows(path: Path, text: str, wanted: Collection[str]) -> list[Row]:
    """Read the rows of a delimited table."""
    skipped, delimiter, header = find_header(path, text, wanted)
    body = io.StringIO((text + "\n").split("\n", skipped + 1)[-1])
    # Spaces after a closing quote are harmless; anything else there means that a quote has swallowed a delimiter.
    lines = (re.sub(r'" +$', '"', line) for line in body)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], skipped + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} headers. "
                    f"Put double quotes around a caption that contains {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != header:
                rows.append((line, dict.fromkeys(header, "") | dict(zip(header, cells))))
            line = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. Check the quotes; one inside a cell is written twice"
        ) from error
    return rows


def stamped(text: str, comment: str) -> str:
    """Append a line with the text's checksum, to tell later whether it was edited.

    `comment` is a form such as `# {}`.
    """
    return text + comment.format(f"{_STAMP} ({zlib.crc32(text.encode(errors='replace')):08x})") + "\n"


def has_stamp(text: str) -> bool:
    return _STAMP in text


def is_as_stamped(text: str, comment: str) -> bool:
    """Whether the text still matches its checksum line."""
    body = text.removesuffix("\n").rpartition("\n")[0] + "\n"
    return text == stamped(body, comment)
