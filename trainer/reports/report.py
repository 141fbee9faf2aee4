"""Write report.html: how far a run is, its best checkpoint, its curves, its samples and its settings."""

import time
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from ..console import duration
from ..errors import Diverged
from ..files.metrics import read_run_numbers
from ..files.run_files import REPORT
from ..model.cogvideox import Base
from ..model.exports import export_header, exported_step
from ..settings.derived import best_by
from ..toolbox import checkpointing
from .best import best_section
from .commands import how_to_export
from .curves import charts_section
from .html import table, write_page
from .other_runs import other_runs_section
from .samples import samples_section

_MIN_PATIENCE = 180  # seconds without an update, after which a live page says so


class Pace(NamedTuple):
    """How far along the run is, for the report."""

    total_steps: int
    is_running: bool
    seconds_a_step: float | None = None  # lately, with the time that evaluation, samples and saving take
    error: Exception | None = None  # that ended the run


def write_report(
    folder: Path, settings: Mapping[str, Any], pace: Pace | None = None, patience: float = 0, base: Base | None = None
) -> None:
    """Write report.html, from the files in the run's folder.

    A live page that is older than `patience` seconds, and than a few minutes, says that it has not been updated.
    The commands that sample a checkpoint need the run's `base`.
    """
    rows = read_run_numbers(folder)

    def body() -> Iterator[str]:
        step = int(rows[-1]["step"]) if rows else 0
        yield _progress_section(folder, step, pace, max(patience, _MIN_PATIENCE))
        yield from best_section(folder, settings, rows, base)
        yield from charts_section(rows)
        yield from other_runs_section(folder, rows, best_by(settings))
        yield from samples_section(folder)
        yield from _settings_section(settings)

    title = f"Training report: {folder.resolve().name}"
    write_page(folder / REPORT, title, body(), reloads=bool(pace and pace.is_running))


def _progress_section(folder: Path, step: int, pace: Pace | None, patience: float) -> str:
    """Return the HTML that says how far the run is, and whether it is running, has failed, finished or stopped."""
    written = f"This page was written at {time.strftime('%H:%M on %Y-%m-%d')}"
    if pace is None:
        return f"<p>{written}, after step {step:,}.</p>"
    advice = _how_to_go_on(folder)
    if pace.is_running:
        state = f"{written}, and reloads by itself."
        if pace.seconds_a_step and step < pace.total_steps:
            seconds_left = (pace.total_steps - step) * pace.seconds_a_step
            state = f"The run has about {duration(seconds_left)} to go at this pace. {state}"
        # Once the page is stale, page.js shows this in place of the sentences above.
        advice = (
            f'<div id="stale" data-after="{time.time() + patience:.0f}" hidden><p class="flag">{written}, and has not '
            "been updated since. Unless the run is making samples, it has been killed, or this page is a copy.</p>"
            f"{advice}</div>"
        )
    elif pace.error:
        reason = escape(str(pace.error) or type(pace.error).__name__)
        if isinstance(pace.error, Diverged):
            advice = ""  # the error's message says what to do
        state = f'<span class="flag">The run has failed: {reason}.</span> {written}.'
    elif step >= pace.total_steps and exported_step(folder) == step:
        state = f"The run has finished. {written}."
        advice = ""
    elif exported_step(folder) == step and "paused" not in export_header(folder):
        state = f"The script has ended the run early. {written}."
        advice = ""
    else:
        state = f"The run has stopped. {written}."
    done = f"<b>Step {step:,} of {pace.total_steps:,} ({step / pace.total_steps:.0%}).</b>"
    bar = f'<progress aria-label="steps" value="{step}" max="{pace.total_steps}"></progress>'
    return f'<p id="state">{done} {state}</p>{bar}{advice}'


def _how_to_go_on(folder: Path) -> str:
    """Return the HTML that tells the reader what to do with a run that has ended early."""
    checkpoints = checkpointing.list_checkpoints(folder)
    if not checkpoints:
        return (
            "<p>The run had saved no checkpoint when this page was written. Without one, the same command with "
            "--resume_from_checkpoint latest starts again from the first step.</p>"
        )
    latest = checkpoints[-1]
    advice = "To go on, run the same command with --resume_from_checkpoint latest."
    if exported_step(folder) == checkpointing.checkpoint_step(latest):
        return f"<p>{advice}</p>"
    return f"<p>{advice} To export {latest.name}, which is the latest, run:</p>{how_to_export(latest)}"


def _settings_section(settings: Mapping[str, Any]) -> Iterator[str]:
    yield "<h2>Settings</h2>"
    rows = [(name, escape(str(value))) for name, value in settings.items() if value not in (None, {})]
    yield from table(("Flag", "Value"), rows)
