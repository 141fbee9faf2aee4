"""One call per step feeds metrics.csv, the progress bar, report.html and the trackers."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..checkpointing import atomic_file
from ..device import peak_memory_gib, reset_peak_memory
from ..ema import smooth
from ..formats.metrics_file import BASELINE_FILE, MetricsFile
from ..startup.run import Run
from ..system.console import never_fatal, progress
from ..system.errors import UserError
from ..system.parallel import rank
from .report import Pace, write_report
from .trackers import open_trackers
from .validation import sample_files

COLUMNS = ["step", "loss", "grad_norm", "lr", "step_time", "peak_memory_gib", "eval_loss"]
COLUMNS += ["eval_loss_ema", "effective_lr", "skipped"]  # any other number gets its column when it is first logged
_REPORT_SECONDS = 15
_NO_METRICS = "metrics.csv could not be written; its rows are kept, and it is tried again at each step"


@contextmanager
def open_log(run: Run) -> Iterator[Callable[..., None]]:
    """Yield `log(step, videos=None, **numbers)`, with `step` from 1. It does nothing but on rank 0.

    A number of any name gets a column, a chart and a curve in the trackers. Calls for one step share its row.
    """
    if rank() > 0:
        yield lambda step, **values: None
        return
    table, average, next_report = MetricsFile(run.folder / "metrics.csv", COLUMNS), None, -math.inf
    step_ends: deque[float] = deque(maxlen=1000)
    with never_fatal(_NO_METRICS):
        table.write()
    with (
        open_trackers(run.args, run.notes["run_id"], run.steps.start) as track,
        progress("training", run.total_steps, initial=run.steps.start) as bar,
    ):

        def refresh_report(is_running: bool = True) -> None:
            nonlocal next_report
            started, seconds = time.monotonic(), None
            if len(step_ends) > 1:
                seconds = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)
            with never_fatal("report.html could not be written"):
                pace = Pace(run.total_steps, is_running, seconds)
                write_report(run.folder, run.notes["settings"], sample_files(run), pace)
            # A long run's report takes a while to write, and must not slow it by more than a hundredth.
            next_report = started + max(_REPORT_SECONDS, 100 * (time.monotonic() - started))

        def log(step: int, videos: dict[str, Path] | None = None, **values: Any) -> None:
            nonlocal average
            numbers = {name: _number(name, value) for name, value in values.items() if value is not None}
            if step and not (numbers or videos):
                return
            if "loss" in numbers:
                numbers["peak_memory_gib"] = peak_memory_gib(run.device)
                if math.isfinite(numbers["loss"]):
                    average = smooth(average, numbers["loss"], step - run.steps.start - 1)
                    bar.set_postfix(loss=f"{average:.4f}", lr=f"{numbers.get('lr', math.nan):.2e}", refresh=False)
                bar.update()
                step_ends.append(time.monotonic())
            with never_fatal(_NO_METRICS):
                _record(run, table, step, numbers)
            track(step, numbers, videos or {})
            if videos or time.monotonic() > next_report:
                refresh_report()
            reset_peak_memory(run.device)

        reset_peak_memory(run.device)
        try:
            yield log
        finally:
            if table.size < 0:
                with never_fatal(_NO_METRICS):
                    table.write()
            refresh_report(is_running=False)


def _number(name: str, value: Any) -> float:
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float):
        raise UserError(f"log takes single numbers, and {name} is not one")
    return int(value) if isinstance(value, bool) else value


def _record(run: Run, table: MetricsFile, step: int, numbers: dict[str, float]) -> None:
    baseline = {name: value for name, value in numbers.items() if step == 0 and name.startswith("eval_")}
    if baseline:
        with atomic_file(run.folder / BASELINE_FILE, sync=False) as partial:
            partial.write_text(json.dumps(baseline))
    if len(numbers) > len(baseline):
        table.add(step, numbers)
