"""Encode clips with the VAE and captions with T5, into the cache. A model is loaded only if something is missing."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.seeking import read_moments
from ..formats.video import cover_size, crop, read_picture
from ..formats.weights import weight_files
from ..model.cogvideox import Base
from ..model.loading import load_tokenizer, load_vae
from ..model.text_encoder import load_text_encoder
from ..samplers import keyed_generator
from ..system.console import progress
from ..system.errors import UserError, user_input
from .cache import check_unchanged, files_digest, has_entry, make_key, write_entry
from .extras import Extra
from .sources import Source

RANDOM_CROPS = 4  # cached per clip, as are the next
NOISED_IMAGES = 4


@dataclass(frozen=True)
class Recipe:
    """All that decides an encoding, beside the clip or caption itself."""

    cache: Path
    vae: str  # digests of the weights and configs
    text_encoder: str
    dtype: torch.dtype
    tiling: bool  # it changes the latents
    takes_image: bool
    random_crop: bool = False
    flip: float = 0.0
    extras: tuple[tuple[str, Extra], ...] = ()  # what the script asks for, by name


class View(NamedTuple):
    """One way of seeing a clip. Each is encoded, because a latent cannot be cropped or flipped after the fact."""

    position: float
    flip: bool
    video_key: str
    image_key: str | None


def encoder_digests(base: Base, cache: Path) -> tuple[str, str]:
    vae, text = (weight_files(base.folder / part, base.variant) for part in ("vae", "text_encoder"))
    text += [base.folder / "text_encoder/config.json", *sorted((base.folder / "tokenizer").glob("[!.]*.*"))]
    vae += [base.folder / "vae/config.json"]
    return files_digest(cache, vae), make_key(files_digest(cache, text), _text_length(base))


def text_key(recipe: Recipe, caption: str) -> str:
    return make_key("text", recipe.text_encoder, recipe.dtype, caption)


def views(recipe: Recipe, source: Source) -> list[View]:
    _, height, width = source.shape
    positions = [0.5]
    if recipe.random_crop and cover_size(source.size, height, width) != (height, width):
        offset = int(source.digest[:8], 16) / 16**8  # from the content, so that runs with other seeds share them
        positions = [(i + offset) / RANDOM_CROPS for i in range(RANDOM_CROPS)]
    flips = [bool(recipe.flip)] if recipe.flip in (0, 1) else [False, True]
    found = []
    for position in positions:
        for flip in flips:
            how: tuple[object, ...] = (recipe.vae, recipe.dtype, recipe.tiling, height, width, position, flip)
            if source.region or source.stamps:
                how += (source.region, bool(source.stamps))
            picture = source.image_digest or (source.digest, source.frames[0])
            image_key = make_key("image", picture, how) if recipe.takes_image else None
            found.append(View(position, flip, make_key("video", source.digest, source.frames, how), image_key))
    return found


def missing_views(recipe: Recipe, source: Source) -> list[View]:
    def is_cached(view: View) -> bool:
        return all(has_entry(recipe.cache, key) for key in (view.video_key, view.image_key) if key)

    return [view for view in views(recipe, source) if not is_cached(view)]


def source_frames(source: Source) -> Tensor:
    """The clip's chosen frames, scaled to cover its shape but not yet cropped."""
    size = cover_size(source.size, *source.shape[1:])
    with user_input(f"{source.label} "):
        return read_moments(source.clip.path, source.frames, source.stamps, size, source.region)


def tokenize(tokenizer: Any, base: Base, caption: str) -> Tensor:
    options = {"padding": "max_length", "max_length": _text_length(base), "truncation": True}
    return tokenizer(caption, return_tensors="pt", **options).input_ids


def is_too_long(tokenizer: Any, base: Base, caption: str) -> bool:
    return len(tokenizer(caption, verbose=False).input_ids) > _text_length(base)


@torch.no_grad()
def encode_captions(base: Base, recipe: Recipe, captions: Sequence[str], device: torch.device, streamed: bool) -> None:
    tokenizer, encoder = load_tokenizer(base), load_text_encoder(base, device, recipe.dtype, streamed)
    with progress("encoding captions", len(captions)) as bar:
        for caption in captions:  # one at a time, so that the numbers do not depend on the neighbours
            text = encoder(tokenize(tokenizer, base, caption).to(device))[0][0]  # no mask, as in the pipeline
            store_finite(recipe, text_key(recipe, caption), {"text": text}, f"the caption {caption[:60]!r}")
            bar.update()


@torch.no_grad()
def encode_clips(
    base: Base, recipe: Recipe, jobs: Sequence[tuple[Source, list[View]]], device: torch.device, workers: int
) -> None:
    """Store each view's posterior, not a sample of it, so that every step can draw a fresh one."""
    vae = load_vae(base, device, recipe.dtype, recipe.tiling)
    with progress("encoding clips", len(jobs)) as bar:
        for (source, wanted), frames in zip(jobs, _ahead(source_frames, (job[0] for job in jobs), workers)):
            check_unchanged(recipe.cache, source.clip.path, source.digest)
            for view in wanted:
                window = (*source.shape[1:], view.position, view.flip)
                pixels = crop(frames, *window)
                if not has_entry(recipe.cache, view.video_key):
                    store_finite(recipe, view.video_key, posterior(vae, pixels / 127.5 - 1), source.clip.name)
                if view.image_key and not has_entry(recipe.cache, view.image_key):
                    # Encoded alone, as the pipeline does it: the clip's first latent is another tensor.
                    image = read_picture(source.clip.image, *window) if source.clip.image else pixels[:1]
                    if source.clip.image and source.image_digest:
                        check_unchanged(recipe.cache, source.clip.image, source.image_digest)
                    store_finite(recipe, view.image_key, image_posteriors(vae, image, view.image_key), source.clip.name)
            bar.update()


def posterior(vae: Any, pixels: Tensor) -> dict[str, Tensor]:
    """The mean and spread of the latents of `pixels`, which are (frames, 3, height, width) in [-1, 1]."""
    found = vae.encode(pixels.transpose(0, 1)[None].to(vae.device, vae.dtype)).latent_dist
    return {"mean": found.mean[0].transpose(0, 1), "std": found.std[0].transpose(0, 1)}


def image_posteriors(vae: Any, image: Tensor, key: str) -> dict[str, Tensor]:
    """Those of a uint8 picture that conditions an I2V model, and of its noised copies, stacked."""
    found = [posterior(vae, copy) for copy in _noised_copies(image / 127.5 - 1, key)]
    return {name: torch.stack([one[name] for one in found]) for name in found[0]}


def _noised_copies(image: Tensor, key: str) -> Iterator[Tensor]:
    """The image itself, then copies with the pixel noise that CogVideoX's I2V models were trained with."""
    yield image
    generator = keyed_generator(key)
    for sigma in torch.empty(NOISED_IMAGES).log_normal_(-3.0, 0.5, generator=generator):
        yield image + sigma * torch.randn(image.shape, generator=generator)


def store_finite(recipe: Recipe, key: str, tensors: dict[str, Tensor], what: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        mend = (
            "try --mixed_precision bf16 or no"
            if recipe.dtype == torch.float16
            else "the encoder's weights may be damaged"
        )
        raise UserError(f"encoding {what} in {recipe.dtype} gave non-finite values: {mend}")
    write_entry(recipe.cache, key, tensors)


def _ahead(work: Callable[[Source], Tensor], items: Iterable[Source], workers: int) -> Iterator[Tensor]:
    """`map`, with up to `workers` results being made in threads while the caller uses the last one."""
    pending: deque[Future[Tensor]] = deque()
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _text_length(base: Base) -> int:
    return base.transformer["max_text_seq_length"]
