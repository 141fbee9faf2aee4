"""metrics.csv: one row a step, and a column for every number that has been logged."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..toolbox import checkpointing
from .run_files import BASELINE_FILE, METRICS

EVAL_CLIPS = "eval_clips"  # the column whose number identifies the set of clips that a row was evaluated on
_UNKNOWN_SIZE = -1


class MetricsFile:
    """Appends to metrics.csv. It keeps the rows in memory too, to rewrite a file that was moved, locked or widened."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        rows = read_metrics(path)
        self.path = path
        self.columns = _all_columns(columns, rows)
        self.rows = {int(row["step"]): row for row in rows}
        self.size = _UNKNOWN_SIZE  # in bytes, as we last left the file. Any other size means that it must be rewritten

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        """Record numbers for a step. Only the rows from that step on are written again."""
        stale_steps = self._steps_from(step)
        stale_size = len(self._encode_rows(stale_steps))

        new_columns = [name for name in numbers if name not in self.columns]
        self.columns += new_columns
        row = self.rows.setdefault(step, {"step": str(step)})
        row.update({name: str(value) for name, value in numbers.items()})
        later_steps = [other for other in stale_steps if other != step]
        steps = [step, *later_steps]
        for other in steps:  # moves each row to the end, so that the rows stay in order
            self.rows[other] = self.rows.pop(other)

        if new_columns or not self.path.is_file() or self.path.stat().st_size != self.size:
            self.write()
        else:
            self._write_rows_at(self.size - stale_size, steps)

    def write(self) -> None:
        """Write the whole file again."""
        self.size = _UNKNOWN_SIZE  # in case the write fails
        write_metrics(self.path, list(self.rows.values()), self.columns)
        self.size = self.path.stat().st_size

    def _write_rows_at(self, offset: int, steps: Sequence[int]) -> None:
        """Replace the file's end, from this byte on, with these steps' rows."""
        self.size = _UNKNOWN_SIZE  # in case the write fails
        with open(self.path, "r+b") as file:
            file.seek(offset)
            file.write(self._encode_rows(steps))
            file.truncate()
        self.size = self.path.stat().st_size

    def _steps_from(self, first_step: int) -> list[int]:
        """List the steps from this one on. They are sought from the end, so a long run's rows are not gone through."""
        steps = []
        for step in reversed(self.rows):
            if step < first_step:
                break
            steps.append(step)
        return steps[::-1]

    def _encode_rows(self, steps: Sequence[int]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self.columns).writerows(self.rows[step] for step in steps)
        return text.getvalue().encode()


def write_metrics(path: Path, rows: Sequence[Mapping[str, str]], columns: Sequence[str] = ("step",)) -> None:
    """Write the rows under these columns, followed by any other columns that the rows have."""
    with (
        checkpointing.atomic_file(path, sync=False) as partial,
        open(partial, "w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, _all_columns(columns, rows))
        writer.writeheader()
        writer.writerows(rows)


def read_metrics(path: Path) -> list[dict[str, str]]:
    """Read the rows that have a step. A missing file has no rows, and a damaged file has those before the damage."""
    if not path.is_file():
        return []
    rows = []
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file, suppress(csv.Error):
        lines = (line.replace("\0", "") for line in file)
        for row in csv.DictReader(lines):
            if re.fullmatch("[0-9]{1,18}", row.get("step") or ""):
                # The reader gives None as the value of a missing cell, and as the name of cells beyond the header.
                rows.append({name: value or "" for name, value in row.items() if name})
    return rows


def read_run_numbers(folder: Path) -> list[dict[str, str]]:
    """Read a run's metrics.csv, after a row for step 0 with the eval's numbers before training."""
    rows = read_metrics(folder / METRICS)
    with suppress(OSError, ValueError, AttributeError):  # the baseline is missing or damaged
        baseline = json.loads((folder / BASELINE_FILE).read_text())
        rows.insert(0, {"step": "0"} | {name: str(value) for name, value in baseline.items()})
    return rows


def column_points(rows: Sequence[Mapping[str, str]], column: str) -> list[tuple[int, float]]:
    """List a column's finite values as (step, value)."""
    points = []
    for row in rows:
        with suppress(KeyError, ValueError):  # an empty cell, or one that a spreadsheet has reformatted
            value = float(row[column])
            if math.isfinite(value):
                points.append((int(row["step"]), value))
    return points


def on_latest_clips(rows: Sequence[Mapping[str, str]]) -> list[Mapping[str, str]]:
    """Keep the rows that were evaluated on the same clips as the latest eval loss. Only their losses are comparable."""
    evaluated = [row for row in rows if row.get("eval_loss")]
    if not evaluated:
        return list(rows)
    latest_clips = evaluated[-1].get(EVAL_CLIPS, "")
    return [row for row in rows if row.get(EVAL_CLIPS, "") == latest_clips]


def _all_columns(first_columns: Sequence[str], rows: Sequence[Mapping[str, str]]) -> list[str]:
    """List these columns, and then the rows' other columns in the order in which they appear."""
    columns = dict.fromkeys(first_columns)
    for row in rows:
        columns.update(dict.fromkeys(row))
    return list(columns)
