"""Encode clips and captions into the cache. A model is loaded only if something is missing there."""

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
from ..library_types import VAE, TextEncoder, Tokenizer
from ..model.cogvideox import Base
from ..model.loading import load_text_encoder, load_tokenizer, load_vae
from ..toolbox import checkpointing, samplers
from .cache import check_unchanged, has_entry, make_key, read_entry, write_entry
from .extras import Extra
from .hashing import files_digest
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
    flip: float = 0.0  # the probability of mirroring a clip
    extras: tuple[tuple[str, Extra], ...] = ()  # what the script asks for, by name


class Augmentation(NamedTuple):
    """One crop and flip of a clip. Each is encoded, because a latent cannot be cropped or flipped afterwards."""

    position: float
    flip: bool
    video_key: str
    image_key: str | None


Job = tuple[Source, list[Augmentation]]  # a clip, and those of its crops and flips that are to be encoded


def encoder_files(base: Base) -> tuple[list[Path], list[Path]]:
    """List the VAE's files and T5's files."""
    vae_files = checkpointing.weight_files(base.folder / "vae", base.variant)
    vae_files.append(base.folder / "vae/config.json")

    text_files = checkpointing.weight_files(base.folder / "text_encoder", base.variant)
    text_files.append(base.folder / "text_encoder/config.json")
    text_files += sorted((base.folder / "tokenizer").glob("[!.]*.*"))
    return vae_files, text_files


def encoder_digests(base: Base, cache: Path) -> tuple[str, str]:
    """Return the digests of the VAE's files and of T5's files, for the cache keys."""
    vae_files, text_files = encoder_files(base)
    vae_digest = files_digest(cache, vae_files)
    text_digest = make_key(files_digest(cache, text_files), base.text_tokens)
    return vae_digest, text_digest


def text_key(encoding: Encoding, caption: str) -> str:
    return make_key("text", encoding.text_encoder, encoding.dtype, caption)


def augmentations(encoding: Encoding, source: Source) -> list[Augmentation]:
    """List the crops and flips of a clip that training may draw, each with its cache keys."""
    _, height, width = source.shape
    positions = [0.5]
    if encoding.random_crop and cover_size(source.size, height, width) != (height, width):
        # The offset comes from the content, so that runs with other seeds share the crops.
        offset = int(source.digest[:8], 16) / 16**8
        positions = [(i + offset) / RANDOM_CROPS for i in range(RANDOM_CROPS)]
    flips = [False, True]
    if encoding.flip in (0, 1):  # a clip that is never mirrored, or always, needs one encoding
        flips = [bool(encoding.flip)]

    vae = (encoding.vae, encoding.dtype, encoding.tiling)
    picture = source.image_digest or (source.digest, source.frames[0])
    views = []
    for position in positions:
        for flip in flips:
            settings: tuple[object, ...] = (*vae, height, width, position, flip)
            if source.region or source.stamps:
                settings += (source.region, bool(source.stamps))
            video_key = make_key("video", source.digest, source.frames, settings)
            image_key = make_key("image", picture, settings) if encoding.takes_image else None
            views.append(Augmentation(position, flip, video_key, image_key))
    return views


def missing_augmentations(encoding: Encoding, source: Source) -> list[Augmentation]:
    """List the crops and flips of a clip that the cache lacks."""

    def is_cached(view: Augmentation) -> bool:
        if not has_entry(encoding.cache, view.video_key):
            return False
        return not view.image_key or has_entry(encoding.cache, view.image_key)

    return [view for view in augmentations(encoding, source) if not is_cached(view)]


def caption_encoder(base: Base, encoding: Encoding, device: torch.device, streamed: bool) -> Callable[[str], Tensor]:
    """Make a function that gives T5's output for a caption, through the cache.

    T5 loads when it is first needed. It gets one caption at a time, so that no numbers depend on other captions.
    """

    @cache
    def load_t5() -> tuple[Tokenizer, TextEncoder]:
        return load_tokenizer(base), load_text_encoder(base, device, encoding.dtype, streamed)

    @torch.no_grad()
    def embed(caption: str) -> Tensor:
        key = text_key(encoding, caption)
        if not has_entry(encoding.cache, key):
            tokenizer, encoder = load_t5()
            token_ids = tokenize(tokenizer, base, caption).to(device)
            hidden_states = encoder(token_ids)[0]  # no attention mask, as in the pipeline
            store_finite(encoding, key, {"text": hidden_states[0]}, f"the caption {caption[:60]!r}")
        return read_text_embedding(encoding, caption)

    return embed


def read_text_embedding(encoding: Encoding, caption: str) -> Tensor:
    """Read a caption's cached T5 output, in fp32 and with a batch axis."""
    entry = read_entry(encoding.cache, text_key(encoding, caption))
    return entry["text"][None].float()


def tokenize(tokenizer: Tokenizer, base: Base, caption: str) -> Tensor:
    """Turn a caption into token ids, padded and cut as the pipeline does it."""
    tokens = tokenizer(caption, return_tensors="pt", padding="max_length", max_length=base.text_tokens, truncation=True)
    return tokens.input_ids


def is_too_long(tokenizer: Tokenizer, base: Base, caption: str) -> bool:
    return len(tokenizer(caption, verbose=False).input_ids) > base.text_tokens


@torch.no_grad()
def encode_clips(base: Base, encoding: Encoding, jobs: Sequence[Job], device: torch.device, workers: int) -> None:
    """Encode clips with the VAE.

    The cache gets the posterior's mean and deviation, and not a sample, so that every step can draw a fresh latent.
    """
    vae = load_vae(base, device, encoding.dtype, encoding.tiling)
    decoded = map_in_threads(source_frames, (source for source, _ in jobs), workers)
    for (source, views), frames in zip(each("encoding clips", jobs), decoded):
        check_unchanged(encoding.cache, source.clip.path, source.digest)
        frames = frames.to(device)  # where cropping and converting them takes no time
        _, height, width = source.shape
        for view in views:
            pixels = crop(frames, height, width, view.position, view.flip)
            if not has_entry(encoding.cache, view.video_key):
                store_finite(encoding, view.video_key, posterior(vae, pixels), source.clip.name)
            if view.image_key and not has_entry(encoding.cache, view.image_key):
                # Encoded alone, as the pipeline does it: the clip's first latent has other values.
                image = _input_image(encoding, source, view, pixels)
                posteriors = image_posteriors(vae, image, view.image_key)
                store_finite(encoding, view.image_key, posteriors, source.clip.name)


def _input_image(encoding: Encoding, source: Source, view: Augmentation, pixels: Tensor) -> Tensor:
    """Return an I2V model's input: the picture that is listed with the clip, or else the first frame."""
    if not source.clip.image:
        return pixels[:1].cpu()
    _, height, width = source.shape
    image = read_picture(source.clip.image, height, width, view.position, view.flip)
    if source.image_digest:
        check_unchanged(encoding.cache, source.clip.image, source.image_digest)
    return image


def source_frames(source: Source) -> Tensor:
    """Read the clip's chosen frames, scaled to cover its shape but not yet cropped."""
    size = cover_size(source.size, *source.shape[1:])
    with user_input(f"{source.label} "):
        return read_frames(source.clip.path, source.frames, size, region=source.region, stamps=source.stamps)


def posterior(vae: VAE, pixels: Tensor) -> dict[str, Tensor]:
    """Encode (frames, 3, height, width), in uint8 or from -1 to 1, to the mean and deviation of their latents."""
    pixels = pixels.to(vae.device)
    if pixels.dtype == torch.uint8:
        pixels = pixels / 127.5 - 1
    pixels = pixels.to(vae.dtype)
    video = pixels.transpose(0, 1)[None]  # the VAE has channels before frames
    distribution = vae.encode(video).latent_dist
    return {"mean": distribution.mean[0].transpose(0, 1), "std": distribution.std[0].transpose(0, 1)}


def image_posteriors(vae: VAE, image: Tensor, key: str) -> dict[str, Tensor]:
    """Encode an I2V model's uint8 input picture and its noised copies, stacked."""
    posteriors = [posterior(vae, copy) for copy in _noised_copies(image / 127.5 - 1, key)]
    return {
        "mean": torch.stack([copy["mean"] for copy in posteriors]),
        "std": torch.stack([copy["std"] for copy in posteriors]),
    }


def _noised_copies(image: Tensor, key: str) -> Iterator[Tensor]:
    """Yield the image itself, then copies with the pixel noise that CogVideoX's I2V models were trained with."""
    yield image
    generator = samplers.keyed_generator(key)
    for sigma in torch.empty(NOISED_IMAGES).log_normal_(-3.0, 0.5, generator=generator):
        yield image + sigma * torch.randn(image.shape, generator=generator)


def store_finite(encoding: Encoding, key: str, tensors: dict[str, Tensor], what: str) -> None:
    """Write a cache entry, or raise if it holds a NaN or an infinity. `what` names it in the error."""
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        if encoding.dtype == torch.float16:
            advice = "try --mixed_precision bf16 or no"
        else:
            advice = "the encoder's weights may be damaged"
        raise UserError(f"encoding {what} in {encoding.dtype} gave non-finite values: {advice}")
    write_entry(encoding.cache, key, tensors)
