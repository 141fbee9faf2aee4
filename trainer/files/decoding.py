"""Open a video, and turn its decoded frames into the pixels that a player shows.

Converting a frame costs more than decoding it. So `play` only decodes, and `show` converts the frames that are needed.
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
from typing import Any, NamedTuple

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from torch import Tensor

from ..errors import UserError

MAX_PIXELS = 8192 * 8192
# Containers only. A playlist, whatever its name, could make FFmpeg open other files or URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,flv,asf,ogg,mxf,yuv4mpegpipe,ivf,nut,wav,mp3,dv,rm,wtv"
# Before version 19, PyAV must be told to accept tags that are not UTF-8. From 19 on it does, and has no such option.
_PYAV_VERSION = int(av.__version__.split(".")[0])
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if _PYAV_VERSION < 19 else {}
_LONGEST_GAP = 10  # seconds. In a broadcast format, the ffmpeg program takes a longer gap for a change of clock
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop the alpha channel
_PRECISE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_FULL_RANGE = 2  # values from 0 to 255, where video's limited range has 16 to 235
_LOG_LEVEL_LOCK = threading.Lock()  # the whole process shares FFmpeg's log level

# The codes of ITU-T H.273, which FFmpeg and picture formats use.
_UNTAGGED = 2
PQ = 16
HLG = 18
HDR_TRANSFERS = (PQ, HLG)
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
_UNREADABLE_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 CL",
    11: "YDzDx",
    12: "chroma-derived YCbCr",
    13: "chroma-derived CL",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-R",
    17: "YCgCo-R",
}


class Margins(NamedTuple):
    """The pixels that a container asks players to crop from each side."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


class Orientation(NamedTuple):
    """How to turn a frame upright: first swap its rows and columns or not, and then reverse some axes."""

    swaps_axes: bool
    reversed_axes: list[int]  # -2 is the height, and -1 the width


@dataclass
class Video:
    """An open video, with what its container says about all of its frames."""

    container: InputContainer
    stream: Any  # an av.VideoStream, whose annotations allow a None for what every video has, such as a time base
    decoder: av.VideoCodecContext
    margins: Margins
    aspect: Fraction | None  # of its pixels, as the container gives it
    converter: VideoReformatter = field(default_factory=VideoReformatter)
    size: tuple[int, int] = (0, 0)  # as its first frame is displayed. Later frames are fitted into that size
    first_aspect: Fraction | None = None  # what the codec gives for the first frame. The container may overrule it
    states_peak: bool = False  # for PQ: whether it says how bright the screen was that it was made on
    has_new_clock: bool = False  # its timestamps have started again, as in files that were joined
    orientations: dict[int, Orientation] = field(default_factory=dict)  # by a frame's rotation in degrees


@dataclass(slots=True)
class Frame:
    """A decoded frame that has not been converted yet."""

    video: Video
    decoded: av.VideoFrame
    aspect: Fraction | None  # of its pixels, as the codec gives it
    before: av.VideoFrame | None = None  # the frames around it, if it is interlaced
    after: av.VideoFrame | None = None


# Opening a file


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, Any]]:
    """Open a local file, and yield its container and its best video stream. FFmpeg's errors become UserErrors."""
    if path.stat().st_size == 0:
        raise UserError("is empty (0 bytes)")
    try:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
        with av.open(f"file:{path.absolute()}", container_options=options, **_LENIENT_TAGS) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                only_audio = ", only audio" if container.streams.audio else ""
                raise UserError(f"has no video stream{only_audio}")
            codec = stream.codec_context
            if codec is None:
                raise UserError("is in a codec that PyAV cannot decode: convert it to H.264")
            check_size(codec.height, codec.width)
            if codec.height * codec.width > 640 * 360:  # below that, starting threads costs more than it saves
                codec.thread_type = "AUTO"
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise UserError("could not be decoded for lack of memory") from error
        raise UserError(f"is cut off, damaged or not a video ({error.strerror})") from error


def check_size(height: int, width: int) -> None:
    """Raise UserError for a frame that is too large, or too long and thin."""
    if height * width > MAX_PIXELS or max(height, width) > 32 * min(height, width):
        raise UserError(f"is {width}x{height}; the limits are {MAX_PIXELS:,} pixels a frame and proportions of 32 to 1")


def is_cut_off(path: Path, container: InputContainer, stream: av.VideoStream) -> bool:
    """Return whether the file is shorter than its own structure says. Durations and counts are too often wrong."""
    file_size = path.stat().st_size
    format_name = container.format.name
    if format_name.startswith("mov"):
        index = stream.index_entries
        return len(index) > 0 and index[-1].pos + index[-1].size > file_size

    with open(path, "rb") as file:
        head = file.read(256)
        file.seek(max(0, file_size - 4096))
        tail = file.read()
    if format_name == "gif":
        return b"\0;" not in tail  # the trailer
    if format_name == "avi":
        stated_size = int.from_bytes(head[4:8], "little")
        is_unknown = stated_size == 2**32 - 1
        return not is_unknown and file_size < stated_size
    if format_name.startswith("matroska"):
        return file_size < _matroska_segment_size(head)
    return False


def _matroska_segment_size(head: bytes) -> int:
    """Return the size that the start of a Matroska file states for its contents, or 0 if it states none."""
    after_id = head.partition(_MATROSKA_SEGMENT_ID)[2]
    if not after_id:
        return 0
    # The size takes 1 to 8 bytes. The place of the first set bit says how many, and the other bits hold the number.
    byte_count = 9 - after_id[0].bit_length()
    all_ones = 2 ** (7 * byte_count) - 1  # which stands for an unknown size
    size = int.from_bytes(after_id[:byte_count]) & all_ones
    return 0 if size == all_ones else size


def start_video(container: InputContainer, stream: av.VideoStream) -> Video:
    """Choose the decoder for an open stream, and read its stated crop."""
    decoder = _choose_decoder(stream)
    side_data = _describe_side_data(container, stream)
    if re.search(r"^ +DOVI configuration record: .*profile: 5,", side_data, re.M):
        raise UserError("is in Dolby Vision profile 5, whose colours cannot be read: export it as HDR10 or SDR")
    crop = re.search(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", side_data, re.M | re.I)
    margins = Margins(*map(int, crop.groups())) if crop else Margins()
    return Video(container, stream, decoder, margins=margins, aspect=stream.sample_aspect_ratio)


def _choose_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return the stream's own decoder, unless that would drop an alpha channel."""
    default = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or default.name not in _ALPHA_DECODERS:
        return default
    decoder: Any = av.CodecContext.create(_ALPHA_DECODERS[default.name], "r")
    for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(decoder, name, getattr(default, name))
    return decoder


def _describe_side_data(container: InputContainer, stream: av.VideoStream) -> str:
    """Return FFmpeg's description of a stream's side data, which PyAV offers in no other form."""
    with _LOG_LEVEL_LOCK:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            with av.logging.Capture(local=False):  # swallows what other threads log meanwhile
                description = container.dumps_format()  # type: ignore[attr-defined]
        finally:
            av.logging.set_level(level)
    # A stream's section runs from its heading to the next stream's.
    section = re.search(rf"^  Stream #0:{stream.index}\b.*?(?=^  Stream #|\Z)", description, re.M | re.S)
    return section[0].partition("\n    Side data:")[2] if section else ""


# Decoding


def play(video: Video) -> Iterator[Frame]:
    """Decode frames from where the file is now, in the order of playing. Call this once before the first seek."""
    decoder = video.decoder
    aspect = None
    previous = None
    held_back = None  # an interlaced frame, which is not complete until the frame after it is known
    for packet in packets(video):
        for decoded in decoder.decode(packet):
            # The decoder runs ahead of its output. If it has gone on to another size, its aspect is not this frame's.
            if (decoder.width, decoder.height) == (decoded.width, decoded.height):
                aspect = decoder.sample_aspect_ratio
            frame = Frame(video, decoded, aspect)
            if video.size == (0, 0):
                _learn_from_first_frame(frame)

            if held_back:
                held_back.after = decoded
                yield held_back
            if decoded.interlaced_frame:
                frame.before = previous
                held_back = frame
            else:
                held_back = None
                yield frame
            previous = decoded
    if held_back:
        yield held_back


def packets(video: Video) -> Iterator[av.Packet]:
    """Yield the packets from where the file is now. Where its clock starts again, their timestamps go on instead."""
    flags: Any = video.container.format.flags  # an int, though PyAV annotates it as an enum
    may_restart = flags & av.format.Flags.ts_discont.value
    tick = video.stream.time_base  # in seconds. Timestamps count ticks
    last_dts = None
    shift = 0
    for packet in video.container.demux(video.stream):
        if may_restart and packet.dts is not None:
            if last_dts is not None:
                gap = packet.dts + shift - last_dts
                if not 0 <= gap <= _LONGEST_GAP / tick:
                    one_frame = packet.duration or round(1 / (video.stream.guessed_rate or 25) / tick)
                    shift = last_dts + one_frame - packet.dts
                    video.has_new_clock = True
            packet.dts += shift
            last_dts = packet.dts
        if shift and packet.pts is not None:
            packet.pts += shift
        yield packet


def _learn_from_first_frame(frame: Frame) -> None:
    """Fill in what only a decoded frame tells about a video, and refuse colours that cannot be converted."""
    video = frame.video
    decoded = frame.decoded
    video.first_aspect = frame.aspect
    video.states_peak = decoded.color_trc == PQ and bool(decoded.side_data.get("MASTERING_DISPLAY_METADATA"))
    video.size = _displayed_size(frame)
    if decoded.colorspace in _UNREADABLE_MATRICES:
        name = _UNREADABLE_MATRICES[decoded.colorspace]
        raise UserError(f"is in the colour space {name}, which PyAV cannot convert: export it as BT.709 or BT.2020")


# Converting a frame to pixels


def show(frame: Frame) -> Tensor:
    """Convert a frame to uint8 RGB (3, height, width), as a player shows it.

    The pixels may not be square. The caller's one resize sees to that, since a second resize here would blur them.
    """
    decoded = frame.decoded
    filters = _geometry_filters(frame) + colour_filters(decoded, frame.video.states_peak)
    if decoded.interlaced_frame:
        decoded = _deinterlace(frame, filters)
    elif filters:
        decoded = run_filters([decoded], filters)
    pixels = _to_rgb(frame.video.converter, decoded, _assumed_matrix(frame.decoded))
    pixels = _turn_upright(pixels, frame)
    return _add_black_bars(pixels, frame)


def glance(frame: Frame, size: tuple[int, int], pixel_format: str, converter: VideoReformatter) -> np.ndarray:
    """Convert a frame quickly, for finding shots: as `show` does, but without deinterlacing or colour mapping.

    Returns an array of this `size`: (height, width) for grey, and otherwise (height, width, channels).
    """
    filters = _geometry_filters(frame)
    swaps_axes, reversed_axes = _orientation(frame)
    decoded = run_filters([frame.decoded], filters) if filters else frame.decoded

    height_share, width_share = _filled_shares(frame)
    height = max(1, round(size[0] * height_share))
    width = max(1, round(size[1] * width_share))
    sides = (height, width) if swaps_axes else (width, height)  # PyAV takes the width first, and does not turn frames
    options: dict[str, Any] = {"interpolation": "AREA", "dst_color_range": _FULL_RANGE, "threads": 1}
    pixels: np.ndarray = converter.reformat(decoded, *sides, pixel_format, **options).to_ndarray()

    if _has_alpha(decoded):
        alpha = decoded.reformat(*sides, "rgba", **options).to_ndarray()[..., 3]
        pixels = (pixels.T * (alpha.T / 255)).T.astype(np.uint8)  # transposed, it broadcasts with or without channels
    if swaps_axes:
        pixels = pixels.swapaxes(0, 1)
    if reversed_axes:
        pixels = np.flip(pixels, tuple(axis + 2 for axis in reversed_axes))  # here the height and width come first
    if (height, width) != size:
        bars = [_halves(size[0] - height), _halves(size[1] - width), (0, 0)]
        pixels = np.pad(pixels, bars[: pixels.ndim])
    return np.ascontiguousarray(pixels)


def corrections(frame: Frame) -> set[str]:
    """Name what `show` does to a frame that an earlier release did not. These names enter the clip's cache key."""
    decoded = frame.decoded
    names = {spec.partition("=")[0] for spec in _geometry_filters(frame)}
    if colour_filters(decoded):
        names.add("colours")
    if decoded.color_trc == PQ and not frame.video.states_peak:
        names.add("peak")
    if decoded.interlaced_frame:
        names.add("deinterlace")
    if frame.video.decoder.name in _ALPHA_DECODERS.values():
        names.add("alpha")
    if _filled_shares(frame) != (1, 1):
        names.add("pad")
    return names


# FFmpeg's filters


def run_filters(frames: list[av.VideoFrame], filters: tuple[str, ...]) -> av.VideoFrame:
    """Pass decoded frames through a chain of FFmpeg's filters, and return the one frame that comes out."""
    graph, lock = _filter_graph(_layout(frames[0]), filters)
    with lock:  # threads share the graph
        for decoded in frames:
            graph.push(decoded)
        return graph.pull()  # type: ignore[return-value]


@lru_cache(maxsize=8)  # a graph that maps colours takes seconds to work out its tables
def _filter_graph(layout: str, filters: tuple[str, ...]) -> tuple[av.filter.Graph, threading.Lock]:
    graph = av.filter.Graph()
    specs = (f"buffer={layout}:time_base=1/1000", *filters, "buffersink")  # each is "name=arguments", or only a name
    nodes = [graph.add(*spec.split("=", 1)) for spec in specs]
    graph.link_nodes(*nodes).configure()
    return graph, threading.Lock()


def _layout(decoded: av.VideoFrame) -> str:
    """Describe a frame's size and format to FFmpeg. A graph takes frames of only one layout."""
    pixels = f"video_size={decoded.width}x{decoded.height}:pix_fmt={decoded.format.name}"
    return f"{pixels}:colorspace={decoded.colorspace}:range={decoded.color_range}"


def _deinterlace(frame: Frame, later_filters: tuple[str, ...]) -> av.VideoFrame:
    """Deinterlace a frame, and pass it on through the other filters."""
    decoded = frame.decoded
    neighbours = [other for other in (frame.before, frame.after) if other and _layout(other) == _layout(decoded)]
    if not neighbours:
        neighbours = [decoded]
    # bwdif needs a frame on each side. So three frames go in, and `select` lets the middle one through.
    filters = ("bwdif=mode=send_frame", "select=eq(mod(n,3),1)", *later_filters)
    return run_filters([neighbours[0], decoded, neighbours[-1]], filters)


# Colour


def colour_filters(decoded: av.VideoFrame, states_peak: bool = False) -> tuple[str, ...]:
    """Return the filters that bring HDR or a wide gamut to an ordinary screen's colours, if the frame has either."""
    is_hdr = decoded.color_trc in HDR_TRANSFERS
    if not is_hdr and decoded.color_primaries not in _WIDE_PRIMARIES:
        return ()
    # RGB comes first, because `scale` takes any YUV for BT.601 while it maps colours.
    filters = ["format=rgba64le"]
    if decoded.color_trc == PQ and not states_peak:
        # FFmpeg would take an unstated peak for 10,000 nits. Most footage is made for 1,000, which is HLG's peak.
        filters.append("scale=out_transfer=arib-std-b67:intent=relative_colorimetric")
    if is_hdr:
        filters.append("scale=out_primaries=bt709:out_transfer=bt709:intent=perceptual")
    else:
        filters.append("scale=out_primaries=bt709:intent=relative_colorimetric")
    filters.append("format=rgba" if _has_alpha(decoded) else "format=rgb24")
    return tuple(filters)


def over_black(pixels: Tensor) -> Tensor:
    """Lay RGBA pixels over black. RGB pixels are returned as they are."""
    if len(pixels) == 3:
        return pixels
    opacity = pixels[3:] / 255
    return (pixels[:3] * opacity).round().to(torch.uint8)


def _to_rgb(converter: VideoReformatter, decoded: av.VideoFrame, matrix: str | None) -> Tensor:
    """Convert to RGB over black. The `scale` filter is not used for this, as it ignores where the chroma lies."""
    converted = converter.reformat(
        decoded,
        format="rgba" if _has_alpha(decoded) else "rgb24",
        src_colorspace=None if decoded.format.is_rgb else matrix,  # type: ignore[arg-type]
        interpolation=_PRECISE,
        threads=1,
    )
    pixels = torch.from_numpy(converted.to_ndarray()).permute(2, 0, 1)
    return over_black(pixels)


def _assumed_matrix(decoded: av.VideoFrame) -> str | None:
    """Return BT.709's name for untagged HD, or else None. Players assume BT.709 there, and FFmpeg BT.601."""
    is_hd = decoded.width >= 1280 or decoded.height > 576
    return "ITU709" if decoded.colorspace == _UNTAGGED and is_hd else None


def _has_alpha(decoded: av.VideoFrame) -> bool:
    return _format_has_alpha(decoded.format.name)


@lru_cache
def _format_has_alpha(name: str) -> bool:
    pixel_format = av.VideoFormat(name)
    return pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)


# Geometry: the stated crop, the rotation, the pixels' aspect, and frames that change their shape


def _geometry_filters(frame: Frame) -> tuple[str, ...]:
    """Return the filters for the stated crop, and for a rotation that is no multiple of a right angle."""
    filters = []
    height, width = _cropped_size(frame)
    if (height, width) != (frame.decoded.height, frame.decoded.width):
        margins = frame.video.margins
        filters.append(f"crop={width}:{height}:{margins.left}:{margins.top}:exact=1")
    degrees = _tilt(frame.decoded)
    if degrees:
        filters.append(f"rotate={degrees}*PI/180")
    return tuple(filters)


def _cropped_size(frame: Frame) -> tuple[int, int]:
    """Return the height and width inside the stated margins. Margins that would leave nothing are ignored."""
    left, right, top, bottom = frame.video.margins
    height = frame.decoded.height - top - bottom
    width = frame.decoded.width - left - right
    if min(height, width) > 0:
        return height, width
    return frame.decoded.height, frame.decoded.width


def _displayed_size(frame: Frame) -> tuple[int, int]:
    """Return the height and width that a player shows, after the crop, the pixel aspect and the rotation."""
    # The container's aspect overrules the codec's, unless the codec's has changed since the first frame.
    aspect = frame.video.aspect if frame.aspect == frame.video.first_aspect else frame.aspect
    height, width = _cropped_size(frame)
    width = max(1, round(width * float(aspect or 1)))
    check_size(height, width)
    return (width, height) if _orientation(frame).swaps_axes else (height, width)


def _tilt(decoded: av.VideoFrame) -> int:
    """Return the degrees, clockwise, of a rotation that is no multiple of a right angle, or else 0."""
    is_tilted = 1 < decoded.rotation % 90 < 89 and abs(decoded.rotation) <= 180
    if not is_tilted:
        return 0
    cosine, sine = np.frombuffer(bytes(decoded.side_data["DISPLAYMATRIX"]), np.int32)[:2]
    return round(math.degrees(math.atan2(sine, cosine)))  # PyAV's own figure is cut, not rounded


def _orientation(frame: Frame) -> Orientation:
    """Return how to turn a frame upright.

    Each rotation is read once, as a frame whose side data was read stays in memory until a garbage collection.
    """
    orientations = frame.video.orientations
    degrees = frame.decoded.rotation
    if degrees not in orientations:
        orientations[degrees] = _read_orientation(frame.decoded)
    return orientations[degrees]


def _read_orientation(decoded: av.VideoFrame) -> Orientation:
    """Read the right angles and mirrorings in a frame's display matrix. A tilt is left to `_geometry_filters`."""
    matrix = None if _tilt(decoded) else decoded.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return Orientation(swaps_axes=False, reversed_axes=[])
    # The matrix is 3 x 3. Its top left corner takes a pixel at (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swaps_axes = abs(b) > abs(a)
    x_factor, y_factor = (c, b) if swaps_axes else (a, d)
    reversed_axes = []
    if x_factor < 0:
        reversed_axes.append(-1)
    if y_factor < 0:
        reversed_axes.append(-2)
    return Orientation(swaps_axes, reversed_axes)


def _turn_upright(pixels: Tensor, frame: Frame) -> Tensor:
    swaps_axes, reversed_axes = _orientation(frame)
    if swaps_axes:
        pixels = pixels.transpose(1, 2)
    if reversed_axes:
        pixels = pixels.flip(reversed_axes)
    return pixels


def _filled_shares(frame: Frame) -> tuple[float, float]:
    """Return the shares of the video's height and width that a frame fills. Both are 1 unless its shape has changed."""
    height, width = _displayed_size(frame)
    video_height, video_width = frame.video.size
    widening = width / height * video_height / video_width  # above 1 if this frame is wider in shape than the first
    if abs(widening - 1) < 0.03:
        return 1, 1
    return min(1, 1 / widening), min(1, widening)


def _add_black_bars(pixels: Tensor, frame: Frame) -> Tensor:
    """Put black bars around a frame whose shape has changed, as a player's window does."""
    _, height, width = pixels.shape
    height_share, width_share = _filled_shares(frame)
    top, bottom = _halves(round(height / height_share) - height)
    left, right = _halves(round(width / width_share) - width)
    bars = (left, right, top, bottom)
    return F.pad(pixels, bars) if any(bars) else pixels


def _halves(count: int) -> tuple[int, int]:
    """Split a number of pixels between two sides. The second side gets the odd pixel."""
    return count // 2, count - count // 2
