"""Encode clips, captions and extras into the cache. A model is loaded only if something is missing there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import each
from ..distributed import map_in_threads
from ..errors import UserError, user_input
from ..files.video import cover_size, crop, is_still, read_frames, read_picture
from ..files.weights import read_tensor
from ..library_types import VAE, Tokenizer
from ..model.cogvideox import LAST_IMAGE, MASK, Base, latent_shape, pad_frames
from ..model.loading import load_text_encoder, load_tokenizer, load_vae, release_memory
from ..toolbox import checkpointing, samplers
from .cache import (
    check_unchanged,
    files_digest,
    has_entry,
    known_versions,
    make_key,
    new_version,
    read_entry,
    write_entry,
)
from .extras import Extra
from .fingerprints import fingerprint
from .masks import latent_mask, mask_whiteness
from .scan import PairedFile, Source

RANDOM_CROPS = 4  # cached per clip
NOISED_IMAGES = 4  # cached per I2V image
_THROUGH_THE_VAE = ("video", "edited", "image", "last frame")
_Encoder = Callable[..., dict[str, Tensor]]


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


def encode_extras(
    base: Base, encoding: Encoding, sources: Sequence[tuple[Encoding, Source]], device: torch.device
) -> None:
    """Encode the extras that the cache lacks. Only one encoder is in memory at a time."""
    for name, extra in encoding.extras:
        jobs = []
        for how, source in sources:
            if extra.kind == "caption" or name not in dict(how.extras):  # captions are T5's work
                continue
            if _lacks_mask(extra, name, source):
                continue
            wanted = [
                view for view in augmentations(how, source) if not has_entry(how.cache, _key(how, name, source, view))
            ]
            if wanted:
                jobs.append((source, wanted))
        if jobs:
            _encode(encoding, name, jobs, _encoder(base, encoding, extra, device))
            release_memory()


@torch.no_grad()
def _encode(
    encoding: Encoding, name: str, jobs: Sequence[tuple[Source, list[Augmentation]]], encoder: _Encoder
) -> None:
    extra = dict(encoding.extras)[name]
    read = map_in_threads(partial(_read_files, encoding, name), (job[0] for job in jobs), workers=1)
    for (source, wanted), files in zip(each(f"encoding {name}", jobs), read):
        for view in wanted:
            key = _key(encoding, name, source, view)
            if not has_entry(encoding.cache, key):  # or an earlier job had the same view
                store_finite(
                    encoding, key, encoder(*_seen(extra, files, source, view)), f"the {name} of {source.clip.name}"
                )


def _read_files(encoding: Encoding, name: str, source: Source) -> list[Tensor]:
    """Read what an extra is made from, before the crop."""
    extra, paired = dict(encoding.extras)[name], paired_file(source, name)
    with user_input(f"{paired.path} "):
        files = [read_paired_file(extra, paired, source)]
    if extra.kind == "mask":  # before the crop, which could leave out what shows that it holds labels
        files = [mask_whiteness(files[0], is_still(paired.path))]
    if extra.kind == "edited" and extra.source:
        files.insert(0, source_frames(source))
        check_unchanged(encoding.cache, source.clip.path, source.digest)
    check_unchanged(encoding.cache, paired.path, paired.digest)
    return files


def _seen(extra: Extra, files: list[Tensor], source: Source, view: Augmentation) -> list[Tensor]:
    is_picture = extra.kind != "tensor" or extra.follows == "pixels"
    return [crop(x, *source.shape[1:], view.position, view.flip) for x in files] if is_picture else files


@torch.no_grad()
def find_version(encoding: Encoding, name: str, sources: Sequence[Source], device: torch.device) -> str:
    """Return the cache version for a script's own encoder or edit.

    Other source code always gets another version. We cannot see whether its weights or a library have changed, so we
    also run it on the first and the last cached clip, and start a new version if the results differ.
    """
    extra = dict(encoding.extras)[name]
    load: Any = cache(lambda: _own_encoder(extra, device) if extra.kind == "encoded" else partial(_edited, extra))

    @cache
    def today(source: Source, view: Augmentation) -> Tensor:
        found = load()(*_seen(extra, _read_files(encoding, name, source), source, view))
        return found["value"].cpu() if extra.kind == "encoded" else _thumbnail(found)

    key = make_key(name, extra.key, fingerprint(extra.load, extra.arguments))
    for version in known_versions(encoding.cache, key):
        earlier = replace(encoding, extras=((name, replace(extra, version=version)),))
        keys = {(s, view): _key(earlier, name, s, view) for s in sources for view in augmentations(encoding, s)}
        cached = [pair for pair in keys if has_entry(encoding.cache, keys[pair])]
        stored = {pair: read_entry(encoding.cache, keys[pair]) for pair in cached[:1] + cached[-1:]}
        if stored and all(
            _agree(today(*pair), entry.get("value", entry.get("edit"))) for pair, entry in stored.items()
        ):
            return version
    return new_version(encoding.cache, key)


def _agree(now: Tensor, then: Any) -> bool:
    if (now.shape, now.dtype) != (then.shape, then.dtype):
        return False
    return bool((now.double() - then.double()).norm() <= 1e-5 * then.double().norm())


def _thumbnail(pixels: Tensor) -> Tensor:
    """Shrink an edit's result to what is stored beside its latents, so that checking it needs no VAE."""
    weights = torch.randn(pixels.shape[-2:], generator=samplers.keyed_generator("edit"))  # or a blur would not show
    return F.adaptive_avg_pool2d(pixels.float().cpu() * weights, 8)


def _encoder(base: Base, encoding: Encoding, extra: Extra, device: torch.device) -> _Encoder:
    if extra.kind == "tensor":
        return lambda tensor: {"value": tensor[None]}
    if extra.kind == "mask":
        return lambda whiteness: {"value": latent_mask(whiteness)[None]}
    if extra.kind == "encoded":
        return _own_encoder(extra, device)
    vae = load_vae(base, device, encoding.dtype, encoding.tiling)
    if extra.kind == "last frame":
        return lambda pixels: image_posteriors(vae, pixels, make_key("last frame", pixels.sum().item()))

    def edit_and_encode(*frames: Tensor) -> dict[str, Tensor]:
        pixels = _edited(extra, *frames)
        return posterior(vae, pixels) | {"edit": _thumbnail(pixels)}

    return edit_and_encode if extra.kind == "edited" else partial(posterior, vae)


def _edited(extra: Extra, frames: Tensor, *paired: Tensor) -> Tensor:
    assert extra.load
    _seed_by_content(frames)
    edited = extra.load(frames, *paired, *extra.arguments)
    if not (isinstance(edited, Tensor) and edited.is_floating_point() and edited.shape == frames.shape):
        raise UserError(f"the script's edit must return floats from -1 to 1, in the clip's shape {list(frames.shape)}")
    return edited


def _seed_by_content(pixels: Tensor) -> None:
    """Make what a script's encoder or edit draws at random the same in every start, and another for each clip."""
    torch.manual_seed(int(pixels[0].sum()))


def _own_encoder(extra: Extra, device: torch.device) -> _Encoder:
    assert extra.load
    encode = extra.load(device, *extra.arguments)

    def checked(pixels: Tensor) -> dict[str, Tensor]:
        _seed_by_content(pixels)
        value = encode(pixels)
        if not isinstance(value, Tensor):
            raise UserError(f"the script's encoder must return one tensor, not a {type(value).__name__}")
        return {"value": value[None]}

    return checked


def entry_keys(encoding: Encoding, source: Source) -> list[str]:
    """List the keys of all that is encoded of a clip, but for its captions."""
    views = augmentations(encoding, source)
    names = [
        name for name, extra in encoding.extras if extra.kind != "caption" and not _lacks_mask(extra, name, source)
    ]
    own = [key for view in views for key in (view.video_key, view.image_key) if key]
    return own + [_key(encoding, name, source, view) for name in names for view in views]


def _lacks_mask(extra: Extra, name: str, source: Source) -> bool:
    return extra.optional and name not in dict(source.paired_files)


def paired_file(source: Source, name: str) -> PairedFile:
    """The file that is paired with the clip under this name, or else the clip itself."""
    taken = slice(-1, None) if name == LAST_IMAGE else slice(None)
    stamps = source.stamps and source.stamps[taken]
    itself = PairedFile(
        source.clip.path, source.digest, source.size, source.frames[taken], stamps=stamps, region=source.region
    )
    return dict(source.paired_files).get(name, itself)


def read_paired_file(extra: Extra, paired: PairedFile, source: Source) -> Tensor:
    """Read a paired file at the clip's own scale, so that one crop fits both."""
    height, width = paired.size[-2:] if extra.kind in ("image", "last frame") else source.size
    size = cover_size((height, width), *source.shape[1:])
    if extra.kind != "tensor":
        return read_frames(paired.path, paired.frames, size, extra.kind != "mask", paired.region, paired.stamps)
    tensor = read_tensor(paired.path)
    if extra.follows:
        tensor = tensor[list(paired.frames)]
    if extra.follows != "pixels":
        return tensor
    tensor = paired.region.of(tensor) if paired.region else tensor
    if tensor.is_floating_point():
        return F.interpolate(tensor.float(), size, mode="bilinear", antialias=True).to(tensor.dtype)
    return F.interpolate(tensor.double(), size, mode="nearest-exact").to(tensor.dtype)  # labels must not be blended


def _key(encoding: Encoding, name: str, source: Source, view: Augmentation) -> str:
    extra, paired = dict(encoding.extras)[name], paired_file(source, name)
    if extra.kind == "tensor" and extra.follows != "pixels":
        return make_key("extra", extra.key, paired.digest, paired.frames)
    window = (cover_size(source.size, *source.shape[1:]), source.shape, view.position, view.flip)
    vae = (encoding.vae, encoding.dtype, encoding.tiling) if extra.kind in _THROUGH_THE_VAE else None
    part = [(paired.region, bool(paired.stamps))] if paired.region or paired.stamps else []
    clip = [view.video_key] if extra.kind == "edited" else []
    return make_key("extra", extra.key, paired.digest, paired.frames, window, vae, *part, *clip)


def read_extras(
    base: Base,
    encoding: Encoding,
    source: Source,
    view: Augmentation,
    key: tuple[object, ...],
    image_copy: int = 0,
) -> dict[str, Tensor]:
    """Read one sample's extras, each with a batch axis. `key` decides the draws from posteriors.

    `image_copy` says which of a last frame's noised copies to take.
    """
    found = {}
    for name, extra in encoding.extras:
        if extra.kind == "caption":
            continue
        if _lacks_mask(extra, name, source):
            frames, _, height, width = latent_shape(base, source.shape)
            found[name] = torch.ones(1, frames, 1, height, width)
            continue
        entry = read_entry(encoding.cache, _key(encoding, name, source, view))
        if "value" in entry:
            found[name] = _for_batch(base, extra, entry["value"])
            continue
        if extra.kind == "last frame":
            entry = {part: copies[image_copy] for part, copies in entry.items()}
        latents = entry["mean"].float()
        if extra.sample:
            latents += entry["std"].float() * torch.randn(
                latents.shape, generator=samplers.keyed_generator(*key, "extra", name)
            )
        found[name] = latents[None]
    return found


def read_mask(base: Base, encoding: Encoding, source: Source, view: Augmentation) -> Tensor:
    """Read only the mask of --masks."""
    return read_extras(base, replace(encoding, extras=((MASK, dict(encoding.extras)[MASK]),)), source, view, ())[MASK]


def _for_batch(base: Base, extra: Extra, value: Tensor) -> Tensor:
    value = value.float() if value.is_floating_point() else value
    return pad_frames(base, value) if extra.kind == "mask" else value
