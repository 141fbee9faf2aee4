"""Scan videos and stills, read chosen frames of them at a chosen size, and write frames to mp4.

Decode in threads, never in forked workers: PyAV's converters keep worker threads, and a fork hangs on them.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..errors import UserError
from ..toolbox import checkpointing
from .decoding import HDR_TRANSFERS, Frame, corrections, is_cut_off, open_video, packets, play, show, start_video
from .photos import open_photo, read_photo

VIDEO_SUFFIXES = {f".{s}" for s in "mp4 m4v mov mkv webm avi gif mpg mpeg ts mts m2ts flv wmv ogv 3gp mxf y4m".split()}  # noqa: SIM905
STILL_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif"}
MUCH_CROPPED = 0.3  # of a picture. 16:9 in 3:2 loses 0.16, and a square 0.33
_SAME_TIME = 1e-5  # seconds; times are kept to the microsecond


class VideoScan(NamedTuple):
    """What decoding the start of a file shows."""

    times: list[float]  # of the frames scanned, in seconds from the first
    height: int  # as displayed
    width: int
    hdr: bool


class Region(NamedTuple):
    """A part of the picture, in shares of its height and width, so that it fits any resolution."""

    top: float
    left: float
    height: float
    width: float

    def of(self, pixels: Tensor) -> Tensor:
        return pixels[..., *self.slices(*pixels.shape[-2:])]

    def slices(self, rows: int, columns: int) -> tuple[slice, slice]:
        top, left = min(round(self.top * rows), rows - 1), min(round(self.left * columns), columns - 1)
        height, width = max(1, round(self.height * rows)), max(1, round(self.width * columns))
        return slice(top, top + height), slice(left, left + width)


class Timeline(NamedTuple):
    """When each frame of a file is shown."""

    times: list[float]  # of every frame, in seconds from the first
    origin: float | None  # the first frame's own timestamp; None where timestamps cannot be trusted for seeking

    def stamps(self, indices: Sequence[int]) -> tuple[float, ...] | None:
        return None if self.origin is None else tuple(self.origin + self.times[index] for index in indices)


def scan_video(
    path: Path, seconds: float = math.inf, frames: int = 0, skip_start: int = 0, skip_end: int = 0
) -> VideoScan:
    """Decode until both `seconds` and `frames` are covered, beside the skipped ones. No header's count is trusted.

    Raises UserError with the reason when the file cannot be used.
    """
    return scan_with_corrections(path, seconds, frames, skip_start, skip_end)[0]


def scan_with_corrections(
    path: Path, seconds: float, frames: int, skip_start: int, skip_end: int
) -> tuple[VideoScan, list[str]]:
    """As `scan_video`. It also names the corrections that those frames need, such as deinterlacing."""
    if not path.is_file():
        raise UserError("is missing")
    if is_still(path):
        pixels, of_photo = read_photo(path)
        return VideoScan([0.0], pixels.shape[1], pixels.shape[2], False), of_photo
    times: list[float] = []
    needed: set[str] = set()
    hdr = False
    for frame, time in timed_frames(path):
        times.append(time)
        needed |= corrections(frame)
        hdr = hdr or frame.decoded.color_trc in HDR_TRANSFERS
        if len(times) - skip_start - skip_end > frames and times[-1 - skip_end] - times[skip_start] > seconds:
            break
    kept_times = sorted(times)[skip_start : len(times) - skip_end] if skip_start + skip_end < len(times) else []
    if not kept_times:
        raise UserError(f"has {len(times)} frames, and --skip_frames_start and --skip_frames_end leave none")
    return VideoScan([round(time - kept_times[0], 6) for time in kept_times], *frame.video.size, hdr), sorted(needed)


def timed_frames(path: Path) -> Iterator[tuple[Frame, float]]:
    """Yield a video's frames with their timestamps, which are guessed where they are missing. Raise at damage."""
    with open_video(path) as (container, stream):
        if is_cut_off(path, container, stream):
            raise UserError("is cut off: it is shorter than its header says")
        time, gap = None, 1 / float(stream.guessed_rate or 25)
        for index, frame in enumerate(play(start_video(container, stream))):
            if frame.decoded.is_corrupt:
                raise UserError(f"is damaged at frame {index}")
            time = frame.decoded.time if frame.decoded.pts is not None else 0.0 if time is None else time + gap
            yield frame, time
    if time is None:
        raise UserError("has no frames")


def frames_between(path: Path, indices: Sequence[int], stamps: Sequence[float] | None) -> Iterator[tuple[Frame, float]]:
    """As `timed_frames`, from the first of these frames to the last."""
    if not stamps:
        return itertools.islice(timed_frames(path), indices[0], indices[-1] + 1)
    timed = ((frame, frame.decoded.time) for frame in _decode_from(path, stamps[0]))
    from_first = itertools.dropwhile(lambda pair: pair[1] < stamps[0] - _SAME_TIME, timed)
    return itertools.islice(from_first, indices[-1] - indices[0] + 1)


def read_timeline(path: Path) -> Timeline:
    """Read the frames' times from the packets, which is far faster than decoding them."""
    with open_video(path) as (container, stream):
        first = next((frame.decoded for frame in play(start_video(container, stream))), None)
    with open_video(path) as (container, stream):
        video = start_video(container, stream)
        stamps = [packet.pts for packet in packets(video) if packet.size and not packet.is_discard]
        guesses_order = container.format.name == "avi" and stream.codec_context.has_b_frames
        tick = stream.time_base
    is_unsure = None in stamps or guesses_order or video.has_new_clock or len(set(stamps)) < len(stamps)
    if first is None or first.pts is None or is_unsure:
        return Timeline(scan_video(path).times, None)
    return Timeline(
        [round(float((pts - first.pts) * tick), 6) for pts in sorted(stamps) if pts >= first.pts], first.time
    )


def header_seconds(path: Path) -> float:
    """Return the length that the file's header states, or 0. It is used for reports, and never to choose a frame."""
    with open_video(path) as (container, stream):
        return (
            float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / av.time_base
        )


def read_tags(path: Path) -> dict[str, Any]:
    """Read what a sample's comment says of its making, and its size. Any other file gives nothing."""
    with suppress(OSError, ValueError, TypeError), open_video(path) as (container, stream):
        return json.loads(container.metadata.get("comment", "{}")) | {"height": stream.height, "width": stream.width}
    return {}


def is_still(path: Path) -> bool:
    """Whether the file is a picture: by its extension if that is a usual one, and otherwise by opening it."""
    if path.suffix.lower() in STILL_SUFFIXES | VIDEO_SUFFIXES:
        return path.suffix.lower() in STILL_SUFFIXES
    try:
        with open_photo(path) as picture:
            return picture.format not in ("GIF", "MPEG")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def is_flat(frames: Tensor) -> bool:
    pixels = frames.transpose(0, 1).flatten(1)
    return bool((pixels.amax(dim=1) - pixels.amin(dim=1)).max() <= 3)


def read_frames(
    path: Path,
    indices: Sequence[int],
    size: tuple[int, int],
    smooth: bool = True,
    region: Region | None = None,
    stamps: Sequence[float] | None = None,
) -> Tensor:
    """Read these frames as uint8 (frames, 3, height, width). Each is resized as it arrives, and no other is kept.

    Given their timestamps, it seeks instead of decoding from the start. For a mask turn `smooth` off, or its white
    would spread beyond its edges.
    """
    if is_still(path):
        return resize(read_photo(path).pixels, size, smooth, region).repeat(len(indices), 1, 1, 1)
    found = {key: resize(show(frame), size, smooth, region) for key, frame in _wanted_frames(path, indices, stamps)}
    return torch.stack([found[key] for key in stamps or indices])


def inspect_frames(path: Path, indices: Sequence[int], stamps: Sequence[float] | None = None) -> tuple[bool, list[str]]:
    """Decode these frames. Returns whether they are all one flat colour, and the corrections that they need."""
    if is_still(path):
        photo = read_photo(path)
        return is_flat(resize(photo.pixels, (64, 64))[None]), photo.corrections
    seen: list[Tensor] = []
    needed: set[str] = set()
    for place, (_, frame) in enumerate(_wanted_frames(path, indices, stamps)):
        needed |= corrections(frame)
        is_due = place % max(1, len(indices) // 4) == 0
        if is_due and (not seen or is_flat(torch.stack(seen))):  # the first settles it for almost every file
            seen.append(resize(show(frame), (64, 64)))
    return is_flat(torch.stack(seen)), sorted(needed)


def read_picture(path: Path, height: int, width: int, position: float = 0.5, flip: bool = False) -> Tensor:
    """A still, or a clip's first frame, scaled to cover the size and cropped: uint8 (1, 3, height, width)."""
    scan = scan_video(path, seconds=0)
    frames = read_frames(path, [0], cover_size((scan.height, scan.width), height, width))
    return crop(frames, height, width, position, flip)


def _wanted_frames(path: Path, indices: Sequence[int], stamps: Sequence[float] | None) -> Iterator[tuple[float, Frame]]:
    return _frames_at(path, sorted(set(stamps))) if stamps else _frames_by_index(path, set(indices))


def _frames_by_index(path: Path, wanted: set[int]) -> Iterator[tuple[float, Frame]]:
    last = max(wanted)
    with open_video(path) as (container, stream):
        for index, frame in enumerate(play(start_video(container, stream))):
            if index in wanted:
                yield index, frame
            if index == last:
                return
    raise UserError("has fewer frames than when it was checked")


def _frames_at(path: Path, stamps: list[float]) -> Iterator[tuple[float, Frame]]:
    """The frame that is on screen at each of these rising timestamps."""
    shown = None
    for frame in _decode_from(path, stamps[0]):
        time = frame.decoded.time
        if frame.decoded.is_corrupt and time >= stamps[0] - _SAME_TIME:
            raise UserError(f"is damaged at {time:.2f} s")
        while stamps and shown and stamps[0] < time - _SAME_TIME:  # its packet gave no frame of its own
            yield stamps.pop(0), shown
        if stamps and stamps[0] < time + _SAME_TIME:
            yield stamps.pop(0), frame
        if not stamps:
            return
        shown = frame
    if shown is None or stamps[-1] > shown.decoded.time + 0.5:
        raise UserError(f"is damaged or cut off before {stamps[-1]:.2f} s")
    yield from ((stamp, shown) for stamp in stamps)


def _decode_from(path: Path, stamp: float) -> Iterator[Frame]:
    """Frames from a keyframe at or before `stamp`. In some containers a seek lands late, so it tries further back."""
    for margin in (0, 2, 12, 60, None):
        with open_video(path) as (container, stream):
            video = start_video(container, stream)
            if margin is not None:
                try:
                    # Only the first frame names its encoder, whose known bugs the decoder works around.
                    opening = next(play(video), None)
                    lead = 0.1 if opening and opening.decoded.interlaced_frame else 0  # for the frame before
                    container.seek(int((stamp - margin - lead + _SAME_TIME) / stream.time_base), stream=stream)
                    video.decoder.flush_buffers()
                except av.FFmpegError:
                    continue
            frames = (frame for frame in play(video) if frame.decoded.pts is not None)
            first = next((frame for frame in frames if frame.decoded.key_frame or margin is None), None)
            if first and (first.decoded.time <= stamp + _SAME_TIME or margin is None):
                yield from itertools.chain([first], frames)
                return


def cover_size(source: tuple[int, int], height: int, width: int) -> tuple[int, int]:
    """The least size with the source's proportions that covers `height` x `width`."""
    scale = max(height / source[0], width / source[1])
    return max(height, round(source[0] * scale)), max(width, round(source[1] * scale))


def cropped_share(source: tuple[int, int], height: int, width: int) -> float:
    """The share of a picture that is lost when it is scaled to cover `height` x `width` and cropped."""
    covered = cover_size(source, height, width)
    return 1 - height * width / (covered[0] * covered[1])


def resize(pixels: Tensor, size: tuple[int, int], smooth: bool = True, region: Region | None = None) -> Tensor:
    """Resize one frame, or this region of it."""
    pixels = region.of(pixels) if region else pixels
    if not smooth:
        return F.interpolate(pixels[None], size, mode="nearest-exact")[0]
    return F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0]


def crop(frames: Tensor, height: int, width: int, position: float = 0.5, flip: bool = False) -> Tensor:
    """A window at `position` (0 to 1) along whichever side is too long."""
    top, left = round((frames.shape[-2] - height) * position), round((frames.shape[-1] - width) * position)
    window = frames[..., top : top + height, left : left + width]
    return window.flip(-1) if flip else window


def crop_box(source: tuple[int, int], height: int, width: int, position: float) -> tuple[float, float, float, float]:
    """The top, left, height and width of what `cover_size` and `crop` keep, in the source's own pixels."""
    covered = cover_size(source, height, width)
    top, left = round((covered[0] - height) * position), round((covered[1] - width) * position)
    down, across = source[0] / covered[0], source[1] / covered[1]
    return top * down, left * across, height * down, width * across


def to_pil(frame: Tensor) -> Image.Image:
    return Image.fromarray(frame.permute(1, 2, 0).numpy())


def write_video(path: Path, frames: Tensor, fps: float, tags: Mapping[str, str] | None = None) -> None:
    """Write uint8 (frames, 3, height, width) as H.264, with its colours tagged, in the form that browsers play."""
    # With AVX-512, x264 would otherwise write different files from the same small frames.
    options = {"crf": "16", "x264-params": "cpu-independent=1"}
    with (
        checkpointing.atomic_file(path) as partial,
        av.open(f"file:{partial}", "w", "mp4", {"movflags": "faststart"}) as container,
    ):
        container.metadata.update(tags or {})
        stream: Any = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[-2:]
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", 1, 1
        for pixels in frames.permute(0, 2, 3, 1).contiguous().numpy():
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range=1)))
        container.mux(stream.encode())
