"""Read the record that prepare.py keeps of a folder. preparation/record.py describes it, and writes it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

RECORD = ".prepared.jsonl"
Entry = dict[str, Any]
Record = dict[str, Entry]
_FIELDS = {"bytes", "seconds", "signatures", "left_out"}  # which every entry has


def read_entries(root: Path) -> Record:
    """Read the entries by file name."""
    entries: Record = {}
    for line in record_lines(root):
        name = line.pop("name", None)
        if line.get("forgotten"):
            entries.pop(name, None)
        elif line.keys() >= _FIELDS:
            entries[name] = line
        elif name in entries:
            entries[name] |= line
    return entries


def record_lines(root: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError, NotADirectoryError), open(root / RECORD, "rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:  # blank, or cut off by a kill
                continue
            if isinstance(line, dict):
                yield line
