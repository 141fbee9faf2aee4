"""Refuse bad clips, and tell the user what the check of the data found: in warnings and in data_findings.txt."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from ..console import say, warn, warn_on_error
from ..data.cache import make_key
from ..data.checks import CAPTION_LIKE, NOT_UNICODE, footage_seconds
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

_MAX_LISTED = 20
_REMARK_COLUMNS = re.compile(r"^#|(^|_)(note|comment|remark)s?$")  # which a person keeps for themselves


def accept_data(args: Namespace, footage: Footage, extras: Mapping[str, Extra], known: Collection[str] = ()) -> Footage:
    """Refuse all the bad clips in one message, unless they are to be skipped, and print the data's warnings.

    `known` has the `finding_keys` of a resumed run. Those warnings are summed up as a count, and not printed again.
    """
    see_file = _write_findings(Path(args.output_dir) / DATA_FINDINGS, footage)
    *warning_keys, faults_key = finding_keys(footage)
    known_count = 0
    for warning, key in zip(_warnings(footage, see_file), warning_keys):
        if key in known:
            known_count += 1
        else:
            warn(warning)

    faults = [f"{name}: {reason}" for name, reason in footage.faults]
    fault_list = f"{see_file}:{bullets(faults, _MAX_LISTED)}"
    _refuse_unusable_data(args, footage, fault_list)
    if faults and faults_key in known:
        known_count += 1
    elif faults:
        warn(f"skipping {plural(len(faults), 'clip')}{fault_list}")

    if known_count:
        say(f"the data has {plural(known_count, 'warning')} as before, which --check_data shows")
    _name_unused_columns(args, footage, extras)
    return footage


def finding_keys(footage: Footage) -> list[str]:
    """Return a hash of each warning, then one of the list of bad clips. By these a resume knows what is new."""
    findings = [*_warnings(footage, see_file=""), footage.faults]
    return [make_key(finding)[:8] for finding in findings]


def _refuse_unusable_data(args: Namespace, footage: Footage, fault_list: str) -> None:
    """Raise if there is nothing to learn from, or if there are bad clips that may not be skipped."""
    if not footage.train:
        raise UserError(f"none of the clips can be used{fault_list}")
    if args.eval_data_root and not footage.eval:
        raise UserError(f"none of the held-out clips can be used{fault_list}")
    if args.class_data_dir and not footage.regularisation:
        raise UserError(f"none of the regularisation clips can be used{fault_list}")
    masks = [dict(source.paired_files).get(MASK) for source in footage.train]
    if all(mask and mask.is_black for mask in masks) and not args.unmasked_weight:
        raise UserError(NOTHING_COUNTS)
    if footage.faults and not args.skip_bad_clips:
        raise UserError(
            f"{plural(len(footage.faults), 'clip')} cannot be used{fault_list}\n"
            f"Fix that, or pass --skip_bad_clips to train on the other {plural(len(footage.train), 'clip')}"
        )


def _warnings(footage: Footage, see_file: str) -> Iterator[str]:
    """Yield the text of each warning about the data. `see_file` is what `_write_findings` returned."""
    if footage.unused:
        yield from _unused_file_warnings(footage, see_file)
    for warning, names in _by_reason(footage.warnings).items():
        noun = "text files" if warning == NOT_UNICODE else "clips"
        yield _describe_group(noun, warning, names)
    used, offered = footage_seconds(footage.train)
    if used < offered / 2:
        yield (
            f"only {used:,.0f} of the {offered:,.0f} seconds of footage are used ({used / offered:.0%}). prepare.py "
            "cuts long videos into shots, and --windows 0 takes as many windows of each clip as fit"
        )


def _unused_file_warnings(footage: Footage, see_file: str) -> Iterator[str]:
    is_prepared_table = bool(footage.train) and "start_seconds" in footage.train[0].clip.columns
    if is_prepared_table:
        examples = first_few([name for name, _ in footage.unused], 5)
        yield (
            f"only the table's rows and its own captions count, so these files are not used{see_file}: {examples}. "
            "To add new footage to the table, run prepare.py again"
        )
        return
    by_reason = _by_reason(footage.unused)
    groups = [_describe_group("files", reason, names, most=5) for reason, names in by_reason.items()]
    verb = "is" if len(footage.unused) == 1 else "are"
    yield f"{plural(len(footage.unused), 'file')} in the data folder {verb} not used{see_file}:{bullets(groups)}"
    if CAPTION_LIKE in by_reason:
        yield "to use captions that lie elsewhere, pass --dataset_file, --caption_column or their own --data_root"


def _name_unused_columns(args: Namespace, footage: Footage, extras: Mapping[str, Extra]) -> None:
    """Name the table's columns that no flag and no extra reads. Only a script's own loss can use those columns."""
    video_columns = [args.video_column] if args.video_column else VIDEO_COLUMNS
    caption_columns = [args.caption_column] if args.caption_column else CAPTION_COLUMNS
    paired_columns = [extra.source or "" for extra in extras.values()]
    if args.last_frame:
        paired_columns += LAST_IMAGE_COLUMNS
    columns = [*video_columns, *caption_columns, *OPTION_COLUMNS, "split", *paired_columns]

    clip = footage.train[0].clip
    used = {column_name(name) for name in columns}
    used |= {str(path) for path in clip.listed_in}  # a list file is a column that is named by its path
    unused = [name for name in clip.columns if name not in used and not _REMARK_COLUMNS.search(name)]
    if unused:
        with_hints = [name + suggest(name, used) for name in unused]
        say(f"{'columns':11}not used, unless this script's loss reads them: {first_few(with_hints, _MAX_LISTED)}")


def _describe_group(things: str, finding: str, names: list[str], most: int = 3) -> str:
    """Say which things a finding holds for. A finding is worded for several, as in "have no caption"."""
    if len(names) == 1:
        return f"{things} that {finding}: {names[0]}"
    return f"{len(names):,} {things} {finding}: {first_few(names, most)}"


def _by_reason(findings: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    """Group the files' names by what was found."""
    names = defaultdict(list)
    for name, reason in findings:
        names[reason].append(name)
    return names


def _write_findings(path: Path, footage: Footage) -> str:
    """If a list is too long to print, write all findings to a file, and return the words that point to the file."""
    groups = _by_reason([*footage.unused, *footage.warnings]).values()
    if len(footage.faults) <= _MAX_LISTED and all(len(names) <= 3 for names in groups):  # as many as first_few shows
        return ""
    lines = [f"unusable\t{name}\t{reason}\n" for name, reason in footage.faults]
    lines += [f"not used\t{name}\tamong those that {reason}\n" for name, reason in footage.unused]
    lines += [f"doubtful\t{name}\tamong those that {reason}\n" for name, reason in footage.warnings]
    if rank() == 0:
        with warn_on_error(f"{path} could not be written"), checkpointing.atomic_file(path, sync=False) as unfinished:
            unfinished.write_text("".join(lines), encoding="utf-8", errors="replace")
    return f" (all are listed in {path})"
