"""Scalars and videos to TensorBoard and wandb. Both are optional, and neither is imported unless asked for."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..formats.video import read_frames, scan_video, to_pil
from ..startup.derived import stored_settings
from ..system.console import never_fatal
from ..system.errors import UserError

Track = Callable[[int, Mapping[str, float], Mapping[str, Path]], None]  # step, numbers, videos


@contextmanager
def open_trackers(args: Namespace, run_id: str, start: int) -> Iterator[Track]:
    """A tracker that fails, at any point, is named in a warning and costs the run nothing."""
    folder, trackers, stack = Path(args.output_dir) / args.logging_dir, {}, ExitStack()
    for name, opener in (("tensorboard", _tensorboard), ("wandb", _wandb)):
        if args.report_to in (name, "all"):
            with never_fatal(f"training goes on without {name}, which cannot start"):
                trackers[name] = stack.enter_context(opener(args, folder, run_id, start))

    def track(step: int, numbers: Mapping[str, float], videos: Mapping[str, Path]) -> None:
        for name, tracker in trackers.items():
            with never_fatal(f"{name} is missing some numbers, which metrics.csv has"):
                tracker(step, numbers, videos)

    try:
        yield track
    finally:
        with never_fatal("a tracker could not be closed"):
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
