"""Write report.html: how far a run is, its best checkpoint, its curves, its samples and its settings."""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from urllib.parse import quote

from ..html import COLOURS, Points, line_chart, table, write_page
from ..metrics import BASELINE_FILE, read_metrics
from ..model.lora import LORA_FILES, has_lora_file
from ..settings.derived import best_by
from .folder import best_checkpoint

_CHARTS = {
    "Eval loss (fixed noise)": ("eval_loss", "eval_loss_ema"),
    "Loss": ("loss",),
    "Learning rate": ("lr",),
    "Prodigy's effective learning rate": ("effective_lr",),
    "Gradient norm": ("grad_norm",),
}
_UNCHARTED = ("step", "step_time", "peak_memory_gib", "skipped")
_MAX_POINTS = 300  # longer curves are averaged in equal bins


class Pace(NamedTuple):
    """How far along the run is, for the report."""

    total_steps: int
    is_running: bool
    seconds_a_step: float | None = None  # lately, with the time that evaluation, samples and saving take


def write_report(
    folder: Path,
    settings: Mapping[str, Any],
    samples: Sequence[tuple[str, Mapping[int, Path]]],
    pace: Pace | None = None,
) -> None:
    """Write report.html: the run's progress, its best checkpoint, its curves, its samples and its settings.

    `samples` holds each prompt with its videos by step.
    """
    rows = read_metrics(folder / "metrics.csv")
    with suppress(OSError, ValueError):
        rows.insert(0, {"step": "0"} | {k: str(v) for k, v in json.loads((folder / BASELINE_FILE).read_text()).items()})

    def curve(column: str) -> Points:
        points = []
        for row in rows:
            with suppress(KeyError, ValueError):  # an empty cell, or one that a spreadsheet has made its own
                if math.isfinite(float(row[column])):
                    points.append((float(row["step"]), float(row[column])))
        size = -(-len(points) // _MAX_POINTS) or 1
        bins = (points[i : i + size] for i in range(0, len(points), size))
        return [(part[-1][0], fmean(y for _, y in part)) for part in bins]

    def body() -> Iterator[str]:
        yield _progress(int(rows[-1]["step"]) if rows else 0, pace)
        yield _best(folder, best_by(settings), curve(best_by(settings)), bool(settings.get("eval_data_root")))
        yield '<div class="charts">'
        for title, columns in _charts(rows).items():
            if curves := {column: points for column in columns if (points := curve(column))}:
                yield _chart(title, curves)
        yield "</div>"
        if samples:
            yield "<h2>Samples</h2>"
        for prompt, videos in samples:
            yield f'<h3>{escape(prompt)}</h3><div class="strip">'
            for step, path in sorted(videos.items()):
                source = quote(path.relative_to(folder).as_posix())
                yield f'<figure><video src="{source}" controls loop muted playsinline preload="auto"></video>'
                yield f"<figcaption>step {step}</figcaption></figure>"
            yield "</div>"
        yield "<h2>Settings</h2>"
        given = ((name, escape(str(value))) for name, value in settings.items() if value not in (None, {}))
        yield from table(("Flag", "Value"), given)

    write_page(
        folder / "report.html", f"Training report: {folder.resolve().name}", body(), bool(pace and pace.is_running)
    )


def _charts(rows: Sequence[Mapping[str, str]]) -> dict[str, tuple[str, ...]]:
    """Choose each chart's columns: the usual ones, and one chart for each other number, with its EMA's curve."""
    known = {*_UNCHARTED, *(column for columns in _CHARTS.values() for column in columns)}
    others = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in known]
    own = [name for name in others if not (name.endswith("_ema") and name.removesuffix("_ema") in others)]
    return _CHARTS | {name: (name, f"{name}_ema") for name in own}


def _progress(step: int, pace: Pace | None) -> str:
    if pace is None:
        return f"<p>After step {step:,}.</p>"
    state = "The run has finished." if step >= pace.total_steps else "The run has stopped."
    if pace.is_running:
        state = f"This page was written at {time.strftime('%H:%M')}, and reloads by itself."
        if pace.seconds_a_step:
            state = f"About {_duration((pace.total_steps - step) * pace.seconds_a_step)} to go at this pace. {state}"
    done = f"<b>Step {step:,} of {pace.total_steps:,} ({step / pace.total_steps:.0%}).</b>"
    return f'<p>{done} {state}</p><progress value="{step}" max="{pace.total_steps}"></progress>'


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


def _best(folder: Path, column: str, eval_curve: Points, is_held_out: bool) -> str:
    if not eval_curve:
        return '<p class="soft">With --eval_steps, this page shows whether it learns, and the best checkpoint.</p>'
    if not (best := best_checkpoint(folder, column)):
        return '<p class="soft">No checkpoint has an eval loss yet: --eval_steps must divide its step.</p>'
    path, loss = best
    name = "eval loss" if column == "eval_loss" else escape(column)
    text = f"<b>The best checkpoint is {path.name}</b>, with an {name} of {loss:.4g}"
    text += f" against {eval_curve[0][1]:.4g} before training. " if eval_curve[0][0] == 0 else ". "
    if has_lora_file(path):
        text += f"Its weights are in <code>{escape(str(path / LORA_FILES['diffusers']))}</code>."
    else:
        text += (
            f"For its weights, run <code>python export.py --checkpoint {escape(str(path))} --output_dir best</code>."
        )
    if not is_held_out:
        text += (
            ' <span class="soft">That loss is on training clips, so it cannot show overfitting. Look at samples.</span>'
        )
    return f"<p>{text}</p>"


def _chart(title: str, curves: Mapping[str, Points]) -> str:
    legend = ""
    for (name, points), colour in zip(curves.items(), COLOURS):
        label = f"{escape(name)} " if len(curves) > 1 else ""
        legend += f' <span style="color:{colour}">{label}{points[-1][1]:.4g}</span>'
    return f"<figure><b>{escape(title)}</b>{legend}{line_chart(curves)}</figure>"
