"""Open every clip and its paired files before any weights load, to choose its frames or say why it is unusable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..console import each
from ..distributed import map_in_threads
from ..errors import UserError, plural, user_input
from ..files.decoding import check_size
from ..files.video import Region, VideoScan, is_still
from ..model.cogvideox import Shape
from .clips import Clip
from .extras import Extra
from .frames import (
    Picked,
    choose_bucket,
    frames_at_true_speed,
    frames_available,
    frames_in_range,
    longest_shape,
    median_gap,
    natural_shape,
    pick_at_true_speed,
    pick_frames,
    spread_frames,
    spread_windows,
    strided_windows,
)
from .paired_scan import with_paired_files
from .probes import check_readable, scan_frames, scan_start, stated_seconds, timeline_of
from .sources import Source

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
    window_stride: float | None = None  # seconds between the windows' starts. Without it, they do not overlap
    auto_buckets: bool = False  # the one shape is a limit on the frames and on the area
    keep_whole: bool = False  # a clip's frames span all of it, at whatever speed
    is_precut: bool = True  # the files were cut for training, so one with just a shape's count keeps all its frames


def scan_clips(
    clips: Sequence[Clip], framing: FrameRules, cache: Path, workers: int = 1, extras: Mapping[str, Extra] | None = None
) -> tuple[list[Source], list[BadClip]]:
    """Scan the clips in threads. Returns the usable ones, and the others with the reason for each."""

    def examine(clip: Clip) -> list[Source] | BadClip:
        try:
            windows = _scan_clip(clip, framing, cache)
            return [with_paired_files(source, extras or {}, cache) for source in windows]
        except UserError as error:
            return clip.label, str(error)
        except (OSError, MemoryError) as error:
            reason = "out of memory" if isinstance(error, MemoryError) else error.strerror or str(error)
            return clip.label, f"could not be read this time ({reason})"

    results = map_in_threads(examine, clips, workers) if workers > 1 else map(examine, clips)
    sources: list[Source] = []
    faults = []
    for result in each("checking", results, len(clips), is_quick=True):
        if isinstance(result, list):
            sources += result
        else:
            faults.append(result)
    return sources, faults


def _scan_clip(clip: Clip, framing: FrameRules, cache: Path) -> list[Source]:
    """Choose a clip's shape and frames. Returns a source for each of its windows."""
    if clip.fault:
        raise UserError(clip.fault)
    check_readable(clip.path)

    # A row's own options come before the flags.
    if clip.keep_whole:
        framing = replace(framing, keep_whole=True, windows=1)
    elif clip.windows is not None and not framing.keep_whole:
        framing = replace(framing, windows=clip.windows)

    has_range = bool(clip.start) or clip.end is not None
    needs_timeline = has_range or framing.windows != 1 or framing.keep_whole
    if needs_timeline and not is_still(clip.path):
        return _from_timeline(clip, framing, cache)
    if clip.start:
        raise UserError("is a still, which has no start_seconds")
    return [_from_start(clip, framing, cache)]


def _from_start(clip: Clip, framing: FrameRules, cache: Path) -> Source:
    """Take frames from the start of a file. No more is decoded than the longest shape needs."""
    skip_start = framing.skip_start
    skip_end = framing.skip_end
    if (skip_start or skip_end) and is_still(clip.path):
        skip_start = skip_end = 0
    most_frames = max(shape.frames for shape in framing.shapes)
    most_seconds = most_frames / framing.fps
    scan, digest, blank = scan_start(clip.path, cache, most_seconds, most_frames, skip_start, skip_end)
    source = _with_shape(clip, framing, scan, digest, cache, is_whole_file=True)
    indices, slowdown = _pick(scan.times, source, framing)

    gap = median_gap(scan.times)
    file_seconds = scan.times[-1] + gap
    if scan.times[-1] > most_seconds:  # the scan may have stopped before the end
        file_seconds = max(file_seconds, stated_seconds(clip.path, cache))
    last_frame_ends = scan.times[indices[-1]] + max(1 / framing.fps, gap)
    return replace(
        source,
        frames=tuple(index + skip_start for index in indices),
        slowdown=slowdown,
        blank=blank,
        span=(0.0, min(file_seconds, last_frame_ends)),
        file_seconds=file_seconds,
    )


def _from_timeline(clip: Clip, framing: FrameRules, cache: Path) -> list[Source]:
    """Choose the windows within a row's time range. Only their frames are decoded."""
    scan, digest, _ = scan_start(clip.path, cache)
    timeline = timeline_of(clip.path, cache)
    file_seconds = timeline.times[-1] + median_gap(timeline.times[-20:])
    in_range = frames_in_range(timeline.times, clip.start, clip.end)
    kept = in_range[framing.skip_start : max(0, len(in_range) - framing.skip_end)]
    if not kept:
        raise UserError(
            f"has {plural(len(in_range), 'frame')}, and --skip_frames_start and --skip_frames_end leave none"
        )

    # From here on, `times` count from the range's start. Its first frame may have been on screen for a while by then.
    start = max(timeline.times[kept[0]], clip.start or 0)
    times = [max(0, time - start) for time in timeline.times[kept.start : kept.stop]]
    is_whole_file = len(in_range) == len(timeline.times)
    whole = _with_shape(clip, framing, scan._replace(times=times), digest, cache, is_whole_file)

    # A range that is too short for a video gives one still, and not many.
    is_too_short = whole.shape.frames == 1 and framing.shapes[0].frames > 1
    most_windows = 1 if is_too_short else framing.windows
    if framing.window_stride:
        windows = strided_windows(times, whole.shape.frames, framing.fps, framing.window_stride, most_windows)
    else:
        windows = spread_windows(times, whole.shape.frames, framing.fps, most_windows)
    if len(windows) == 1:
        windows = [_pick(times, whole, framing)]

    sources = []
    for indices, slowdown in windows:
        frames = tuple(kept[index] for index in indices)
        stamps = timeline.stamps(frames)
        scanned = scan_frames(clip.path, cache, frames, stamps)
        last_frame_ends = start + times[indices[-1]] + 1 / framing.fps
        end = min(last_frame_ends, clip.end or file_seconds, file_seconds)
        source = replace(
            whole,
            digest=scanned.digest,
            frames=frames,
            slowdown=slowdown,
            blank=scanned.blank,
            is_window=True,
            stamps=stamps,
            span=(start + times[indices[0]], end),
            file_seconds=file_seconds,
        )
        sources.append(source)
    return sources


def _pick(times: Sequence[float], source: Source, framing: FrameRules) -> Picked:
    """Pick as many of a clip's frames as its shape has."""
    count = source.shape.frames
    keeps_every_frame = framing.is_precut and source.has_exact_count and count == len(times)
    if not (framing.keep_whole or framing.auto_buckets or keeps_every_frame):
        return pick_at_true_speed(times, count, framing.fps)

    picked = pick_frames(times, count, framing.fps)
    frames_dropped = (times[-1] - times[picked.indices[-1]]) * framing.fps  # at the end
    drops_a_whole_frame = frames_dropped > 0.999  # not 1, to allow for rounding
    is_rounded_down = framing.auto_buckets and count < framing.shapes[0].frames and drops_a_whole_frame
    must_reach_end = is_rounded_down or (framing.keep_whole and frames_dropped > 0)
    if must_reach_end and count > 1:
        return spread_frames(times, count, framing.fps)
    return picked


def _with_shape(
    clip: Clip, framing: FrameRules, scan: VideoScan, digest: str, cache: Path, is_whole_file: bool
) -> Source:
    """Return the clip with its size and shape, before its frames are chosen."""
    size, region = _apply_row_crop(clip, scan)
    frame_count = len(scan.times)
    has_count_of_a_shape = any(shape.frames == frame_count for shape in framing.shapes)
    has_exact_count = is_whole_file and frame_count > 1 and has_count_of_a_shape
    shape = _choose_shape(scan.times, size, framing, has_exact_count and framing.is_precut)
    with user_input(f"its image {clip.image} "):
        image_digest = scan_start(clip.image, cache).digest if clip.image else None
    return Source(
        clip=clip,
        digest=digest,
        image_digest=image_digest,
        size=size,
        shape=shape,
        frames_seen=frame_count,
        hdr=scan.hdr,
        region=region,
        has_exact_count=has_exact_count,
    )


def _apply_row_crop(clip: Clip, scan: VideoScan) -> tuple[tuple[int, int], Region | None]:
    """Return a clip's height and width after its row's crop, and the region that the crop keeps."""
    if not clip.crop:
        return (scan.height, scan.width), None
    width, height, left, top = clip.crop
    if left + width > scan.width or top + height > scan.height:
        raise UserError(f"is {scan.width}x{scan.height}, and its crop {width}:{height}:{left}:{top} reaches outside")
    check_size(height, width)
    region = Region(top / scan.height, left / scan.width, height / scan.height, width / scan.width)
    return (height, width), region


def _choose_shape(times: Sequence[float], size: tuple[int, int], framing: FrameRules, is_precut: bool) -> Shape:
    """Choose a clip's shape. A clip that is too short for its bucket gets fewer frames."""
    limit = framing.shapes[0]
    if framing.auto_buckets:
        return natural_shape(times, size, limit, framing.fps)
    if framing.bucketed and not framing.only_shape:
        limit = choose_bucket(times, size, framing.shapes, framing.fps)

    if framing.keep_whole or (is_precut and len(times) == limit.frames):  # then its speed may change
        available = frames_available(times, framing.fps)
    else:
        available = frames_at_true_speed(times, framing.fps)
    if not framing.only_shape:
        return longest_shape(available, limit)

    needs = f"needs at least {limit.frames} frames: this model takes no other length"
    if len(times) == 1:
        raise UserError(f"is a still, and {needs}")
    if available < limit.frames and not framing.keep_whole:
        raise UserError(
            f"has {plural(available, 'frame')} at {framing.fps:g} fps, and {needs}. --keep_whole would slow it down"
        )
    return limit
