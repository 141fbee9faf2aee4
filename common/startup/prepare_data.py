"""From the flags to encoded data: find the clips, check them, and fill the cache, sharing the work among the ranks."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..dataset.batches import Feed, without_augmentation
from ..dataset.cache import has_entry
from ..dataset.clips import Clip, find_clips
from ..dataset.encoding import Recipe, encode_captions, encode_clips, encoder_digests, missing_views, text_key
from ..dataset.extra_encoding import encode_extras
from ..dataset.extras import Extra
from ..dataset.inspection import Fault, Framing, Source, survey
from ..dataset.pairing import pair_clips, source_kind
from ..model.cogvideox import Base, Shape
from ..model.loading import download, release_memory
from ..system.console import warn
from ..system.errors import UserError, first_few
from ..system.parallel import barrier, from_leader, local_world_size, rank, world_size
from .budget import check_vae_fits, memory_budget, text_encoder_fits
from .derived import compute_dtype, global_batch, training_shapes, validation_inputs

_EVAL_CLIPS = 4  # of the training clips, when none are held out


@dataclass(frozen=True)
class Footage:
    train: list[Source]
    eval: list[Source]
    faults: list[Fault]

    @property
    def shapes(self) -> set[Shape]:
        return {source.shape for source in self.train}


def examine_data(
    args: Namespace, base: Base, extras: Mapping[str, Extra] | None = None, limit: int | None = None
) -> Footage:
    """Check the clips, or the first `limit` of them, with the files that `extras` pair them with."""
    extras = extras or {}
    bucketed = bool(args.video_resolution_buckets) or base.has_one_shape
    framing = Framing(training_shapes(args), bucketed, args.fps, args.skip_frames_start, args.skip_frames_end)

    def examine(clips: list[Clip]) -> tuple[list[Source], list[Fault]]:
        clips = clips if base.takes_image else [replace(clip, image=None) for clip in clips]
        options = (framing, Path(args.latent_cache_dir), args.dataloader_num_workers, extras)
        if world_size() > 1:  # each rank decodes a share; afterwards the cache answers for all
            survey(clips[rank() :: world_size()], *options)
            barrier()
        return survey(clips, *options)

    train, faults = examine(_training_clips(args, extras)[:limit])
    evaluated = train[:: max(1, len(train) // _EVAL_CLIPS)][:_EVAL_CLIPS] if args.eval_steps else []
    if args.eval_data_root:
        evaluated, more = examine(_held_out_clips(args, extras)[:limit])
        faults += [(f"{args.eval_data_root}/{name}", reason) for name, reason in more]
    if args.train_batch_size > 1:
        train, more = _with_stackable_tensors(train, extras)
        faults += more
    return Footage(train, evaluated, faults)


def accept_data(args: Namespace, footage: Footage) -> Footage:
    """Refuse bad clips, all in one message, unless they are to be skipped. Warn of what is usable but doubtful."""
    listing = "".join(f"\n  {name}: {reason}" for name, reason in footage.faults)
    if not footage.train or (args.eval_data_root and not footage.eval):
        which = "held-out clips" if footage.train else "clips"
        raise UserError(f"none of the {which} can be used:{listing}")
    if footage.faults and not args.skip_bad_clips:
        raise UserError(
            f"{len(footage.faults)} clips cannot be used:{listing}\n"
            f"Mend them, or pass --skip_bad_clips to train on the other {len(footage.train)}"
        )
    if footage.faults:
        warn(f"skipping {len(footage.faults)} clips:{listing}")
    doubts = {
        "are HDR and are used without tone mapping, so they will look washed out": lambda s: s.hdr,
        f"are too short for --fps {args.fps:g} and will be learned in slow motion": lambda s: s.slowdown > 1.1,
        "have under 9 frames, so only their first is used": lambda s: s.shape.frames == 1 < s.frames_seen,
    }
    for doubt, applies in doubts.items():
        if names := [source.clip.name for source in footage.train if applies(source)]:
            warn(f"{len(names)} clips {doubt}: {first_few(names)}")
    return footage


def encode_once(
    args: Namespace,
    base: Base,
    footage: Footage,
    device: torch.device,
    extras: Mapping[str, Extra] | None = None,
    with_sample_clips: bool = False,
) -> Feed:
    """Encode what the cache lacks. T5 and the VAE are gone again when this returns."""
    cache, dtype, budget = Path(args.latent_cache_dir), compute_dtype(args), memory_budget(args, device)
    digests = from_leader(lambda: encoder_digests(base, cache))
    recipe = Recipe(
        cache=cache,
        vae=digests[0],
        text_encoder=digests[1],
        dtype=dtype,
        tiling=args.enable_tiling,
        takes_image=base.takes_image,
        random_crop=args.video_reshape_mode != "center",
        flip=args.random_flip,
        extras=tuple((extras or {}).items()),
    )
    plain = without_augmentation(recipe)
    clips = list(dict.fromkeys([*((recipe, s) for s in footage.train), *((plain, s) for s in footage.eval)]))
    prompts = [prompt for prompt, _ in validation_inputs(args)]
    if prompts and with_sample_clips:  # a script's `predict` gets a clip's batch, in its plain view
        clips += [(plain, source) for source in sample_sources(args, footage) if (plain, source) not in clips]
    captions = list(dict.fromkeys(["", *prompts, *(source.clip.caption for _, source in clips)]))

    shares = [slice(rank(), None, world_size())]
    if local_world_size() < world_size():  # nodes that do not share the cache's disk still lack the others' part
        shares.append(slice(int(os.environ.get("LOCAL_RANK", 0)), None, local_world_size()))
    for share in shares:
        if texts := [caption for caption in captions[share] if not has_entry(cache, text_key(recipe, caption))]:
            encode_captions(base, recipe, texts, device, streamed=not text_encoder_fits(base, dtype, budget))
            release_memory()
        if jobs := [(source, wanted) for how, source in clips[share] if (wanted := missing_views(how, source))]:
            if args.memory_budget or device.type == "cuda":
                check_vae_fits(base, {source.shape for source, _ in jobs}, dtype, args.enable_tiling, budget)
            encode_clips(base, recipe, jobs, device, args.dataloader_num_workers)
            release_memory()
        encode_extras(base, recipe, clips[share], device)
        barrier()
    return Feed(
        base,
        recipe,
        footage.train,
        seed=args.seed,
        batch_size=args.train_batch_size,
        global_batch=global_batch(args),
        caption_dropout=args.caption_dropout_p,
        image_dropout=args.noised_image_dropout,
        sampler=args.timestep_sampler,
        sampler_options=args.timestep_sampler_args,
        stratified=args.stratified,
    )


def sample_sources(args: Namespace, footage: Footage) -> list[Source]:
    """The clip that lends each validation prompt its extras: the one with that caption, else the next in turn."""
    sources = footage.eval if args.eval_data_root else footage.train
    by_caption = {source.clip.caption: source for source in [*reversed(footage.train), *reversed(sources)]}
    prompts = [prompt for prompt, _ in validation_inputs(args)]
    return [by_caption.get(prompt, sources[index % len(sources)]) for index, prompt in enumerate(prompts)]


def _with_stackable_tensors(sources: list[Source], extras: Mapping[str, Extra]) -> tuple[list[Source], list[Fault]]:
    """The clips of a batch need tensors of one size. Those that differ from most in their bucket are faults."""

    def sizes(source: Source) -> tuple[tuple[int, ...], ...]:
        kept = {None: slice(None), "frames": slice(1, None), "pixels": slice(1, 2)}
        return tuple(p.size[kept[extras[n].follows]] for n, p in source.partners if extras[n].kind == "tensor")

    counts = Counter((source.shape, sizes(source)) for source in sources)
    usual = dict(reversed([key for key, _ in counts.most_common()]))
    odd = [source for source in sources if sizes(source) != usual[source.shape]]
    faults = [(s.clip.name, f"its tensors are {sizes(s)}, and cannot share a batch with {usual[s.shape]}") for s in odd]
    return [source for source in sources if sizes(source) == usual[source.shape]], faults


def _training_clips(args: Namespace, extras: Mapping[str, Extra]) -> list[Clip]:
    root = listings = Path(args.instance_data_root or ".")
    if args.dataset_name:
        listings, config = Path(args.dataset_name), args.dataset_config_name
        if not listings.is_dir():
            only = [f"{config}/*"] if config else None
            hub = {"cache_dir": args.cache_dir, "token": args.hub_token, "allow_patterns": only}
            listings = download(args.dataset_name, "dataset", **hub)
        if config and not (listings := listings / config).is_dir():
            raise UserError(f"--dataset_config_name names a folder of the dataset, and it has no folder {config}")
        has_listing = any(path.suffix.lower() in (".txt", ".csv", ".json", ".jsonl") for path in listings.iterdir())
        if (listings / "train").is_dir() and not has_listing:
            listings /= "train"  # the Hub's convention for splits
        root = root if args.instance_data_root else listings
    table = None
    if args.dataset_file:
        inside = listings / args.dataset_file
        table = inside if inside.is_file() else Path(args.dataset_file)
        root = root if args.instance_data_root or args.dataset_name else table.parent
    return _paired_clips(args, extras, root, listings, table)


def _paired_clips(
    args: Namespace, extras: Mapping[str, Extra], root: Path, listings: Path, table: Path | None
) -> list[Clip]:
    places = [source_kind(extra.source, root, listings) for extra in extras.values() if extra.source]
    lists, folders = ([path for kind, path in places if path and kind == wanted] for wanted in ("list", "folder"))
    columns = (args.video_column, args.caption_column)
    clips = find_clips(root, table, *columns, args.id_token, args.dataset_layout, listings, lists, folders)
    return pair_clips(clips, extras, root, listings)


def _held_out_clips(args: Namespace, extras: Mapping[str, Extra]) -> list[Clip]:
    """Laid out like the training set, or else in any layout that is found by itself."""
    root = Path(args.eval_data_root)
    table = root / Path(args.dataset_file).name if args.dataset_file else None
    extras = {name: _held_out_extra(extra, root) for name, extra in extras.items()}
    try:
        return _paired_clips(args, extras, root, root, table)
    except UserError:
        unnamed = Namespace(video_column=None, caption_column=None, dataset_layout=None, id_token=args.id_token)
        return _paired_clips(unnamed, extras, root, root, None)


def _held_out_extra(extra: Extra, root: Path) -> Extra:
    """A list or folder from elsewhere belongs to the training clips, whose names the held-out ones may share."""
    if not extra.source or not Path(extra.source).expanduser().exists():
        return extra
    own = root / Path(extra.source).name
    if not own.exists():
        raise UserError(f"the held-out clips need a {own} of their own, as the training clips have {extra.source}")
    return replace(extra, source=str(own.absolute()))
