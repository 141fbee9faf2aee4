"""Compare a run, in report.html, with the runs in the folders beside it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from html import escape
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import first_few, plural
from ..files.metrics import EVAL_CLIPS, column_points, on_latest_clips, read_run_numbers
from ..files.run_files import CONFIG, METRICS
from ..settings.config_file import DERIVED_KEYS, read_config
from ..settings.derived import BestBy
from .best import best_checkpoint
from .curves import Rows, last_value, titled_chart
from .html import COLOURS, Points, table

_MAX_NAMED = 20  # of the runs that are left out


def other_runs_section(folder: Path, rows: Rows, by: BestBy) -> Iterator[str]:
    """Yield the HTML that compares this run's curves and settings with those of the latest runs beside it."""
    folder = folder.resolve()
    changed_at = _runs_beside(folder)
    if not changed_at:
        yield '<p class="soft">No other run was in the same parent folder when this page was written.</p>'
        return
    latest_first = sorted(changed_at, key=changed_at.__getitem__, reverse=True)
    room = len(COLOURS) - 1
    shown = sorted(latest_first[:room])  # by name, or runs that are still going would swap colours at each reload
    runs = {folder: rows} | {run: _cached_rows(run, changed_at[run]) for run in shown}
    colours = dict(zip(runs, COLOURS))
    yield f'<details id="others"><summary>Beside other runs ({len(shown)})</summary>'
    yield _which_runs(folder, shown, left_out=latest_first[room:])
    yield '<div class="charts">'
    yield _compare_evals(runs, colours, by)
    if by.column != "eval_loss":  # which the other runs are more likely to have
        yield _compare_evals(runs, colours, BestBy("eval_loss", suffix=""))
    losses = _column_by_run(runs, "loss")
    curves = {run.name: points for run, points in losses.items()}
    legends = [last_value(name, points) for name, points in curves.items()]
    yield titled_chart("Loss", curves, [colours[run] for run in losses], legends)
    yield "</div>"
    yield from _differences(list(runs))
    yield "</details>"


def _runs_beside(folder: Path) -> dict[Path, int]:
    """Return the runs that share a parent folder with this one, each with the time at which it last logged."""
    runs = {}
    for metrics in folder.parent.glob(f"*/{METRICS}"):
        with suppress(OSError):
            if metrics.parent != folder and metrics.with_name(CONFIG).is_file():
                runs[metrics.parent] = metrics.stat().st_mtime_ns
    return runs


def _which_runs(folder: Path, shown: Sequence[Path], left_out: Sequence[Path]) -> str:
    """Return a paragraph that names the runs in the comparison, and says which are not in it."""
    names = ", ".join(run.name for run in shown)
    sentences = [f"This compares {folder.name} with {plural(len(shown), 'other run')} in {folder.parent}: {names}."]
    if left_out:
        older_names = first_few([run.name for run in left_out], _MAX_NAMED)
        sentences.append(f"For lack of room it leaves out {plural(len(left_out), 'older run')}: {older_names}.")
    sentences.append("It shows them as they were when this page was written. A later run is only in a later report.")
    return f'<p class="soft">{escape(" ".join(sentences))}</p>'


def _compare_evals(runs: Mapping[Path, Rows], colours: Mapping[Path, str], by: BestBy) -> str:
    """Return a chart of one of the eval's numbers, with each run's best checkpoint by that number.

    A run is marked if its eval clips are not those of the first, since its values then cannot be compared.
    """
    eval_rows = {}
    for run, rows in runs.items():
        eval_rows[run] = [row for row in on_latest_clips(rows) if row.get(by.column)]
    values = _column_by_run(eval_rows, by.column)
    # Clips without a name match no others.
    eval_clips = {run: eval_rows[run][-1].get(EVAL_CLIPS) or run for run in values}
    first_clips = next(iter(eval_clips.values()), None)

    curves = {}
    legends = []
    for run, points in values.items():
        name = run.name if eval_clips[run] == first_clips else f"{run.name} (on other clips)"
        curves[name] = points
        legends.append(f"{name}: {_best_of(run, runs[run], points, by)}")
    direction = "higher" if by.suffix == ":max" else "lower"
    title = "Eval loss" if by.column == "eval_loss" else by.column
    lacking = [run for run in runs if run not in values]
    legends += [f"{run.name}: not measured" for run in lacking]
    in_order = [colours[run] for run in [*values, *lacking]]
    return titled_chart(f"{title} ({direction} is better)", curves, in_order, legends)


def _best_of(run: Path, rows: Rows, points: Points, by: BestBy) -> str:
    """Return the words for a run's best checkpoint, or for its best step if no checkpoint has a value."""
    with suppress(OSError):  # another user's run may not be readable
        if best := best_checkpoint(run, by, rows):
            checkpoint, value = best
            return f"best {value:.4g} at {checkpoint.name}"
    step, value = min(points, key=lambda point: by.badness(point[1]))
    return f"best {value:.4g} at step {step:,}, which has no checkpoint"


def _column_by_run(runs: Mapping[Path, Rows], column: str) -> dict[Path, Points]:
    """Return a column's curve for each run that has one."""
    curves = {run: column_points(rows, column) for run, rows in runs.items()}
    return {run: points for run, points in curves.items() if points}


def _differences(runs: Sequence[Path]) -> Iterator[str]:
    """Yield a table of the settings in which these runs differ."""
    configs = [_config_of(run) for run in runs]
    rows = []
    for name in dict.fromkeys(chain(*configs)):
        values = [_setting(config, name) for config in configs]
        if name not in ("output_dir", DERIVED_KEYS) and len(set(values)) > 1:
            rows.append((escape(name), *values))
    if rows:
        run_names = [escape(run.name) for run in runs]
        yield "<p>These settings differ between the runs.</p>"
        yield from table(("Setting", *run_names), rows, kind="comparison")


def _setting(config: Mapping[str, Any], name: str) -> str:
    """Return the HTML of a run's value for a flag. An empty cell would not show on a phone, where rows wrap."""
    value = config.get(name)
    return "not set" if value in (None, "") else escape(str(value))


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
