"""Write report.html: how far a run is, its best checkpoint, its curves, its samples and its settings."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ..console import as_installed, command_line, duration
from ..errors import Diverged
from ..files.metrics import EVAL_CLIPS, column_points, on_latest_clips, read_metrics
from ..files.run_files import BASELINE_FILE, CONFIG, EXTRA_FILE, METRICS, REPORT
from ..files.video import read_tags
from ..model.adapter_files import has_lora_file
from ..model.exports import exported_step
from ..settings.config_file import DERIVED_KEYS, read_config
from ..settings.derived import best_by
from ..toolbox import checkpointing
from .html import COLOURS, Points, line_chart, table, write_page

Rows = Sequence[Mapping[str, str]]
_CHARTS = {
    "Eval loss (fixed noise)": ("eval_loss", "eval_loss_ema"),
    "Loss": ("loss",),
    "Learning rate": ("lr",),
    "Prodigy's effective learning rate": ("effective_lr",),
    "Gradient norm": ("grad_norm",),
}
_UNCHARTED = ("step", "step_time", "peak_memory_gib", "skipped", EVAL_CLIPS)
_LEAST_PATIENCE = 180  # seconds without an update, after which a live page says so


class Pace(NamedTuple):
    """How far along the run is, for the report."""

    total_steps: int
    is_running: bool
    seconds_a_step: float | None = None  # lately, with the time that evaluation, samples and saving take
    error: Exception | None = None  # that ended it


def write_report(
    folder: Path,
    settings: Mapping[str, Any],
    pace: Pace | None = None,
    patience: float = 0,
) -> None:
    """Write report.html, from the files in the run's folder.

    A live page that is older than `patience` seconds, and than a few minutes, says that it has not been updated.
    """
    rows = _read_rows(folder)

    def body() -> Iterator[str]:
        yield _progress(folder, int(rows[-1]["step"]) if rows else 0, pace, max(patience, _LEAST_PATIENCE))
        yield _best(folder, settings, rows)
        yield '<div class="charts">'
        for title, columns in _charts(rows).items():
            yield _chart(title, {name: points for column in columns for name, points in _curves(rows, column)})
        yield "</div>"
        yield from _other_runs(folder, rows)
        yield from _samples(folder)
        yield "<h2>Settings</h2>"
        given = ((name, escape(str(value))) for name, value in settings.items() if value not in (None, {}))
        yield from table(("Flag", "Value"), given)

    title = f"Training report: {folder.resolve().name}"
    write_page(folder / REPORT, title, body(), reloads=bool(pace and pace.is_running))


def _samples(folder: Path) -> Iterator[str]:
    """Show a row of videos for each prompt and seed, also for those that a resumed run no longer samples."""
    rows: dict[str, list[tuple[int, Path]]] = {}
    for path in sorted(folder.glob("samples/step-*.mp4")):
        if found := re.fullmatch(r"step-(\d+)-\d+-(.*-seed.*)", path.stem):  # a resume may move a prompt in the list
            rows.setdefault(found[2], []).append((int(found[1]), path))
    if rows:
        yield "<h2>Samples</h2>"
    for name, videos in sorted(rows.items(), key=lambda row: _latest_first(*row[1][-1])):
        label, _, seed = name.rpartition("-seed")
        tags = [_tags_at(path, path.stat().st_mtime_ns) for _, path in videos]
        about = ", ".join(filter(None, [f"seed {seed}", tags[-1].get("image")]))
        prompt = tags[-1].get("prompt") or label.replace("-", " ")  # a video without tags has only its file's name
        yield f'<h3>{escape(prompt)} <span class="soft">{escape(about)}</span></h3><div class="strip">'
        for (step, path), own in zip(videos, tags):
            source = quote(path.relative_to(folder).as_posix())
            # With its size, the page has its full length before the videos load.
            size = f'width="{own.get("width")}" height="{own.get("height")}"'
            yield f'<figure><video src="{source}" {size} controls loop muted playsinline preload="auto"></video>'
            yield f"<figcaption>step {step}</figcaption></figure>"
        yield "</div>"


def _latest_first(step: int, path: Path) -> tuple[int, int]:
    return -step, int(path.name.split("-")[2])


@lru_cache(maxsize=4096)
def _tags_at(path: Path, changed: int) -> dict[str, Any]:
    return read_tags(path)


def _read_rows(folder: Path) -> Rows:
    """Read metrics.csv, after a row for step 0 with the eval losses before training."""
    rows = read_metrics(folder / METRICS)
    with suppress(OSError, ValueError, AttributeError):
        rows.insert(0, {"step": "0"} | {k: str(v) for k, v in json.loads((folder / BASELINE_FILE).read_text()).items()})
    return rows


def _curves(rows: Rows, column: str) -> Iterator[tuple[str, Points]]:
    """Yield a column's curve by its name. Eval losses on other clips than the latest are a curve of their own."""
    latest = on_latest_clips(rows) if column.startswith("eval_") else rows
    if points := column_points(latest, column):
        yield column, points
    steps = {row["step"] for row in latest}
    if earlier := column_points([row for row in rows if row["step"] not in steps], column):
        yield f"{column} on earlier clips", earlier


def _charts(rows: Rows) -> dict[str, tuple[str, ...]]:
    """Choose each chart's columns: the usual ones, and one chart for each other number, with its EMA's curve."""
    known = {*_UNCHARTED, *(column for columns in _CHARTS.values() for column in columns)}
    others = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in known]
    own = [name for name in others if not (name.endswith("_ema") and name.removesuffix("_ema") in others)]
    return _CHARTS | {name: (name, f"{name}_ema") for name in own}


def _chart(title: str, curves: Mapping[str, Points], colours: Sequence[str] = COLOURS) -> str:
    legend = ""
    for (name, points), colour in zip(curves.items(), colours):
        label = f"{escape(name)} " if len(curves) > 1 else ""
        legend += f' <span style="color:{colour}">{label}{points[-1][1]:.4g}</span>'
    return f"<figure><b>{escape(title)}</b>{legend}{line_chart(curves, colours=colours)}</figure>" if curves else ""


def _progress(folder: Path, step: int, pace: Pace | None, patience: float) -> str:
    written = f"This page was written at {time.strftime('%H:%M on %Y-%m-%d')}"
    if pace is None:
        return f"<p>After step {step:,}. {written}.</p>"
    checkpoints, how = (
        checkpointing.list_checkpoints(folder),
        "The same command with --resume_from_checkpoint latest goes on.",
    )
    if checkpoints and exported_step(folder) != checkpointing.checkpoint_step(checkpoints[-1]):
        how += f" To export its last checkpoint, run {_export_command(checkpoints[-1], 'exported')}."
    if pace.is_running:
        state = f"{written}, and reloads by itself."
        if pace.seconds_a_step and step < pace.total_steps:
            state = f"About {duration((pace.total_steps - step) * pace.seconds_a_step)} to go at this pace. {state}"
        state += (
            f'</span><span id="stale" class="flag" data-after="{time.time() + patience:.0f}" hidden>{written}, and has '
            f"not been updated since. Unless it is making samples, the run has been killed, or this is a copy. {how}"
        )
    elif pace.error:
        why = escape(str(pace.error) or type(pace.error).__name__)
        how = "" if isinstance(pace.error, Diverged) else how  # its message says what to do
        state = f'<span class="flag">The run has failed: {why}.</span> {how} {written}.'
    elif step >= pace.total_steps and exported_step(folder) == step:
        state = f"The run has finished. {written}."
    else:
        state = f"The run has stopped. {how} {written}."
    done = f"<b>Step {step:,} of {pace.total_steps:,} ({step / pace.total_steps:.0%}).</b>"
    bar = f'<progress aria-label="steps" value="{step}" max="{pace.total_steps}"></progress>'
    return f'<p><span id="state">{done} {state}</span></p>{bar}'


def _export_command(checkpoint: Path, output: str) -> str:
    flags = ["--checkpoint", checkpoint, "--output_dir", f"{checkpoint.parent}-{output}"]
    return f"<code>{as_installed('python export.py')} {escape(command_line(*flags))}</code>"


def _best(folder: Path, settings: Mapping[str, Any], all_rows: Rows) -> str:
    column, rows = best_by(settings), on_latest_clips(all_rows)
    losses = dict(column_points(rows, column))
    if not losses:
        return '<p class="soft">With --eval_share, this page shows whether it learns, and the best checkpoint.</p>'
    if not (best := best_checkpoint(folder, column)):
        return '<p class="soft">No checkpoint has an eval loss yet: --eval_steps must divide its step.</p>'
    (path, loss), name = best, "eval loss" if column == "eval_loss" else escape(column)
    parts = [f"<b>The best checkpoint is {path.name}</b>, with an {name} of {loss:.4g}"]
    parts[0] += f" against {losses[0]:.4g} before training." if 0 in losses else "."
    if 0 in losses and loss > losses[0]:
        parts.append('<span class="flag">That is worse than the base model. Try a lower --learning_rate.</span>')
    if len(losses) < len(column_points(all_rows, column)):
        parts.append("The eval clips changed in this run, and only losses on the latest ones are compared.")

    if column.endswith("_ema"):
        parts.append(f"For its averaged weights, run {_export_command(path, 'best')}, and take those in ema/.")
    elif has_lora_file(path):
        files = [path / file for file in (checkpointing.LORA_FILES["diffusers"], EXTRA_FILE) if (path / file).is_file()]
        parts.append(f"Its weights are in {' together with '.join(f'<code>{escape(str(f))}</code>' for f in files)}.")
    else:
        parts.append(f"For its weights, run {_export_command(path, 'best')}.")
    averaged = dict(column_points(rows, f"{column}_ema")).get(checkpointing.checkpoint_step(path))
    if averaged is not None:
        parts.append(
            f"The samples are of the averaged weights (EMA), which have {averaged:.4g} there. "
            f"--best_by {escape(column)}_ema would choose by those."
        )
    if not (settings.get("eval_data_root") or checkpointing.read_checkpoint_info(path).get("held_out")):
        parts.append('<span class="soft">That loss is on training clips, so it cannot show overfitting.</span>')
    return f"<p>{' '.join(parts)}</p>"


def _other_runs(folder: Path, rows: Rows) -> Iterator[str]:
    """Lay the curves of the latest runs that lie beside this one over its own."""
    found = []
    for metrics in folder.resolve().parent.glob("*/metrics.csv"):
        with suppress(OSError):
            if metrics.parent != folder.resolve() and metrics.with_name(CONFIG).is_file():
                found.append((metrics.stat().st_mtime_ns, metrics.parent))
    runs = {path: _rows_at(path, changed) for changed, path in sorted(found, reverse=True)[: len(COLOURS) - 1]}
    if not runs:
        return
    runs = {folder.resolve(): rows} | runs
    colours = dict(zip(runs, COLOURS))
    evaluated = {run: [row for row in on_latest_clips(own) if row.get("eval_loss")] for run, own in runs.items()}
    clips = {run: own[-1].get(EVAL_CLIPS) or run for run, own in evaluated.items() if own}
    first = next(iter(clips.values()), None)
    yield '<details id="others"><summary>Beside other runs</summary><div class="charts">'
    for title, column, chosen in (("Eval loss", "eval_loss", evaluated), ("Loss", "loss", runs)):
        points = {run: curve for run, own in chosen.items() if (curve := column_points(own, column))}
        notes = {run: " (on other clips)" for run in points if chosen is evaluated and clips[run] != first}
        curves = {run.name + notes.get(run, ""): points[run] for run in points}
        yield _chart(title, curves, [colours[run] for run in points])
    yield "</div>"
    yield from _differences(list(runs))
    yield "</details>"


def _differences(runs: Sequence[Path]) -> Iterator[str]:
    """Tabulate the settings in which these runs differ."""
    configs: list[dict[str, Any]] = [{} for _ in runs]
    for config, run in zip(configs, runs):
        with suppress(ValueError, OSError):
            config |= _config_at(run / CONFIG, (run / CONFIG).stat().st_mtime_ns)
    names = dict.fromkeys(name for config in configs for name in config if name not in ("output_dir", DERIVED_KEYS))
    values = {name: [escape(str(config.get(name) or "")) for config in configs] for name in names}
    if different := [(escape(name), *each) for name, each in values.items() if len(set(each)) > 1]:
        yield from table(("Setting", *(escape(run.name) for run in runs)), different)


@lru_cache
def _config_at(path: Path, changed: int) -> dict[str, Any]:
    return read_config(path)


@lru_cache(maxsize=len(COLOURS))
def _rows_at(folder: Path, changed: int) -> Rows:
    with suppress(OSError):
        return _read_rows(folder)
    return []


def best_checkpoint(folder: Path, column: str = "eval_loss") -> tuple[Path, float] | None:
    """Find the checkpoint with the lowest value in a column of metrics.csv, and that value. Of equals, the later.

    Only losses on the latest eval clips count.
    """
    losses = dict(column_points(on_latest_clips(read_metrics(folder / METRICS)), column))
    found = [
        (path, losses[checkpointing.checkpoint_step(path)])
        for path in checkpointing.list_checkpoints(folder)
        if checkpointing.checkpoint_step(path) in losses
    ]
    return min(reversed(found), key=lambda pair: pair[1], default=None)
