"""Encode clips, captions and extras into the cache. A model is loaded only if something is missing there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..console import each
from ..distributed import map_in_threads
from ..errors import UserError, user_input
from ..files.video import cover_size, crop, read_frames, read_picture
from ..library_types import VAE, Tokenizer
from ..model.cogvideox import Base
from ..model.loading import load_text_encoder, load_tokenizer, load_vae
from ..toolbox import checkpointing, samplers
from .cache import check_unchanged, files_digest, has_entry, make_key, read_entry, write_entry
from .extras import Extra
from .sources import Source

RANDOM_CROPS = 4  # cached per clip
NOISED_IMAGES = 4  # cached per I2V image


@dataclass(frozen=True)
class Encoding:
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


class Augmentation(NamedTuple):
    """One crop and flip of a clip. Each is encoded, because a latent cannot be cropped or flipped afterwards."""

    position: float
    flip: bool
    video_key: str
    image_key: str | None


def encoder_digests(base: Base, cache: Path) -> tuple[str, str]:
    """Hash the VAE's and T5's files, for the cache keys."""
    vae, text = (checkpointing.weight_files(base.folder / part, base.variant) for part in ("vae", "text_encoder"))
    text += [base.folder / "text_encoder/config.json", *sorted((base.folder / "tokenizer").glob("[!.]*.*"))]
    vae += [base.folder / "vae/config.json"]
    return files_digest(cache, vae), make_key(files_digest(cache, text), base.text_tokens)


def text_key(encoding: Encoding, caption: str) -> str:
    return make_key("text", encoding.text_encoder, encoding.dtype, caption)


def augmentations(encoding: Encoding, source: Source) -> list[Augmentation]:
    """List the crops and flips of a clip that training may draw, each with its cache keys."""
    _, height, width = source.shape
    positions = [0.5]
    if encoding.random_crop and cover_size(source.size, height, width) != (height, width):
        offset = int(source.digest[:8], 16) / 16**8  # from the content, so that runs with other seeds share them
        positions = [(i + offset) / RANDOM_CROPS for i in range(RANDOM_CROPS)]
    flips = [bool(encoding.flip)] if encoding.flip in (0, 1) else [False, True]
    found = []
    for position in positions:
        for flip in flips:
            how: tuple[object, ...] = (encoding.vae, encoding.dtype, encoding.tiling, height, width, position, flip)
            if source.region or source.stamps:
                how += (source.region, bool(source.stamps))
            picture = source.image_digest or (source.digest, source.frames[0])
            image_key = make_key("image", picture, how) if encoding.takes_image else None
            found.append(Augmentation(position, flip, make_key("video", source.digest, source.frames, how), image_key))
    return found


def missing_augmentations(encoding: Encoding, source: Source) -> list[Augmentation]:
    """List those that the cache lacks."""

    def is_cached(view: Augmentation) -> bool:
        return all(has_entry(encoding.cache, key) for key in (view.video_key, view.image_key) if key)

    return [view for view in augmentations(encoding, source) if not is_cached(view)]


def caption_encoder(base: Base, encoding: Encoding, device: torch.device, streamed: bool) -> Callable[[str], Tensor]:
    """Make a function that gives T5's output for a caption, through the cache. T5 loads when it is first needed."""
    load = cache(lambda: (load_tokenizer(base), load_text_encoder(base, device, encoding.dtype, streamed)))

    @torch.no_grad()
    def embed(caption: str) -> Tensor:  # one at a time, so that the numbers do not depend on the neighbours
        if not has_entry(encoding.cache, text_key(encoding, caption)):
            tokenizer, encoder = load()
            text = encoder(tokenize(tokenizer, base, caption).to(device))[0][0]  # no mask, as in the pipeline
            store_finite(encoding, text_key(encoding, caption), {"text": text}, f"the caption {caption[:60]!r}")
        return read_text_embedding(encoding, caption)

    return embed


def read_text_embedding(encoding: Encoding, caption: str) -> Tensor:
    return read_entry(encoding.cache, text_key(encoding, caption))["text"][None].float()


def tokenize(tokenizer: Tokenizer, base: Base, caption: str) -> Tensor:
    """Turn a caption into token ids, padded and cut as the pipeline does it."""
    options = {"padding": "max_length", "max_length": base.text_tokens, "truncation": True}
    return tokenizer(caption, return_tensors="pt", **options).input_ids


def is_too_long(tokenizer: Tokenizer, base: Base, caption: str) -> bool:
    return len(tokenizer(caption, verbose=False).input_ids) > base.text_tokens


@torch.no_grad()
def encode_clips(
    base: Base,
    encoding: Encoding,
    jobs: Sequence[tuple[Source, list[Augmentation]]],
    device: torch.device,
    workers: int,
) -> None:
    """Encode clips with the VAE. It stores the posterior, not a sample of it, so every step can draw a fresh latent."""
    vae = load_vae(base, device, encoding.dtype, encoding.tiling)
    read = map_in_threads(source_frames, (job[0] for job in jobs), workers)
    for (source, wanted), frames in zip(each("encoding clips", jobs), read):
        check_unchanged(encoding.cache, source.clip.path, source.digest)
        frames = frames.to(device)  # where cropping and converting them takes no time
        for view in wanted:
            window = (*source.shape[1:], view.position, view.flip)
            pixels = crop(frames, *window)
            if not has_entry(encoding.cache, view.video_key):
                store_finite(encoding, view.video_key, posterior(vae, pixels), source.clip.name)
            if view.image_key and not has_entry(encoding.cache, view.image_key):
                # Encoded alone, as the pipeline does it: the clip's first latent is another tensor.
                image = read_picture(source.clip.image, *window) if source.clip.image else pixels[:1].cpu()
                if source.clip.image and source.image_digest:
                    check_unchanged(encoding.cache, source.clip.image, source.image_digest)
                store_finite(encoding, view.image_key, image_posteriors(vae, image, view.image_key), source.clip.name)


def source_frames(source: Source) -> Tensor:
    """Read the clip's chosen frames, scaled to cover its shape but not yet cropped."""
    size = cover_size(source.size, *source.shape[1:])
    with user_input(f"{source.label} "):
        return read_frames(source.clip.path, source.frames, size, region=source.region, stamps=source.stamps)


def posterior(vae: VAE, pixels: Tensor) -> dict[str, Tensor]:
    """Encode (frames, 3, height, width), in uint8 or from -1 to 1, to the mean and deviation of their latents."""
    pixels = pixels.to(vae.device)
    pixels = (pixels / 127.5 - 1 if pixels.dtype == torch.uint8 else pixels).to(vae.dtype)
    found = vae.encode(pixels.transpose(0, 1)[None]).latent_dist
    return {"mean": found.mean[0].transpose(0, 1), "std": found.std[0].transpose(0, 1)}


def image_posteriors(vae: VAE, image: Tensor, key: str) -> dict[str, Tensor]:
    """Encode an I2V model's uint8 input picture and its noised copies, stacked."""
    found = [posterior(vae, copy) for copy in _noised_copies(image / 127.5 - 1, key)]
    return {name: torch.stack([one[name] for one in found]) for name in found[0]}


def _noised_copies(image: Tensor, key: str) -> Iterator[Tensor]:
    """The image itself, then copies with the pixel noise that CogVideoX's I2V models were trained with."""
    yield image
    generator = samplers.keyed_generator(key)
    for sigma in torch.empty(NOISED_IMAGES).log_normal_(-3.0, 0.5, generator=generator):
        yield image + sigma * torch.randn(image.shape, generator=generator)


def store_finite(encoding: Encoding, key: str, tensors: dict[str, Tensor], what: str) -> None:
    """Write a cache entry, or raise if it holds a NaN or an infinity."""
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        advice = (
            "try --mixed_precision bf16 or no"
            if encoding.dtype == torch.float16
            else "the encoder's weights may be damaged"
        )
        raise UserError(f"encoding {what} in {encoding.dtype} gave non-finite values: {advice}")
    write_entry(encoding.cache, key, tensors)
