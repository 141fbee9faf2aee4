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
from typing import NamedTuple

import torch
from torch import Tensor

from ..files.video import crop_box
from ..model.cogvideox import KEPT_FRAMES, LAST_IMAGE, MASK, Base, Batch, Sample, Shape, join_batches, latent_shape
from ..model.subsets import draw_frames
from ..signals import ReaderThread, result_unless_stopped
from ..toolbox import samplers
from .cache import read_entry
from .clips import Clip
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
        """The number of each clip's bucket."""
        if isinstance(self.sources, Rows):
            return torch.zeros(len(self.sources), dtype=torch.int32)
        return bucket_numbers([source.shape for source in self.sources])


class _Choices(NamedTuple):
    """A sample's uniform draws from [0, 1).

    All are drawn whether or not they are used, so that turning one feature on changes nothing else.
    """

    flip: float
    crop: float
    caption_dropout: float
    image_dropout: float
    image_copy: float


def sources_at(feed: Feed, step: int) -> list[Source]:
    """List the clips of a step's global batch."""
    feed, steps_before = _feed_at(feed, step)
    indices = clips_at(feed.buckets, feed.global_batch, feed.seed, steps_before)
    return [feed.sources[index] for index in indices]


def epoch_length(feed: Feed) -> int:
    """Count the steps in which every training clip comes up, with the regularisation steps between them."""
    training_steps = steps_per_epoch(feed.buckets, feed.global_batch)
    return math.ceil(training_steps / (1 - _class_share(feed)))


def batches_at(feed: Feed, step: int, data_rank: int = 0, data_ranks: int = 1) -> Iterator[Batch]:
    """Yield this rank's micro-batches of a step, counted from 0."""
    sources = sources_at(feed, step)
    kept_frames = _kept_frames_extra(feed, step, sources)
    feed, _ = _feed_at(feed, step)
    timesteps = _timesteps_at(feed, step, sources[0].shape)

    per_rank = feed.global_batch // data_ranks
    for first in range(data_rank * per_rank, (data_rank + 1) * per_rank, feed.batch_size):
        samples = []
        for place in range(first, first + feed.batch_size):
            key = (feed.seed, step, place)
            samples.append(_draw_sample(feed, sources[place], timesteps[place], key, augment=True))
        batch = join_batches(samples)
        yield batch.replace(step=step, extras={**batch.extras, **kept_frames})


def _timesteps_at(feed: Feed, step: int, shape: Shape) -> Tensor:
    """Draw a timestep for each place in the global batch."""
    generator = samplers.keyed_generator(feed.seed, "timesteps", step)
    uniforms = samplers.draw_uniforms(feed.global_batch, generator, feed.stratified)
    short_side = min(shape.height, shape.width)
    return samplers.timesteps_from_uniforms(
        uniforms, feed.base.alphas_cumprod, feed.sampler, feed.sampler_options, short_side
    )


@contextmanager
def drawing_ahead(stop: int, data_rank: int, data_ranks: int) -> Iterator[Callable[[Feed, int], list[Batch]]]:
    """Yield a function that gives a step's micro-batches.

    Each call also starts a thread on the batches of the next step, if that step comes before `stop`.
    """
    reader = ReaderThread()
    prefetched: dict[int, tuple[Feed, Future[list[Batch]]]] = {}  # by step; at most one

    def start(feed: Feed, step: int) -> Future[list[Batch]]:
        return reader.submit(lambda: list(batches_at(feed, step, data_rank, data_ranks)))

    def draw(feed: Feed, step: int) -> list[Batch]:
        prefetched_feed, future = prefetched.pop(step, (None, None))
        if future is None or prefetched_feed is not feed:
            future = start(feed, step)
        prefetched.clear()
        if step + 1 < stop:
            prefetched[step + 1] = (feed, start(feed, step + 1))
        return [with_texts(feed, batch) for batch in result_unless_stopped(future)]

    yield draw


def fixed_batch(feed: Feed, source: Source, quantile: float) -> Batch:
    """Make an eval batch of one that every run draws alike: no augmentation, and noise keyed by the clip's content."""
    encoding = without_augmentation(feed.encoding)
    plain_feed = replace(feed, encoding=encoding, caption_dropout=0.0, image_dropout=0.0, last_frame=1.0)
    timestep = samplers.timesteps_from_uniforms(torch.tensor(quantile), feed.base.alphas_cumprod)
    key = ("fixed", source.digest, quantile)
    return with_texts(feed, _draw_sample(plain_feed, source, timestep, key, augment=False))


def with_texts(feed: Feed, batch: Batch) -> Batch:
    """Add T5's outputs to a batch of a dataset's rows.

    T5 may have to run, so this is not done ahead in the thread, while a step holds the GPU.
    """
    if not feed.embed:
        return batch
    texts = []
    for sample in batch.samples:
        if "text" in sample.columns:
            texts.append(sample.columns["text"][None])
        else:
            texts.append(feed.embed(sample.caption))
    extras = dict(batch.extras)
    for name, extra in feed.encoding.extras:
        if extra.rewrite:
            extras[name] = torch.cat([feed.embed(extra.rewrite(sample.caption)) for sample in batch.samples])
    return batch.replace(text=torch.cat(texts), extras=extras)


def without_augmentation(encoding: Encoding) -> Encoding:
    return replace(encoding, random_crop=False, flip=0.0)


def _feed_at(feed: Feed, step: int) -> tuple[Feed, int]:
    """Choose the training or the regularisation clips for a step, and count the earlier steps that used them.

    A step holds one shape, so the two kinds take whole steps, spread evenly.
    """
    share = _class_share(feed)
    class_steps_before = math.floor(step * share)
    class_steps_after = math.floor((step + 1) * share)
    if feed.regularisation and class_steps_after > class_steps_before:
        return feed.regularisation, class_steps_before
    return feed, step - class_steps_before


def _class_share(feed: Feed) -> Fraction:
    """Return the regularisation clips' share of the steps, as an exact fraction that no rounding can shift."""
    return Fraction(str(feed.class_share)) if feed.regularisation else Fraction(0)


def _kept_frames_extra(feed: Feed, step: int, sources: Sequence[Source]) -> dict[str, Tensor]:
    """Draw the extra that lists a step's latent frames. All samples keep the same frames, as they share positions."""
    if not feed.frames:
        return {}
    shape = sources[0].shape
    count = shape.frames
    for scheduled_count, end_step in feed.frames:
        if step < end_step:
            count = scheduled_count
            break

    # For each sample, the frames in which its mask lets anything count.
    frames_that_count = []
    step_feed, _ = _feed_at(feed, step)
    encoding = step_feed.encoding
    if count < shape.frames and MASK in dict(encoding.extras):
        for place, source in enumerate(sources):
            choices = _draw_choices(samplers.keyed_generator(feed.seed, step, place))  # as `_draw_sample` will
            mask = read_mask(feed.base, encoding, source, _choose_view(encoding, source, choices))
            frames_that_count.append(mask[0].flatten(1).any(dim=1))

    generator = samplers.keyed_generator(feed.seed, KEPT_FRAMES, step)
    kept = draw_frames(feed.base, shape, count, generator, feed.last_frame > 0, frames_that_count)
    return {KEPT_FRAMES: kept.expand(feed.batch_size, -1)}


def _draw_sample(feed: Feed, source: Source, timestep: Tensor, key: tuple[object, ...], augment: bool) -> Batch:
    """Draw one sample: its crop and flip, its latents from the posterior, its noise, its caption and its extras."""
    encoding = feed.encoding
    generator = samplers.keyed_generator(*key)
    choices = _draw_choices(generator)
    noise = torch.randn(1, *latent_shape(feed.base, source.shape), generator=generator)
    has_image = choices.image_dropout >= feed.image_dropout
    drops_caption = choices.caption_dropout < feed.caption_dropout
    if source.read_row:
        batch = _row_as_batch(feed, source, source.read_row(), drops_caption, has_image, key)
        return batch.replace(noise=noise, timesteps=timestep.view(1))

    view = _choose_view(encoding, source, choices)
    posterior = read_entry(encoding.cache, view.video_key)
    latents = _draw_latents(posterior["mean"], posterior["std"], generator)

    image = None
    image_copy = 1 + int(choices.image_copy * NOISED_IMAGES) if augment else 0  # copy 0 has no noise
    if view.image_key:
        copies = read_entry(encoding.cache, view.image_key)
        image = _draw_latents(copies["mean"][image_copy], copies["std"][image_copy], generator)
        if not has_image:
            image = image * 0

    extras = read_extras(feed.base, encoding, source, view, key, image_copy)
    if MASK in extras:
        extras[MASK] = extras[MASK] + feed.unmasked_weight * (1 - extras[MASK])
    if LAST_IMAGE in extras:
        is_video = source.shape.frames > 1
        keeps_last_image = has_image and is_video and _uniform(*key, LAST_IMAGE) < feed.last_frame
        if not keeps_last_image:
            extras[LAST_IMAGE] *= 0

    caption = "" if drops_caption else _choose_caption(source.clip, key, augment)
    for name, extra in encoding.extras:
        if extra.rewrite:
            extras[name] = read_text_embedding(encoding, extra.rewrite(caption))

    return Batch(
        latents=latents,
        text=read_text_embedding(encoding, caption),
        image=image,
        noise=noise,
        timesteps=timestep.view(1),
        samples=[_describe_sample(source, view, caption, key)],
        extras=extras,
    )


def _draw_choices(generator: torch.Generator) -> _Choices:
    return _Choices(*torch.rand(5, generator=generator, dtype=torch.float64).tolist())


def _draw_latents(mean: Tensor, std: Tensor, generator: torch.Generator) -> Tensor:
    """Draw latents from the VAE's posterior, in fp32 and with a batch axis."""
    latents = mean.float() + std.float() * torch.randn(mean.shape, generator=generator)
    return latents[None]


def _choose_view(encoding: Encoding, source: Source, choices: _Choices) -> Augmentation:
    """Choose one of a clip's cached crops and flips."""
    flip = choices.flip < encoding.flip
    crops = [view for view in augmentations(encoding, source) if view.flip == flip]
    return crops[int(choices.crop * len(crops))]


def _choose_caption(clip: Clip, key: tuple[object, ...], augment: bool) -> str:
    """Choose one of a clip's captions at random, or its first without `augment`."""
    if clip.variants and augment:
        return clip.variants[int(_uniform(*key, "caption") * len(clip.variants))]
    return clip.caption


def _describe_sample(source: Source, view: Augmentation, caption: str, key: tuple[object, ...]) -> Sample:
    """Say where a sample came from, for the script."""
    top, left, height, width = crop_box(source.size, *source.shape[1:], view.position)
    if source.clip.crop:  # the box lies within the row's crop
        _, _, row_left, row_top = source.clip.crop
        top += row_top
        left += row_left
    return Sample(
        clip=source.clip.name,
        path=source.clip.path,
        caption=caption,
        columns=source.clip.columns,
        frames=source.frames,
        crop=(top, left, height, width),
        flip=view.flip,
        generator=samplers.keyed_generator(*key, "script"),
    )


def _row_as_batch(
    feed: Feed, source: Source, row: Row, drops_caption: bool, has_image: bool, key: tuple[object, ...]
) -> Batch:
    """Make a batch of one from a dataset's row, without its noise, its timestep and its text."""
    if source.clip.caption or drops_caption:  # a sample's prompt, or the empty one, replaces the row's text
        row = {name: value for name, value in row.items() if name != "text"}
        row["caption"] = source.clip.caption
    tensors = {name: value[None] for name, value in row.items() if isinstance(value, Tensor) and name != "text"}

    frame_shape = latent_shape(feed.base, source.shape)[1:]
    latents = tensors.pop("latents", torch.zeros(1, source.shape.latent_frames, *frame_shape))
    image = None
    if feed.base.takes_image:
        image = tensors.pop("image") * (1 if has_image else 0)

    sample = Sample(
        clip=source.clip.name,
        path=source.clip.path,
        caption=row["caption"],
        columns=row,
        frames=(),
        crop=(0, 0, *source.size),
        flip=False,
        generator=samplers.keyed_generator(*key, "script"),
    )
    unset = torch.empty(1, 0)
    return Batch(
        latents=latents, text=unset, image=image, noise=unset, timesteps=unset, samples=[sample], extras=tensors
    )


def _uniform(*key: object) -> float:
    """Draw one number from [0, 1), as a function of the key."""
    return torch.rand((), generator=samplers.keyed_generator(*key), dtype=torch.float64).item()
