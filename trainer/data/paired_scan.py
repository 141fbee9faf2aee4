"""Open the files that are paired with a clip, check that they fit it, and find their frames at its moments."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..errors import UserError, user_input
from ..files.video import cover_size, is_still, read_frames
from ..files.weights import read_tensor
from .cache import file_digest, marked_digest, remember
from .extras import Extra
from .frames import indices_at
from .masks import has_labels, mask_whiteness
from .probes import check_readable, scan_frames, scan_start, timeline_of
from .sources import PairedFile, Source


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
