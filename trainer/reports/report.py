"""Write report.html: how far a run is, its best checkpoint, its curves, its samples and its settings."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from html import escape
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ..console import as_installed, command_line, duration
from ..errors import Diverged
from ..files.metrics import EVAL_CLIPS, column_points, on_latest_clips, read_metrics, read_run_numbers
from ..files.run_files import CONFIG, EXTRA_FILE, METRICS, REPORT
from ..files.video import read_tags
from ..model.adapter_files import has_lora_file
from ..model.exports import exported_step
from ..settings.config_file import DERIVED_KEYS, read_config
from ..settings.derived import BestBy, best_by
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
_MIN_PATIENCE = 180  # seconds without an update, after which a live page says so


class Pace(NamedTuple):
    """How far along the run is, for the report."""

    total_steps: int
    is_running: bool
    seconds_a_step: float | None = None  # lately, with the time that evaluation, samples and saving take
    error: Exception | None = None  # that ended the run


class _Sample(NamedTuple):
    step: int
    prompt_index: int
    path: Path


def write_report(folder: Path, settings: Mapping[str, Any], pace: Pace | None = None, patience: float = 0) -> None:
    """Write report.html, from the files in the run's folder.

    A live page that is older than `patience` seconds, and than a few minutes, says that it has not been updated.
    """
    rows = read_run_numbers(folder)

    def body() -> Iterator[str]:
        step = int(rows[-1]["step"]) if rows else 0
        yield _progress_section(folder, step, pace, max(patience, _MIN_PATIENCE))
        yield _best_section(folder, settings, rows)
        yield from _charts_section(rows)
        yield from _other_runs_section(folder, rows)
        yield from _samples_section(folder)
        yield from _settings_section(settings)

    title = f"Training report: {folder.resolve().name}"
    write_page(folder / REPORT, title, body(), reloads=bool(pace and pace.is_running))


def best_checkpoint(folder: Path, by: BestBy) -> tuple[Path, float] | None:
    """Return the checkpoint with the best value in a column of metrics.csv, and that value.

    Only values on the latest eval clips count. Of two equal checkpoints, the later one wins.
    """
    rows = on_latest_clips(read_metrics(folder / METRICS))
    value_at_step = dict(column_points(rows, by.column))
    candidates = []
    for path in reversed(checkpointing.list_checkpoints(folder)):
        step = checkpointing.checkpoint_step(path)
        if step in value_at_step:
            candidates.append((path, value_at_step[step]))
    return min(candidates, key=lambda candidate: by.badness(candidate[1]), default=None)


# ---- Progress ----


def _progress_section(folder: Path, step: int, pace: Pace | None, patience: float) -> str:
    """Say how far the run is, and whether it is running, has failed, has finished or has stopped."""
    written = f"This page was written at {time.strftime('%H:%M on %Y-%m-%d')}"
    if pace is None:
        return f"<p>After step {step:,}. {written}.</p>"
    advice = _how_to_go_on(folder)
    if pace.is_running:
        state = f"{written}, and reloads by itself."
        if pace.seconds_a_step and step < pace.total_steps:
            seconds_left = (pace.total_steps - step) * pace.seconds_a_step
            state = f"About {duration(seconds_left)} to go at this pace. {state}"
        # Once the page is stale, page.js shows this second span in place of the sentences above.
        state += (
            f'</span><span id="stale" class="flag" data-after="{time.time() + patience:.0f}" hidden>{written}, and has '
            f"not been updated since. Unless it is making samples, the run has been killed, or this is a copy. {advice}"
        )
    elif pace.error:
        reason = escape(str(pace.error) or type(pace.error).__name__)
        if isinstance(pace.error, Diverged):
            advice = ""  # the error's message says what to do
        state = f'<span class="flag">The run has failed: {reason}.</span> {advice} {written}.'
    elif step >= pace.total_steps and exported_step(folder) == step:
        state = f"The run has finished. {written}."
    else:
        state = f"The run has stopped. {advice} {written}."
    done = f"<b>Step {step:,} of {pace.total_steps:,} ({step / pace.total_steps:.0%}).</b>"
    bar = f'<progress aria-label="steps" value="{step}" max="{pace.total_steps}"></progress>'
    return f'<p><span id="state">{done} {state}</span></p>{bar}'


def _how_to_go_on(folder: Path) -> str:
    advice = "The same command with --resume_from_checkpoint latest goes on."
    checkpoints = checkpointing.list_checkpoints(folder)
    if checkpoints and exported_step(folder) != checkpointing.checkpoint_step(checkpoints[-1]):
        advice += f" To export its last checkpoint, run {_export_command(checkpoints[-1], 'exported')}."
    return advice


def _export_command(checkpoint: Path, folder_suffix: str) -> str:
    flags = ["--checkpoint", checkpoint, "--output_dir", f"{checkpoint.parent}-{folder_suffix}"]
    return f"<code>{as_installed('python export.py')} {escape(command_line(*flags))}</code>"


# ---- The best checkpoint ----


def _best_section(folder: Path, settings: Mapping[str, Any], all_rows: Rows) -> str:
    """Name the best checkpoint, where its weights are, and what its eval loss does not show."""
    by = best_by(settings)
    column = by.column
    rows = on_latest_clips(all_rows)
    loss_at_step = dict(column_points(rows, column))
    if not loss_at_step:
        return '<p class="soft">With --eval_share, this page shows whether it learns, and the best checkpoint.</p>'
    best = best_checkpoint(folder, by)
    if not best:
        return '<p class="soft">No checkpoint has an eval loss yet: --eval_steps must divide its step.</p>'
    checkpoint, loss = best

    loss_name = "eval loss" if column == "eval_loss" else escape(column)
    baseline = loss_at_step.get(0)
    comparison = "" if baseline is None else f" against {baseline:.4g} before training"
    sentences = [f"<b>The best checkpoint is {checkpoint.name}</b>, with an {loss_name} of {loss:.4g}{comparison}."]
    if baseline is not None and by.badness(loss) > by.badness(baseline):
        sentences.append('<span class="flag">That is worse than the base model. Try a lower --learning_rate.</span>')
    if len(loss_at_step) < len(column_points(all_rows, column)):
        sentences.append("The eval clips changed in this run, and only losses on the latest ones are compared.")

    # With an EMA, each loss has a second column for the averaged weights. A score is only ever of those.
    ema_loss_at_step = dict(column_points(rows, f"{column}_ema"))
    ema_loss = ema_loss_at_step.get(checkpointing.checkpoint_step(checkpoint))
    info = checkpointing.read_checkpoint_info(checkpoint)
    sentences.append(_where_the_weights_are(checkpoint, is_ema=info["ema"] and ema_loss is None))
    if ema_loss is not None:
        sentences.append(
            f"The samples are of the averaged weights (EMA), which have {ema_loss:.4g} there. "
            f"--best_by {escape(column)}_ema{by.suffix} would choose by those."
        )
    is_held_out = settings.get("eval_data_root") or info.get("held_out")
    if not is_held_out:
        sentences.append('<span class="soft">That loss is on training clips, so it cannot show overfitting.</span>')
    return f"<p>{' '.join(sentences)}</p>"


def _where_the_weights_are(checkpoint: Path, is_ema: bool) -> str:
    if is_ema:
        return f"For its averaged weights, run {_export_command(checkpoint, 'best')}, and take those in ema/."
    if not has_lora_file(checkpoint):
        return f"For its weights, run {_export_command(checkpoint, 'best')}."
    paths = [checkpoint / checkpointing.LORA_FILES["diffusers"], checkpoint / EXTRA_FILE]
    files = [f"<code>{escape(str(path))}</code>" for path in paths if path.is_file()]
    return f"Its weights are in {' together with '.join(files)}."


# ---- Charts ----


def _charts_section(rows: Rows) -> Iterator[str]:
    yield '<div class="charts">'
    for title, columns in _chart_columns(rows).items():
        curves: dict[str, Points] = {}
        for column in columns:
            curves.update(_curves(rows, column))
        yield _chart(title, curves)
    yield "</div>"


def _chart_columns(rows: Rows) -> dict[str, tuple[str, ...]]:
    """Return each chart's columns by its title. Each number of a script's own gets a chart, with its EMA's curve."""
    built_in = {*_UNCHARTED, *chain(*_CHARTS.values())}
    logged = dict.fromkeys(chain.from_iterable(rows))  # in the order in which they first appear
    script_columns = [name for name in logged if name not in built_in]
    charts = dict(_CHARTS)
    for name in script_columns:
        is_ema_of_another = name.endswith("_ema") and name.removesuffix("_ema") in script_columns
        if not is_ema_of_another:
            charts[name] = (name, f"{name}_ema")
    return charts


def _curves(rows: Rows, column: str) -> Iterator[tuple[str, Points]]:
    """Yield a column's curve with its name. Eval losses on other clips than the latest are a second curve."""
    latest_rows = on_latest_clips(rows) if column.startswith("eval_") else rows
    if points := column_points(latest_rows, column):
        yield column, points
    latest_steps = {row["step"] for row in latest_rows}
    earlier_rows = [row for row in rows if row["step"] not in latest_steps]
    if points := column_points(earlier_rows, column):
        yield f"{column} on earlier clips", points


def _chart(title: str, curves: Mapping[str, Points], colours: Sequence[str] = COLOURS) -> str:
    """Return a chart under its title and each curve's last value, or nothing if there is no curve."""
    if not curves:
        return ""
    legend = ""
    for (name, points), colour in zip(curves.items(), colours):
        label = f"{escape(name)} " if len(curves) > 1 else ""
        _, last_value = points[-1]
        legend += f' <span style="color:{colour}">{label}{last_value:.4g}</span>'
    return f"<figure><b>{escape(title)}</b>{legend}{line_chart(curves, colours=colours)}</figure>"


# ---- Other runs ----


def _other_runs_section(folder: Path, rows: Rows) -> Iterator[str]:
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
    yield _chart("Loss", {run.name: points for run, points in losses.items()}, [colours[run] for run in losses])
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
    return _chart("Eval loss", curves, [colours[run] for run in losses])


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


# ---- Samples and settings ----


def _samples_section(folder: Path) -> Iterator[str]:
    """Show a row of videos for each prompt and seed, also for those that a resumed run no longer samples."""
    rows: dict[str, list[_Sample]] = {}  # by the prompt's words and the seed, since a resume may move it in the list
    for path in sorted(folder.glob("samples/step-*.mp4")):
        if match := re.fullmatch(r"step-(\d+)-(\d+)-(.*-(?:seed|score).*)", path.stem):
            step, prompt_index, name = match.groups()
            rows.setdefault(name, []).append(_Sample(int(step), int(prompt_index), path))
    if rows:
        yield "<h2>Samples</h2>"

    def latest_first(name: str) -> tuple[int, int]:
        latest = rows[name][-1]
        return -latest.step, latest.prompt_index

    for name in sorted(rows, key=latest_first):
        yield from _sample_row(folder, name, rows[name])


def _sample_row(folder: Path, name: str, samples: Sequence[_Sample]) -> Iterator[str]:
    """Show the videos of one prompt and seed, step by step."""
    label, _, seed = name.rpartition("-seed")
    all_tags = [_cached_tags(sample.path, sample.path.stat().st_mtime_ns) for sample in samples]
    prompt = all_tags[-1].get("prompt") or label.replace("-", " ")  # a video without tags has only its file's name
    details = f"seed {seed}"
    if image := all_tags[-1].get("image"):
        details += f", {image}"
    if score := all_tags[-1].get("score"):  # a video from a script's `score`
        prompt = all_tags[-1]["clip"]
        details = score
    yield f'<h3>{escape(prompt)} <span class="soft">{escape(details)}</span></h3><div class="strip">'
    for sample, tags in zip(samples, all_tags):
        address = quote(sample.path.relative_to(folder).as_posix())
        # With each video's size, the page has its full length before the videos load.
        size = f'width="{tags.get("width")}" height="{tags.get("height")}"'
        yield f'<figure><video src="{address}" {size} controls loop muted playsinline preload="auto"></video>'
        yield f"<figcaption>step {sample.step}</figcaption></figure>"
    yield "</div>"


def _settings_section(settings: Mapping[str, Any]) -> Iterator[str]:
    yield "<h2>Settings</h2>"
    rows = [(name, escape(str(value))) for name, value in settings.items() if value not in (None, {})]
    yield from table(("Flag", "Value"), rows)


# ---- Caches. The report is rewritten often, and `mtime` is in each key so that only a changed file is read again ----


@lru_cache(maxsize=4096)
def _cached_tags(path: Path, mtime: int) -> dict[str, Any]:
    return read_tags(path)


@lru_cache
def _cached_config(path: Path, mtime: int) -> dict[str, Any]:
    return read_config(path)


@lru_cache(maxsize=len(COLOURS))
def _cached_rows(folder: Path, mtime: int) -> Rows:
    try:
        return read_run_numbers(folder)
    except OSError:
        return []
