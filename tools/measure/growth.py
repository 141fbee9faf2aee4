"""The CPU time of jobs that can be large, each at one size and at ten times that size."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import prepare
from common.device import peak_memory_gib, reset_peak_memory
from preparation import captioning
from tools.tiny import make_tiny_model
from trainer.data.frames import bucket_numbers, clips_at
from trainer.files.metrics import MetricsFile
from trainer.files.video import write_video
from trainer.model.cogvideox import Shape
from trainer.run.dataset import examine_data
from trainer.settings.read import read_settings

CPU = torch.device("cpu")
Job = Callable[[], object]


def growth(folder: Path) -> None:
    """Print each job's time and memory at two sizes.

    Each function in `sizes` writes a job's files and returns the job. Its docstring is the label that is printed.
    """
    sizes = {_files: 300, _minutes: 12, _one_take: 12, _captions: 2_000, _repeats: 100, _logs: 2_000, _rows: 10_000}
    for make_job, size in sizes.items():
        for count in (size, 10 * size):
            job_folder = folder / f"{make_job.__name__}{count}"
            job_folder.mkdir()
            job = make_job(job_folder, count)

            reset_peak_memory(CPU)
            started = time.process_time()
            before_gib = peak_memory_gib(CPU)
            with redirect_stdout(io.StringIO()):
                job()
            added_mib = 1024 * (peak_memory_gib(CPU) - before_gib)
            seconds = time.process_time() - started
            print(f"{count:,} {make_job.__doc__}: {seconds:.2f} CPU-seconds, {added_mib:.0f} MiB more", flush=True)


def _pan(frames: int) -> torch.Tensor:
    """Make a new shot that is as bright as all the others, which is the hardest case for finding copies."""
    scene = F.interpolate(torch.rand(1, 3, 4, 12), (36, 64 + frames), mode="bilinear")[0] * 200 + 30
    return torch.stack([scene[..., index : index + 64] for index in range(frames)]).to(torch.uint8)


def _prepare(folder: Path, *more: str) -> Job:
    return lambda: prepare.main(["--data_root", str(folder), *more])


def _files(folder: Path, count: int) -> Job:
    """files for prepare.py"""
    for index in range(count):
        write_video(folder / f"{index}.mp4", _pan(17), fps=8)
    return _prepare(folder, "--caption_model", "none")


def _minutes(folder: Path, count: int) -> Job:
    """minutes of footage for prepare.py"""
    write_video(folder / "a.mp4", torch.cat([_pan(48) for _ in range(10 * count)]), fps=8)
    return _prepare(folder, "--caption_model", "none")


def _one_take(folder: Path, count: int) -> Job:
    """minutes without a cut for prepare.py"""
    pan = _pan(240)
    write_video(folder / "a.mp4", torch.cat([pan, pan.flip(0)] * count), fps=8)
    return _prepare(folder, "--caption_model", "none")


def _write_table(folder: Path, count: int, caption: str) -> None:
    """Write a table of `count` rows, each of which is another crop of one picture."""
    Image.fromarray(np.uint8(torch.rand(256, 512, 3) * 255)).save(folder / "a.bmp")
    lines = ["file_name,start_seconds,crop,caption\n"]
    for index in range(count):
        top, left = divmod(index, 460)
        lines.append(f"a.bmp,0,48:32:{left}:{top},{caption}\n")
    (folder / "metadata.csv").write_text("".join(lines))


def _captions(folder: Path, count: int) -> Job:
    """captions to save"""
    _write_table(folder, count, caption="")

    def captioner(*args: object) -> str:
        return "A thing. " * 60

    # No model is loaded and no frame is read, so that only the work on the table is timed.
    without_models = mock.patch.multiple(
        captioning,
        load_captioner=lambda name: captioner,
        _token_counter=lambda: len,
        _frames_of=lambda *row: ([0], 0),
    )
    return without_models(_prepare(folder))


def _repeats(folder: Path, count: int) -> Job:
    """repeats of 2,000 rows, for 1,000 steps"""

    def job() -> None:
        buckets = bucket_numbers([Shape(9, 32, 48)] * 2_000 * count)
        for step in range(1_000):
            clips_at(buckets, 1, 0, step)

    return job


def _logs(folder: Path, count: int) -> Job:
    """steps with two calls of log"""
    file = MetricsFile(folder / "metrics.csv", ["step"])

    def job() -> None:
        for step in range(count):
            file.add(step, {"loss": 1.0})
            file.add(step, {"x": 1.0})

    return job


def _rows(folder: Path, count: int) -> Job:
    """rows to check before training"""
    _write_table(folder, count, caption="a thing")
    model = make_tiny_model(folder.parent / "model", "5b")
    flags = f"--pretrained_model_name_or_path {model} --data_root {folder} --latent_cache_dir {folder}-cache"
    return lambda: examine_data(*read_settings(flags.split(), sharded=False))
