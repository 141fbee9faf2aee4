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
        extra = extras[name]
        with user_input(f"its {name} {path} "):
            if extra.kind == "tensor":
                paired = _scan_tensor(source, extra, path, cache)
            elif extra.kind in ("image", "last frame"):
                paired = _scan_picture(source, path, cache)
            else:
                paired = _scan_video(source, extra, path, cache)
        paired_files.append((name, paired))
    return replace(source, paired_files=tuple(paired_files))


def _scan_picture(source: Source, path: Path, cache: Path) -> PairedFile:
    """Scan a paired picture. If it has the aspect ratio of the clip's whole frame, it gets the row's crop too."""
    scan, digest, _ = scan_start(path, cache)
    size = (scan.height, scan.width)
    if source.region and _is_proportional(size, source.full_size):
        return PairedFile(path, digest, source.size, frames=(0,), region=source.region)
    return PairedFile(path, digest, size, frames=(0,))


def _scan_video(source: Source, extra: Extra, path: Path, cache: Path) -> PairedFile:
    """Scan a paired video. With as many frames as its clip it is paired frame for frame, and otherwise by time."""
    scan, digest, _ = scan_start(path, cache, seconds=0, frames=1)
    size = (scan.height, scan.width)
    _check_proportions(size, source.full_size)

    may_be_still = extra.kind in ("mask", "edited", "encoded")
    if may_be_still and len(scan.times) <= 1:  # the one picture goes with every frame
        frames = [0] * len(source.frames)
        stamps = None
    else:
        clip_times = timeline_of(source.clip.path, cache).times
        timeline = timeline_of(path, cache)
        frames = list(source.frames)
        if len(timeline.times) != len(clip_times):
            moments = [clip_times[index] for index in source.frames]
            frames = indices_at(timeline.times, moments)
        stamps = timeline.stamps(frames) if source.is_window else None
        digest = scan_frames(path, cache, frames, stamps).digest

    paired = PairedFile(path, digest, size, tuple(frames), stamps=stamps, region=source.region)
    return _inspect_mask(paired, source, cache) if extra.kind == "mask" else paired


def _inspect_mask(mask: PairedFile, source: Source, cache: Path) -> PairedFile:
    """Note whether a mask is all black, and whether it holds labels, which earlier releases took for greys."""
    size = cover_size(source.size, *source.shape[1:])

    def compute() -> tuple[bool, bool]:
        # A frame that is taken several times is read once.
        frames = list(dict.fromkeys(mask.frames))
        stamps = mask.stamps and list(dict.fromkeys(mask.stamps))
        pixels = read_frames(mask.path, frames, size, smooth=False, region=mask.region, stamps=stamps)
        is_lossless = is_still(mask.path)
        is_black = not mask_whiteness(pixels, is_lossless).any()
        return is_black, has_labels(pixels, is_lossless)

    topic = ("mask with labels", mask.frames, size, mask.region)
    is_black, is_labelled = remember(cache, mask.path, topic, compute)
    corrections = ["labels"] if is_labelled else []
    return mask._replace(is_black=is_black, digest=marked_digest(mask.digest, corrections))


def _scan_tensor(source: Source, extra: Extra, path: Path, cache: Path) -> PairedFile:
    """Check that a paired tensor's shape fits the frames or the pixels that it follows."""
    check_readable(path)
    shape = tuple(remember(cache, path, "tensor shape", lambda: list(read_tensor(path).shape)))
    if extra.follows == "pixels":
        if len(shape) != 4:
            raise UserError(f"has the shape {list(shape)}, not (frames, channels, height, width)")
        _check_proportions(shape[2:], source.full_size)
    if extra.follows:
        frame_count = len(timeline_of(source.clip.path, cache).times)
        if shape[:1] != (frame_count,):
            raise UserError(
                f"has the shape {list(shape)}, and needs an entry for each of the clip's frames ({frame_count})"
            )
    frames = source.frames if extra.follows else ()
    return PairedFile(path, file_digest(cache, path), shape, frames, region=source.region)


def _is_proportional(size: tuple[int, ...], clip_size: tuple[int, int]) -> bool:
    """Whether two sizes have the same aspect ratio, to within 2% or a pixel of rounding on each side."""
    height, width = size
    clip_height, clip_width = clip_size
    mismatch = abs(height / width * clip_width / clip_height - 1)
    return mismatch <= max(0.02, 1 / height + 1 / width)


def _check_proportions(size: tuple[int, ...], clip_size: tuple[int, int]) -> None:
    if not _is_proportional(size, clip_size):
        height, width = size
        clip_height, clip_width = clip_size
        raise UserError(f"is {width}x{height}, which has other proportions than {clip_width}x{clip_height}")
