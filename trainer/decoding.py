"""Open a video, and turn its decoded frames into the pixels that a player shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor

from .errors import UserError

_UNTAGGED = 2  # FFmpeg's code where no colour matrix is given
MAX_PIXELS = 8192 * 8192
# Containers only. A playlist, whatever its name, could make FFmpeg open other files or URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,flv,asf,ogg,mxf,yuv4mpegpipe,ivf,nut,wav,mp3,dv,rm,wtv"
# Before version 19, PyAV must be told to accept tags that are not UTF-8. From 19 on it does, and has no such option.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Open a local file's best video stream. FFmpeg's errors become UserErrors."""
    if path.stat().st_size == 0:
        raise UserError("is empty (0 bytes)")
    try:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
        with av.open(f"file:{path.absolute()}", container_options=options, **_LENIENT_TAGS) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise UserError("has no video stream" + (", only audio" if container.streams.audio else ""))
            if stream.codec_context is None:
                raise UserError("is in a codec that PyAV cannot decode: convert it to H.264")
            codec = stream.codec_context
            check_size(codec.height, codec.width)
            if codec.height * codec.width > 640 * 360:  # below that, starting threads costs more than it saves
                codec.thread_type = "AUTO"
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise UserError("could not be decoded for lack of memory") from error
        raise UserError(f"is cut off, damaged or not a video ({error.strerror})") from error


def is_cut_off(path: Path, container: Any, stream: Any) -> bool:
    """Whether the file is shorter than its own structure says. Durations and counts are too often wrong to go by."""
    size = path.stat().st_size
    if container.format.name.startswith("mov"):
        index = stream.index_entries
        return len(index) > 0 and index[-1].pos + index[-1].size > size
    with open(path, "rb") as file:
        head = file.read(256)
        file.seek(max(0, size - 4096))
        tail = file.read()
    if container.format.name == "gif":
        return b"\0;" not in tail  # the trailer
    if container.format.name == "avi":
        return size < int.from_bytes(head[4:8], "little") < 2**32 - 1
    if container.format.name.startswith("matroska") and (segment := head.partition(b"\x18\x53\x80\x67")[2]):
        width = 9 - segment[0].bit_length()  # its length follows, in 1 to 8 bytes; all ones means unknown
        unknown = 2 ** (7 * width) - 1
        return size < int.from_bytes(segment[:width]) & unknown < unknown
    return False


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS or max(height, width) > 32 * min(height, width):
        raise UserError(f"is {width}x{height}; the limits are {MAX_PIXELS:,} pixels a frame and proportions of 32 to 1")


def orientation(frame: Any) -> tuple[bool, list[int]]:
    """Whether the display matrix swaps the axes, and which axes it then reverses."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    swapped = abs(b) > abs(a)
    across, down = (c, b) if swapped else (a, d)
    return swapped, [axis for axis, sign in ((-1, across), (-2, down)) if sign < 0]


def displayed_size(frame: Any, stream: Any) -> tuple[int, int]:
    """Return the height and width that a player shows, after the pixel aspect ratio and the rotation."""
    height, width = frame.height, max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    check_size(height, width)
    return (width, height) if orientation(frame)[0] else (height, width)


def displayed_pixels(frame: Any, converter: VideoReformatter) -> Tensor:
    """Convert a decoded frame to upright uint8 RGB (3, height, width)."""
    # Players take untagged HD for BT.709, where FFmpeg's converter would assume BT.601.
    is_hd = frame.width >= 1280 or frame.height > 576
    matrix: Any = "ITU709" if frame.colorspace == _UNTAGGED and is_hd and not frame.format.is_rgb else None
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    precise = av.video.reformatter.Interpolation
    converted = converter.reformat(
        frame,
        format="rgba" if has_alpha else "rgb24",
        src_colorspace=matrix,
        interpolation=precise.BILINEAR | precise.ACCURATE_RND | precise.FULL_CHR_H_INT,
        threads=1,
    )
    pixels = over_black(torch.from_numpy(converted.to_ndarray()).permute(2, 0, 1))
    swapped, reversed_axes = orientation(frame)
    pixels = pixels.transpose(1, 2) if swapped else pixels
    return pixels.flip(reversed_axes) if reversed_axes else pixels


def over_black(pixels: Tensor) -> Tensor:
    """Lay RGBA pixels over black. RGB pixels are returned as they are."""
    return pixels if len(pixels) == 3 else (pixels[:3] * (pixels[3:] / 255)).round().to(torch.uint8)
