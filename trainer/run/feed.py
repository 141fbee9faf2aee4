"""Encode what the cache lacks, and make the feed that a run draws its batches from. The ranks share the work."""

from argparse import Namespace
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
from ..plan.search import check_vae_fits, find_budget, text_encoder_fits
from ..settings.derived import compute_dtype, frame_stages, global_batch, validation_prompts
from .dataset import NOTHING_COUNTS, read_all_rows
from .script import Script


def encode_once(
    args: Namespace,
    base: Base,
    footage: Footage,
    device: torch.device,
    extras: Mapping[str, Extra] | None = None,
    script: Script | None = None,
) -> Feed:
    """Encode what the cache lacks. T5 and the VAE are gone again when this returns."""
    cache, dtype = Path(args.latent_cache_dir), compute_dtype(args)
    budget = find_budget(device, args.memory_budget, None)
    digests = from_rank_zero(lambda: encoder_digests(base, cache))
    encoding = Encoding(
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
    sources = [*footage.train, *footage.regularisation]
    if own := [name for name, extra in encoding.extras if extra.load]:
        versions = from_rank_zero(lambda: {name: find_version(encoding, name, sources, device) for name in own})
        checked = tuple((name, replace(extra, version=versions.get(name))) for name, extra in encoding.extras)
        encoding = replace(encoding, extras=checked)
        release_memory()
    plain = without_augmentation(encoding)
    unmasked = replace(encoding, extras=tuple(pair for pair in encoding.extras if pair[0] != MASK))
    groups = [(plain, footage.eval), (encoding, footage.train), (unmasked, footage.regularisation)]
    clips = list(dict.fromkeys((how, source) for how, sources in groups for source in sources))
    prompts = validation_prompts(args)
    # A script's `predict` or `sample` gets a clip's batch, without augmentation.
    clips += [(plain, source) for source in sample_sources(args, footage, script) if (plain, source) not in clips]
    clips = [(how, source) for how, source in clips if not source.read_row]
    captions = ["", *(caption for _, source in clips for caption in source.clip.variants or [source.clip.caption])]
    if script and script.sample:  # only a script's `sample` needs that, since `predict` gets a clip's extras
        captions += prompts
    if footage.rows and args.cache_only:
        captions += read_all_rows(footage)
    captions += [extra.rewrite(caption) for _, extra in encoding.extras if extra.rewrite for caption in captions]
    captions = list(dict.fromkeys([*captions, *prompts]))

    # An eval clip may be a training clip too, or one file may have two rows. One rank takes all that share encodings.
    alike: dict[object, list[tuple[Encoding, Source]]] = {}
    for how, source in clips:
        alike.setdefault((source.digest, source.frames, source.shape), []).append((how, source))
    share = slice(rank(), None, world_size())
    if texts := [caption for caption in captions[share] if not has_entry(cache, text_key(encoding, caption))]:
        embed = caption_encoder(base, encoding, device, streamed=not text_encoder_fits(base, dtype, budget))
        for caption in each("encoding captions", texts):
            embed(caption)
        del embed
        release_memory()
    mine, jobs = [pair for pairs in list(alike.values())[share] for pair in pairs], []
    for how, source in each("reading the cache", mine, is_quick=True):
        if wanted := missing_augmentations(how, source):
            jobs.append((source, wanted))
    if jobs:
        if args.memory_budget or device.type == "cuda":
            check_vae_fits(base, {source.shape for source, _ in jobs}, dtype, args.enable_tiling, budget)
        encode_clips(base, encoding, jobs, device, args.dataloader_num_workers)
        release_memory()
    encode_extras(base, encoding, mine, device)
    if local_world_size() < world_size():  # the nodes may not share the cache's disk
        keys_of_mine = [key for how, source in mine for key in entry_keys(how, source)]
        exchange_entries(cache, [*keys_of_mine, *(text_key(encoding, caption) for caption in captions[share])])
    barrier()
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
    if MASK in dict(encoding.extras) and not (args.unmasked_weight or args.sample_only):
        masks = (read_mask(base, encoding, s, view) for s in footage.train for view in augmentations(encoding, s))
        if not any(mask.any() for mask in masks):
            raise UserError(NOTHING_COUNTS)
    if footage.regularisation:
        regularisation = replace(feed, encoding=unmasked, sources=_repeated(footage.regularisation))
        feed = replace(feed, regularisation=regularisation, class_share=args.class_share)
    frames = [(count, round(share * run_length(args, feed))) for count, share in frame_stages(args)]
    return replace(feed, frames=frames)


def run_length(args: Namespace, feed: Feed) -> int:
    """Count the optimizer steps of the whole run."""
    return args.max_train_steps or args.num_train_epochs * epoch_length(feed)


def _repeated(sources: list[Source]) -> list[Source]:
    return [source for source in sources for _ in range(source.clip.repeats)]


def sample_sources(args: Namespace, footage: Footage, script: Script | None) -> list[Source]:
    """Choose the clip whose extras each validation prompt uses: the one with that caption, or else the next in turn."""
    if not (script and script.has_own_sampling):
        return []
    if footage.rows:
        return [footage.rows[index % len(footage.rows)] for index, _ in enumerate(validation_prompts(args))]
    sources = footage.eval if args.eval_data_root else footage.train
    by_caption = {source.clip.caption: source for source in [*reversed(footage.train), *reversed(sources)]}
    prompts = validation_prompts(args)
    return [by_caption.get(prompt, sources[index % len(sources)]) for index, prompt in enumerate(prompts)]
