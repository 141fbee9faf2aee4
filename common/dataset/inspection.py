"""Look at every clip before any weights load: what it will become, or why it cannot be used."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..formats.tensor_files import read_tensor
from ..formats.video import Scan, cover_size, is_blank, is_still, read_frames, scan_video
from ..model.cogvideox import Shape
from ..system.console import progress
from ..system.errors import UserError, user_input
from .buckets import choose_bucket, frames_at, longest_shape, pick_frames
from .cache import file_digest, remember
from .clips import Clip
from .extras import Extra

MASK_NOISE = 8  # of 255: what video compression leaves in a mask's black and white


@dataclass(frozen=True)
class Framing:
    """The rules that turn a file into frames."""

    shapes: tuple[Shape, ...]
    bucketed: bool  # otherwise there is one shape, and its frame count is a limit
    fps: float
    skip_start: int = 0
    skip_end: int = 0
    only_shape: bool = False  # the model takes no other


class Partner(NamedTuple):
    """A usable file that a script pairs with a clip."""

    path: Path
    digest: str
    size: tuple[int, ...]  # height and width as displayed, or a tensor's shape
    frames: tuple[int, ...]  # its frames at the moments of the clip's
    is_black: bool = False  # a mask in which nothing counts


@dataclass(frozen=True, slots=True)
class Source:
    """A usable clip."""

    clip: Clip
    digest: str
    image_digest: str | None
    size: tuple[int, int]  # height and width, as displayed
    shape: Shape
    frames: tuple[int, ...]
    frames_seen: int  # all that it has, unless it is longer than any shape needs
    slowdown: float
    hdr: bool
    partners: tuple[tuple[str, Partner], ...] = ()
    blank: bool = False  # of one flat colour throughout


Fault = tuple[str, str]  # a clip's name, and what is wrong with it


def survey(
    clips: Sequence[Clip], framing: Framing, cache: Path, workers: int = 1, extras: Mapping[str, Extra] | None = None
) -> tuple[list[Source], list[Fault]]:
    sources, faults = [], []

    def examine(clip: Clip) -> Source | Fault:
        try:
            return _with_partners(_examine(clip, framing, cache), extras or {}, cache)
        except UserError as error:
            return clip.name, str(error)
        except (OSError, MemoryError) as error:
            return clip.name, f"could not be read this time ({getattr(error, 'strerror', None) or 'out of memory'})"

    with ThreadPoolExecutor(max(workers, 1)) as pool, progress("checking", len(clips), delay=2, leave=False) as bar:
        for start in range(0, len(clips), 256):  # in parts, so that Ctrl-C need not wait for the whole set
            for result in (pool.map if workers > 1 else map)(examine, clips[start : start + 256]):
                if isinstance(result, Source):
                    sources.append(result)
                else:
                    faults.append(result)
                bar.update()
    return sources, faults


def _examine(clip: Clip, framing: Framing, cache: Path) -> Source:
    if clip.fault:
        raise UserError(clip.fault)
    skips = (framing.skip_start, framing.skip_end)
    if any(skips) and is_still(clip.path):
        skips = (0, 0)
    longest = max(shape.frames for shape in framing.shapes)
    scan, digest, blank = _scan(clip.path, cache, longest / framing.fps, longest, *skips)
    size = (scan.height, scan.width)
    if framing.only_shape and len(scan.times) < framing.shapes[0].frames:
        found = "is a still" if len(scan.times) == 1 else f"has {len(scan.times)} frames"
        raise UserError(f"{found}, and needs at least {longest} frames: this model takes no other length")
    if framing.bucketed:
        shape = choose_bucket(scan.times, size, framing.shapes, framing.fps)
    else:
        shape = longest_shape(len(scan.times), framing.shapes[0])
    indices, slowdown = pick_frames(scan.times, shape.frames, framing.fps)
    with user_input(f"its image {clip.image} "):
        image_digest = _scan(clip.image, cache, 0, 0, 0, 0)[1] if clip.image else None
    frames = tuple(index + skips[0] for index in indices)
    return Source(
        clip=clip,
        digest=digest,
        image_digest=image_digest,
        size=size,
        shape=shape,
        frames=frames,
        frames_seen=len(scan.times),
        slowdown=slowdown,
        hdr=scan.hdr,
        blank=blank,
    )


def _with_partners(source: Source, extras: Mapping[str, Extra], cache: Path) -> Source:
    partners = []
    for name, path in source.clip.partners:
        with user_input(f"its {name} {path} "):
            examine = _tensor_partner if extras[name].kind == "tensor" else _video_partner
            partners.append((name, examine(source, extras[name], path, cache)))
    return replace(source, partners=tuple(partners))


def _video_partner(source: Source, extra: Extra, path: Path, cache: Path) -> Partner:
    if extra.kind in ("image", "last frame"):
        scan, digest, _ = _scan(path, cache, 0, 0, 0, 0)
        return Partner(path, digest, (scan.height, scan.width), (0,))
    clip_times = _scan(source.clip.path, cache, 0, max(source.frames), 0, 0)[0].times
    moments = [clip_times[index] for index in source.frames]
    scan, digest, _ = _scan(path, cache, moments[-1], 1, 0, 0)
    _check_proportions((scan.height, scan.width), source.size)
    is_still_mask = extra.kind == "mask" and len(scan.times) == 1
    frames = (0,) * len(moments) if is_still_mask else tuple(frames_at(scan.times, moments))
    partner = Partner(path, digest, (scan.height, scan.width), frames)
    return partner._replace(is_black=_is_black(partner, source, cache)) if extra.kind == "mask" else partner


def _is_black(mask: Partner, source: Source, cache: Path) -> bool:
    size = cover_size(source.size, *source.shape[1:])

    def compute() -> bool:  # the first frame settles it for almost every mask
        tries = (mask.frames[:1], sorted(set(mask.frames)))
        return all(read_frames(mask.path, frames, size).float().mean(dim=1).max() < MASK_NOISE for frames in tries)

    return remember(cache, mask.path, ("black", mask.frames, size), compute)


def _tensor_partner(source: Source, extra: Extra, path: Path, cache: Path) -> Partner:
    _check_readable(path)
    size = tuple(remember(cache, path, "tensor shape", lambda: list(read_tensor(path).shape)))
    if extra.follows == "pixels":
        if len(size) != 4:
            raise UserError(f"has the shape {list(size)}, not (frames, channels, height, width)")
        _check_proportions(size[2:], source.size)
    if extra.follows and (not size or size[0] <= max(source.frames)):
        raise UserError(f"has the shape {list(size)}, but the clip is read up to its frame {max(source.frames) + 1}")
    return Partner(path, file_digest(cache, path), size, source.frames if extra.follows else ())


def _check_proportions(size: tuple[int, ...], clip_size: tuple[int, int]) -> None:
    """Within a pixel of rounding on each side, or 2%."""
    mismatch = abs(size[0] / size[1] * clip_size[1] / clip_size[0] - 1)
    if mismatch > max(0.02, 1 / size[0] + 1 / size[1]):
        raise UserError(f"is {size[1]}x{size[0]}, which has other proportions than {clip_size[1]}x{clip_size[0]}")


def _check_readable(path: Path) -> None:
    if not os.path.isfile(path):
        raise UserError("is not a regular file" if os.path.exists(path) else "is missing")
    if not os.access(path, os.R_OK):
        raise UserError("cannot be read: permission denied")


def _scan(
    path: Path, cache: Path, seconds: float, frames: int, skip_start: int, skip_end: int
) -> tuple[Scan, str, bool]:
    """The scan, the file's digest and whether it is blank. They share a note, which a warm start opens once."""

    def compute() -> tuple[Scan, str, bool]:
        digest = file_digest(cache, path)
        scan = scan_video(path, seconds, frames, skip_start, skip_end)
        looked_at = sorted({skip_start + (len(scan.times) - 1) * k // 4 for k in range(5)})
        return scan, digest, is_blank(path, looked_at)

    _check_readable(path)
    scan, digest, blank = remember(cache, path, ("scan, digest, blank", seconds, frames, skip_start, skip_end), compute)
    return Scan(*scan), digest, blank
