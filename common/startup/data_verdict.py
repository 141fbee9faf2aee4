"""Tell a person what the check of the data found: briefly here, and whole in a file."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from ..checkpointing import atomic_file
from ..dataset.accounting import CAPTION_LIKE
from ..dataset.clips import CAPTION_COLUMNS, VIDEO_COLUMNS
from ..dataset.doubts import Doubt, footage_seconds
from ..dataset.row_options import OPTION_COLUMNS
from ..formats.textfiles import column_name
from ..system.console import never_fatal, warn
from ..system.errors import UserError, bullets, first_few
from ..system.parallel import rank
from .prepare_data import Footage

_LISTED = 20


def accept_data(args: Namespace, footage: Footage) -> Footage:
    """Refuse bad clips, all in one message, unless they are to be skipped. Warn of what is unused or doubtful."""
    whole = _write_findings(args, footage)
    if footage.unused and any("start_seconds" in source.clip.columns for source in footage.train[:1]):
        names = first_few([name for name, _ in footage.unused], 5)
        warn(f"only the table's rows and its own captions count, so these files are not used{whole}: {names}")
    elif footage.unused:
        warn(f"{len(footage.unused):,} files in the data folder are not used{whole}:{_grouped(footage.unused)}")
        if any(reason == CAPTION_LIKE for _, reason in footage.unused):
            warn("to use captions that lie elsewhere, pass --dataset_file, --caption_column or their own --data_root")
    warn_of_doubts(footage.doubts)
    used, offered = footage_seconds(footage.train)
    if used < offered / 2:
        warn(
            f"only {used:,.0f} of the {offered:,.0f} seconds of footage are used ({used / offered:.0%}). prepare.py "
            "cuts long videos into shots, and --windows 0 takes as many windows of each clip as fit"
        )

    listing = whole + ":" + bullets([f"{name}: {reason}" for name, reason in footage.faults], _LISTED)
    if not footage.train or (args.eval_data_root and not footage.eval):
        which = "held-out clips" if footage.train else "clips"
        raise UserError(f"none of the {which} can be used{listing}")
    if args.class_data_dir and not footage.regular:
        raise UserError(f"none of the regularisation clips can be used{listing}")
    if footage.faults and not args.skip_bad_clips:
        raise UserError(
            f"{len(footage.faults)} clips cannot be used{listing}\n"
            f"Mend them, or pass --skip_bad_clips to train on the other {len(footage.train)}"
        )
    if footage.faults:
        warn(f"skipping {len(footage.faults)} clips{listing}")
    return footage


def warn_of_doubts(doubts: Sequence[Doubt]) -> None:
    for doubt, names in _by_reason(doubts).items():
        warn(f"{len(names)} {'text files' if '--caption_encoding' in doubt else 'clips'} {doubt}: {first_few(names)}")


def warn_of_unread_columns(args: Namespace, footage: Footage, read: Collection[str]) -> None:
    """`read` holds the columns that the script has asked for."""
    files = [column_name(args.video_column)] if args.video_column else VIDEO_COLUMNS
    captions = [column_name(args.caption_column)] if args.caption_column else CAPTION_COLUMNS
    known = {*files, *captions, *OPTION_COLUMNS, *read, *(column_name(name) for name in read)}
    columns = dict.fromkeys(name for source in footage.train for name in source.clip.columns)
    lists = {str(path) for path in footage.train[0].clip.listed_in}
    if unread := [name for name in columns if name not in known and name not in lists]:
        warn(f"nothing reads these columns of the table: {first_few(unread, _LISTED)}")


def _by_reason(findings: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in findings:
        names[reason].append(name)
    return names


def _grouped(unused: Sequence[tuple[str, str]]) -> str:
    return bullets([f"{len(names):,} {reason}: {first_few(names, 5)}" for reason, names in _by_reason(unused).items()])


def _write_findings(args: Namespace, footage: Footage) -> str:
    """If a list is too long to print, write all findings to a file, and return the words that point to it."""
    longest = max(map(len, _by_reason([*footage.unused, *footage.doubts]).values()), default=0)
    if len(footage.faults) <= _LISTED and longest <= 3:
        return ""
    path = Path(args.output_dir) / "data_findings.txt"
    lines = [f"unusable\t{name}\t{reason}\n" for name, reason in footage.faults]
    lines += [f"not used\t{name}\tamong those that {reason}\n" for name, reason in footage.unused]
    lines += [f"doubtful\t{name}\tamong those that {reason}\n" for name, reason in footage.doubts]
    if rank() == 0:
        with never_fatal(f"{path} could not be written"), atomic_file(path, sync=False) as partial:
            partial.write_text("".join(lines), encoding="utf-8", errors="replace")
    return f" (all are listed in {path})"
