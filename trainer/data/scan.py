"""Open every clip and its paired files before any weights load, to choose its frames or say why it is unusable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..console import each
from ..distributed import map_in_threads
from ..errors import UserError, user_input
from ..files.decoding import check_size
from ..files.video import Region, VideoScan, is_still
from ..model.cogvideox import Shape
from .clips import Clip
from .extras import Extra
from .frames import (
    choose_bucket,
    frames_at_true_speed,
    frames_available,
    frames_in_range,
    longest_shape,
    natural_shape,
    pick_at_true_speed,
    pick_frames,
    spread_frames,
    spread_windows,
    usual_gap,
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
    auto_buckets: bool = False  # the one shape is a limit on the frames and on the area
    keep_whole: bool = False  # a clip's frames span all of it, at whatever speed
    is_precut: bool = True  # the files were cut for training, so one with just a shape's count keeps all its frames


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
