"""The table of --scores_file: a row for each clip and each set of weights, which several commands add to."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from ..errors import UserError
from .metrics import write_metrics
from .text import read_text

FIRST_COLUMNS = ("weights", "clip")


def read_scores(path: Path) -> list[dict[str, str]]:
    """Return the rows that are in the file so far. Raises if it is some other table, which must not be rewritten."""
    if path.is_dir():
        raise UserError(f"--scores_file {path} is a folder: name a CSV file")
    text = read_text(path) if path.exists() else ""
    if not text.strip():
        return []
    reader = csv.DictReader(io.StringIO(text.strip()))
    rows = list(reader)
    names = reader.fieldnames or ()
    has_stray_cells = any(None in row for row in rows) or len(set(names)) < len(names)
    if not set(FIRST_COLUMNS) <= set(names) or has_stray_cells:
        raise UserError(
            f"--scores_file {path} is not a table of scores, which has commas between its cells, one name for each "
            "column, and the columns weights and clip. Name another file"
        )
    return rows


def add_scores(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Add rows to the file. Commands that end at the same moment take turns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new_rows = [{name: str(value) for name, value in row.items()} for row in rows]
    with FileLock(path.with_name(f".{path.name}.lock")):
        write_metrics(path, [*read_scores(path), *new_rows], FIRST_COLUMNS)
