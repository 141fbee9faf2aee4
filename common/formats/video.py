"""Video files and stills to frames as a player shows them, and frames to mp4.

Decode in threads, never in forked workers: PyAV's converters keep worker threads, and a fork hangs on them.
"""

import math
from collections.abc import Sequence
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

from ..checkpointing import atomic_file
from ..system.errors import UserError
from .decoding import MAX_PIXELS as MAX_PIXELS
from .decoding import check_size, displayed_pixels, displayed_size, is_cut_off, open_video, over_black

VIDEO_SUFFIXES = {f".{s}" for s in "mp4 m4v mov mkv webm avi gif mpg mpeg ts mts m2ts flv wmv ogv 3gp mxf y4m".split()}  # noqa: SIM905
STILL_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif"}
_HDR_TRANSFERS = (16, 18)  # FFmpeg's codes for PQ and HLG


class Scan(NamedTuple):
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


def is_still(path: Path) -> bool:
    """By its ending where that is a usual one, and otherwise by trying it."""
    if path.suffix.lower() in STILL_SUFFIXES | VIDEO_SUFFIXES:
        return path.suffix.lower() in STILL_SUFFIXES
    try:
        with _open_picture(path) as picture:
            return picture.format not in ("GIF", "MPEG")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def is_blank(path: Path, indices: Sequence[int]) -> bool:
    """Whether these frames are all of one flat colour. The first one settles that for almost every file."""
    return all(is_flat(read_frames(path, wanted, (64, 64))) for wanted in (indices[:1], indices[1:]) if wanted)


def is_flat(frames: Tensor) -> bool:
    pixels = frames.transpose(0, 1).flatten(1)
    return bool((pixels.amax(dim=1) - pixels.amin(dim=1)).max() <= 3)


def scan_video(path: Path, seconds: float = math.inf, frames: int = 0, skip_start: int = 0, skip_end: int = 0) -> Scan:
    """Decode until both `seconds` and `frames` are covered, beside the skipped ones. No header's count is trusted.

    Raises UserError with the reason when the file cannot be used.
    """
    if not path.is_file():
        raise UserError("is missing")
    if is_still(path):
        return Scan([0.0], *_read_still(path).shape[1:], False)  # type: ignore[call-arg]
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
    return Scan([round(time - kept_times[0], 6) for time in kept_times], *size, hdr)


def cover_size(source: tuple[int, int], height: int, width: int) -> tuple[int, int]:
    """The least size with the source's proportions that covers `height` x `width`."""
    scale = max(height / source[0], width / source[1])
    return max(height, round(source[0] * scale)), max(width, round(source[1] * scale))


def read_frames(
    path: Path, indices: Sequence[int], size: tuple[int, int], smooth: bool = True, region: Region | None = None
) -> Tensor:
    """These frames as uint8 (frames, 3, height, width). Each is resized as it arrives; no other frame is kept.

    A mask is not resized `smooth`, which would spread its white beyond its edges.
    """
    if is_still(path):
        return resize(_read_still(path), size, smooth, region).repeat(len(indices), 1, 1, 1)
    wanted, found, converter = set(indices), {}, VideoReformatter()
    with open_video(path) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            if index in wanted:
                found[index] = resize(displayed_pixels(frame, converter), size, smooth, region)
            if len(found) == len(wanted):
                return torch.stack([found[index] for index in indices])
    raise UserError("has fewer frames than when it was checked")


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


def read_picture(path: Path, height: int, width: int, position: float = 0.5, flip: bool = False) -> Tensor:
    """A still, or a clip's first frame, scaled to cover the size and cropped: uint8 (1, 3, height, width)."""
    scan = scan_video(path, seconds=0)
    frames = read_frames(path, [0], cover_size((scan.height, scan.width), height, width))
    return crop(frames, height, width, position, flip)


def to_pil(frame: Tensor) -> Image.Image:
    return Image.fromarray(frame.permute(1, 2, 0).numpy())


def write_video(path: Path, frames: Tensor, fps: float) -> None:
    """uint8 (frames, 3, height, width) as H.264, with its colours tagged, in the form that browsers play."""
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
    except PermissionError:
        raise
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UserError(f"is cut off, damaged or not an image ({error})") from error


def resize(pixels: Tensor, size: tuple[int, int], smooth: bool = True, region: Region | None = None) -> Tensor:
    """One frame, or this region of it."""
    pixels = region.of(pixels) if region else pixels
    if not smooth:
        return F.interpolate(pixels[None], size, mode="nearest-exact")[0]
    return F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0]
