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
from ..data.cache import make_key
from ..data.checks import NOT_UNICODE
from ..data.encoding import is_too_long, source_frames
from ..data.extra_encoding import paired_file, read_paired_file
from ..data.extras import Extra
from ..data.footage import Footage
from ..data.sources import Source
from ..distributed import map_in_threads
from ..errors import plural
from ..files.run_files import DATA_PICTURES, DATA_REPORT
from ..files.video import MUCH_CROPPED, crop, cropped_share, frames_between, read_frames, to_pil
from ..model.cogvideox import Base, Shape
from ..model.loading import load_tokenizer
from .html import table, write_page

_STRIP_FRAMES = 5
# The height of a strip of frames, which the page shows small until it is opened.
_MIN_HEIGHT = 72
_MAX_HEIGHT = 320
_MAX_UNFOLDED = 5  # unusable clips. A longer list would push the usable ones off the first screen
_INSIDE_THE_PAGE = 300  # clips. The pictures of the others are files beside it, which load when they are shown


class _ClipRow(NamedTuple):
    source: Source
    role: str  # empty for a training clip
    pictures: dict[str, bytes]  # JPEG strips of the clip and of its paired files
    problems: list[str]
    flaw_frames: dict[str, dict[int, bytes]]  # for each flaw, JPEGs of the frames on both sides of it, by index


class _FileUse(NamedTuple):
    name: str
    clip_count: int
    used_seconds: float
    total_seconds: float

    @property
    def share(self) -> float:
        return self.used_seconds / self.total_seconds


def write_data_report(
    folder: Path, base: Base, footage: Footage, extras: Mapping[str, Extra], *, fps: float, workers: int
) -> None:
    """Write data_report.html: what is wrong, every clip as the model gets it, and how much of each file is used."""
    clips = _inspect_clips(base, footage, extras, workers)
    clips.sort(key=lambda clip: -len(clip.problems))
    summary = _summary(footage, clips)

    def body() -> Iterator[str]:
        hint = "Click a heading to sort by it, and a clip to enlarge it."
        yield f'<p>The data has {summary}. <span class="soft">{hint}</span></p>'
        yield from _unusable_section(footage.faults)
        yield from _grouped_section("Warnings", "Clips", footage.warnings)
        yield from _grouped_section("Not used", "Files", footage.unused)
        yield from _clips_section(clips, folder, fps)
        yield from _shares_section(footage.train)

    write_page(folder / DATA_REPORT, "Data report", body())
    held_out = f", beside {len(footage.eval):,} held out" if footage.is_held_out else ""
    say(f"the data has {summary}{held_out}: see {folder / DATA_REPORT}")


# ---- Inspecting the clips ----


def _inspect_clips(base: Base, footage: Footage, extras: Mapping[str, Extra], workers: int) -> list[_ClipRow]:
    """Return the pictures and the problems of every training, held-out and regularisation clip."""
    jobs = [(source, "") for source in footage.train]
    if footage.is_held_out:
        jobs += [(source, "held out") for source in footage.eval]
    jobs += [(source, "regularisation") for source in footage.regularisation]

    tokenizer = load_tokenizer(base)
    inspected = map_in_threads(lambda job: _inspect_clip(job[0], job[1], extras), jobs, workers)
    rows = []
    for row in each("reporting", inspected, len(jobs), is_quick=True):
        if any(is_too_long(tokenizer, base, caption) for caption in _captions(row.source)):
            row.problems.append(f"its caption is cut at {base.text_tokens} tokens")
        rows.append(row)
    return rows


def _inspect_clip(source: Source, role: str, extras: Mapping[str, Extra]) -> _ClipRow:
    """Read a clip and its paired files at the size of a strip, and list the clip's problems."""
    height = min(max(source.shape.height, _MIN_HEIGHT), _MAX_HEIGHT)
    width = round(source.shape.width * height / source.shape.height)
    resized = replace(source, shape=Shape(source.shape.frames, height, width))
    clip_frames = crop(source_frames(resized), height, width)
    pictures = {"frames": _strip(clip_frames)}
    for name, extra in extras.items():
        if extra.kind != "tensor" and name in dict(source.paired_files):
            frames = read_paired_file(extra, paired_file(source, name), resized)
            pictures[name] = _strip(crop(frames, height, width))
    flaws = _flaws(source)
    flaw_frames = {flaw: _frames_around(clip_frames, places) for flaw, places in flaws.items() if places}
    return _ClipRow(source, role, pictures, problems=[*flaws, *_problems(source)], flaw_frames=flaw_frames)


def _frames_around(frames: Tensor, places: Sequence[int]) -> dict[int, bytes]:
    """Return JPEGs of the frame before and the frame after each place, by their indices."""
    indices = {index for place in places for index in (place - 1, place)}
    return {index: _jpeg(frames[index]) for index in sorted(indices) if 0 <= index < len(frames)}


def _flaws(source: Source) -> dict[str, list[int]]:
    """Return a clip's cuts, fades, bars and black or frozen frames, as `describe_flaws` does."""
    if not importlib.util.find_spec("scenedetect"):
        warn_once(f"to flag cuts and black bars too, run: {INSTALL_PREPARE}")
        return {}
    from ..data.shots import describe_flaws, find_stretches, photo_stretch
    from ..data.watching import watch

    path = source.clip.path
    if len(source.frames) == 1:
        still = read_frames(path, source.frames, source.size, smooth=True, region=source.region, stamps=source.stamps)
        return describe_flaws([photo_stretch(still[0])], [0])
    seen = watch(frames_between(path, source.frames, source.stamps), source.region)
    first_frame = source.frames[0]
    last_seen = len(seen.times) - 1
    frame_times = [seen.times[min(index - first_frame, last_seen)] for index in source.frames]
    return describe_flaws(find_stretches(seen, math.inf, shortest=0), frame_times)


def _problems(source: Source) -> Iterator[str]:
    """Yield the problems that show without reading a frame."""
    if _cropped_share(source) > MUCH_CROPPED:
        yield "much is cropped"
    if abs(source.slowdown - 1) > 0.1:
        yield "not at its true speed"
    if any(paired.is_black for _, paired in source.paired_files):
        yield "its mask is all black"


def _captions(source: Source) -> Sequence[str]:
    return source.clip.variants or [source.clip.caption]


def _cropped_share(source: Source) -> float:
    return cropped_share(source.size, source.shape.height, source.shape.width)


def _strip(frames: Tensor) -> bytes:
    """Return a JPEG of a few of the frames, side by side."""
    shown = frames[_shown_indices(len(frames))]
    return _jpeg(torch.cat(list(shown), dim=-1))


def _jpeg(picture: Tensor) -> bytes:
    jpeg = io.BytesIO()
    to_pil(picture).save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue()


def _shown_indices(frame_count: int) -> list[int]:
    """Choose the frames of a strip, evenly from the first to the last."""
    return torch.linspace(0, frame_count - 1, min(frame_count, _STRIP_FRAMES)).round().int().tolist()


# ---- The page ----


def _summary(footage: Footage, clips: Sequence[_ClipRow]) -> str:
    """Return the counts of the clips, in words that complete "The data has ..."."""
    shape_counts = Counter(source.shape for source in footage.train)
    usable = plural(len(footage.train), "usable clip")
    if shape_counts:
        buckets = ", ".join(f"{count:,} at {shape}" for shape, count in shape_counts.most_common())
        usable += f" ({buckets})"
    counts = [usable, plural(len(footage.faults), "unusable clip")]
    if flagged := [clip for clip in clips if clip.problems]:
        counts.append(plural(len(flagged), "flagged clip"))
    if footage.unused:
        counts.append(plural(len(footage.unused), "unused file"))
    return f"{', '.join(counts[:-1])} and {counts[-1]}"


def _unusable_section(faults: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yield one table of all the unusable clips, since most reasons hold a clip's own numbers. A long one is folded."""
    if not faults:
        return
    state = " open" if len(faults) <= _MAX_UNFOLDED else ""
    yield f'<h2>Unusable</h2><details id="unusable"{state}>'
    yield f"<summary>Clips that cannot be used ({len(faults):,})</summary>"
    yield from table(("File", "Reason"), ((escape(name), escape(reason)) for name, reason in faults))
    yield "</details>"


def _grouped_section(title: str, subject: str, findings: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yield a line for each kind of finding, the commonest first, with its count. It unfolds to the files' names."""
    if not findings:
        return
    names_by_reason = defaultdict(list)
    for name, reason in findings:
        names_by_reason[reason].append(name)
    yield f"<h2>{title}</h2>"
    for reason, names in sorted(names_by_reason.items(), key=lambda group: -len(group[1])):
        noun = "Text files" if reason == NOT_UNICODE else subject
        heading = f"{noun} that {reason}"
        yield f'<details id="{make_key(heading)[:12]}"><summary>{escape(heading)} ({len(names):,})</summary>'
        yield from table(("File",), ((escape(name),) for name in names))
        yield "</details>"


def _clips_section(clips: Sequence[_ClipRow], folder: Path, fps: float) -> Iterator[str]:
    note = (
        "Clips with a cut, a fade, a freeze or black frames come first. "
        f"Each strip shows up to {_STRIP_FRAMES} of a clip's frames, which are taken at {fps:g} fps and cropped at the "
        "centre."
    )
    yield f'<h2>Clips</h2><p class="soft">{note}</p>'
    headings = ("Clip", "Problems", "Caption", "Frames x height x width", "Cropped away", "Slow-down", "Repeats")
    rows = (_cells(clip, folder, is_inline=index < _INSIDE_THE_PAGE) for index, clip in enumerate(clips))
    yield from table(headings, rows)


def _cells(row: _ClipRow, folder: Path, is_inline: bool) -> tuple[str, ...]:
    """Return a clip's cells in the table."""
    source = row.source
    return (
        f'{_strips(row, folder, is_inline)}{escape(source.label)} <span class="soft">{_details(row)}</span>',
        f'<span class="flag">{"<br>".join(row.problems)}</span>',
        "<br>".join(map(escape, _captions(source))),
        str(source.shape),
        f"{_cropped_share(source):.0%}",
        f"{source.slowdown:.2f}x",
        str(source.clip.repeats),
    )


def _strips(row: _ClipRow, folder: Path, is_inline: bool) -> str:
    """Return the HTML of a clip's pictures, with what page.js needs to enlarge them."""
    figures = ""
    for name, jpeg in row.pictures.items():
        address = _address(jpeg, folder, is_inline)
        caption = f"<figcaption>{escape(name)}</figcaption>" if len(row.pictures) > 1 else ""
        figures += f'<figure><img alt="{escape(name)}" loading="lazy" src="{address}">{caption}</figure>'
    shape = row.source.shape
    frame_numbers = " ".join(str(index + 1) for index in _shown_indices(shape.frames))
    ratio = shape.width / shape.height
    enlarged = f"<template><p>{_which_frames(shape.frames)}</p>{_flaw_figures(row, folder, is_inline)}</template>"
    return f'<div class="clip" data-frames="{frame_numbers}" data-ratio="{ratio:.3f}">{figures}{enlarged}</div>'


def _which_frames(frame_count: int) -> str:
    if frame_count == 1:
        return "This clip has only one frame."
    if frame_count <= _STRIP_FRAMES:
        return f"These are all {frame_count} frames."
    return f"These are {_STRIP_FRAMES} of {frame_count} frames, spread evenly over the clip."


def _flaw_figures(row: _ClipRow, folder: Path, is_inline: bool) -> str:
    """Return the HTML of the frames on both sides of each flaw, which a strip's few frames are likely to miss."""
    html = ""
    for flaw, frames in row.flaw_frames.items():
        html += f'<p>These are the frames on both sides of <q>{flaw}</q>.</p><div class="frames">'
        for index, jpeg in frames.items():
            image = f'<img alt="" src="{_address(jpeg, folder, is_inline)}">'
            html += f"<figure>{image}<figcaption>frame {index + 1}</figcaption></figure>"
        html += "</div>"
    return html


def _address(jpeg: bytes, folder: Path, is_inline: bool) -> str:
    """Return a picture's address: the picture itself, or else a file beside the page, which this writes."""
    if is_inline:
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    digest = hashlib.sha256(jpeg).hexdigest()[:20]  # named by its content, or a browser would show an old one
    address = f"{DATA_PICTURES}/{digest}.jpg"
    (folder / DATA_PICTURES).mkdir(exist_ok=True)
    (folder / address).write_bytes(jpeg)
    return address


def _details(row: _ClipRow) -> str:
    """Return the small print after a clip's name."""
    clip = row.source.clip
    height, width = row.source.size
    details = [f"{width}x{height}"]
    if row.source.hdr:
        details.append("tone mapped")
    if row.role:
        details.append(row.role)
    if clip.line:
        details.append(f"line {clip.line} of {escape(clip.listed_in[0].name)}")
    return ", ".join(details)


def _shares_section(sources: Sequence[Source]) -> Iterator[str]:
    """Yield a table of how much of each video is trained on, the least first."""
    by_file = defaultdict(list)
    for source in sources:
        if source.file_seconds:  # a still has none
            by_file[source.clip.name].append(source)
    if not by_file:
        return
    files = [
        _FileUse(name, len(clips), used_seconds=_covered_seconds(clips), total_seconds=clips[0].file_seconds)
        for name, clips in by_file.items()
    ]
    used = sum(file.used_seconds for file in files)
    total = sum(file.total_seconds for file in files)
    yield "<h2>Share of each video that is used</h2>"
    yield f"<p>Training uses {used:,.1f} of {total:,.1f} seconds ({used / total:.0%}).</p>"

    rows = []
    for file in sorted(files, key=lambda file: file.share):
        seconds = (f"{file.used_seconds:.1f}", f"{file.total_seconds:.1f}")
        rows.append((escape(file.name), str(file.clip_count), *seconds, f"{file.share:.0%}"))
    yield from table(("File", "Clips", "Seconds used", "Seconds in all", "Share"), rows)


def _covered_seconds(sources: Sequence[Source]) -> float:
    """Count the seconds of a file that its clips cover. Seconds that two clips share count once."""
    seconds = 0.0
    reached = 0.0
    for start, end in sorted(source.span for source in sources):
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds
