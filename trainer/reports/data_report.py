"""Write data_report.html, which shows every clip as the model gets it."""

import base64
import hashlib
import importlib.util
import io
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..console import INSTALL_PREPARE, each, say, warn_once
from ..data.encoding import is_too_long, source_frames
from ..data.extra_encoding import paired_file, read_paired_file
from ..data.extras import Extra
from ..data.footage import Footage
from ..data.sources import Source
from ..distributed import map_in_threads
from ..files.run_files import DATA_PICTURES, DATA_REPORT
from ..files.video import MUCH_CROPPED, crop, cropped_share, frames_between, read_frames, to_pil
from ..model.cogvideox import Base, Shape
from ..model.loading import load_tokenizer
from .html import table, write_page

_STRIP_FRAMES = 5
_LEAST_HEIGHT, _MOST_HEIGHT = 72, 320  # of a strip, which the page shows small until it is opened
_INSIDE_THE_PAGE = 300  # clips. The pictures of the others are files beside it, which load when they are shown


class _ClipRow(NamedTuple):
    source: Source
    role: str
    pictures: dict[str, bytes]  # JPEG strips of the clip and of its paired files
    problems: list[str]


def write_data_report(
    folder: Path, base: Base, footage: Footage, extras: Mapping[str, Extra], *, fps: float, workers: int
) -> None:
    """Write data_report.html: what is wrong, every clip as the model gets it, and how much of each file is used."""
    looks = _look_at_all(base, footage, extras, workers)
    looks.sort(key=lambda look: -len(look.problems))
    counts = ", ".join(f"{n} at {shape}" for shape, n in Counter(s.shape for s in footage.train).most_common())
    summary = f"{len(footage.train)} usable clips ({counts or 'none'}), {len(footage.faults)} unusable"
    if flagged := sum(bool(look.problems) for look in looks):
        summary += f", {flagged} flagged"
    if footage.unused:
        summary += f", {len(footage.unused)} other files not used"

    def body() -> Iterator[str]:
        yield f'<p>{summary}. <span class="soft">Click a heading to sort by it, and a clip to enlarge it.</span></p>'
        for title, heading, findings in (
            ("Unusable", "Reason", footage.faults),
            ("Warnings", "Among those that", footage.warnings),
            ("Not used", "Among those that", footage.unused),
        ):
            if findings:
                yield f"<h2>{title}</h2>"
                yield from table(("File", heading), ((escape(name), escape(why)) for name, why in findings))
        yield f'<h2>Clips</h2><p class="soft">Flagged ones first. Frames at {fps:g} fps, with the centre crop.</p>'
        header = ("Clip", "Problems", "Caption", "Bucket", "Cropped", "Slow-down", "Repeats")
        yield from table(header, (_row(look, index, folder) for index, look in enumerate(looks)))
        yield from _shares(footage.train)

    write_page(folder / DATA_REPORT, "Data report", body())
    say(f"{summary}: see {folder / DATA_REPORT}")


def _look_at_all(base: Base, footage: Footage, extras: Mapping[str, Extra], workers: int) -> list[_ClipRow]:
    held_out = footage.eval if footage.is_held_out else []
    groups = {"": footage.train, "held out": held_out, "regularisation": footage.regularisation}
    jobs = [(source, role) for role, sources in groups.items() for source in sources]
    tokenizer, looks = load_tokenizer(base), []
    found = map_in_threads(lambda job: _look_at(job[0], job[1], extras), jobs, workers)
    for look in each("reporting", found, len(jobs), is_quick=True):
        clip = look.source.clip
        if any(is_too_long(tokenizer, base, caption) for caption in clip.variants or [clip.caption]):
            look.problems.append(f"its caption is cut at {base.text_tokens} tokens")
        looks.append(look)
    return looks


def _look_at(source: Source, role: str, extras: Mapping[str, Extra]) -> _ClipRow:
    count, height, width = source.shape
    rows = min(max(height, _LEAST_HEIGHT), _MOST_HEIGHT)
    small = replace(source, shape=Shape(count, rows, round(width * rows / height)))
    frames = crop(source_frames(small), *small.shape[1:])
    pictures = {"frames": _strip(frames)}
    for name, extra in extras.items():
        if extra.kind != "tensor" and name in dict(source.paired_files):
            pictures[name] = _strip(crop(read_paired_file(extra, paired_file(source, name), small), *small.shape[1:]))
    return _ClipRow(source, role, pictures, [*_flaws(source), *_problems(source)])


def _flaws(source: Source) -> list[str]:
    """Look for cuts, fades, bars and black or frozen frames, as prepare.py does."""
    if not importlib.util.find_spec("scenedetect"):
        warn_once(f"to flag cuts and black bars too, run: {INSTALL_PREPARE}")
        return []
    from ..data.shots import describe_flaws, find_stretches, photo_stretch
    from ..data.watching import watch

    if len(source.frames) == 1:
        whole = read_frames(source.clip.path, source.frames, source.size, True, source.region, source.stamps)
        return describe_flaws([photo_stretch(whole[0])], [0])
    seen = watch(frames_between(source.clip.path, source.frames, source.stamps), source.region)
    moments = [seen.times[min(index - source.frames[0], len(seen.times) - 1)] for index in source.frames]
    return describe_flaws(find_stretches(seen, math.inf, shortest=0), moments)


def _problems(source: Source) -> Iterator[str]:
    if _cropped(source) > MUCH_CROPPED:
        yield "much is cropped"
    if abs(source.slowdown - 1) > 0.1:
        yield "not at its true speed"
    if any(paired.is_black for _, paired in source.paired_files):
        yield "its mask is all black"


def _row(look: _ClipRow, index: int, folder: Path) -> tuple[str, ...]:
    source, images = look.source, ""
    numbers = " ".join(str(index + 1) for index in _shown(source.shape.frames))
    for name, jpeg in look.pictures.items():
        address = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        if index >= _INSIDE_THE_PAGE:
            # Named by its content, or a browser would show an old one.
            address = f"{DATA_PICTURES}/{hashlib.sha256(jpeg).hexdigest()[:20]}.jpg"
            (folder / DATA_PICTURES).mkdir(exist_ok=True)
            (folder / address).write_bytes(jpeg)
        label = f"<figcaption>{escape(name)}</figcaption>" if len(look.pictures) > 1 else ""
        images += f'<figure><img alt="{escape(name)}" loading="lazy" src="{address}">{label}</figure>'
    ratio = source.shape.width / source.shape.height
    strips = f'<div class="clip" data-frames="{numbers}" data-ratio="{ratio:.3f}">{images}</div>'
    row = f"line {source.clip.line} of {escape(source.clip.listed_in[0].name)}" if source.clip.line else ""
    about = ", ".join(filter(None, [f"{source.size[1]}x{source.size[0]}", "tone mapped" * source.hdr, look.role, row]))
    return (
        f'{strips}{escape(source.label)} <span class="soft">{about}</span>',
        f'<span class="flag">{"<br>".join(look.problems)}</span>',
        "<br>".join(map(escape, source.clip.variants or [source.clip.caption])),
        str(source.shape),
        f"{_cropped(source):.0%}",
        f"{source.slowdown:.2f}x",
        str(source.clip.repeats),
    )


def _shares(sources: Sequence[Source]) -> Iterator[str]:
    """How much of each video is trained on, the least first."""
    by_file = defaultdict(list)
    for source in sources:
        if source.file_seconds:
            by_file[source.clip.name].append(source)
    files = [(name, len(own), _covered(own), own[0].file_seconds) for name, own in by_file.items()]
    if not files:
        return
    used, whole = sum(file[2] for file in files), sum(file[3] for file in files)
    yield f"<h2>Share of each video that is used</h2><p>{used:,.0f} of {whole:,.0f} seconds ({used / whole:.0%}).</p>"
    files.sort(key=lambda file: file[2] / file[3])
    rows = ((escape(name), str(n), f"{own:.1f}", f"{total:.1f}", f"{own / total:.0%}") for name, n, own, total in files)
    yield from table(("File", "Clips", "Seconds used", "Of", "Share"), rows)


def _covered(sources: Sequence[Source]) -> float:
    """Count the seconds of a file that its clips cover. Those that two rows share count once."""
    seconds = reached = 0.0
    for start, end in sorted(source.span for source in sources):
        seconds, reached = seconds + max(0, end - max(start, reached)), max(reached, end)
    return seconds


def _cropped(source: Source) -> float:
    return cropped_share(source.size, *source.shape[1:])


def _strip(frames: Tensor) -> bytes:
    jpeg = io.BytesIO()
    to_pil(torch.cat(list(frames[_shown(len(frames))]), dim=-1)).save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue()


def _shown(count: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, _STRIP_FRAMES)).round().int().tolist()
