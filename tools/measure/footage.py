"""prepare.py's time beside that of decoding, and its memory, for one minute and for ten."""

import io
import shutil
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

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


def preparing(folder: Path) -> None:
    for height, width in ((192, 288), (360, 540), (720, 1080)):
        shots = [textured_clip(Shape(30, height, width), "red", PATTERNS[index], index) for index in range(3)]
        write_video(folder / "shots.mp4", torch.cat([part for shot in shots for part in (shot, shot.flip(0))]), 30)
        del shots
        for minutes in (1, 10):
            path = _looped(folder / "shots.mp4", folder / f"{height}-{minutes}/a.mp4", 10 * minutes)
            decoding, whole, peak = map(median, zip(*(_round(path, folder / "work") for _ in range(ROUNDS))))
            print(
                f"{height}p, {minutes} min: {whole:.1f} s, {whole / decoding:.2f}x decoding; {peak:.3f} GiB at the peak"
            )


def _round(source: Path, folder: Path) -> tuple[float, float, float]:
    """Decode a file and then prepare a fresh copy of it. Returns the seconds of each, and the second's peak in GiB."""
    shutil.copytree(source.parent, folder)
    started = time.perf_counter()
    with open_video(source) as (container, stream):
        sum(1 for _ in container.decode(stream))
    decoding = time.perf_counter() - started
    reset_peak_memory(torch.device("cpu"))
    with redirect_stdout(io.StringIO()):
        prepare.main(["--data_root", str(folder), "--caption_model", "none"])
    whole, peak = time.perf_counter() - started - decoding, peak_memory_gib(torch.device("cpu"))
    shutil.rmtree(folder)
    return decoding, whole, peak


def _looped(source: Path, path: Path, times: int) -> Path:
    """The same packets again and again, which takes no encoding."""
    path.parent.mkdir()
    with av.open(str(source)) as first, av.open(str(path), "w") as out:
        stream, length = out.add_stream_from_template(first.streams.video[0]), first.streams.video[0].duration or 0
        for index in range(times):
            with av.open(str(source)) as container:
                for packet in container.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts = packet.pts + index * length, packet.dts + index * length
                        packet.stream = stream
                        out.mux(packet)
    return path
