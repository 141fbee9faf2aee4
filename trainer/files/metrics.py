"""metrics.csv: one row a step, and a column for every number that has been logged."""

import csv
import io
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..toolbox import checkpointing

EVAL_CLIPS = "eval_clips"  # a column with a number that stands for the clips which its row's eval losses were on


class MetricsFile:
    """Appends to metrics.csv. It keeps the rows in memory too, to rewrite a file that was moved, locked or widened."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.size = path, -1
        rows = read_metrics(path)
        self.columns = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
        self.rows = {int(row["step"]): row for row in rows}

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        """Record numbers for a step. Only the rows from that step on are written again."""
        new_columns = [name for name in numbers if name not in self.columns]
        later = list(itertools.takewhile(lambda other: other >= step, reversed(self.rows)))[::-1]
        stale = self._text(later)
        self.columns += new_columns
        self.rows.setdefault(step, {"step": str(step)}).update({name: str(value) for name, value in numbers.items()})
        steps = list(dict.fromkeys([step, *later]))
        for other in steps:  # back into their order
            self.rows[other] = self.rows.pop(other)
        if new_columns or not self.path.is_file() or self.path.stat().st_size != self.size:
            return self.write()
        start, self.size = self.size - len(stale), -1  # until the rows are known to be there
        with open(self.path, "r+b") as file:
            file.seek(start)
            file.write(self._text(steps))
            file.truncate()
        self.size = self.path.stat().st_size

    def _text(self, steps: Sequence[int]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self.columns).writerows(self.rows[step] for step in steps)
        return text.getvalue().encode()

    def write(self) -> None:
        self.size = -1
        write_metrics(self.path, list(self.rows.values()), self.columns)
        self.size = self.path.stat().st_size


def write_metrics(path: Path, rows: Sequence[Mapping[str, str]], columns: Sequence[str] = ("step",)) -> None:
    with (
        checkpointing.atomic_file(path, sync=False) as partial,
        open(partial, "w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, list(dict.fromkeys([*columns, *(name for row in rows for name in row)])))
        writer.writeheader()
        writer.writerows(rows)


def read_metrics(path: Path) -> list[dict[str, str]]:
    """Read the rows that have a step. A missing file has none."""
    if not path.is_file():
        return []
    rows: list[dict[str, str]] = []
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file, suppress(csv.Error):
        rows.extend(csv.DictReader(line.replace("\0", "") for line in file))
    whole = [row for row in rows if re.fullmatch("[0-9]{1,18}", row.get("step") or "")]
    return [{name: value or "" for name, value in row.items() if name} for row in whole]


def column_points(rows: Sequence[Mapping[str, str]], column: str) -> list[tuple[int, float]]:
    """List a column's finite values with their steps."""
    points = []
    for row in rows:
        with suppress(KeyError, ValueError):  # an empty cell, or one that a spreadsheet has made its own
            if math.isfinite(float(row[column])):
                points.append((int(row["step"]), float(row[column])))
    return points


def on_latest_clips(rows: Sequence[Mapping[str, str]]) -> list[Mapping[str, str]]:
    """Keep the rows whose eval losses were measured on the same clips as the last one. Only those can be compared."""
    evaluated = [row for row in rows if row.get("eval_loss")]
    return [row for row in rows if not evaluated or row.get(EVAL_CLIPS, "") == evaluated[-1].get(EVAL_CLIPS, "")]
