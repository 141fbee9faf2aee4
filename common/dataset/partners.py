"""Check the files that are paired with a clip, and find their frames at the clip's moments."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..formats.seeking import read_moments
from ..formats.tensor_files import read_tensor
from ..formats.video import cover_size, is_still
from ..system.errors import UserError, user_input
from .buckets import frames_at
from .cache import file_digest, remember
from .extras import Extra
from .probes import check_readable, is_window_blank, scan_start, timeline_of
from .sources import Partner, Source
from .windows import indices_at

MASK_NOISE = 8  # of 255: what video compression leaves in a mask's black and white


def with_partners(source: Source, extras: Mapping[str, Extra], cache: Path) -> Source:
    partners = []
    for name, path in source.clip.partners:
        with user_input(f"its {name} {path} "):
            examine = {"tensor": _tensor, "image": _picture, "last frame": _picture}.get(extras[name].kind, _video)
            partners.append((name, examine(source, extras[name], path, cache)))
    return replace(source, partners=tuple(partners))


def _picture(source: Source, extra: Extra, path: Path, cache: Path) -> Partner:
    """One with the proportions of the clip's whole frame gets the row's crop too."""
    scan, digest, _ = scan_start(path, cache)
    if source.region and _is_proportional((scan.height, scan.width), source.full_size):
        return Partner(path, digest, source.size, (0,), region=source.region)
    return Partner(path, digest, (scan.height, scan.width), (0,))


def _video(source: Source, extra: Extra, path: Path, cache: Path) -> Partner:
    stamps = None
    if source.is_window:
        clip_times = timeline_of(source.clip.path, cache).times
    else:
        clip_times = scan_start(source.clip.path, cache, 0, max(source.frames))[0].times
    moments = [clip_times[index] for index in source.frames]
    scan, digest, _ = scan_start(path, cache, 0 if source.is_window else moments[-1], 1)
    _check_proportions((scan.height, scan.width), source.full_size)
    if extra.kind == "mask" and len(scan.times) == 1:
        frames = [0] * len(moments)
    elif source.is_window and not is_still(path):
        timeline = timeline_of(path, cache)
        frames = indices_at(timeline.times, moments)
        stamps = timeline.stamps(frames)
        is_window_blank(path, cache, frames, stamps)  # for the damage that it finds
    else:
        frames = frames_at(scan.times, moments)
    partner = Partner(path, digest, (scan.height, scan.width), tuple(frames), stamps=stamps, region=source.region)
    return partner._replace(is_black=_is_black(partner, source, cache)) if extra.kind == "mask" else partner


def _is_black(mask: Partner, source: Source, cache: Path) -> bool:
    size = cover_size(source.size, *source.shape[1:])

    def are_black(count: int) -> bool:
        stamps = mask.stamps and mask.stamps[:count]
        pixels = read_moments(mask.path, mask.frames[:count], stamps, size, mask.region, smooth=False)
        return all(frame.float().mean(dim=0).max() < MASK_NOISE for frame in pixels)

    def compute() -> bool:  # the first frame settles it for almost every mask
        return are_black(1) and are_black(len(mask.frames))

    return remember(cache, mask.path, ("black", mask.frames, size, mask.region), compute)


def _tensor(source: Source, extra: Extra, path: Path, cache: Path) -> Partner:
    check_readable(path)
    size = tuple(remember(cache, path, "tensor shape", lambda: list(read_tensor(path).shape)))
    if extra.follows == "pixels":
        if len(size) != 4:
            raise UserError(f"has the shape {list(size)}, not (frames, channels, height, width)")
        _check_proportions(size[2:], source.full_size)
    if extra.follows and (not size or size[0] <= max(source.frames)):
        raise UserError(f"has the shape {list(size)}, but the clip is read up to its frame {max(source.frames) + 1}")
    return Partner(path, file_digest(cache, path), size, source.frames if extra.follows else (), region=source.region)


def _is_proportional(size: tuple[int, ...], clip_size: tuple[int, int]) -> bool:
    """Within a pixel of rounding on each side, or 2%."""
    mismatch = abs(size[0] / size[1] * clip_size[1] / clip_size[0] - 1)
    return mismatch <= max(0.02, 1 / size[0] + 1 / size[1])


def _check_proportions(size: tuple[int, ...], clip_size: tuple[int, int]) -> None:
    if not _is_proportional(size, clip_size):
        raise UserError(f"is {size[1]}x{size[0]}, which has other proportions than {clip_size[1]}x{clip_size[0]}")
