"""Decode videos and stills to frames as a player shows them, and write frames to mp4.

Decode in threads, never in forked workers: PyAV's converters keep worker threads, and a fork hangs on them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps
from torch import Tensor

from .decoding import check_size, displayed_pixels, displayed_size, is_cut_off, open_video, over_black
from .errors import UserError
from .toolbox import atomic_file

VIDEO_SUFFIXES = {f".{s}" for s in "mp4 m4v mov mkv webm avi gif mpg mpeg ts mts m2ts flv wmv ogv 3gp mxf y4m".split()}  # noqa: SIM905
STILL_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif"}
_HDR_TRANSFERS = (16, 18)  # FFmpeg's codes for PQ and HLG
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
        rows, columns = pixels.shape[-2:]
        top, left = min(round(self.top * rows), rows - 1), min(round(self.left * columns), columns - 1)
        height, width = max(1, round(self.height * rows)), max(1, round(self.width * columns))
        return pixels[..., top : top + height, left : left + width]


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
    if not path.is_file():
        raise UserError("is missing")
    if is_still(path):
        return VideoScan([0.0], *_read_still(path).shape[1:], False)  # type: ignore[call-arg]
    with open_video(path) as (container, stream):
        if is_cut_off(path, container, stream):
            raise UserError("is cut off: it is shorter than its header says")
        times: list[float] = []
        size, hdr = None, False
        gap = 1 / float(stream.guessed_rate or 25)
        for frame in container.decode(stream):
            if frame.is_corrupt:
                raise UserError(f"is damaged at frame {len(times)}")
            size = size or displayed_size(frame, stream)
            hdr = hdr or frame.color_trc in _HDR_TRANSFERS
            times.append(frame.time if frame.pts is not None else times[-1] + gap if times else 0.0)
            kept = len(times) - skip_start - skip_end
            if kept > frames and times[-1 - skip_end] - times[skip_start] > seconds:
                break
    if size is None:
        raise UserError("has no frames")
    kept_times = sorted(times)[skip_start : len(times) - skip_end] if skip_start + skip_end < len(times) else []
    if not kept_times:
        raise UserError(f"has {len(times)} frames, and --skip_frames_start and --skip_frames_end leave none")
    return VideoScan([round(time - kept_times[0], 6) for time in kept_times], *size, hdr)


def read_timeline(path: Path) -> Timeline:
    """Read the frames' times from the packets, which is far faster than decoding them."""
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
    """Return the length that the file's header states, or 0. It is used for reports, and never to choose a frame."""
    with open_video(path) as (container, stream):
        return (
            float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / av.time_base
        )


def is_still(path: Path) -> bool:
    """Whether the file is a picture: by its extension if that is a usual one, and otherwise by opening it."""
    if path.suffix.lower() in STILL_SUFFIXES | VIDEO_SUFFIXES:
        return path.suffix.lower() in STILL_SUFFIXES
    try:
        with _open_picture(path) as picture:
            return picture.format not in ("GIF", "MPEG")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def is_blank(path: Path, indices: Sequence[int]) -> bool:
    """Whether these frames are all of one flat colour. For almost every file, only the first is decoded."""
    return all(is_flat(read_frames(path, wanted, (64, 64))) for wanted in (indices[:1], indices[1:]) if wanted)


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
        return resize(_read_still(path), size, smooth, region).repeat(len(indices), 1, 1, 1)
    decoded = _frames_at(path, sorted(set(stamps))) if stamps else _frames_by_index(path, set(indices))
    converter = VideoReformatter()
    found = {key: resize(displayed_pixels(frame, converter), size, smooth, region) for key, frame in decoded}
    return torch.stack([found[key] for key in stamps or indices])


def read_picture(path: Path, height: int, width: int, position: float = 0.5, flip: bool = False) -> Tensor:
    """A still, or a clip's first frame, scaled to cover the size and cropped: uint8 (1, 3, height, width)."""
    scan = scan_video(path, seconds=0)
    frames = read_frames(path, [0], cover_size((scan.height, scan.width), height, width))
    return crop(frames, height, width, position, flip)


def _frames_by_index(path: Path, wanted: set[int]) -> Iterator[tuple[float, Any]]:
    last = max(wanted)
    with open_video(path) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            if index in wanted:
                yield index, frame
            if index == last:
                return
    raise UserError("has fewer frames than when it was checked")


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
                    # Only the first frame names its encoder, whose known bugs the decoder works around.
                    next(container.decode(stream), None)
                    container.seek(int((stamp - margin + _SAME_TIME) / stream.time_base), stream=stream)
                except av.FFmpegError:
                    continue
            frames = (frame for frame in container.decode(stream) if frame.pts is not None)
            first = next((frame for frame in frames if frame.key_frame or margin is None), None)
            if first and (first.time <= stamp + _SAME_TIME or margin is None):
                yield from itertools.chain([first], frames)
                return


def _open_picture(path: Path) -> Any:
    with open(path, "rb") as file:
        head = file.read(12)
    if head[4:8] == b"ftyp" and head[8:].startswith((b"hei", b"hev", b"mif", b"msf")):  # HEIC, whatever it is named
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.init()
    return Image.open(path, formats=[name for name in Image.ID if name != "EPS"])  # that one would run Ghostscript


def _read_still(path: Path) -> Tensor:
    try:
        with _open_picture(path) as file:
            check_size(file.height, file.width)
            if getattr(file, "is_animated", False) and file.format in ("WEBP", "PNG", "AVIF", "GIF"):
                raise UserError(f"is an animated {file.format}: convert it to mp4, or name it .gif if it is one")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return over_black(torch.from_numpy(np.array(image.convert("RGBA"))).permute(2, 0, 1))
    except (PermissionError, UserError):
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UserError(f"is cut off, damaged or not an image ({error})") from error


def cover_size(source: tuple[int, int], height: int, width: int) -> tuple[int, int]:
    """The least size with the source's proportions that covers `height` x `width`."""
    scale = max(height / source[0], width / source[1])
    return max(height, round(source[0] * scale)), max(width, round(source[1] * scale))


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


def write_video(path: Path, frames: Tensor, fps: float) -> None:
    """Write uint8 (frames, 3, height, width) as H.264, with its colours tagged, in the form that browsers play."""
    # With AVX-512, x264 would otherwise write different files from the same small frames.
    options = {"crf": "16", "x264-params": "cpu-independent=1"}
    with atomic_file(path) as partial, av.open(f"file:{partial}", "w", "mp4", {"movflags": "faststart"}) as container:
        stream: Any = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[-2:]
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", 1, 1
        for pixels in frames.permute(0, 2, 3, 1).contiguous().numpy():
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range=1)))
        container.mux(stream.encode())
