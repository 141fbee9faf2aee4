"""From the flags to the training clips and the held-out ones, with their partners."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..dataset.accounting import is_clutter
from ..dataset.clips import Clip, find_clips
from ..dataset.extras import Extra
from ..dataset.pairing import LAST_IMAGE_LIST, pair_clips, source_kind
from ..model.batch import LAST_IMAGE
from ..model.loading import download
from ..system.console import warn
from ..system.errors import UserError


def training_clips(args: Namespace, extras: Mapping[str, Extra]) -> tuple[list[Clip], Path]:
    """The clips, and the folder that they are in."""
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
    return _paired_clips(args, extras, root, listings, table), root


def _may_list_clips(path: Path) -> bool:
    return path.suffix.lower() in (".txt", ".csv", ".json", ".jsonl") and not is_clutter(path.name)


def _paired_clips(
    args: Namespace, extras: Mapping[str, Extra], root: Path, listings: Path, table: Path | None
) -> list[Clip]:
    places = [source_kind(extra.source, root, listings) for extra in extras.values() if extra.source]
    lists, folders = ([path for kind, path in places if path and kind == wanted] for wanted in ("list", "folder"))
    if LAST_IMAGE in extras and (listings / LAST_IMAGE_LIST).is_file():
        lists.append(listings / LAST_IMAGE_LIST)
    columns = (args.video_column, args.caption_column)
    clips = find_clips(
        root, table, *columns, args.id_token, args.dataset_layout, listings, lists, folders, args.caption_encoding
    )
    return pair_clips(clips, extras, root, listings)


def held_out_clips(args: Namespace, extras: Mapping[str, Extra]) -> list[Clip]:
    """Laid out like the training set, or else in any layout that is found by itself."""
    root = Path(args.eval_data_root)
    table = root / Path(args.dataset_file).name if args.dataset_file else None
    extras = {name: _held_out_extra(extra, root) for name, extra in extras.items()}
    try:
        return _paired_clips(args, extras, root, root, table)
    except UserError:
        unnamed = Namespace(**vars(args) | dict.fromkeys(["video_column", "caption_column", "dataset_layout"]))
        return _paired_clips(unnamed, extras, root, root, None)


def _held_out_extra(extra: Extra, root: Path) -> Extra:
    """A list or folder from elsewhere belongs to the training clips, whose names the held-out ones may share."""
    if not extra.source or not Path(extra.source).expanduser().exists():
        return extra
    own = root / Path(extra.source).name
    if not own.exists():
        raise UserError(f"the held-out clips need a {own} of their own, as the training clips have {extra.source}")
    return replace(extra, source=str(own.absolute()))
