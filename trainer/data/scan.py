"""Open every clip and its paired files before any weights load, to choose its frames or say why it is unusable."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..console import each
from ..distributed import map_in_threads
from ..errors import UserError, user_input
from ..files.decoding import check_size
from ..files.video import (
    Region,
    Timeline,
    VideoScan,
    cover_size,
    header_seconds,
    inspect_frames,
    is_still,
    read_frames,
    read_timeline,
    scan_with_corrections,
)
from ..files.weights import read_tensor
from ..model.cogvideox import Shape
from .cache import file_digest, marked_digest, remember
from .clips import Clip
from .extras import Extra
from .frames import (
    choose_bucket,
    frames_at_true_speed,
    frames_available,
    frames_in_range,
    indices_at,
    longest_shape,
    natural_shape,
    pick_at_true_speed,
    pick_frames,
    spread_frames,
    spread_windows,
    usual_gap,
)
from .masks import has_labels, mask_whiteness

BadClip = tuple[str, str]  # a clip's name, and what is wrong with it


@dataclass(frozen=True)
class FrameRules:
    """The rules that turn a file into frames."""

    shapes: tuple[Shape, ...]
    bucketed: bool  # otherwise there is one shape, and its frame count is a limit
    fps: float
    skip_start: int = 0
    skip_end: int = 0
    only_shape: bool = False  # the model takes no other
    windows: int = 1  # at most so many of each clip; 0 is as many as fit
    auto_buckets: bool = False  # the one shape is a limit on the frames and on the area
    keep_whole: bool = False  # a clip's frames span all of it, at whatever speed
    is_precut: bool = True  # the files were cut for training, so one with just a shape's count keeps all its frames


class PairedFile(NamedTuple):
    """A usable file that is paired with a clip, such as its mask."""

    path: Path
    digest: str
    size: tuple[int, ...]  # height and width as displayed, or a tensor's shape
    frames: tuple[int, ...]  # its frames at the moments of the clip's
    is_black: bool = False  # a mask in which nothing counts
    stamps: tuple[float, ...] | None = None  # timestamps to seek to
    region: Region | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """A usable clip, or one window of it, with its shape and frames chosen."""

    clip: Clip
    digest: str
    image_digest: str | None
    size: tuple[int, int]  # height and width as displayed, after its row's crop
    shape: Shape
    frames: tuple[int, ...] = ()
    frames_seen: int = 0  # all that it has, unless it is longer than any shape needs
    slowdown: float = 1.0
    hdr: bool = False
    paired_files: tuple[tuple[str, PairedFile], ...] = ()
    blank: bool = False  # of one flat colour throughout
    is_window: bool = False  # its frames were chosen from the timeline of the whole file
    stamps: tuple[float, ...] | None = None  # their timestamps, if they are reached by seeking
    region: Region | None = None  # its row's crop
    span: tuple[float, float] = (0.0, 0.0)  # the seconds of its file that it covers
    file_seconds: float = 0.0  # 0 for a still
    is_precut: bool = False  # it is a whole file, with just as many frames as one of the shapes
    read_row: Callable[[], dict[str, Any]] | None = None  # of a script's dataset, which has no file

    @property
    def full_size(self) -> tuple[int, int]:
        """Before its row's crop."""
        if not self.region:
            return self.size
        return round(self.size[0] / self.region.height), round(self.size[1] / self.region.width)

    @property
    def label(self) -> str:
        """Its name, with its seconds if it is a window."""
        return f"{self.clip.name} ({self.span[0]:.1f} to {self.span[1]:.1f} s)" if self.is_window else self.clip.name


def scan_clips(
    clips: Sequence[Clip], framing: FrameRules, cache: Path, workers: int = 1, extras: Mapping[str, Extra] | None = None
) -> tuple[list[Source], list[BadClip]]:
    """Scan the clips in threads. Returns the usable ones, and the others with the reason for each."""
    sources: list[Source] = []
    faults = []

    def examine(clip: Clip) -> list[Source] | BadClip:
        try:
            return [with_paired_files(source, extras or {}, cache) for source in _examine(clip, framing, cache)]
        except UserError as error:
            return clip.label, str(error)
        except (OSError, MemoryError) as error:
            return clip.label, f"could not be read this time ({getattr(error, 'strerror', None) or 'out of memory'})"

    found = map_in_threads(examine, clips, workers) if workers > 1 else map(examine, clips)
    for result in each("checking", found, len(clips), is_quick=True):
        if isinstance(result, list):
            sources += result
        else:
            faults.append(result)
    return sources, faults


def _examine(clip: Clip, framing: FrameRules, cache: Path) -> list[Source]:
    """Choose a clip's shape and frames. A clip with a time range or several windows goes to `_windows`."""
    if clip.fault:
        raise UserError(clip.fault)
    check_readable(clip.path)
    if clip.keep_whole:
        framing = replace(framing, keep_whole=True, windows=1)
    elif clip.windows is not None and not framing.keep_whole:
        framing = replace(framing, windows=clip.windows)
    has_range = bool(clip.start) or clip.end is not None
    if (has_range or framing.windows != 1 or framing.keep_whole) and not is_still(clip.path):
        return _windows(clip, framing, cache)
    if clip.start:
        raise UserError("is a still, which has no start_seconds")
    skips = (framing.skip_start, framing.skip_end)
    if any(skips) and is_still(clip.path):
        skips = (0, 0)
    longest = max(shape.frames for shape in framing.shapes)
    scan, digest, blank = scan_start(clip.path, cache, longest / framing.fps, longest, *skips)
    source = _framed(clip, framing, scan, digest, cache, is_whole_file=True)
    indices, slowdown = _pick(scan.times, source, framing)
    seconds = scan.times[-1] + usual_gap(scan.times)
    if scan.times[-1] > longest / framing.fps:  # the scan may have stopped before the end
        seconds = max(seconds, stated_seconds(clip.path, cache))
    span = (0.0, min(seconds, scan.times[indices[-1]] + max(1 / framing.fps, usual_gap(scan.times))))
    frames = tuple(index + skips[0] for index in indices)
    return [replace(source, frames=frames, slowdown=slowdown, blank=blank, span=span, file_seconds=seconds)]


def _windows(clip: Clip, framing: FrameRules, cache: Path) -> list[Source]:
    """Choose the windows within a row's time range. Only their frames are decoded."""
    scan, digest, _ = scan_start(clip.path, cache)
    timeline = timeline_of(clip.path, cache)
    inside = frames_in_range(timeline.times, clip.start, clip.end)
    kept = inside[framing.skip_start : max(0, len(inside) - framing.skip_end)]
    if not kept:
        raise UserError(f"has {len(inside)} frames, and --skip_frames_start and --skip_frames_end leave none")
    start = max(timeline.times[kept[0]], clip.start or 0)  # its first frame may have been on screen for a while
    times = [max(0, time - start) for time in timeline.times[kept.start : kept.stop]]
    is_whole_file = len(inside) == len(timeline.times)
    whole = _framed(clip, framing, scan._replace(times=times), digest, cache, is_whole_file)
    seconds = timeline.times[-1] + usual_gap(timeline.times[-20:])
    is_too_short = whole.shape.frames == 1 < framing.shapes[0].frames  # and so one still, not many
    windows = spread_windows(times, whole.shape.frames, framing.fps, 1 if is_too_short else framing.windows)
    if len(windows) == 1:
        windows = [_pick(times, whole, framing)]
    sources = []
    for indices, slowdown in windows:
        frames = tuple(kept[index] for index in indices)
        stamps = timeline.stamps(frames)
        end = min(start + times[indices[-1]] + 1 / framing.fps, clip.end or seconds, seconds)
        source = replace(whole, frames=frames, slowdown=slowdown, is_window=True, stamps=stamps, file_seconds=seconds)
        digest, blank = scan_frames(clip.path, cache, frames, stamps)
        sources.append(replace(source, digest=digest, blank=blank, span=(start + times[indices[0]], end)))
    return sources


def _pick(times: Sequence[float], source: Source, framing: FrameRules) -> tuple[list[int], float]:
    """Pick a clip's frames. Returns their indices, and how many times slower than life they will play."""
    count = source.shape.frames
    keeps_every_frame = framing.is_precut and source.is_precut and count == len(times)
    if not (framing.keep_whole or framing.auto_buckets or keeps_every_frame):
        return pick_at_true_speed(times, count, framing.fps)
    indices, slowdown = pick_frames(times, count, framing.fps)
    dropped = (times[-1] - times[indices[-1]]) * framing.fps  # in frames
    is_rounded_down = framing.auto_buckets and count < framing.shapes[0].frames and dropped > 0.999
    keeps_ending = is_rounded_down or (framing.keep_whole and dropped > 0)
    return spread_frames(times, count, framing.fps) if keeps_ending and count > 1 else (indices, slowdown)


def _framed(clip: Clip, framing: FrameRules, scan: VideoScan, digest: str, cache: Path, is_whole_file: bool) -> Source:
    """The clip with its size and shape, before its frames are chosen."""
    size, region = (scan.height, scan.width), None
    if clip.crop:
        width, height, left, top = clip.crop
        if left + width > scan.width or top + height > scan.height:
            raise UserError(
                f"is {scan.width}x{scan.height}, and its crop {width}:{height}:{left}:{top} reaches outside"
            )
        check_size(height, width)
        region = Region(top / scan.height, left / scan.width, height / scan.height, width / scan.width)
        size = (height, width)
    is_precut = is_whole_file and any(1 < shape.frames == len(scan.times) for shape in framing.shapes)
    shape = _choose_shape(scan.times, size, framing, is_precut and framing.is_precut)
    with user_input(f"its image {clip.image} "):
        image_digest = scan_start(clip.image, cache)[1] if clip.image else None
    return Source(
        clip,
        digest,
        image_digest,
        size,
        shape,
        frames_seen=len(scan.times),
        hdr=scan.hdr,
        region=region,
        is_precut=is_precut,
    )


def _choose_shape(times: Sequence[float], size: tuple[int, int], framing: FrameRules, is_precut: bool) -> Shape:
    """Choose a clip's shape. One that is too short for its bucket gets fewer frames."""
    limit = framing.shapes[0]
    if framing.auto_buckets:
        return natural_shape(times, size, limit, framing.fps)
    if framing.bucketed and not framing.only_shape:
        limit = choose_bucket(times, size, framing.shapes, framing.fps)
    if framing.keep_whole or (is_precut and len(times) == limit.frames):
        available = frames_available(times, framing.fps)
    else:
        available = frames_at_true_speed(times, framing.fps)
    if not framing.only_shape:
        return longest_shape(available, limit)
    needs = f"needs at least {limit.frames} frames: this model takes no other length"
    if len(times) == 1:
        raise UserError(f"is a still, and {needs}")
    if available < limit.frames and not framing.keep_whole:
        raise UserError(f"has {available} frames at {framing.fps:g} fps, and {needs}. --keep_whole would slow it down")
    return limit


def with_paired_files(source: Source, extras: Mapping[str, Extra], cache: Path) -> Source:
    """Check each file that is paired with the clip, and find its frames at the clip's moments."""
    paired_files = []
    for name, path in source.clip.paired_files:
        with user_input(f"its {name} {path} "):
            examine = {"tensor": _tensor, "image": _picture, "last frame": _picture}.get(extras[name].kind, _video)
            paired_files.append((name, examine(source, extras[name], path, cache)))
    return replace(source, paired_files=tuple(paired_files))


def _picture(source: Source, extra: Extra, path: Path, cache: Path) -> PairedFile:
    """Scan a paired picture. If it has the aspect ratio of the clip's whole frame, it gets the row's crop too."""
    scan, digest, _ = scan_start(path, cache)
    if source.region and _is_proportional((scan.height, scan.width), source.full_size):
        return PairedFile(path, digest, source.size, (0,), region=source.region)
    return PairedFile(path, digest, (scan.height, scan.width), (0,))


def _video(source: Source, extra: Extra, path: Path, cache: Path) -> PairedFile:
    """Scan a paired video. With as many frames as its clip it is paired frame for frame, and otherwise by time."""
    scan, digest, _ = scan_start(path, cache, 0, 1)
    _check_proportions((scan.height, scan.width), source.full_size)
    frames, stamps = [0] * len(source.frames), None
    if len(scan.times) > 1 or extra.kind not in ("mask", "edited", "encoded"):
        clip_times, timeline = timeline_of(source.clip.path, cache).times, timeline_of(path, cache)
        frames = list(source.frames)
        if len(timeline.times) != len(clip_times):
            frames = indices_at(timeline.times, [clip_times[index] for index in frames])
        stamps = timeline.stamps(frames) if source.is_window else None
        digest = scan_frames(path, cache, frames, stamps)[0]
    paired = PairedFile(path, digest, (scan.height, scan.width), tuple(frames), stamps=stamps, region=source.region)
    return _as_mask(paired, source, cache) if extra.kind == "mask" else paired


def _as_mask(mask: PairedFile, source: Source, cache: Path) -> PairedFile:
    """Note whether a mask is all black, and whether it holds labels, which earlier releases took for greys."""
    size = cover_size(source.size, *source.shape[1:])

    def compute() -> tuple[bool, bool]:
        frames = list(dict.fromkeys(mask.frames))
        stamps = mask.stamps and list(dict.fromkeys(mask.stamps))
        pixels = read_frames(mask.path, frames, size, smooth=False, region=mask.region, stamps=stamps)
        return not mask_whiteness(pixels, is_still(mask.path)).any(), has_labels(pixels, is_still(mask.path))

    is_black, is_labelled = remember(cache, mask.path, ("mask with labels", mask.frames, size, mask.region), compute)
    return mask._replace(is_black=is_black, digest=marked_digest(mask.digest, ["labels"] * is_labelled))


def _tensor(source: Source, extra: Extra, path: Path, cache: Path) -> PairedFile:
    check_readable(path)
    size = tuple(remember(cache, path, "tensor shape", lambda: list(read_tensor(path).shape)))
    if extra.follows == "pixels":
        if len(size) != 4:
            raise UserError(f"has the shape {list(size)}, not (frames, channels, height, width)")
        _check_proportions(size[2:], source.full_size)
    if extra.follows:
        frame_count = len(timeline_of(source.clip.path, cache).times)
        if size[:1] != (frame_count,):
            raise UserError(
                f"has the shape {list(size)}, and needs an entry for each of the clip's {frame_count} frames"
            )
    return PairedFile(
        path, file_digest(cache, path), size, source.frames if extra.follows else (), region=source.region
    )


def _is_proportional(size: tuple[int, ...], clip_size: tuple[int, int]) -> bool:
    """Whether two sizes have the same aspect ratio, to within 2% or a pixel of rounding on each side."""
    mismatch = abs(size[0] / size[1] * clip_size[1] / clip_size[0] - 1)
    return mismatch <= max(0.02, 1 / size[0] + 1 / size[1])


def _check_proportions(size: tuple[int, ...], clip_size: tuple[int, int]) -> None:
    if not _is_proportional(size, clip_size):
        raise UserError(f"is {size[1]}x{size[0]}, which has other proportions than {clip_size[1]}x{clip_size[0]}")


def check_readable(path: Path) -> None:
    """Raise unless the path is a regular file that can be read."""
    if not os.path.isfile(path):
        raise UserError("is not a regular file" if os.path.exists(path) else "is missing")
    if not os.access(path, os.R_OK):
        raise UserError("cannot be read: permission denied")


def scan_start(
    path: Path, cache: Path, seconds: float = 0, frames: int = 0, skip_start: int = 0, skip_end: int = 0
) -> tuple[VideoScan, str, bool]:
    """Scan the start of a file.

    Returns the scan, the file's digest and whether it is blank, all from one cached note.
    """

    def compute() -> tuple[VideoScan, str, bool]:
        digest = file_digest(cache, path)
        scan, corrections = scan_with_corrections(path, seconds, frames, skip_start, skip_end)
        scanned = range(skip_start, skip_start + len(scan.times))
        blank = inspect_frames(path, scanned[:1])[0] and inspect_frames(path, scanned)[0]
        return scan, marked_digest(digest, corrections), blank

    check_readable(path)
    scan, digest, blank = remember(cache, path, ("start as displayed", seconds, frames, skip_start, skip_end), compute)
    return VideoScan(*scan), digest, blank


def scan_frames(path: Path, cache: Path, frames: Sequence[int], stamps: Sequence[float] | None) -> tuple[str, bool]:
    """Decode a window, and raise if it is damaged. Returns its file's digest and whether it is blank, cached."""

    def compute() -> tuple[str, bool]:
        digest, (blank, corrections) = file_digest(cache, path), inspect_frames(path, frames, stamps)
        return marked_digest(digest, corrections), blank

    digest, blank = remember(cache, path, ("frames as displayed", frames, stamps), compute)
    return digest, blank


def timeline_of(path: Path, cache: Path) -> Timeline:
    """Return the times of all of a file's frames, cached."""
    if is_still(path):
        return Timeline([0.0], None)
    return _timeline(path, cache, file_digest(cache, path))


def stated_seconds(path: Path, cache: Path) -> float:
    """Return the length in the file's header, cached."""
    return remember(cache, path, "seconds", lambda: header_seconds(path))


@lru_cache(maxsize=16)  # all the windows of a file share it
def _timeline(path: Path, cache: Path, digest: str) -> Timeline:
    return Timeline(*remember(cache, path, "timeline as played", lambda: read_timeline(path)))


def content_of(source: Source) -> str:
    return source.digest.partition("+")[0]
