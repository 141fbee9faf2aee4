"""Open a video, and turn its decoded frames into the pixels that a player shows.

Converting a frame costs more than decoding it, so `play` converts none, and `show` converts those that are wanted.
"""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.video.reformatter import Interpolation, VideoReformatter
from torch import Tensor

from ..errors import UserError

MAX_PIXELS = 8192 * 8192
# Containers only. A playlist, whatever its name, could make FFmpeg open other files or URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,flv,asf,ogg,mxf,yuv4mpegpipe,ivf,nut,wav,mp3,dv,rm,wtv"
# Before version 19, PyAV must be told to accept tags that are not UTF-8. From 19 on it does, and has no such option.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_LONGEST_GAP = 10  # seconds. In a broadcast format, the ffmpeg program takes a longer one for a change of clock
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha channel
_PRECISE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_ONE_AT_A_TIME = threading.Lock()  # for FFmpeg's log level, which the whole process shares

# The codes of ITU-T H.273, which FFmpeg and picture formats use.
_UNTAGGED = 2
PQ, HLG = HDR_TRANSFERS = (16, 18)
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
_UNREADABLE_MATRICES = {8: "YCgCo", 10: "BT.2020 CL", 11: "YDzDx", 12: "chroma-derived YCbCr", 14: "ICtCp"}
_UNREADABLE_MATRICES |= {13: "chroma-derived CL", 15: "IPT-C2", 16: "YCgCo-R", 17: "YCgCo-R"}


@dataclass
class Video:
    """An open video, with what its container says about all of its frames."""

    container: Any
    stream: Any
    decoder: Any
    margins: tuple[int, ...]  # the stated crop: left, right, top and bottom
    aspect: Fraction | None  # of its pixels
    converter: VideoReformatter = field(default_factory=VideoReformatter)
    size: tuple[int, int] = (0, 0)  # as its first frame is displayed. Later frames are fitted into that
    first_aspect: Fraction | None = None  # what the codec gives for its first frame. The container may overrule it
    states_peak: bool = False  # PQ: how bright the screen was that it was made on
    has_new_clock: bool = False  # its timestamps have started again, as in files that were joined
    orientations: dict[int, tuple[bool, list[int]]] = field(default_factory=dict)  # by a frame's degrees


@dataclass(slots=True)
class Frame:
    """A decoded frame that has not been converted yet."""

    video: Video
    decoded: Any
    aspect: Fraction | None  # of its pixels, as the codec gives it
    before: Any = None  # the decoded frames around it, if it is interlaced
    after: Any = None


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


def start_video(container: Any, stream: Any) -> Video:
    """Choose the decoder for an open stream, and read its stated crop."""
    decoder, tags = stream.codec_context, {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, name, getattr(stream.codec_context, name))
    description = _describe(container, stream)
    if re.search(r"^ +DOVI configuration record: .*profile: 5,", description, re.M):
        raise UserError("is in Dolby Vision profile 5, whose colours cannot be read: export it as HDR10 or SDR")
    crop = re.search(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", description, re.M | re.I)
    margins = tuple(map(int, crop.groups())) if crop else ()
    return Video(container, stream, decoder, margins, stream.sample_aspect_ratio)


def _describe(container: Any, stream: Any) -> str:
    """Return FFmpeg's description of a stream's side data, which PyAV offers in no other form."""
    with _ONE_AT_A_TIME:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            with av.logging.Capture(local=False):  # what other threads log meanwhile
                text = container.dumps_format()
        finally:
            av.logging.set_level(level)
    own = re.search(rf"^  Stream #0:{stream.index}\b.*?(?=^  Stream #|\Z)", text, re.M | re.S)
    return own[0].partition("\n    Side data:")[2] if own else ""


def packets(video: Video) -> Iterator[Any]:
    """Yield the packets from where the file is now. Where its clock starts again, their timestamps go on instead."""
    may_restart = video.container.format.flags & av.format.Flags.ts_discont.value
    tick, last, shift = video.stream.time_base, None, 0
    for packet in video.container.demux(video.stream):
        if may_restart and packet.dts is not None:
            if last is not None and not 0 <= packet.dts + shift - last <= _LONGEST_GAP / tick:
                gap = packet.duration or round(1 / (video.stream.guessed_rate or 25) / tick)
                shift, video.has_new_clock = last + gap - packet.dts, True
            last = packet.dts = packet.dts + shift
        if shift and packet.pts is not None:
            packet.pts += shift
        yield packet


def play(video: Video) -> Iterator[Frame]:
    """Decode frames from where the file is now, in the order of playing. Call it once before the first seek."""
    decoder, waiting, before, aspect = video.decoder, None, None, None
    for decoded in (decoded for packet in packets(video) for decoded in decoder.decode(packet)):
        if (decoder.width, decoder.height) == (decoded.width, decoded.height):  # or it has gone on to another size
            aspect = decoder.sample_aspect_ratio
        frame = Frame(video, decoded, aspect)
        if video.size == (0, 0):
            video.first_aspect = aspect
            video.states_peak = decoded.color_trc == PQ and bool(decoded.side_data.get("MASTERING_DISPLAY_METADATA"))
            video.size = own_size(frame)
            _check_colour_space(decoded)
        if waiting:
            waiting.after = decoded
            yield waiting
        if decoded.interlaced_frame:
            frame.before, waiting = before, frame
        else:
            waiting = None
            yield frame
        before = decoded
    if waiting:
        yield waiting


def _check_colour_space(decoded: Any) -> None:
    if name := _UNREADABLE_MATRICES.get(decoded.colorspace):
        raise UserError(f"is in the colour space {name}, which PyAV cannot convert: export it as BT.709 or BT.2020")


def show(frame: Frame) -> Tensor:
    """Convert a frame to uint8 RGB (3, height, width), as a player shows it.

    Its pixels may not be square. The one resize that follows sees to that, as two would blur it.
    """
    decoded, filters = frame.decoded, _geometry_filters(frame) + colour_filters(frame.decoded, frame.video.states_peak)
    if decoded.interlaced_frame:
        # bwdif needs the frames on both sides. So all three go in, and `select` lets the middle one through.
        around = [other for other in (frame.before, frame.after) if other and _layout(other) == _layout(decoded)]
        deinterlace = ("bwdif=mode=send_frame", "select=eq(mod(n,3),1)")
        decoded = run_filters([(around or [decoded])[0], decoded, (around or [decoded])[-1]], deinterlace + filters)
    elif filters:
        decoded = run_filters([decoded], filters)
    pixels = _to_rgb(frame.video.converter, decoded, _matrix(frame.decoded))
    return _fitted(_upright(pixels, frame), frame)


def glance(frame: Frame, size: tuple[int, int], pixel_format: str, converter: VideoReformatter) -> np.ndarray:
    """Convert a frame quickly, for finding shots: as `show` does, but without deinterlacing or colour mapping."""
    filters, (swapped, reversed_axes) = _geometry_filters(frame), _orientation(frame)
    decoded = run_filters([frame.decoded], filters) if filters else frame.decoded
    down, across = _filled(frame)
    height, width = max(1, round(size[0] * down)), max(1, round(size[1] * across))
    options: dict[str, Any] = {"interpolation": "AREA", "dst_color_range": 2, "threads": 1}
    sides = (height, width) if swapped else (width, height)
    pixels: np.ndarray = converter.reformat(decoded, *sides, pixel_format, **options).to_ndarray()
    if _has_alpha(decoded):
        alpha = decoded.reformat(*sides, "rgba", **options).to_ndarray()[..., 3]
        pixels = (pixels.T * (alpha.T / 255)).T.astype(np.uint8)
    if swapped or reversed_axes:
        pixels = np.flip(pixels.swapaxes(0, 1) if swapped else pixels, tuple(axis + 2 for axis in reversed_axes))
    if (height, width) != size:
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        pixels = np.pad(pixels, [(top, size[0] - height - top), (left, size[1] - width - left), (0, 0)][: pixels.ndim])
    return np.ascontiguousarray(pixels)


def corrections(frame: Frame) -> set[str]:
    """Name what `show` does to a frame that an earlier release did not. These words enter its cache key."""
    done = {found.partition("=")[0] for found in _geometry_filters(frame)}
    others = {
        "colours": colour_filters(frame.decoded),
        "peak": frame.decoded.color_trc == PQ and not frame.video.states_peak,
        "deinterlace": frame.decoded.interlaced_frame,
        "alpha": frame.video.decoder.name in _ALPHA_DECODERS.values(),
        "pad": _filled(frame) != (1, 1),
    }
    return done | {name for name, applies in others.items() if applies}


def _geometry_filters(frame: Frame) -> tuple[str, ...]:
    filters, (height, width) = [], _cropped_size(frame)
    if (height, width) != (frame.decoded.height, frame.decoded.width):
        filters.append(f"crop={width}:{height}:{frame.video.margins[0]}:{frame.video.margins[2]}:exact=1")
    if tilt := _tilt(frame.decoded):
        filters.append(f"rotate={tilt}*PI/180")
    return tuple(filters)


def colour_filters(decoded: Any, states_peak: bool = False) -> tuple[str, ...]:
    """Return the filters that bring HDR or a wide gamut to that of an ordinary screen, if the frame has either."""
    is_hdr = decoded.color_trc in HDR_TRANSFERS
    if not is_hdr and decoded.color_primaries not in _WIDE_PRIMARIES:
        return ()
    mapping = "out_transfer=bt709:intent=perceptual" if is_hdr else "intent=relative_colorimetric"
    pixel_format = "rgba" if _has_alpha(decoded) else "rgb24"
    # FFmpeg would take an unstated peak for 10,000 nits. Most footage is made for 1,000, which is HLG's peak.
    is_open_ended = decoded.color_trc == PQ and not states_peak
    to_hlg = ["scale=out_transfer=arib-std-b67:intent=relative_colorimetric"] if is_open_ended else []
    # RGB comes first, because `scale` takes any YUV for BT.601 while it maps colours.
    return "format=rgba64le", *to_hlg, f"scale=out_primaries=bt709:{mapping}", f"format={pixel_format}"


def run_filters(frames: list[Any], filters: tuple[str, ...]) -> Any:
    """Pass decoded frames through a chain of FFmpeg's filters that gives one frame for them."""
    graph, lock = _graph(_layout(frames[0]), filters)
    with lock:
        for decoded in frames:
            graph.push(decoded)
        return graph.pull()


@lru_cache(maxsize=8)  # a graph that maps colours takes seconds to work out its tables
def _graph(layout: str, filters: tuple[str, ...]) -> tuple[Any, Any]:
    graph = av.filter.Graph()
    chain = [graph.add(*found.split("=", 1)) for found in (f"buffer={layout}:time_base=1/1000", *filters, "buffersink")]
    graph.link_nodes(*chain).configure()
    return graph, threading.Lock()


def _layout(decoded: Any) -> str:
    pixels = f"video_size={decoded.width}x{decoded.height}:pix_fmt={decoded.format.name}"
    return f"{pixels}:colorspace={decoded.colorspace}:range={decoded.color_range}"


def _to_rgb(converter: VideoReformatter, decoded: Any, matrix: Any) -> Tensor:
    """Convert to RGB over black. The `scale` filter is not used for this, as it ignores where the chroma lies."""
    pixel_format = "rgba" if _has_alpha(decoded) else "rgb24"
    matrix = None if decoded.format.is_rgb else matrix
    converted = converter.reformat(
        decoded, format=pixel_format, src_colorspace=matrix, interpolation=_PRECISE, threads=1
    )
    return over_black(torch.from_numpy(converted.to_ndarray()).permute(2, 0, 1))


def _matrix(decoded: Any) -> str | None:
    """Players take untagged HD for BT.709, where FFmpeg's converter would assume BT.601."""
    is_hd = decoded.width >= 1280 or decoded.height > 576
    return "ITU709" if decoded.colorspace == _UNTAGGED and is_hd else None


def _has_alpha(decoded: Any) -> bool:
    return _format_has_alpha(decoded.format.name)


@lru_cache
def _format_has_alpha(name: str) -> bool:
    pixel_format = av.VideoFormat(name)
    return pixel_format.has_palette or any(part.is_alpha for part in pixel_format.components)


def over_black(pixels: Tensor) -> Tensor:
    """Lay RGBA pixels over black. RGB pixels are returned as they are."""
    return pixels if len(pixels) == 3 else (pixels[:3] * (pixels[3:] / 255)).round().to(torch.uint8)


def orientation(frame: Any) -> tuple[bool, list[int]]:
    """Whether a decoded frame's display matrix swaps the axes, and which axes it then reverses."""
    matrix = None if _tilt(frame) else frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    swapped = abs(b) > abs(a)
    across, down = (c, b) if swapped else (a, d)
    return swapped, [axis for axis, sign in ((-1, across), (-2, down)) if sign < 0]


def _tilt(decoded: Any) -> int:
    """Return the degrees, clockwise, of a rotation that is no multiple of a right angle, or else 0."""
    if not (1 < decoded.rotation % 90 < 89 and abs(decoded.rotation) <= 180):
        return 0
    cosine, sine = np.frombuffer(bytes(decoded.side_data["DISPLAYMATRIX"]), np.int32)[:2]
    return round(math.degrees(math.atan2(sine, cosine)))  # PyAV's own figure is cut, not rounded


def _orientation(frame: Frame) -> tuple[bool, list[int]]:
    """Remember `orientation`, as a frame whose side data was read stays in memory until a garbage collection."""
    known, degrees = frame.video.orientations, frame.decoded.rotation
    if degrees not in known:
        known[degrees] = orientation(frame.decoded)
    return known[degrees]


def _upright(pixels: Tensor, frame: Frame) -> Tensor:
    swapped, reversed_axes = _orientation(frame)
    pixels = pixels.transpose(1, 2) if swapped else pixels
    return pixels.flip(reversed_axes) if reversed_axes else pixels


def _cropped_size(frame: Frame) -> tuple[int, int]:
    left, right, top, bottom = frame.video.margins or (0, 0, 0, 0)
    height, width = frame.decoded.height - top - bottom, frame.decoded.width - left - right
    return (height, width) if min(height, width) > 0 else (frame.decoded.height, frame.decoded.width)


def own_size(frame: Frame) -> tuple[int, int]:
    """Return the height and width that a player shows, after the crop, the pixel aspect and the rotation."""
    aspect = frame.video.aspect if frame.aspect == frame.video.first_aspect else frame.aspect
    height, width = _cropped_size(frame)
    width = max(1, round(width * float(aspect or 1)))
    check_size(height, width)
    return (width, height) if _orientation(frame)[0] else (height, width)


def _filled(frame: Frame) -> tuple[float, float]:
    """Return the shares of the video's height and width that a frame fills. Both are 1 unless its shape has changed."""
    (height, width), whole = own_size(frame), frame.video.size
    wider = width / height * whole[0] / whole[1]
    return (1, 1) if abs(wider - 1) < 0.03 else (min(1, 1 / wider), min(1, wider))


def _fitted(pixels: Tensor, frame: Frame) -> Tensor:
    """Put black bars around a frame whose shape has changed, as a player's window does."""
    rows, columns = (round(side / share) - side for side, share in zip(pixels.shape[1:], _filled(frame)))
    bars = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return F.pad(pixels, bars) if any(bars) else pixels
