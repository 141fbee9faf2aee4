"""Log a run's numbers and samples: to metrics.csv, the progress bar, report.html, TensorBoard and wandb."""

import io
import itertools
import json
import math
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..console import progress, warn_on_error, warn_once
from ..distributed import from_rank_zero, rank
from ..errors import Stalled, UserError
from ..files.metrics import EVAL_CLIPS, MetricsFile, column_points, read_run_numbers
from ..files.run_files import BASELINE_FILE, METRICS
from ..files.video import read_frames, scan_video, to_pil
from ..reports.report import Pace, write_report
from ..settings.stored import stored_settings
from ..toolbox import checkpointing, devices, ema_tools
from .run import Run

# Any other number gets its column when it is first logged.
COLUMNS = [
    "step",
    "loss",
    "grad_norm",
    "lr",
    "step_time",
    "peak_memory_gib",
    "eval_loss",
    "eval_loss_ema",
    "effective_lr",
    "skipped",
]
_REPORT_SECONDS = 15  # the shortest time between two reports, unless there are new samples
_NO_METRICS = "metrics.csv could not be written; its rows are kept, and it is tried again at each step"
Track = Callable[[int, Mapping[str, float], Mapping[str, Path]], None]  # step, numbers, videos


@contextmanager
def open_log(run: Run) -> Iterator[Callable[..., None]]:
    """Yield `log(step, videos=None, **numbers)`, with `step` from 1. Only rank 0 of a run that trains logs.

    A number of any name gets a column, a chart and a curve in the trackers. Calls for one step share its row.
    """
    if rank() > 0 or not (run.steps or run.progress.owes_eval):
        yield lambda step, **values: None
        return
    metrics = MetricsFile(run.folder / METRICS, COLUMNS)
    logged = run.progress.history = _read_history(run)
    smoothed_loss = None
    next_report_time = -math.inf
    step_ends: deque[float] = deque(maxlen=1000)  # the times at which the latest steps ended
    with warn_on_error(_NO_METRICS):
        metrics.write()
    with (
        open_trackers(run.args, run.record.run_id, run.steps.start) as track,
        progress("training", run.total_steps, initial=run.steps.start) as bar,
    ):

        def report(is_running: bool = True, error: Exception | None = None) -> None:
            nonlocal next_report_time
            started = time.monotonic()
            pace = Pace(run.total_steps, is_running, seconds_a_step=_mean_interval(step_ends), error=error)
            refresh_report(run, pace, longest_step=_longest_interval(step_ends))
            # A long run's report takes a while to write, and must not slow the run by more than a hundredth.
            seconds_to_write = time.monotonic() - started
            next_report_time = started + max(_REPORT_SECONDS, 100 * seconds_to_write)

        def log(step: int, videos: dict[str, Path] | None = None, **values: Any) -> None:
            nonlocal smoothed_loss
            numbers = {name: _as_number(name, value) for name, value in values.items() if value is not None}
            if step and not (numbers or videos):
                return
            if "loss" in numbers:  # the call that ends a step
                numbers["peak_memory_gib"] = devices.peak_memory_gib(run.device)
                if math.isfinite(numbers["loss"]):
                    steps_before = step - run.steps.start - 1
                    smoothed_loss = ema_tools.smooth(smoothed_loss, numbers["loss"], steps_before)
                    lr = numbers.get("lr", math.nan)
                    bar.set_postfix(loss=f"{smoothed_loss:.4f}", lr=f"{lr:.2e}", refresh=False)
                bar.update()
                step_ends.append(time.monotonic())
            for name, number in numbers.items():
                if math.isfinite(number):
                    logged.setdefault(name, {})[step] = number
            with warn_on_error(_NO_METRICS):
                _write_numbers(run, metrics, step, numbers)
            track(step, numbers, videos or {})
            if videos or time.monotonic() > next_report_time:
                report()
            devices.reset_peak_memory(run.device)

        devices.reset_peak_memory(run.device)
        failure = None
        try:
            yield log
        except Exception as error:
            if not isinstance(error, Stalled):
                failure = error
            raise
        finally:
            if metrics.size < 0:  # the last write failed
                with warn_on_error(_NO_METRICS):
                    metrics.write()
            report(is_running=False, error=failure)
            del failure  # whose traceback holds this frame, and the model


def history(run: Run, name: str) -> dict[int, float]:
    """Return a logged number's finite values by step, with those of step 0 and of the steps before a resume.

    Every rank must call this, and all get rank 0's values. The dict is empty until the number is first logged.
    """

    def read() -> dict[int, float]:
        logged = _read_history(run) if run.progress.history is None else run.progress.history
        has_trained = "loss" in logged
        if has_trained and name not in logged and f"eval_{name}" in logged:
            warn_once(f"history: nothing is logged as {name}. The eval's number is named eval_{name}")
        return dict(logged.get(name, {}))

    return from_rank_zero(read)


def _read_history(run: Run) -> dict[str, dict[int, float]]:
    """Read what was logged up to the run's first step, by name and step."""
    if not run.resumed:
        return {}
    rows = [row for row in read_run_numbers(run.folder) if int(row["step"]) <= run.steps.start]
    names = {name for row in rows for name in row}
    return {name: dict(column_points(rows, name)) for name in names - {"step", EVAL_CLIPS}}


def refresh_report(run: Run, pace: Pace, longest_step: float = 0) -> None:
    """Write the run's report as things are now. A failure is only a warning."""
    if rank() == 0:
        with warn_on_error("report.html could not be written"):
            patience = 2 * longest_step
            write_report(run.folder, run.record.settings, pace, patience, run.base)


def _mean_interval(times: deque[float]) -> float | None:
    if len(times) < 2:
        return None
    return (times[-1] - times[0]) / (len(times) - 1)


def _longest_interval(times: deque[float]) -> float:
    return max((end - start for start, end in itertools.pairwise(times)), default=0)


def _as_number(name: str, value: Any) -> float:
    """Return a logged value as a Python number. It may be a tensor or an array with one element."""
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float):
        raise UserError(f"log takes single numbers, and {name} is not one")
    return int(value) if isinstance(value, bool) else value


def _write_numbers(run: Run, metrics: MetricsFile, step: int, numbers: dict[str, float]) -> None:
    """Add the numbers to metrics.csv. The eval losses before training have a file of their own."""
    if "eval_loss" in numbers and run.record.eval_clips is not None:
        numbers = numbers | {EVAL_CLIPS: run.record.eval_clips}
    baseline = {name: value for name, value in numbers.items() if step == 0 and name.startswith("eval_")}
    if baseline:
        with checkpointing.atomic_file(run.folder / BASELINE_FILE, sync=False) as unfinished:
            unfinished.write_text(json.dumps(baseline))
    if len(numbers) > len(baseline):
        metrics.add(step, numbers)


# ---- TensorBoard and wandb ----


@contextmanager
def open_trackers(args: Namespace, run_id: str, start: int) -> Iterator[Track]:
    """Yield a function that logs to the trackers of --report_to. One that fails gets a warning, and the run goes on."""
    folder = Path(args.output_dir) / args.logging_dir
    trackers = {}
    stack = ExitStack()
    for name, opener in (("tensorboard", _tensorboard), ("wandb", _wandb)):
        if args.report_to in (name, "all"):
            with warn_on_error(f"training goes on without {name}, which cannot start"):
                trackers[name] = stack.enter_context(opener(args, folder, run_id, start))

    def track(step: int, numbers: Mapping[str, float], videos: Mapping[str, Path]) -> None:
        for name, tracker in trackers.items():
            with warn_on_error(f"{name} is missing some numbers, which metrics.csv has"):
                tracker(step, numbers, videos)

    try:
        yield track
    finally:
        with warn_on_error("a tracker could not be closed"):
            stack.close()


@contextmanager
def _tensorboard(args: Namespace, folder: Path, run_id: str, start: int) -> Iterator[Track]:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

    purge_step = start + 1 if start else None  # a resumed run hides what was logged after its checkpoint
    with SummaryWriter(str(folder / args.tracker_name), purge_step=purge_step) as writer:

        def track(step: int, numbers: Mapping[str, float], videos: Mapping[str, Path]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)
            for name, path in videos.items():  # TensorBoard plays only GIFs, and `add_video` would need moviepy
                gif, height, width = _as_gif(path, args.fps)
                image = Summary.Image(height=height, width=width, encoded_image_string=gif)
                summary = Summary(value=[Summary.Value(tag=name, image=image)])
                writer._get_file_writer().add_summary(summary, step)

        yield track


def _as_gif(video: Path, fps: float) -> tuple[bytes, int, int]:
    """Return a video as a looping GIF, with its height and width."""
    scan = scan_video(video)
    frames = read_frames(video, range(len(scan.times)), (scan.height, scan.width))
    first, *rest = map(to_pil, frames)
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return gif.getvalue(), scan.height, scan.width


@contextmanager
def _wandb(args: Namespace, folder: Path, run_id: str, start: int) -> Iterator[Track]:
    import wandb

    folder.mkdir(parents=True, exist_ok=True)
    command = sys.argv
    sys.argv = command[:1]  # wandb records the command line, where --hub_token may stand
    try:
        run = wandb.init(
            project=args.tracker_name,
            dir=folder,
            id=run_id,
            resume="allow",
            config=stored_settings(args),
        )
    except wandb.Error as error:
        raise UserError(f"run `wandb login`, or set WANDB_MODE=offline: {error}") from error
    finally:
        sys.argv = command
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back, as a resumed run's does

    def track(step: int, numbers: Mapping[str, float], videos: Mapping[str, Path]) -> None:
        media = {name: wandb.Video(str(path), format="mp4") for name, path in videos.items()}
        run.log({"step": step, **numbers, **media})

    with run:
        yield track
