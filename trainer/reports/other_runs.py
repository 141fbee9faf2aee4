"""Compare a run, in report.html, with the runs in the folders beside it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from html import escape
from itertools import chain
from pathlib import Path
from typing import Any

from ..files.metrics import EVAL_CLIPS, column_points, on_latest_clips, read_run_numbers
from ..files.run_files import CONFIG
from ..settings.config_file import DERIVED_KEYS, read_config
from .curves import Rows, titled_chart
from .html import COLOURS, Points, table


def other_runs_section(folder: Path, rows: Rows) -> Iterator[str]:
    """Compare this run's curves and settings with those of the latest runs in the folders beside it."""
    folder = folder.resolve()
    others = _runs_beside(folder)
    if not others:
        return
    runs = {folder: rows} | others
    colours = dict(zip(runs, COLOURS))
    yield '<details id="others"><summary>Beside other runs</summary><div class="charts">'
    yield _compare_eval_losses(runs, colours)
    losses = _column_by_run(runs, "loss")
    yield titled_chart("Loss", {run.name: points for run, points in losses.items()}, [colours[run] for run in losses])
    yield "</div>"
    yield from _differences(list(runs))
    yield "</details>"


def _runs_beside(folder: Path) -> dict[Path, Rows]:
    """Return the rows of the latest runs that share a parent folder with this one, as many as there are colours for."""
    runs = []
    for metrics in folder.parent.glob("*/metrics.csv"):
        with suppress(OSError):
            if metrics.parent != folder and metrics.with_name(CONFIG).is_file():
                runs.append((metrics.stat().st_mtime_ns, metrics.parent))
    latest = sorted(runs, reverse=True)[: len(COLOURS) - 1]
    return {run: _cached_rows(run, mtime) for mtime, run in latest}


def _compare_eval_losses(runs: Mapping[Path, Rows], colours: Mapping[Path, str]) -> str:
    """Chart the runs' eval losses, and mark each run whose eval clips are not those of the first."""
    eval_rows = {}
    eval_clips = {}
    for run, rows in runs.items():
        eval_rows[run] = [row for row in on_latest_clips(rows) if row.get("eval_loss")]
        if eval_rows[run]:
            eval_clips[run] = eval_rows[run][-1].get(EVAL_CLIPS) or run  # clips without a name match no others
    first_clips = next(iter(eval_clips.values()), None)

    losses = _column_by_run(eval_rows, "eval_loss")
    curves = {}
    for run, points in losses.items():
        name = run.name if eval_clips[run] == first_clips else f"{run.name} (on other clips)"
        curves[name] = points
    return titled_chart("Eval loss", curves, [colours[run] for run in losses])


def _column_by_run(runs: Mapping[Path, Rows], column: str) -> dict[Path, Points]:
    """Return a column's curve for each run that has one."""
    curves = {run: column_points(rows, column) for run, rows in runs.items()}
    return {run: points for run, points in curves.items() if points}


def _differences(runs: Sequence[Path]) -> Iterator[str]:
    """Yield a table of the settings in which these runs differ."""
    configs = [_config_of(run) for run in runs]
    rows = []
    for name in dict.fromkeys(chain(*configs)):
        values = [escape(str(config.get(name) or "")) for config in configs]
        if name not in ("output_dir", DERIVED_KEYS) and len(set(values)) > 1:
            rows.append((escape(name), *values))
    if rows:
        run_names = [escape(run.name) for run in runs]
        yield from table(("Setting", *run_names), rows)


def _config_of(run: Path) -> dict[str, Any]:
    try:
        return _cached_config(run / CONFIG, (run / CONFIG).stat().st_mtime_ns)
    except (ValueError, OSError):
        return {}


# The report is rewritten often. `mtime` is in a cache's key, so that only a changed file is read again.
@lru_cache
def _cached_config(path: Path, mtime: int) -> dict[str, Any]:
    return read_config(path)


@lru_cache(maxsize=len(COLOURS))
def _cached_rows(folder: Path, mtime: int) -> Rows:
    try:
        return read_run_numbers(folder)
    except OSError:
        return []
