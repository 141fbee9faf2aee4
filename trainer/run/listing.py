"""List the training, held-out and regularisation clips that the flags name, each with its paired files."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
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
    """List the training clips, and return the folder that they are in."""
    root = listings = Path(args.instance_data_root or ".")
    if args.dataset_name:
        listings, config = Path(args.dataset_name), args.dataset_config_name
        if not listings.is_dir():
            only = [f"{config}/*"] if config else None
            hub = {"cache_dir": args.cache_dir, "token": args.hub_token, "allow_patterns": only}
            listings = download(args.dataset_name, "dataset", **hub)
        if config and not (listings := listings / config).is_dir():
            raise UserError(f"--dataset_config_name names a folder of the dataset, and it has no folder {config}")
        has_listing = any(_may_list_clips(path) for path in listings.iterdir())
        if args.instance_data_root and not has_listing and not (listings / "train").is_dir():
            warn(f"beside --data_root, only the listing of --dataset_name counts, and {listings} has none")
        if (listings / "train").is_dir() and not has_listing:
            listings /= "train"  # the Hub's convention for splits
        root = root if args.instance_data_root else listings
    table = None
    if args.dataset_file:
        inside = listings / args.dataset_file
        table = inside if inside.is_file() else Path(args.dataset_file)
        root = root if args.instance_data_root or args.dataset_name else table.parent
    return _with_repeats(_paired_clips(args, extras, root, listings, table), args.repeats or ()), root


def without_other_splits(args: Namespace, clips: list[Clip]) -> list[Clip]:
    """Drop the clips of a test or validation split that lies beside a training split, and those of --eval_data_root."""
    splits = [split_of(clip.columns.get("split"), *clip.name.split("/")[:-1]) for clip in clips]
    kept = [clips[index] for index in training_indices(splits)]
    if args.eval_data_root:
        held_out = os.path.join(os.path.realpath(args.eval_data_root), "")
        kept = [clip for clip in kept if not os.path.realpath(clip.path).startswith(held_out)] or kept
    if left_out := sorted({clip.name for clip in clips} - {clip.name for clip in kept}):
        say(f"{'left out':11}{plural(len(left_out), 'file')} for testing or validation: {first_few(left_out)}")
    return kept


def held_out_clips(args: Namespace, extras: Mapping[str, Extra]) -> list[Clip]:
    """List the clips of --eval_data_root."""
    return _other_clips(args, extras, Path(args.eval_data_root))


def class_clips(args: Namespace, extras: Mapping[str, Extra]) -> list[Clip]:
    """List the regularisation clips. They get no trigger word, and need no masks."""
    root, data = Path(args.class_data_dir), args.instance_data_root
    if data and root.is_dir() and root.samefile(data):
        raise UserError("--class_data_dir is the training clips' own folder: give the regularisation clips another")
    unmasked = {name: extra for name, extra in extras.items() if name != MASK}
    clips = _other_clips(with_changes(args, id_token=None), unmasked, root, args.class_prompt)
    advice = "has no caption: give it one, or pass --class_prompt"
    return [clip if clip.caption else replace(clip, fault=advice) for clip in clips]


def _other_clips(args: Namespace, extras: Mapping[str, Extra], root: Path, caption: str | None = None) -> list[Clip]:
    """List a second folder's clips in the training set's layout, or else in any layout that is found there."""
    table = root / Path(args.dataset_file).name if args.dataset_file else None
    extras = {name: _held_out_extra(extra, root, args.instance_data_root) for name, extra in extras.items()}
    try:
        return _paired_clips(args, extras, root, root, table, caption)
    except UserError:
        unnamed = with_changes(args, video_column=None, caption_column=None, dataset_layout=None)
        return _paired_clips(unnamed, extras, root, root, None, caption)


def _held_out_extra(extra: Extra, root: Path, data_root: str | None) -> Extra:
    """Point an extra at the second folder's own list or folder, as its clips may share names with training clips."""
    data = Path(data_root or ".")
    kind, place = source_kind(extra.source, data, data) if extra.source else ("", None)
    if place and kind == "file":
        return replace(extra, source=str(place.absolute()))
    if place and place.samefile(data):  # the masks lie beside the clips
        return replace(extra, source=".")
    if not extra.source or not Path(extra.source).expanduser().exists():
        return extra
    own = root / Path(extra.source).name
    if not own.exists():
        raise UserError(f"the clips in {root} need a {own} of their own, as the training clips have {extra.source}")
    return replace(extra, source=str(own.absolute()))


def _paired_clips(
    args: Namespace,
    extras: Mapping[str, Extra],
    root: Path,
    listings: Path,
    table: Path | None,
    usual_caption: str | None = None,
) -> list[Clip]:
    places = [source_kind(extra.source, root, listings) for extra in extras.values() if extra.source]
    lists, folders = ([path for kind, path in places if path and kind == wanted] for wanted in ("list", "folder"))
    if LAST_IMAGE in extras and (listings / LAST_IMAGE_LIST).is_file():
        lists.append(listings / LAST_IMAGE_LIST)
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
        not_clips=[*folders, Path(args.class_data_dir)] if args.class_data_dir else folders,
        encoding=encoding,
        variants=args.caption_variants,
        usual_caption=usual_caption,
        needs_files=not args.sample_only,
        update=as_prepared(root, encoding),
    )
    clips = [clip for clip in clips if clip.line or not is_mask_label(clip.name)]
    sources = [extra.source for name, extra in extras.items() if name in (CONTROL, MASK) and extra.source]
    others = [place for kind, place in (source_kind(source, root, listings) for source in sources) if kind == "folder"]
    return pair_clips(_outside(clips, [*others, args.class_data_dir]), extras, root, listings)


def _outside(clips: list[Clip], folders: Sequence[Path | str | None]) -> list[Clip]:
    """Drop the listed files that lie in a folder of paired files or of regularisation clips."""
    for folder in filter(None, folders):
        inside = os.path.join(os.path.abspath(folder), "")
        rest = [clip for clip in clips if not os.path.abspath(clip.path).startswith(inside)]
        if 0 < len(rest) < len(clips):
            listed = plural(len(clips) - len(rest), "listed file")
            warn(f"{listed} in {folder} will serve only as paired files or for regularisation")
            clips = rest
    return clips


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
    candidates = [parts[-1], *("/".join(parts[:end]) for end in range(1, len(parts) + 1))]
    return any(part == pattern or fnmatchcase(part, pattern) for part in candidates)
