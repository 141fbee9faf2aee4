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

Job = Callable[[], object]


def growth(folder: Path) -> None:
    sizes = {_files: 300, _minutes: 12, _one_take: 12, _captions: 2_000, _repeats: 100, _logs: 2_000, _rows: 10_000}
    for make_job, size in sizes.items():
        for count in (size, 10 * size):
            own = folder / f"{make_job.__name__}{count}"
            own.mkdir()
            job = make_job(own, count)
            reset_peak_memory(torch.device("cpu"))
            started, before = time.process_time(), peak_memory_gib(torch.device("cpu"))
            with redirect_stdout(io.StringIO()):
                job()
            added = 1024 * (peak_memory_gib(torch.device("cpu")) - before)
            seconds = time.process_time() - started
            print(f"{count:,} {make_job.__doc__}: {seconds:.2f} CPU-seconds, {added:.0f} MiB more", flush=True)


def _pan(frames: int) -> torch.Tensor:
    """A shot of its own that is as bright as all the others, which is the hardest case for finding copies."""
    scene = F.interpolate(torch.rand(1, 3, 4, 12), (36, 64 + frames), mode="bilinear")[0] * 200 + 30
    return torch.stack([scene[..., index : index + 64] for index in range(frames)]).to(torch.uint8)


def _prepare(folder: Path, *more: str) -> Job:
    return lambda: prepare.main(["--data_root", str(folder), *more])


def _files(folder: Path, count: int) -> Job:
    """files for prepare.py"""
    for index in range(count):
        write_video(folder / f"{index}.mp4", _pan(17), 8)
    return _prepare(folder, "--caption_model", "none")


def _minutes(folder: Path, count: int) -> Job:
    """minutes of footage for prepare.py"""
    write_video(folder / "a.mp4", torch.cat([_pan(48) for _ in range(10 * count)]), 8)
    return _prepare(folder, "--caption_model", "none")


def _one_take(folder: Path, count: int) -> Job:
    """minutes without a cut for prepare.py"""
    pan = _pan(240)
    write_video(folder / "a.mp4", torch.cat([pan, pan.flip(0)] * count), 8)
    return _prepare(folder, "--caption_model", "none")


def _table(folder: Path, count: int, caption: str) -> None:
    Image.fromarray(np.uint8(torch.rand(256, 512, 3) * 255)).save(folder / "a.bmp")
    rows = (f"a.bmp,0,48:32:{index % 460}:{index // 460},{caption}\n" for index in range(count))
    (folder / "metadata.csv").write_text("file_name,start_seconds,crop,caption\n" + "".join(rows))


def _captions(folder: Path, count: int) -> Job:
    """captions to save"""
    _table(folder, count, "")
    quick = {"load_captioner": lambda name: lambda *seen: "A thing. " * 60, "_token_counter": lambda: len}
    return mock.patch.multiple(captioning, _frames_of=lambda *row: ([0], 0), **quick)(_prepare(folder))  # type: ignore[call-overload]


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
    _table(folder, count, "a thing")
    model = make_tiny_model(folder.parent / "model", "5b")
    flags = f"--pretrained_model_name_or_path {model} --data_root {folder} --latent_cache_dir {folder}-cache"
    return lambda: examine_data(*read_settings(flags.split(), sharded=False))
