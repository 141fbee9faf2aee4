"""Refuse bad clips, and tell the user what the check of the data found: in warnings and in data_findings.txt."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from ..console import say, warn, warn_on_error
from ..data.cache import make_key
from ..data.checks import CAPTION_LIKE, NOT_UNICODE, DataWarning, footage_seconds
from ..data.columns import CAPTION_COLUMNS, OPTION_COLUMNS, VIDEO_COLUMNS
from ..data.extras import Extra
from ..data.footage import Footage
from ..data.pairing import LAST_IMAGE_COLUMNS
from ..distributed import rank
from ..errors import UserError, bullets, first_few, plural, suggest
from ..files.run_files import DATA_FINDINGS
from ..files.text import column_name
from ..model.cogvideox import MASK
from ..toolbox import checkpointing
from .dataset import NOTHING_COUNTS

_LISTED = 20
_NOTES = re.compile(r"^#|(^|_)(note|comment|remark)s?$")  # columns that are a person's own


def accept_data(args: Namespace, footage: Footage, extras: Mapping[str, Extra], known: Collection[str] = ()) -> Footage:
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
    if args.class_data_dir and not footage.regularisation:
        raise UserError(f"none of the regularisation clips can be used{listing}")
    masks = [dict(source.paired_files).get(MASK) for source in footage.train]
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


def finding_keys(footage: Footage) -> list[str]:
    """Hash each warning about the data, and last the bad clips, by which a resumed run knows the new ones."""
    return [make_key(finding)[:8] for finding in [*_warnings(footage, ""), footage.faults]]


def _warnings(footage: Footage, whole: str) -> Iterator[str]:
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
    yield from _warning_lines(footage.warnings)
    used, offered = footage_seconds(footage.train)
    if used < offered / 2:
        yield (
            f"only {used:,.0f} of the {offered:,.0f} seconds of footage are used ({used / offered:.0%}). prepare.py "
            "cuts long videos into shots, and --windows 0 takes as many windows of each clip as fit"
        )


def _warning_lines(warnings: Sequence[DataWarning]) -> Iterator[str]:
    for warning, names in _by_reason(warnings).items():
        yield f"{len(names)} {'text files' if warning == NOT_UNICODE else 'clips'} {warning}: {first_few(names)}"


def _name_other_columns(args: Namespace, footage: Footage, extras: Mapping[str, Extra]) -> None:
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


def _write_findings(args: Namespace, footage: Footage) -> str:
    """If a list is too long to print, write all findings to a file, and return the words that point to it."""
    longest = max(map(len, _by_reason([*footage.unused, *footage.warnings]).values()), default=0)
    if len(footage.faults) <= _LISTED and longest <= 3:
        return ""
    path = Path(args.output_dir) / DATA_FINDINGS
    lines = [f"unusable\t{name}\t{reason}\n" for name, reason in footage.faults]
    lines += [f"not used\t{name}\tamong those that {reason}\n" for name, reason in footage.unused]
    lines += [f"doubtful\t{name}\tamong those that {reason}\n" for name, reason in footage.warnings]
    if rank() == 0:
        with warn_on_error(f"{path} could not be written"), checkpointing.atomic_file(path, sync=False) as partial:
            partial.write_text("".join(lines), encoding="utf-8", errors="replace")
    return f" (all are listed in {path})"
