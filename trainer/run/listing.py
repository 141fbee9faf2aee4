"""List the training, held-out and regularisation clips that the flags name, each with its paired files."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..console import say, warn
from ..data.checks import is_ignored_file
from ..data.clips import Clip, is_mask_label
from ..data.columns import split_of, training_indices
from ..data.extras import Extra
from ..data.layouts import find_clips
from ..data.pairing import LAST_IMAGE_LIST, pair_clips, source_kind
from ..data.prepared import as_prepared, prepared_encoding
from ..errors import UserError, first_few, plural
from ..files.text import normalize_accents
from ..model.cogvideox import CONTROL, LAST_IMAGE, MASK
from ..model.downloads import download
from ..settings.asked import with_changes


def training_clips(args: Namespace, extras: Mapping[str, Extra]) -> tuple[list[Clip], Path]:
    """Return the training clips, and the folder that they are in."""
    # The clips' paths start at `root`. The tables and list files that name the clips are in `listings`.
    root = Path(args.instance_data_root or ".")
    listings = root
    if args.dataset_name:
        listings = _dataset_folder(args)
        if not args.instance_data_root:
            root = listings
    table = None
    if args.dataset_file:
        table = listings / args.dataset_file
        if not table.is_file():
            table = Path(args.dataset_file)
        if not (args.instance_data_root or args.dataset_name):
            root = table.parent
    clips = _paired_clips(args, extras, root=root, listings=listings, table=table)
    return _with_repeats(clips, args.repeats or ()), root


def _dataset_folder(args: Namespace) -> Path:
    """Return the folder of --dataset_name that lists the training clips. A Hub dataset is downloaded first."""
    folder = Path(args.dataset_name)
    config = args.dataset_config_name
    if not folder.is_dir():
        patterns = [f"{config}/*"] if config else None
        folder = download(
            args.dataset_name, "dataset", cache_dir=args.cache_dir, token=args.hub_token, allow_patterns=patterns
        )
    if config:
        folder = folder / config
        if not folder.is_dir():
            raise UserError(f"--dataset_config_name names a folder of the dataset, and it has no folder {config}")

    if any(_may_list_clips(path) for path in folder.iterdir()):
        return folder
    if (folder / "train").is_dir():  # the Hub's convention for splits
        return folder / "train"
    if args.instance_data_root:
        warn(f"beside --data_root, only the listing of --dataset_name counts, and {folder} has none")
    return folder


def without_other_splits(args: Namespace, clips: list[Clip]) -> list[Clip]:
    """Drop the clips of a test or validation split that lies beside a training split, and those of --eval_data_root."""
    splits = []
    for clip in clips:
        folders = clip.name.split("/")[:-1]
        splits.append(split_of(clip.columns.get("split"), *folders))
    kept = [clips[index] for index in training_indices(splits)]
    if args.eval_data_root:
        eval_prefix = os.path.join(os.path.realpath(args.eval_data_root), "")  # which ends in a separator
        outside = [clip for clip in kept if not os.path.realpath(clip.path).startswith(eval_prefix)]
        if outside:  # or else --eval_data_root is the training clips' own folder
            kept = outside
    left_out = sorted({clip.name for clip in clips} - {clip.name for clip in kept})
    if left_out:
        say(f"{'left out':11}{plural(len(left_out), 'file')} for testing or validation: {first_few(left_out)}")
    return kept


def held_out_clips(args: Namespace, extras: Mapping[str, Extra]) -> list[Clip]:
    """List the clips of --eval_data_root."""
    return _second_folder_clips(args, extras, Path(args.eval_data_root))


def class_clips(args: Namespace, extras: Mapping[str, Extra]) -> list[Clip]:
    """List the regularisation clips. They get no trigger word, and need no masks."""
    root = Path(args.class_data_dir)
    if args.instance_data_root and root.is_dir() and root.samefile(args.instance_data_root):
        raise UserError("--class_data_dir is the training clips' own folder: give the regularisation clips another")
    unmasked = {name: extra for name, extra in extras.items() if name != MASK}
    clips = _second_folder_clips(with_changes(args, id_token=None), unmasked, root, caption=args.class_prompt)
    advice = "has no caption: give it one, or pass --class_prompt"
    return [clip if clip.caption else replace(clip, fault=advice) for clip in clips]


def _second_folder_clips(
    args: Namespace, extras: Mapping[str, Extra], root: Path, caption: str | None = None
) -> list[Clip]:
    """List a second folder's clips in the training set's layout, or else in any layout that is found there.

    `caption` is for the clips that have none.
    """
    table = root / Path(args.dataset_file).name if args.dataset_file else None
    extras = {name: _second_folder_extra(extra, root, args.instance_data_root) for name, extra in extras.items()}
    try:
        return _paired_clips(args, extras, root=root, listings=root, table=table, default_caption=caption)
    except UserError:
        any_layout = with_changes(args, video_column=None, caption_column=None, dataset_layout=None)
        return _paired_clips(any_layout, extras, root=root, listings=root, table=None, default_caption=caption)


def _second_folder_extra(extra: Extra, root: Path, data_root: str | None) -> Extra:
    """Point an extra at the second folder's own list or folder, as its clips may share names with training clips."""
    if not extra.source:
        return extra
    training_root = Path(data_root or ".")
    kind, path = source_kind(extra.source, training_root, training_root)
    if path and kind == "file":  # one file serves all clips
        return replace(extra, source=str(path.absolute()))
    if path and path.samefile(training_root):  # the masks lie beside the clips
        return replace(extra, source=".")
    if not Path(extra.source).expanduser().exists():  # a column, or a name that is looked for beside the clips
        return extra
    namesake = root / Path(extra.source).name
    if not namesake.exists():
        raise UserError(
            f"the clips in {root} need a {namesake} of their own, as the training clips have {extra.source}"
        )
    return replace(extra, source=str(namesake.absolute()))


def _paired_clips(
    args: Namespace,
    extras: Mapping[str, Extra],
    *,
    root: Path,
    listings: Path,
    table: Path | None,
    default_caption: str | None = None,
) -> list[Clip]:
    """List the clips under `root`, and give each clip its paired files."""
    lists = _extra_paths(extras.values(), "list", root, listings)
    if LAST_IMAGE in extras and (listings / LAST_IMAGE_LIST).is_file():
        lists.append(listings / LAST_IMAGE_LIST)
    class_folders = [Path(args.class_data_dir)] if args.class_data_dir else []
    paired_folders = _extra_paths(extras.values(), "folder", root, listings)
    encoding = args.caption_encoding or prepared_encoding(root)
    clips = find_clips(
        root,
        dataset_file=table,
        video_column=args.video_column,
        caption_column=args.caption_column,
        id_token=args.id_token,
        layout=args.dataset_layout,
        listing_root=listings,
        more_lists=lists,
        not_clips=[*paired_folders, *class_folders],
        encoding=encoding,
        variants=args.caption_variants,
        default_caption=default_caption,
        needs_files=not args.sample_only,
        update=as_prepared(root, encoding),
    )
    # A file that is named like a mask is a clip only if a table or a list says so.
    clips = [clip for clip in clips if clip.line or not is_mask_label(clip.name)]
    controls_and_masks = [extra for name, extra in extras.items() if name in (CONTROL, MASK)]
    for folder in _extra_paths(controls_and_masks, "folder", root, listings):
        clips = _without_folder(clips, folder)
    if args.class_data_dir:
        clips = _without_folder(clips, args.class_data_dir)
    return pair_clips(clips, extras, root, listings)


def _extra_paths(extras: Iterable[Extra], kind: str, root: Path, listings: Path) -> list[Path]:
    """Return the paths of the extras whose source is of this `kind`: a "list" or a "folder"."""
    places = [source_kind(extra.source, root, listings) for extra in extras if extra.source]
    return [path for place_kind, path in places if path and place_kind == kind]


def _without_folder(clips: list[Clip], folder: Path | str) -> list[Clip]:
    """Drop the listed files that lie in a folder of paired files or of regularisation clips, unless all of them do."""
    prefix = os.path.join(os.path.abspath(folder), "")  # which ends in a separator
    outside = [clip for clip in clips if not os.path.abspath(clip.path).startswith(prefix)]
    if not outside or len(outside) == len(clips):
        return clips
    dropped = plural(len(clips) - len(outside), "listed file")
    warn(f"{dropped} in {folder} will serve only as paired files or for regularisation")
    return outside


def _may_list_clips(path: Path) -> bool:
    return path.suffix.lower() in (".txt", ".csv", ".json", ".jsonl") and not is_ignored_file(path.name)


def _with_repeats(clips: list[Clip], rules: Sequence[str]) -> list[Clip]:
    """Apply --repeats. A rule overrules the table, and a later rule an earlier one."""
    for rule in rules:
        glob, _, count = rule.rpartition("=")
        pattern = normalize_accents(glob).replace("\\", "/").removeprefix("./").rstrip("/")
        matching = {clip.name for clip in clips if _matches(clip.name, pattern)}
        if not matching:
            names = first_few(list(dict.fromkeys(clip.name for clip in clips)))
            raise UserError(f"--repeats {rule} matches no clip. Names start at the data folder, as in {names}")
        clips = [replace(clip, repeats=int(count)) if clip.name in matching else clip for clip in clips]
    return clips


def _matches(name: str, pattern: str) -> bool:
    """Whether a pattern matches the clip's whole path, its file name, or a folder above it."""
    parts = name.split("/")
    prefixes = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    candidates = [parts[-1], *prefixes]
    return any(candidate == pattern or fnmatchcase(candidate, pattern) for candidate in candidates)
