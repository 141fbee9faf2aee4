"""prepare.py's time beside that of decoding, and its memory, for one minute and for ten."""

import io
import shutil
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import NamedTuple

import av
import torch

import preparation.cutting  # noqa: F401  (so that importing it is not timed)
import prepare
from common.device import peak_memory_gib, reset_peak_memory
from tools.textures import PATTERNS, textured_clip
from trainer.files.decoding import open_video
from trainer.files.video import write_video
from trainer.model.cogvideox import Shape

ROUNDS = 5  # the time of a single round varies by up to a third
CPU = torch.device("cpu")


class Round(NamedTuple):
    decoding_seconds: float
    preparing_seconds: float
    peak_gib: float  # while preparing


def preparing(folder: Path) -> None:
    """Print the median time and memory of prepare.py, for each size and length of footage."""
    shots = folder / "shots.mp4"
    for height, width in ((192, 288), (360, 540), (720, 1080)):
        _write_shots(shots, height, width)
        for minutes in (1, 10):
            path = _write_looped(shots, folder / f"{height}-{minutes}/a.mp4", times=10 * minutes)
            rounds = [_time_round(path, folder / "work") for _ in range(ROUNDS)]
            decoding = median(result.decoding_seconds for result in rounds)
            seconds = median(result.preparing_seconds for result in rounds)
            peak = median(result.peak_gib for result in rounds)
            print(
                f"{height}p, {minutes} min: {seconds:.1f} s, {seconds / decoding:.2f}x decoding; "
                f"{peak:.3f} GiB at the peak"
            )


def _write_shots(path: Path, height: int, width: int) -> None:
    """Write six seconds of video: three shots, each of which runs forwards and then backwards."""
    parts = []
    for index, pattern in enumerate(PATTERNS):
        shot = textured_clip(Shape(30, height, width), "red", pattern, key=index)
        parts += [shot, shot.flip(0)]
    write_video(path, torch.cat(parts), fps=30)


def _time_round(source: Path, folder: Path) -> Round:
    """Decode a file, and then run prepare.py on a fresh copy of it in `folder`."""
    shutil.copytree(source.parent, folder)
    started = time.perf_counter()
    with open_video(source) as (container, stream):
        for _ in container.decode(stream):
            pass
    decoded = time.perf_counter()
    reset_peak_memory(CPU)
    with redirect_stdout(io.StringIO()):
        prepare.main(["--data_root", str(folder), "--caption_model", "none"])
    prepared = time.perf_counter()
    peak = peak_memory_gib(CPU)
    shutil.rmtree(folder)
    return Round(decoding_seconds=decoded - started, preparing_seconds=prepared - decoded, peak_gib=peak)


def _write_looped(source: Path, path: Path, times: int) -> Path:
    """Write a video that plays `source` so many times. The packets are copied, which takes no encoding."""
    path.parent.mkdir()
    with av.open(str(source)) as template, av.open(str(path), "w") as out:
        stream = out.add_stream_from_template(template.streams.video[0])
        duration = template.streams.video[0].duration or 0
        for index in range(times):
            with av.open(str(source)) as container:
                for packet in container.demux(video=0):
                    if packet.pts is None or packet.dts is None:
                        continue  # the empty packet that ends the stream
                    packet.pts += index * duration
                    packet.dts += index * duration
                    packet.stream = stream
                    out.mux(packet)
    return path
