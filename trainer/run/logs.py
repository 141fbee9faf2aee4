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

from ..console import progress, warn_on_error
from ..distributed import rank
from ..errors import Stalled, UserError
from ..files.metrics import EVAL_CLIPS, MetricsFile
from ..files.run_files import BASELINE_FILE, METRICS
from ..files.video import read_frames, scan_video, to_pil
from ..reports.report import Pace, write_report
from ..settings.stored import stored_settings
from ..toolbox import checkpointing, devices, ema_tools
from .run import Run

COLUMNS = ["step", "loss", "grad_norm", "lr", "step_time", "peak_memory_gib", "eval_loss"]
COLUMNS += ["eval_loss_ema", "effective_lr", "skipped"]  # any other number gets its column when it is first logged
_REPORT_SECONDS = 15
_NO_METRICS = "metrics.csv could not be written; its rows are kept, and it is tried again at each step"
Track = Callable[[int, Mapping[str, float], Mapping[str, Path]], None]  # step, numbers, videos


@contextmanager
def open_log(run: Run) -> Iterator[Callable[..., None]]:
    """Yield `log(step, videos=None, **numbers)`, with `step` from 1. It acts on rank 0, if the run takes a step.

    A number of any name gets a column, a chart and a curve in the trackers. Calls for one step share its row.
    """
    if rank() > 0 or not run.steps:
        yield lambda step, **values: None
        return
    table, average, next_report = MetricsFile(run.folder / METRICS, COLUMNS), None, -math.inf
    step_ends: deque[float] = deque(maxlen=1000)
    with warn_on_error(_NO_METRICS):
        table.write()
    with (
        open_trackers(run.args, run.record.run_id, run.steps.start) as track,
        progress("training", run.total_steps, initial=run.steps.start) as bar,
    ):

        def report(is_running: bool = True, error: Exception | None = None) -> None:
            nonlocal next_report
            started, seconds = time.monotonic(), None
            if len(step_ends) > 1:
                seconds = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)
            longest_step = max((end - start for start, end in itertools.pairwise(step_ends)), default=0)
            refresh_report(run, Pace(run.total_steps, is_running, seconds, error), longest_step)
            # A long run's report takes a while to write, and must not slow it by more than a hundredth.
            next_report = started + max(_REPORT_SECONDS, 100 * (time.monotonic() - started))

        def log(step: int, videos: dict[str, Path] | None = None, **values: Any) -> None:
            nonlocal average
            numbers = {name: _number(name, value) for name, value in values.items() if value is not None}
            if step and not (numbers or videos):
                return
            if "loss" in numbers:
                numbers["peak_memory_gib"] = devices.peak_memory_gib(run.device)
                if math.isfinite(numbers["loss"]):
                    average = ema_tools.smooth(average, numbers["loss"], step - run.steps.start - 1)
                    bar.set_postfix(loss=f"{average:.4f}", lr=f"{numbers.get('lr', math.nan):.2e}", refresh=False)
                bar.update()
                step_ends.append(time.monotonic())
            with warn_on_error(_NO_METRICS):
                _record(run, table, step, numbers)
            track(step, numbers, videos or {})
            if videos or time.monotonic() > next_report:
                report()
            devices.reset_peak_memory(run.device)

        devices.reset_peak_memory(run.device)
        failure = None
        try:
            yield log
        except Exception as error:
            failure = None if isinstance(error, Stalled) else error
            raise
        finally:
            if table.size < 0:
                with warn_on_error(_NO_METRICS):
                    table.write()
            report(is_running=False, error=failure)
            del failure  # whose traceback holds this frame, and the model


def _number(name: str, value: Any) -> float:
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float):
        raise UserError(f"log takes single numbers, and {name} is not one")
    return int(value) if isinstance(value, bool) else value


def _record(run: Run, table: MetricsFile, step: int, numbers: dict[str, float]) -> None:
    if "eval_loss" in numbers and run.record.eval_clips is not None:
        numbers = numbers | {EVAL_CLIPS: run.record.eval_clips}
    baseline = {name: value for name, value in numbers.items() if step == 0 and name.startswith("eval_")}
    if baseline:
        with checkpointing.atomic_file(run.folder / BASELINE_FILE, sync=False) as partial:
            partial.write_text(json.dumps(baseline))
    if len(numbers) > len(baseline):
        table.add(step, numbers)


@contextmanager
def open_trackers(args: Namespace, run_id: str, start: int) -> Iterator[Track]:
    """Yield a function that logs to the trackers of --report_to. One that fails gets a warning, and the run goes on."""
    folder, trackers, stack = Path(args.output_dir) / args.logging_dir, {}, ExitStack()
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

    with SummaryWriter(str(folder / args.tracker_name), purge_step=start + 1 if start else None) as writer:

        def track(step: int, numbers: Mapping[str, float], videos: Mapping[str, Path]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)
            for name, path in videos.items():  # TensorBoard plays only GIFs, and `add_video` would need moviepy
                scan, gif = scan_video(path), io.BytesIO()
                first, *rest = map(to_pil, read_frames(path, range(len(scan.times)), (scan.height, scan.width)))
                first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / args.fps, loop=0)
                image = Summary.Image(height=scan.height, width=scan.width, encoded_image_string=gif.getvalue())
                writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=name, image=image)]), step)

        yield track


@contextmanager
def _wandb(args: Namespace, folder: Path, run_id: str, start: int) -> Iterator[Track]:
    import wandb

    folder.mkdir(parents=True, exist_ok=True)
    command, sys.argv = sys.argv, sys.argv[:1]  # wandb records the command line, where --hub_token may stand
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
    run.define_metric("*", step_metric="step")  # its own step cannot go back, as a resumed run's does

    def track(step: int, numbers: Mapping[str, float], videos: Mapping[str, Path]) -> None:
        run.log({"step": step, **numbers, **{name: wandb.Video(str(p), format="mp4") for name, p in videos.items()}})

    with run:
        yield track


def refresh_report(run: Run, pace: Pace, longest_step: float = 0) -> None:
    """Write the run's report as things are now. A failure is only a warning."""
    if rank() == 0:
        with warn_on_error("report.html could not be written"):
            write_report(run.folder, run.record.settings, pace, 2 * longest_step)
