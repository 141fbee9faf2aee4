"""Tell the user what the check of the data found: in warnings, in data_findings.txt and in data_report.html."""

import base64
import importlib.util
import io
import math
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..console import progress, say, warn, warn_on_error, warn_once
from ..data.cache import make_key
from ..data.checks import CAPTION_LIKE, NOT_UNICODE, DataWarning, footage_seconds
from ..data.clips import CAPTION_COLUMNS, OPTION_COLUMNS, VIDEO_COLUMNS
from ..data.encoding import is_too_long, paired_file, read_paired_file, source_frames
from ..data.extras import Extra
from ..data.pairing import LAST_IMAGE_COLUMNS
from ..data.scan import ScannedClip
from ..distributed import map_in_threads, rank
from ..errors import UserError, bullets, first_few, plural, suggest
from ..html import table, write_page
from ..model.cogvideox import MASK, Base, Shape
from ..model.loading import load_tokenizer
from ..run_files import DATA_FINDINGS, DATA_PICTURES, DATA_REPORT
from ..text import column_name
from ..toolbox import atomic_file
from ..video import MUCH_CROPPED, crop, cropped_share, frames_between, read_frames, to_pil
from .dataset import NOTHING_COUNTS, ScannedDataset

_LISTED = 20
_NOTES = re.compile(r"^#|(^|_)(note|comment|remark)s?$")  # columns that are a person's own
_STRIP_FRAMES = 5
_LEAST_HEIGHT, _MOST_HEIGHT = 72, 320  # of a strip, which the page shows small until it is opened
_INSIDE_THE_PAGE = 300  # clips. The pictures of the others are files beside it, which load when they are shown


def accept_data(
    args: Namespace, footage: ScannedDataset, extras: Mapping[str, Extra], known: Collection[str] = ()
) -> ScannedDataset:
    """Refuse all the bad clips in one message, unless they are to be skipped, and print the data's warnings.

    A resumed run only counts the warnings whose `finding_keys` are `known`.
    """
    whole = _write_findings(args, footage)
    warnings = list(_warnings(footage, whole))
    new = [text for text, key in zip(warnings, finding_keys(footage)) if key not in known]
    for warning in new:
        warn(warning)
    listing = whole + ":" + bullets([f"{name}: {reason}" for name, reason in footage.faults], _LISTED)
    if not footage.train or (args.eval_data_root and not footage.eval):
        which = "held-out clips" if footage.train else "clips"
        raise UserError(f"none of the {which} can be used{listing}")
    if args.class_data_dir and not footage.regular:
        raise UserError(f"none of the regularisation clips can be used{listing}")
    masks = [dict(source.partners).get(MASK) for source in footage.train]
    if all(mask and mask.is_black for mask in masks) and not args.unmasked_weight:
        raise UserError(NOTHING_COUNTS)
    if footage.faults and not args.skip_bad_clips:
        raise UserError(
            f"{len(footage.faults)} clips cannot be used{listing}\n"
            f"Fix them, or pass --skip_bad_clips to train on the other {len(footage.train)}"
        )
    has_new_faults = bool(footage.faults) and finding_keys(footage)[-1] not in known
    if has_new_faults:
        warn(f"skipping {len(footage.faults)} clips{listing}")
    if count := len(warnings) - len(new) + (bool(footage.faults) and not has_new_faults):
        say(f"the data has {plural(count, 'warning')} as before, which --check_data shows")
    _name_other_columns(args, footage, extras)
    return footage


def finding_keys(footage: ScannedDataset) -> list[str]:
    """Hash each warning about the data, and last the bad clips, by which a resumed run knows the new ones."""
    return [make_key(finding)[:8] for finding in [*_warnings(footage, ""), footage.faults]]


def _warnings(footage: ScannedDataset, whole: str) -> Iterator[str]:
    if footage.unused and any("start_seconds" in source.clip.columns for source in footage.train[:1]):
        names = first_few([name for name, _ in footage.unused], 5)
        yield (
            f"only the table's rows and its own captions count, so these files are not used{whole}: {names}. "
            "To add new footage to the table, run prepare.py again"
        )
    elif footage.unused:
        yield f"{len(footage.unused):,} files in the data folder are not used{whole}:{_grouped(footage.unused)}"
        if any(reason == CAPTION_LIKE for _, reason in footage.unused):
            yield "to use captions that lie elsewhere, pass --dataset_file, --caption_column or their own --data_root"
    yield from _doubts(footage.doubts)
    used, offered = footage_seconds(footage.train)
    if used < offered / 2:
        yield (
            f"only {used:,.0f} of the {offered:,.0f} seconds of footage are used ({used / offered:.0%}). prepare.py "
            "cuts long videos into shots, and --windows 0 takes as many windows of each clip as fit"
        )


def _doubts(doubts: Sequence[DataWarning]) -> Iterator[str]:
    for warning, names in _by_reason(doubts).items():
        yield f"{len(names)} {'text files' if warning == NOT_UNICODE else 'clips'} {warning}: {first_few(names)}"


def _name_other_columns(args: Namespace, footage: ScannedDataset, extras: Mapping[str, Extra]) -> None:
    """Name the table's columns that no flag and no extra reads. Only a script's own loss can use those."""
    files = [args.video_column] if args.video_column else VIDEO_COLUMNS
    captions = [args.caption_column] if args.caption_column else CAPTION_COLUMNS
    paired = [extra.source or "" for extra in extras.values()] + list(LAST_IMAGE_COLUMNS if args.last_frame else ())
    first = footage.train[0].clip
    known = {*map(column_name, [*files, *captions, *OPTION_COLUMNS, "split", *paired]), *map(str, first.listed_in)}
    others = [name + suggest(name, known) for name in first.columns if name not in known and not _NOTES.search(name)]
    if others:
        say(f"{'columns':11}not used, unless this script's loss reads them: {first_few(others, _LISTED)}")


def _by_reason(findings: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in findings:
        names[reason].append(name)
    return names


def _grouped(unused: Sequence[tuple[str, str]]) -> str:
    return bullets([f"{len(names):,} {reason}: {first_few(names, 5)}" for reason, names in _by_reason(unused).items()])


def _write_findings(args: Namespace, footage: ScannedDataset) -> str:
    """If a list is too long to print, write all findings to a file, and return the words that point to it."""
    longest = max(map(len, _by_reason([*footage.unused, *footage.doubts]).values()), default=0)
    if len(footage.faults) <= _LISTED and longest <= 3:
        return ""
    path = Path(args.output_dir) / DATA_FINDINGS
    lines = [f"unusable\t{name}\t{reason}\n" for name, reason in footage.faults]
    lines += [f"not used\t{name}\tamong those that {reason}\n" for name, reason in footage.unused]
    lines += [f"doubtful\t{name}\tamong those that {reason}\n" for name, reason in footage.doubts]
    if rank() == 0:
        with warn_on_error(f"{path} could not be written"), atomic_file(path, sync=False) as partial:
            partial.write_text("".join(lines), encoding="utf-8", errors="replace")
    return f" (all are listed in {path})"


class _ClipRow(NamedTuple):
    source: ScannedClip
    role: str
    pictures: dict[str, bytes]  # JPEG strips of the clip and of its paired files
    problems: list[str]


def write_data_report(
    args: Namespace, base: Base, footage: ScannedDataset, extras: Mapping[str, Extra] | None = None
) -> None:
    """Write data_report.html: what is wrong, every clip as the model gets it, and how much of each file is used."""
    folder, looks = Path(args.output_dir), _look_at_all(args, base, footage, extras or {})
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
            ("Warnings", "Among those that", footage.doubts),
            ("Not used", "Among those that", footage.unused),
        ):
            if findings:
                yield f"<h2>{title}</h2>"
                yield from table(("File", heading), ((escape(name), escape(why)) for name, why in findings))
        yield f'<h2>Clips</h2><p class="soft">Flagged ones first. Frames at {args.fps:g} fps, with the centre crop.</p>'
        header = ("Clip", "Problems", "Caption", "Bucket", "Cropped", "Slow-down", "Repeats")
        yield from table(header, (_row(look, index, folder) for index, look in enumerate(looks)))
        yield from _shares(footage.train)

    write_page(folder / DATA_REPORT, "Data report", body())
    say(f"{summary}: see {folder / DATA_REPORT}")


def _look_at_all(args: Namespace, base: Base, footage: ScannedDataset, extras: Mapping[str, Extra]) -> list[_ClipRow]:
    held_out = footage.eval if footage.is_held_out else []
    groups = {"": footage.train, "held out": held_out, "regularisation": footage.regular}
    jobs = [(source, role) for role, sources in groups.items() for source in sources]
    tokenizer, looks = load_tokenizer(base), []
    with progress("reporting", len(jobs), delay=2, leave=False) as bar:
        for look in map_in_threads(lambda job: _look_at(job[0], job[1], extras), jobs, args.dataloader_num_workers):
            clip = look.source.clip
            if any(is_too_long(tokenizer, base, caption) for caption in clip.variants or [clip.caption]):
                look.problems.append(f"its caption is cut at {base.transformer['max_text_seq_length']} tokens")
            looks.append(look)
            bar.update()
    return looks


def _look_at(source: ScannedClip, role: str, extras: Mapping[str, Extra]) -> _ClipRow:
    count, height, width = source.shape
    rows = min(max(height, _LEAST_HEIGHT), _MOST_HEIGHT)
    small = replace(source, shape=Shape(count, rows, round(width * rows / height)))
    frames = crop(source_frames(small), *small.shape[1:])
    pictures = {"frames": _strip(frames)}
    for name, extra in extras.items():
        if extra.kind != "tensor" and name in dict(source.partners):
            pictures[name] = _strip(crop(read_paired_file(extra, paired_file(source, name), small), *small.shape[1:]))
    return _ClipRow(source, role, pictures, [*_flaws(source), *_problems(source)])


def _flaws(source: ScannedClip) -> list[str]:
    """Look for cuts, fades, bars and black or frozen frames, as prepare.py does."""
    if not importlib.util.find_spec("scenedetect"):
        warn_once("to flag cuts and black bars too, run: pip install -r requirements-prepare.txt")
        return []
    from ..data.shots import describe_flaws, find_stretches, photo_stretch
    from ..data.watching import watch_frames

    if len(source.frames) == 1:
        whole = read_frames(source.clip.path, source.frames, source.size, True, source.region, source.stamps)
        return describe_flaws([photo_stretch(whole[0])], [0])
    seen = watch_frames(frames_between(source.clip.path, source.frames, source.stamps), source.region)
    moments = [seen.times[min(index - source.frames[0], len(seen.times) - 1)] for index in source.frames]
    return describe_flaws(find_stretches(seen, math.inf, shortest=0), moments)


def _problems(source: ScannedClip) -> Iterator[str]:
    if _cropped(source) > MUCH_CROPPED:
        yield "much is cropped"
    if abs(source.slowdown - 1) > 0.1:
        yield "not at its true speed"
    if any(partner.is_black for _, partner in source.partners):
        yield "its mask is all black"


def _row(look: _ClipRow, index: int, folder: Path) -> tuple[str, ...]:
    source, images = look.source, ""
    for number, (name, jpeg) in enumerate(look.pictures.items()):
        address = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        if index >= _INSIDE_THE_PAGE:
            address = f"{DATA_PICTURES}/{index}-{number}.jpg"
            (folder / DATA_PICTURES).mkdir(exist_ok=True)
            (folder / address).write_bytes(jpeg)
        label = f"<figcaption>{escape(name)}</figcaption>" if len(look.pictures) > 1 else ""
        images += f'<figure><img alt="{escape(name)}" loading="lazy" src="{address}">{label}</figure>'
    row = f"line {source.clip.line} of {escape(source.clip.listed_in[0].name)}" if source.clip.line else ""
    about = ", ".join(filter(None, [f"{source.size[1]}x{source.size[0]}", "tone mapped" * source.hdr, look.role, row]))
    return (
        f'<div class="clip">{images}</div>{escape(source.label)} <span class="soft">{about}</span>',
        f'<span class="flag">{"<br>".join(look.problems)}</span>',
        "<br>".join(map(escape, source.clip.variants or [source.clip.caption])),
        str(source.shape),
        f"{_cropped(source):.0%}",
        f"{source.slowdown:.2f}x",
        str(source.clip.repeats),
    )


def _shares(sources: Sequence[ScannedClip]) -> Iterator[str]:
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


def _covered(sources: Sequence[ScannedClip]) -> float:
    """Count the seconds of a file that its clips cover. Those that two rows share count once."""
    seconds = reached = 0.0
    for start, end in sorted(source.span for source in sources):
        seconds, reached = seconds + max(0, end - max(start, reached)), max(reached, end)
    return seconds


def _cropped(source: ScannedClip) -> float:
    return cropped_share(source.size, *source.shape[1:])


def _strip(frames: Tensor) -> bytes:
    shown = torch.linspace(0, len(frames) - 1, min(len(frames), _STRIP_FRAMES)).round().int()
    jpeg = io.BytesIO()
    to_pil(torch.cat(list(frames[shown]), dim=-1)).save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue()
