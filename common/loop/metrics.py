"""One call per step feeds metrics.csv, the progress bar, report.html and the trackers."""

import csv
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..device import peak_memory_gib, reset_peak_memory
from ..ema import smooth
from ..startup.run import Run
from ..system.console import progress
from ..system.parallel import rank
from .report import write_report
from .trackers import open_trackers
from .validation import sample_files

COLUMNS = ["step", "loss", "grad_norm", "lr", "step_time", "peak_memory_gib", "eval_loss"]
COLUMNS += ["eval_loss_ema", "effective_lr", "skipped"]  # add yours here, and pass it to `log`
_REPORT_SECONDS = 15


@contextmanager
def open_log(run: Run) -> Iterator[Callable[..., None]]:
    """Yield `log(step, videos=None, **numbers)`, with `step` from 1. It does nothing but on rank 0."""
    if rank() > 0:
        yield lambda step, **values: None
        return
    path, average, reported = run.folder / "metrics.csv", None, -math.inf
    is_new = not path.exists()
    with (
        open(path, "a", newline="", buffering=1) as file,
        open_trackers(run.args, run.notes["run_id"], run.steps.start) as track,
        progress("training", run.total_steps, initial=run.steps.start) as bar,
    ):
        writer = csv.DictWriter(file, COLUMNS)
        if is_new:
            writer.writeheader()

        def refresh_report() -> None:
            nonlocal reported
            write_report(run.folder, run.notes["settings"], sample_files(run))
            reported = time.monotonic()

        def log(step: int, videos: dict[str, Path] | None = None, **values: float | None) -> None:
            nonlocal average
            numbers = {name: value for name, value in values.items() if value is not None}
            if "loss" in numbers:
                numbers["peak_memory_gib"] = peak_memory_gib(run.device)
                writer.writerow({"step": step} | numbers)
                if math.isfinite(numbers["loss"]):
                    average = smooth(average, numbers["loss"], step - run.steps.start - 1)
                    bar.set_postfix(loss=f"{average:.4f}", lr=f"{numbers['lr']:.2e}", refresh=False)
                bar.update()
            track(step, numbers, videos or {})
            if videos or time.monotonic() - reported > _REPORT_SECONDS:
                refresh_report()
            reset_peak_memory(run.device)

        reset_peak_memory(run.device)
        try:
            yield log
        finally:
            with suppress(OSError):  # a full disk must not hide the error that is on its way
                refresh_report()
