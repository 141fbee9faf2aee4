"""Read part of a long video without decoding what comes before it."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor

from ..system.errors import UserError
from .decoding import displayed_pixels, open_video
from .video import Region, read_frames, resize, scan_video

_SAME_TIME = 1e-5  # seconds; times are kept to the microsecond


class Timeline(NamedTuple):
    times: list[float]  # of every frame, in seconds from the first
    origin: float | None  # the first frame's own timestamp; None where timestamps cannot be trusted for seeking

    def stamps(self, indices: Sequence[int]) -> tuple[float, ...] | None:
        return None if self.origin is None else tuple(self.origin + self.times[index] for index in indices)


def read_timeline(path: Path) -> Timeline:
    """From the packets, which is far faster than decoding them."""
    with open_video(path) as (container, stream):
        first = next(container.decode(stream), None)
    with open_video(path) as (container, stream):
        stamps = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
        guesses_order = container.format.name == "avi" and stream.codec_context.has_b_frames
        tick = stream.time_base
    if first is None or first.pts is None or None in stamps or guesses_order or len(set(stamps)) < len(stamps):
        return Timeline(scan_video(path).times, None)
    return Timeline(
        [round(float((pts - first.pts) * tick), 6) for pts in sorted(stamps) if pts >= first.pts], first.time
    )


def header_seconds(path: Path) -> float:
    """How long the file says that it is, or 0. That is good enough for a report, and never decides a frame."""
    with open_video(path) as (container, stream):
        return (
            float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / av.time_base
        )


def read_moments(
    path: Path,
    indices: Sequence[int],
    stamps: Sequence[float] | None,
    size: tuple[int, int],
    region: Region | None = None,
    smooth: bool = True,
) -> Tensor:
    """As `read_frames`. If the frames' timestamps are given, it seeks to them."""
    if stamps is None:
        return read_frames(path, indices, size, smooth, region)
    found, converter = {}, VideoReformatter()
    for stamp, frame in _frames_at(path, sorted(set(stamps))):
        found[stamp] = resize(displayed_pixels(frame, converter), size, smooth, region)
    return torch.stack([found[stamp] for stamp in stamps])


def _frames_at(path: Path, stamps: list[float]) -> Iterator[tuple[float, Any]]:
    """The frame that is on screen at each of these rising timestamps."""
    shown = None
    for frame in _decode_from(path, stamps[0]):
        if frame.is_corrupt and frame.time >= stamps[0] - _SAME_TIME:
            raise UserError(f"is damaged at {frame.time:.2f} s")
        while stamps and shown and stamps[0] < frame.time - _SAME_TIME:  # its packet gave no frame of its own
            yield stamps.pop(0), shown
        if stamps and stamps[0] < frame.time + _SAME_TIME:
            yield stamps.pop(0), frame
        if not stamps:
            return
        shown = frame
    if shown is None or stamps[-1] > shown.time + 0.5:
        raise UserError(f"is damaged or cut off before {stamps[-1]:.2f} s")
    yield from ((stamp, shown) for stamp in stamps)


def _decode_from(path: Path, stamp: float) -> Iterator[Any]:
    """Frames from a keyframe at or before `stamp`. In some containers a seek lands late, so it tries further back."""
    for margin in (0, 2, 12, 60, None):
        with open_video(path) as (container, stream):
            if margin is not None:
                try:
                    # Only the first frame names its encoder, whose old faults the decoder must know to undo.
                    next(container.decode(stream), None)
                    container.seek(int((stamp - margin + _SAME_TIME) / stream.time_base), stream=stream)
                except av.FFmpegError:
                    continue
            frames = (frame for frame in container.decode(stream) if frame.pts is not None)
            first = next((frame for frame in frames if frame.key_frame or margin is None), None)
            if first and (first.time <= stamp + _SAME_TIME or margin is None):
                yield from itertools.chain([first], frames)
                return
