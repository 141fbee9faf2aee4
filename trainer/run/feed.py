"""Encode what the cache lacks, and make the feed that a run draws its batches from. The ranks share the work."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..console import each
from ..data.batches import Feed, epoch_length, without_augmentation
from ..data.cache import exchange_entries, has_entry
from ..data.encoding import (
    Encoding,
    augmentations,
    caption_encoder,
    encode_clips,
    encoder_digests,
    missing_augmentations,
    text_key,
)
from ..data.extra_encoding import encode_extras, entry_keys, find_version, read_mask
from ..data.extras import Extra
from ..data.footage import Footage
from ..data.sources import Source
from ..distributed import barrier, from_rank_zero, local_world_size, rank, world_size
from ..errors import UserError
from ..model.cogvideox import MASK, Base
from ..model.loading import release_memory
from ..plan.search import Budget, check_vae_fits, find_budget, text_encoder_fits
from ..settings.derived import compute_dtype, frame_stages, global_batch, validation_prompts
from .dataset import NOTHING_COUNTS, read_all_rows
from .script import Script

ClipJob = tuple[Encoding, Source]  # a clip, with the way in which it is encoded


def encode_once(
    args: Namespace,
    base: Base,
    footage: Footage,
    device: torch.device,
    extras: Mapping[str, Extra] | None = None,
    script: Script | None = None,
) -> Feed:
    """Encode what the cache lacks, and return the run's feed. T5 and the VAE are gone again when this returns."""
    budget = find_budget(device, args.memory_budget, None)
    encoding = _make_encoding(args, base, extras or {})
    encoding = _with_versions(encoding, [*footage.train, *footage.regularisation], device)
    clips = _list_clips(args, encoding, footage, script)
    captions = _list_captions(args, encoding, footage, script, clips)

    rank_captions = captions[rank() :: world_size()]
    rank_clips = _share_of_clips(clips)
    _encode_captions(base, encoding, rank_captions, device, budget)
    _encode_videos(args, base, encoding, rank_clips, device, budget)
    encode_extras(base, encoding, rank_clips, device)

    if local_world_size() < world_size():  # the nodes may not share the cache's disk
        keys = [key for clip in rank_clips for key in entry_keys(*clip)]
        keys += [text_key(encoding, caption) for caption in rank_captions]
        exchange_entries(encoding.cache, keys)
    barrier()
    if MASK in dict(encoding.extras) and not (args.unmasked_weight or args.sample_only):
        _check_masks(base, encoding, footage.train)
    return _make_feed(args, base, encoding, footage, device)


def _make_encoding(args: Namespace, base: Base, extras: Mapping[str, Extra]) -> Encoding:
    cache = Path(args.latent_cache_dir)
    vae_digest, text_encoder_digest = from_rank_zero(lambda: encoder_digests(base, cache))
    return Encoding(
        cache=cache,
        vae=vae_digest,
        text_encoder=text_encoder_digest,
        dtype=compute_dtype(args),
        tiling=args.enable_tiling,
        takes_image=base.takes_image,
        random_crop=args.video_reshape_mode != "center",
        flip=args.random_flip,
        extras=tuple(extras.items()),
    )


def _with_versions(encoding: Encoding, sources: list[Source], device: torch.device) -> Encoding:
    """Give each extra that a script encodes by itself the version under which the cache holds its results."""
    names = [name for name, extra in encoding.extras if extra.load]
    if not names:
        return encoding
    versions = from_rank_zero(lambda: {name: find_version(encoding, name, sources, device) for name in names})
    release_memory()
    extras = tuple((name, replace(extra, version=versions.get(name))) for name, extra in encoding.extras)
    return replace(encoding, extras=extras)


def _without_masks(encoding: Encoding) -> Encoding:
    """Return the encoding of regularisation clips, which count as a whole."""
    return replace(encoding, extras=tuple((name, extra) for name, extra in encoding.extras if name != MASK))


def _list_clips(args: Namespace, encoding: Encoding, footage: Footage, script: Script | None) -> list[ClipJob]:
    """List each clip that the run reads from the cache, once for each way in which it is encoded."""
    plain = without_augmentation(encoding)
    unmasked = _without_masks(encoding)
    clips = [(plain, source) for source in footage.eval]
    clips += [(encoding, source) for source in footage.train]
    clips += [(unmasked, source) for source in footage.regularisation]
    clips += [(plain, source) for source in sample_sources(args, footage, script)]
    files = [(clip_encoding, source) for clip_encoding, source in clips if not source.read_row]
    return list(dict.fromkeys(files))


def _list_captions(
    args: Namespace, encoding: Encoding, footage: Footage, script: Script | None, clips: list[ClipJob]
) -> list[str]:
    """List each text whose embedding the run needs."""
    prompts = validation_prompts(args)
    captions = [""]  # for caption dropout and for guidance
    for _, source in clips:
        captions += source.clip.variants or [source.clip.caption]
    if script and script.sample:  # its batch has the prompt's rewrites, where `predict` gets a clip's
        captions += prompts
    if footage.rows and args.cache_only:
        captions += read_all_rows(footage)
    rewrites = [extra.rewrite for _, extra in encoding.extras if extra.rewrite]
    rewritten = [rewrite(caption) for rewrite in rewrites for caption in captions]
    return list(dict.fromkeys([*captions, *rewritten, *prompts]))


def _share_of_clips(clips: list[ClipJob]) -> list[ClipJob]:
    """Return the clips that this rank encodes. Those that share cache entries go to the same rank.

    An eval clip may be a training clip too, or one file may have two rows.
    """
    groups = defaultdict(list)
    for encoding, source in clips:
        groups[source.digest, source.frames, source.shape].append((encoding, source))
    rank_groups = list(groups.values())[rank() :: world_size()]
    return [clip for group in rank_groups for clip in group]


def _encode_captions(base: Base, encoding: Encoding, captions: list[str], device: torch.device, budget: Budget) -> None:
    missing = [caption for caption in captions if not has_entry(encoding.cache, text_key(encoding, caption))]
    if not missing:
        return
    embed = caption_encoder(base, encoding, device, streamed=not text_encoder_fits(base, encoding.dtype, budget))
    for caption in each("encoding captions", missing):
        embed(caption)
    del embed
    release_memory()


def _encode_videos(
    args: Namespace, base: Base, encoding: Encoding, clips: list[ClipJob], device: torch.device, budget: Budget
) -> None:
    jobs = []
    for clip_encoding, source in each("reading the cache", clips, is_quick=True):
        if missing := missing_augmentations(clip_encoding, source):
            jobs.append((source, missing))
    if not jobs:
        return
    if args.memory_budget or device.type == "cuda":
        check_vae_fits(base, {source.shape for source, _ in jobs}, encoding.dtype, args.enable_tiling, budget)
    encode_clips(base, encoding, jobs, device, args.dataloader_num_workers)
    release_memory()


def _check_masks(base: Base, encoding: Encoding, sources: list[Source]) -> None:
    """Raise if every mask is black wherever it is trained on."""
    for source in sources:
        for augmentation in augmentations(encoding, source):
            if read_mask(base, encoding, source, augmentation).any():
                return
    raise UserError(NOTHING_COUNTS)


def _make_feed(args: Namespace, base: Base, encoding: Encoding, footage: Footage, device: torch.device) -> Feed:
    feed = Feed(
        base,
        encoding,
        footage.rows or _repeated(footage.train),
        seed=args.seed,
        batch_size=args.train_batch_size,
        global_batch=global_batch(args),
        caption_dropout=args.caption_dropout_p,
        image_dropout=args.noised_image_dropout,
        sampler=args.timestep_sampler,
        sampler_options=args.timestep_sampler_args,
        stratified=args.stratified,
        unmasked_weight=args.unmasked_weight,
        last_frame=args.last_frame,
        embed=caption_encoder(base, encoding, device, streamed=True) if footage.rows else None,
    )
    if footage.regularisation:
        regularisation = replace(feed, encoding=_without_masks(encoding), sources=_repeated(footage.regularisation))
        feed = replace(feed, regularisation=regularisation, class_share=args.class_share)
    total_steps = run_length(args, feed)
    stages = [(count, round(share * total_steps)) for count, share in frame_stages(args)]
    return replace(feed, frames=stages)


def run_length(args: Namespace, feed: Feed) -> int:
    """Count the optimizer steps of the whole run."""
    return args.max_train_steps or args.num_train_epochs * epoch_length(feed)


def _repeated(sources: list[Source]) -> list[Source]:
    return [source for source in sources for _ in range(source.clip.repeats)]


def sample_sources(args: Namespace, footage: Footage, script: Script | None) -> list[Source]:
    """Choose the clip whose extras each validation prompt uses: the one with that caption, or else the next in turn."""
    if not (script and script.has_own_sampling):
        return []
    prompts = validation_prompts(args)
    if footage.rows:
        return [footage.rows[index % len(footage.rows)] for index in range(len(prompts))]
    sources = footage.eval if args.eval_data_root else footage.train
    by_caption: dict[str, Source] = {}
    for source in [*sources, *footage.train]:
        by_caption.setdefault(source.clip.caption, source)
    return [by_caption.get(prompt, sources[index % len(sources)]) for index, prompt in enumerate(prompts)]
