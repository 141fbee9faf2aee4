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

from ..errors import UserError, plural
from ..toolbox import checkpointing
from .decoding import HDR_TRANSFERS, Frame, Video, corrections, is_cut_off, open_video, packets, play, show, start_video
from .photos import open_photo, read_photo

VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg",
    ".ts", ".mts", ".m2ts", ".flv", ".wmv", ".ogv", ".3gp", ".mxf", ".y4m",
}  # fmt: skip
STILL_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif"}
MUCH_CROPPED = 0.3  # of a picture. 16:9 in 3:2 loses 0.16, and a square 0.33
_SAME_TIME = 1e-5  # seconds; times are kept to the microsecond
_SEEK_MARGINS = (0, 2, 12, 60)  # seconds before a frame, to seek to in turn
_THUMBNAIL = (64, 64)
_BT709 = 1  # FFmpeg's code for that colour space
_LIMITED_RANGE = 1  # and for video's usual range of values, 16 to 235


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
        """Cut this region out of pixels of shape (..., height, width)."""
        rows, columns = self.slices(*pixels.shape[-2:])
        return pixels[..., rows, columns]

    def slices(self, rows: int, columns: int) -> tuple[slice, slice]:
        """Return the region's rows and columns in a picture of this size. At least one pixel is left."""
        top = min(round(self.top * rows), rows - 1)
        left = min(round(self.left * columns), columns - 1)
        height = max(1, round(self.height * rows))
        width = max(1, round(self.width * columns))
        return slice(top, top + height), slice(left, left + width)


class Timeline(NamedTuple):
    """When each frame of a file is shown."""

    times: list[float]  # of every frame, in seconds from the first
    origin: float | None  # the first frame's own timestamp; None where timestamps cannot be trusted for seeking

    def stamps(self, indices: Sequence[int]) -> tuple[float, ...] | None:
        """Return these frames' timestamps in the file, or None if the file cannot be sought in."""
        if self.origin is None:
            return None
        return tuple(self.origin + self.times[index] for index in indices)


# Scanning a file


def scan_video(
    path: Path, seconds: float = math.inf, frames: int = 0, skip_start: int = 0, skip_end: int = 0
) -> VideoScan:
    """Return a file's size and frame times, decoding until both `seconds` and `frames` are covered.

    Skipped frames do not count, and no header's count is trusted.
    Raises UserError with the reason when the file cannot be used.
    """
    scan, _ = scan_with_corrections(path, seconds, frames, skip_start, skip_end)
    return scan


def scan_with_corrections(
    path: Path, seconds: float, frames: int, skip_start: int, skip_end: int
) -> tuple[VideoScan, list[str]]:
    """Return what `scan_video` does, and the corrections that the scanned frames need, such as deinterlacing."""
    if not path.is_file():
        raise UserError("is missing")
    if is_still(path):
        photo = read_photo(path)
        _, height, width = photo.pixels.shape
        return VideoScan(times=[0.0], height=height, width=width, hdr=False), photo.corrections

    times: list[float] = []
    needed_corrections: set[str] = set()
    is_hdr = False
    skipped = skip_start + skip_end
    for frame, time in timed_frames(path):
        times.append(time)
        needed_corrections |= corrections(frame)
        is_hdr = is_hdr or frame.decoded.color_trc in HDR_TRANSFERS
        has_enough_frames = len(times) - skipped > frames
        if has_enough_frames and times[-1 - skip_end] - times[skip_start] > seconds:
            break
    if skipped >= len(times):
        raise UserError(f"has {plural(len(times), 'frame')}, and --skip_frames_start and --skip_frames_end leave none")

    kept_times = sorted(times)[skip_start : len(times) - skip_end]
    relative_times = [round(time - kept_times[0], 6) for time in kept_times]
    height, width = frame.video.size
    return VideoScan(times=relative_times, height=height, width=width, hdr=is_hdr), sorted(needed_corrections)


def timed_frames(path: Path) -> Iterator[tuple[Frame, float]]:
    """Yield a video's frames with their timestamps, which are guessed where they are missing. Raise at damage."""
    with open_video(path) as (container, stream):
        if is_cut_off(path, container, stream):
            raise UserError("is cut off: it is shorter than its header says")
        frame_seconds = 1 / float(stream.guessed_rate or 25)
        time = None
        for index, frame in enumerate(play(start_video(container, stream))):
            if frame.decoded.is_corrupt:
                raise UserError(f"is damaged at frame {index}")
            if frame.decoded.pts is not None:
                time = frame.decoded.time
            elif time is None:
                time = 0.0
            else:
                time += frame_seconds
            yield frame, time
    if time is None:
        raise UserError("has no frames")


def frames_between(path: Path, indices: Sequence[int], stamps: Sequence[float] | None) -> Iterator[tuple[Frame, float]]:
    """Yield every frame with its timestamp, from the first of these frames to the last."""
    if not stamps:
        return itertools.islice(timed_frames(path), indices[0], indices[-1] + 1)
    start = stamps[0] - _SAME_TIME
    from_keyframe = _decode_from(path, stamps[0])
    from_first = itertools.dropwhile(lambda frame: frame.decoded.time < start, from_keyframe)
    frames = itertools.islice(from_first, indices[-1] - indices[0] + 1)
    return ((frame, frame.decoded.time) for frame in frames)


def read_timeline(path: Path) -> Timeline:
    """Read the frames' times from the packets, which is far faster than decoding them.

    A file whose timestamps cannot be trusted is decoded after all.
    """
    first = _first_frame(path)
    with open_video(path) as (container, stream):
        video = start_video(container, stream)
        stamps: list[Any] = [packet.pts for packet in packets(video) if packet.size and not packet.is_discard]
        is_order_guessed = container.format.name == "avi" and stream.codec_context.has_b_frames
        tick = stream.time_base
    has_bad_stamps = None in stamps or len(set(stamps)) < len(stamps)  # missing or repeated
    if first is None or first.pts is None or has_bad_stamps or is_order_guessed or video.has_new_clock:
        return Timeline(scan_video(path).times, origin=None)

    ticks = [pts - first.pts for pts in sorted(stamps) if pts >= first.pts]
    times = [round(float(count * tick), 6) for count in ticks]
    return Timeline(times, origin=first.time)


def _first_frame(path: Path) -> av.VideoFrame | None:
    with open_video(path) as (container, stream):
        for frame in play(start_video(container, stream)):
            return frame.decoded
    return None


def header_seconds(path: Path) -> float:
    """Return the length that the file's header states, or 0. It is used for reports, and never to choose a frame."""
    with open_video(path) as (container, stream):
        if stream.duration:
            return float(stream.duration * stream.time_base)
        return (container.duration or 0) / av.time_base


def read_tags(path: Path) -> dict[str, Any]:
    """Return a sample's size, and the settings that its comment records. An unreadable file gives {}."""
    with suppress(OSError, ValueError, TypeError), open_video(path) as (container, stream):
        settings = json.loads(container.metadata.get("comment", "{}"))
        return settings | {"height": stream.height, "width": stream.width}
    return {}


def is_still(path: Path) -> bool:
    """Return whether the file is a picture: by its extension if that is a known one, and otherwise by opening it."""
    suffix = path.suffix.lower()
    if suffix in STILL_SUFFIXES:
        return True
    if suffix in VIDEO_SUFFIXES:
        return False
    try:
        with open_photo(path) as picture:
            return picture.format not in ("GIF", "MPEG")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


# Reading chosen frames


def read_frames(
    path: Path,
    indices: Sequence[int],
    size: tuple[int, int],
    smooth: bool = True,
    region: Region | None = None,
    stamps: Sequence[float] | None = None,
) -> Tensor:
    """Read these frames as uint8 (frames, 3, height, width). Each is resized as it arrives, and no other is kept.

    With the frames' `stamps`, seek instead of decoding from the start. For a mask turn `smooth` off, or its white
    would spread beyond its edges.
    """
    if is_still(path):
        still = resize(read_photo(path).pixels, size, smooth, region)
        return still.repeat(len(indices), 1, 1, 1)
    resized = {}
    for key, frame in _chosen_frames(path, indices, stamps):
        resized[key] = resize(show(frame), size, smooth, region)
    keys = stamps or indices  # in the caller's order, and with repeats
    return torch.stack([resized[key] for key in keys])


def inspect_frames(path: Path, indices: Sequence[int], stamps: Sequence[float] | None = None) -> tuple[bool, list[str]]:
    """Decode these frames. Return whether they are all one flat colour, and the corrections that they need."""
    if is_still(path):
        photo = read_photo(path)
        return _is_flat([resize(photo.pixels, _THUMBNAIL)]), photo.corrections

    thumbnails: list[Tensor] = []
    needed_corrections: set[str] = set()
    stride = max(1, len(indices) // 4)
    for position, (_, frame) in enumerate(_chosen_frames(path, indices, stamps)):
        needed_corrections |= corrections(frame)
        # Converting is slow, so it stops once the clip is known not to be flat: for most files, after the first frame.
        if position % stride == 0 and (not thumbnails or _is_flat(thumbnails)):
            thumbnails.append(resize(show(frame), _THUMBNAIL))
    return _is_flat(thumbnails), sorted(needed_corrections)


def read_picture(path: Path, height: int, width: int, position: float = 0.5, flip: bool = False) -> Tensor:
    """Read a still or a clip's first frame, scaled to cover the size and cropped, as uint8 (1, 3, height, width)."""
    scan = scan_video(path, seconds=0)
    covering_size = cover_size((scan.height, scan.width), height, width)
    frames = read_frames(path, [0], covering_size)
    return crop(frames, height, width, position, flip)


def _is_flat(frames: list[Tensor]) -> bool:
    """Return whether all pixels of these frames have about the same colour."""
    channels = torch.stack(frames).transpose(0, 1).flatten(1)  # (3, every pixel)
    spreads = channels.amax(dim=1) - channels.amin(dim=1)
    return bool(spreads.max() <= 3)


def _chosen_frames(path: Path, indices: Sequence[int], stamps: Sequence[float] | None) -> Iterator[tuple[float, Frame]]:
    """Yield each of these frames once, in the order of playing, after its timestamp or, without `stamps`, its index."""
    if stamps:
        return _frames_at(path, sorted(set(stamps)))
    return _frames_by_index(path, set(indices))


def _frames_by_index(path: Path, indices: set[int]) -> Iterator[tuple[float, Frame]]:
    last_index = max(indices)
    with open_video(path) as (container, stream):
        for index, frame in enumerate(play(start_video(container, stream))):
            if index in indices:
                yield index, frame
            if index == last_index:
                return
    raise UserError("has fewer frames than when it was checked")


def _frames_at(path: Path, stamps: list[float]) -> Iterator[tuple[float, Frame]]:
    """Yield the frame that is on screen at each of these rising timestamps. The list is used up."""
    previous = None
    for frame in _decode_from(path, stamps[0]):
        time = frame.decoded.time
        if frame.decoded.is_corrupt and time >= stamps[0] - _SAME_TIME:
            raise UserError(f"is damaged at {time:.2f} s")
        # A timestamp is passed over if its packet gave no frame. The previous frame is then still on screen.
        while stamps and previous and stamps[0] < time - _SAME_TIME:
            yield stamps.pop(0), previous
        if stamps and stamps[0] < time + _SAME_TIME:
            yield stamps.pop(0), frame
        if not stamps:
            return
        previous = frame

    # The video has ended. Its last frame stands in for what is missing, for up to half a second.
    if previous is None or stamps[-1] > previous.decoded.time + 0.5:
        raise UserError(f"is damaged or cut off before {stamps[-1]:.2f} s")
    for stamp in stamps:
        yield stamp, previous


def _decode_from(path: Path, stamp: float) -> Iterator[Frame]:
    """Yield frames from a keyframe at or before `stamp`.

    In some containers a seek lands late. So each attempt seeks further back, and the last decodes from the start.
    """
    for margin in _SEEK_MARGINS:
        with open_video(path) as (container, stream):
            video = start_video(container, stream)
            try:
                _seek(video, stamp - margin)
            except av.FFmpegError:
                continue
            frames = _stamped_frames(video)
            keyframe = _skip_to_keyframe(frames)
            if keyframe and keyframe.decoded.time <= stamp + _SAME_TIME:
                yield keyframe
                yield from frames
                return
    with open_video(path) as (container, stream):
        yield from _stamped_frames(start_video(container, stream))


def _seek(video: Video, stamp: float) -> None:
    """Ask a newly opened video's container for the keyframe at or before `stamp`."""
    # Only the first frame names its encoder, whose known bugs the decoder works around.
    first = next(play(video), None)
    if first and first.decoded.interlaced_frame:
        stamp -= 0.1  # deinterlacing needs the frame before
    video.container.seek(int((stamp + _SAME_TIME) / video.stream.time_base), stream=video.stream)
    video.decoder.flush_buffers()


def _stamped_frames(video: Video) -> Iterator[Frame]:
    return (frame for frame in play(video) if frame.decoded.pts is not None)


def _skip_to_keyframe(frames: Iterator[Frame]) -> Frame | None:
    """Take frames up to the first keyframe, and return that keyframe."""
    for frame in frames:
        if frame.decoded.key_frame:
            return frame
    return None


# Resizing and cropping


def cover_size(source: tuple[int, int], height: int, width: int) -> tuple[int, int]:
    """Return the least size with the source's proportions that covers `height` x `width`."""
    source_height, source_width = source
    scale = max(height / source_height, width / source_width)
    return max(height, round(source_height * scale)), max(width, round(source_width * scale))


def cropped_share(source: tuple[int, int], height: int, width: int) -> float:
    """Return the share of a picture that is lost when it is scaled to cover `height` x `width` and cropped."""
    scaled_height, scaled_width = cover_size(source, height, width)
    return 1 - height * width / (scaled_height * scaled_width)


def resize(pixels: Tensor, size: tuple[int, int], smooth: bool = True, region: Region | None = None) -> Tensor:
    """Resize one frame (3, height, width), or a region of the frame."""
    if region:
        pixels = region.of(pixels)
    if not smooth:
        return F.interpolate(pixels[None], size, mode="nearest-exact")[0]
    return F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0]


def crop(frames: Tensor, height: int, width: int, position: float = 0.5, flip: bool = False) -> Tensor:
    """Cut out a window at `position` (0 to 1) along whichever side is too long."""
    top = round((frames.shape[-2] - height) * position)
    left = round((frames.shape[-1] - width) * position)
    window = frames[..., top : top + height, left : left + width]
    return window.flip(-1) if flip else window


def crop_box(source: tuple[int, int], height: int, width: int, position: float) -> tuple[float, float, float, float]:
    """Return the top, left, height and width of what `cover_size` and `crop` keep, in the source's own pixels."""
    source_height, source_width = source
    scaled_height, scaled_width = cover_size(source, height, width)
    top = round((scaled_height - height) * position)
    left = round((scaled_width - width) * position)
    y_scale = source_height / scaled_height
    x_scale = source_width / scaled_width
    return top * y_scale, left * x_scale, height * y_scale, width * x_scale


# Writing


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
        rate = Fraction(fps).limit_denominator(1001)  # as in NTSC's 30000/1001
        stream: Any = container.add_stream("libx264", rate, options)
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[-2:]
        codec.pix_fmt = "yuv420p"
        codec.colorspace = _BT709
        codec.color_range = _LIMITED_RANGE
        for pixels in frames.permute(0, 2, 3, 1).contiguous().numpy():
            rgb = av.VideoFrame.from_ndarray(pixels, "rgb24")
            yuv = rgb.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range=_LIMITED_RANGE)
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())  # the frames that the encoder still holds
