"""Look at every clip before any weights load: what it will become, or why it cannot be used."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ..formats.decoding import check_size
from ..formats.video import Region, Scan, is_still
from ..model.cogvideox import Shape
from ..system.console import progress
from ..system.errors import UserError, user_input
from .buckets import choose_bucket, longest_shape, natural_shape, pick_frames, usual_gap
from .clips import Clip
from .extras import Extra
from .partners import with_partners
from .probes import check_readable, is_window_blank, scan_start, stated_seconds, timeline_of
from .sources import Source
from .windows import frames_in_range, spread_windows


@dataclass(frozen=True)
class Framing:
    """The rules that turn a file into frames."""

    shapes: tuple[Shape, ...]
    bucketed: bool  # otherwise there is one shape, and its frame count is a limit
    fps: float
    skip_start: int = 0
    skip_end: int = 0
    only_shape: bool = False  # the model takes no other
    windows: int = 1  # at most so many of each clip; 0 is as many as fit
    auto_buckets: bool = False  # the one shape is a limit on the frames and on the area


Fault = tuple[str, str]  # a clip's name, and what is wrong with it


def survey(
    clips: Sequence[Clip], framing: Framing, cache: Path, workers: int = 1, extras: Mapping[str, Extra] | None = None
) -> tuple[list[Source], list[Fault]]:
    sources: list[Source] = []
    faults = []

    def examine(clip: Clip) -> list[Source] | Fault:
        try:
            return [with_partners(source, extras or {}, cache) for source in _examine(clip, framing, cache)]
        except UserError as error:
            return clip.label, str(error)
        except (OSError, MemoryError) as error:
            return clip.label, f"could not be read this time ({getattr(error, 'strerror', None) or 'out of memory'})"

    with ThreadPoolExecutor(max(workers, 1)) as pool, progress("checking", len(clips), delay=2, leave=False) as bar:
        for start in range(0, len(clips), 256):  # in parts, so that Ctrl-C need not wait for the whole set
            for result in (pool.map if workers > 1 else map)(examine, clips[start : start + 256]):
                if isinstance(result, list):
                    sources += result
                else:
                    faults.append(result)
                bar.update()
    return sources, faults


def _examine(clip: Clip, framing: Framing, cache: Path) -> list[Source]:
    if clip.fault:
        raise UserError(clip.fault)
    check_readable(clip.path)
    has_range = bool(clip.start) or clip.end is not None
    if (has_range or framing.windows != 1) and not is_still(clip.path):
        return _windows(clip, framing, cache)
    if clip.start:
        raise UserError("is a still, which has no start_seconds")
    skips = (framing.skip_start, framing.skip_end)
    if any(skips) and is_still(clip.path):
        skips = (0, 0)
    longest = max(shape.frames for shape in framing.shapes)
    scan, digest, blank = scan_start(clip.path, cache, longest / framing.fps, longest, *skips)
    source = _framed(clip, framing, scan, digest, cache)
    indices, slowdown = pick_frames(scan.times, source.shape.frames, framing.fps)
    seconds = scan.times[-1] + usual_gap(scan.times)
    if scan.times[-1] > longest / framing.fps:  # the scan may have stopped before the end
        seconds = max(seconds, stated_seconds(clip.path, cache))
    span = (0.0, min(seconds, scan.times[indices[-1]] + 1 / framing.fps))
    frames = tuple(index + skips[0] for index in indices)
    return [replace(source, frames=frames, slowdown=slowdown, blank=blank, span=span, file_seconds=seconds)]


def _windows(clip: Clip, framing: Framing, cache: Path) -> list[Source]:
    """Within its row's range. Only those frames are decoded."""
    scan, digest, _ = scan_start(clip.path, cache)
    timeline = timeline_of(clip.path, cache)
    inside = frames_in_range(timeline.times, clip.start, clip.end)
    kept = inside[framing.skip_start : max(0, len(inside) - framing.skip_end)]
    if not kept:
        raise UserError(f"has {len(inside)} frames, and --skip_frames_start and --skip_frames_end leave none")
    start = max(timeline.times[kept[0]], clip.start or 0)  # its first frame may have been on screen for a while
    times = [max(0, time - start) for time in timeline.times[kept.start : kept.stop]]
    whole = _framed(clip, framing, scan._replace(times=times), digest, cache)
    seconds, sources = timeline.times[-1] + usual_gap(timeline.times[-20:]), []
    for indices, slowdown in spread_windows(times, whole.shape.frames, framing.fps, framing.windows):
        frames = tuple(kept[index] for index in indices)
        stamps = timeline.stamps(frames)
        end = min(start + times[indices[-1]] + 1 / framing.fps, clip.end or seconds, seconds)
        source = replace(whole, frames=frames, slowdown=slowdown, is_window=True, stamps=stamps, file_seconds=seconds)
        blank = is_window_blank(clip.path, cache, frames, stamps)
        sources.append(replace(source, blank=blank, span=(start + times[indices[0]], end)))
    return sources


def _framed(clip: Clip, framing: Framing, scan: Scan, digest: str, cache: Path) -> Source:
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
    limit = framing.shapes[0]
    if framing.only_shape and len(scan.times) < limit.frames:
        found = "is a still" if len(scan.times) == 1 else f"has {len(scan.times)} frames"
        raise UserError(f"{found}, and needs at least {limit.frames} frames: this model takes no other length")
    if framing.auto_buckets:
        shape = natural_shape(scan.times, size, limit, framing.fps)
    elif framing.bucketed:
        shape = choose_bucket(scan.times, size, framing.shapes, framing.fps)
    else:
        shape = longest_shape(len(scan.times), limit)
    with user_input(f"its image {clip.image} "):
        image_digest = scan_start(clip.image, cache)[1] if clip.image else None
    return Source(
        clip=clip,
        digest=digest,
        image_digest=image_digest,
        size=size,
        shape=shape,
        frames=(),
        frames_seen=len(scan.times),
        slowdown=1.0,
        hdr=scan.hdr,
        region=region,
    )
