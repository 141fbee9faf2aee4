"""Draw a step's micro-batches from the cache, as a function of the seed, the step and a sample's place in the batch.

Nothing depends on the rank, so batch size, accumulation and processes can be traded without changing the inputs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor

from ..files.video import crop_box
from ..model.cogvideox import KEPT_FRAMES, LAST_IMAGE, MASK, Base, Batch, Sample, join_batches, latent_shape
from ..model.subsets import draw_frames
from ..signals import ReaderThread, result_unless_stopped
from ..toolbox import samplers
from .cache import read_entry
from .encoding import NOISED_IMAGES, Augmentation, Encoding, augmentations, read_text_embedding
from .extra_encoding import read_extras, read_mask
from .frames import bucket_numbers, clips_at, steps_per_epoch
from .rows import Row, Rows
from .sources import Source


@dataclass(frozen=True)
class Feed:
    """The encoded clips, and the rules for drawing from them."""

    base: Base
    encoding: Encoding  # how the clips were encoded
    sources: Sequence[Source]
    seed: int = 0
    batch_size: int = 1
    global_batch: int = 1
    caption_dropout: float = 0.0
    image_dropout: float = 0.0
    sampler: str = "uniform"
    sampler_options: Mapping[str, float] | None = None
    stratified: bool = True
    unmasked_weight: float = 0.0
    last_frame: float = 1.0  # the share of samples that keep theirs, with --last_frame
    regularisation: "Feed | None" = None  # regularisation clips, which take `class_share` of the steps
    class_share: float = 0.0
    frames: Sequence[tuple[int, int]] = ()  # a count of latent frames, and the step before which it holds
    embed: Callable[[str], Tensor] | None = None  # T5, for a dataset's captions, which are not encoded beforehand

    @cached_property
    def buckets(self) -> Tensor:
        if isinstance(self.sources, Rows):
            return torch.zeros(len(self.sources), dtype=torch.int32)
        return bucket_numbers([source.shape for source in self.sources])


def sources_at(feed: Feed, step: int) -> list[Source]:
    """List the clips of a step's global batch."""
    feed, turn = _dataset_at(feed, step)
    return [feed.sources[i] for i in clips_at(feed.buckets, feed.global_batch, feed.seed, turn)]


def epoch_length(feed: Feed) -> int:
    """Count the steps in which every training clip comes up, with the regularisation steps between them."""
    return math.ceil(steps_per_epoch(feed.buckets, feed.global_batch) / (1 - _class_share(feed)))


def batches_at(feed: Feed, step: int, data_rank: int = 0, data_ranks: int = 1) -> Iterator[Batch]:
    """Yield this rank's micro-batches of a step, counted from 0."""
    sources = sources_at(feed, step)
    subset, feed = _subset_at(feed, step, sources), _dataset_at(feed, step)[0]
    u = samplers.draw_uniforms(
        feed.global_batch, samplers.keyed_generator(feed.seed, "timesteps", step), feed.stratified
    )
    short_side = min(sources[0].shape[1:])
    timesteps = samplers.timesteps_from_uniforms(
        u, feed.base.alphas_cumprod, feed.sampler, feed.sampler_options, short_side
    )
    share = feed.global_batch // data_ranks
    for first in range(data_rank * share, (data_rank + 1) * share, feed.batch_size):
        places = range(first, first + feed.batch_size)
        drawn = [_draw(feed, sources[i], timesteps[i], (feed.seed, step, i), augment=True) for i in places]
        batch = join_batches(drawn)
        yield batch.replace(step=step, extras={**batch.extras, **subset})


@contextmanager
def drawing_ahead(stop: int, data_rank: int, data_ranks: int) -> Iterator[Callable[[Feed, int], list[Batch]]]:
    """Yield a function that gives a step's micro-batches. A thread then draws those of the next step before `stop`."""
    coming: dict[int, tuple[Feed, Future[list[Batch]]]] = {}

    def start(feed: Feed, step: int) -> Future[list[Batch]]:
        return reader.submit(lambda: list(batches_at(feed, step, data_rank, data_ranks)))

    def draw(feed: Feed, step: int) -> list[Batch]:
        drawn_from, batches = coming.pop(step, (None, None))
        if not batches or drawn_from is not feed:
            batches = start(feed, step)
        coming.clear()
        if step + 1 < stop:
            coming[step + 1] = feed, start(feed, step + 1)
        return [with_texts(feed, batch) for batch in result_unless_stopped(batches)]

    reader = ReaderThread()
    yield draw


def fixed_batch(feed: Feed, source: Source, quantile: float) -> Batch:
    """Make an eval batch of one that every run draws alike: no augmentation, and noise keyed by the clip's content."""
    plain = replace(
        feed, encoding=without_augmentation(feed.encoding), caption_dropout=0.0, image_dropout=0.0, last_frame=1.0
    )
    timestep = samplers.timesteps_from_uniforms(torch.tensor(quantile), feed.base.alphas_cumprod)
    return with_texts(feed, _draw(plain, source, timestep, ("fixed", source.digest, quantile), augment=False))


def with_texts(feed: Feed, batch: Batch) -> Batch:
    """Give a batch of a dataset's rows its texts. T5 may have to run, so this waits until no step holds the GPU."""
    if not (embed := feed.embed):
        return batch
    texts = [s.columns["text"][None] if "text" in s.columns else embed(s.caption) for s in batch.samples]
    rewrites = {name: extra.rewrite for name, extra in feed.encoding.extras if extra.rewrite}
    extras = {name: torch.cat([embed(how(s.caption)) for s in batch.samples]) for name, how in rewrites.items()}
    return batch.replace(text=torch.cat(texts), extras={**batch.extras, **extras})


def without_augmentation(encoding: Encoding) -> Encoding:
    return replace(encoding, random_crop=False, flip=0.0)


def _dataset_at(feed: Feed, step: int) -> tuple[Feed, int]:
    """Choose the training or the regularisation clips for a step, and count the earlier steps that used them.

    A step holds one shape, so the two kinds take whole steps, spread evenly.
    """
    before, after = (math.floor(count * _class_share(feed)) for count in (step, step + 1))
    return (feed.regularisation, before) if feed.regularisation and after > before else (feed, step - before)


def _subset_at(feed: Feed, step: int, sources: Sequence[Source]) -> dict[str, Tensor]:
    """Draw the extra that lists a step's latent frames. All its samples keep the same ones, as they share positions."""
    if not feed.frames:
        return {}
    shape, encoding = sources[0].shape, _dataset_at(feed, step)[0].encoding
    count = next((count for count, end in feed.frames if step < end), shape.frames)
    counted = []
    if count < shape.frames and MASK in dict(encoding.extras):
        for place, source in enumerate(sources):
            flip, crop = torch.rand(5, generator=samplers.keyed_generator(feed.seed, step, place), dtype=torch.float64)[
                :2
            ]
            mask = read_mask(feed.base, encoding, source, _view(encoding, source, float(flip), float(crop)))
            counted.append(mask[0].flatten(1).any(dim=1))
    generator = samplers.keyed_generator(feed.seed, KEPT_FRAMES, step)
    kept = draw_frames(feed.base, shape, count, generator, feed.last_frame > 0, counted)
    return {KEPT_FRAMES: kept.expand(feed.batch_size, -1)}


def _view(encoding: Encoding, source: Source, flip: float, crop: float) -> Augmentation:
    """Choose one of a clip's cached crops and flips, by two uniform draws."""
    choices = [view for view in augmentations(encoding, source) if view.flip == (flip < encoding.flip)]
    return choices[int(crop * len(choices))]


def _class_share(feed: Feed) -> Fraction:
    return Fraction(str(feed.class_share)) if feed.regularisation else Fraction(0)


def _draw(feed: Feed, source: Source, timestep: Tensor, key: tuple[object, ...], augment: bool) -> Batch:
    """Draw one sample: its crop and flip, its latents from the posterior, its noise, its caption and its extras."""
    generator, encoding = samplers.keyed_generator(*key), feed.encoding
    # All are drawn whether or not they are used, so that turning one feature on changes nothing else.
    flip, crop, no_caption, no_image, copy = torch.rand(5, generator=generator, dtype=torch.float64).tolist()
    noise = torch.randn(1, *latent_shape(feed.base, source.shape), generator=generator)
    has_image = no_image >= feed.image_dropout
    if source.read_row:
        batch = _row_as_batch(feed, source, source.read_row(), no_caption < feed.caption_dropout, has_image, key)
        return batch.replace(noise=noise, timesteps=timestep.view(1))

    def draw_latents(mean: Tensor, std: Tensor) -> Tensor:
        return (mean.float() + std.float() * torch.randn(mean.shape, generator=generator))[None]

    view = _view(encoding, source, flip, crop)
    latents, image = draw_latents(**read_entry(encoding.cache, view.video_key)), None
    image_copy = 1 + int(copy * NOISED_IMAGES) if augment else 0
    if view.image_key:
        copies = read_entry(encoding.cache, view.image_key)
        image = draw_latents(copies["mean"][image_copy], copies["std"][image_copy]) * has_image
    extras = read_extras(feed.base, encoding, source, view, key, image_copy)
    if MASK in extras:
        extras[MASK] = extras[MASK] + feed.unmasked_weight * (1 - extras[MASK])
    if LAST_IMAGE in extras:
        extras[LAST_IMAGE] *= has_image and source.shape.frames > 1 and _uniform(*key, LAST_IMAGE) < feed.last_frame
    caption = source.clip.caption
    if source.clip.variants and augment:
        caption = source.clip.variants[int(_uniform(*key, "caption") * len(source.clip.variants))]
    if no_caption < feed.caption_dropout:
        caption = ""
    extras |= {name: read_text_embedding(encoding, x.rewrite(caption)) for name, x in encoding.extras if x.rewrite}
    top, left, height, width = crop_box(source.size, *source.shape[1:], view.position)
    row_left, row_top = source.clip.crop[2:] if source.clip.crop else (0, 0)
    origin = Sample(
        clip=source.clip.name,
        path=source.clip.path,
        caption=caption,
        columns=source.clip.columns,
        frames=source.frames,
        crop=(row_top + top, row_left + left, height, width),
        flip=view.flip,
        generator=samplers.keyed_generator(*key, "script"),
    )
    return Batch(
        latents=latents,
        text=read_text_embedding(encoding, origin.caption),
        image=image,
        noise=noise,
        timesteps=timestep.view(1),
        samples=[origin],
        extras=extras,
    )


def _row_as_batch(
    feed: Feed, source: Source, row: Row, drops_caption: bool, has_image: bool, key: tuple[object, ...]
) -> Batch:
    """Make a batch of one from a dataset's row, without its noise, its timestep and its text."""
    if source.clip.caption or drops_caption:  # a sample's prompt, or the empty one
        row = {name: value for name, value in row.items() if name != "text"} | {"caption": source.clip.caption}
    tensors = {name: value[None] for name, value in row.items() if isinstance(value, Tensor) and name != "text"}
    zeros = torch.zeros(1, source.shape.latent_frames, *latent_shape(feed.base, source.shape)[1:])
    image = tensors.pop("image") * has_image if feed.base.takes_image else None
    own, later = samplers.keyed_generator(*key, "script"), torch.empty(1, 0)
    origin = Sample(source.clip.name, source.clip.path, row["caption"], row, (), (0, 0, *source.size), False, own)
    return Batch(tensors.pop("latents", zeros), later, image, later, later, [origin], tensors)


def _uniform(*key: object) -> float:
    return torch.rand((), generator=samplers.keyed_generator(*key), dtype=torch.float64).item()
