"""Make what a script asked for with each clip, for each view of it, and read it back from the cache."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.seeking import read_moments
from ..formats.tensor_files import read_tensor
from ..formats.video import cover_size, crop
from ..model.batch import LAST_IMAGE
from ..model.cogvideox import Base, Shape, latent_shape, pad_frames
from ..model.loading import load_vae, release_memory
from ..samplers import keyed_generator
from ..system.console import progress
from ..system.errors import UserError, user_input
from .cache import check_unchanged, has_entry, make_key, read_entry, write_entry
from .encoding import Recipe, View, image_posteriors, posterior, store_finite, views
from .extras import Extra
from .partners import MASK_NOISE
from .sources import Partner, Source

_THROUGH_THE_VAE = ("video", "image", "last frame")
_Encoder = Callable[[Tensor], dict[str, Tensor]]


def encode_extras(base: Base, recipe: Recipe, sources: Sequence[tuple[Recipe, Source]], device: torch.device) -> None:
    """Fill in what the cache lacks, for each source in the views of its own recipe. One encoder is held at a time."""
    for name, extra in recipe.extras:
        jobs = []
        for how, source in sources:
            if extra.kind == "caption" or name not in dict(how.extras):  # captions are T5's work
                continue
            wanted = [view for view in views(how, source) if not has_entry(how.cache, _key(how, name, source, view))]
            if wanted:
                jobs.append((source, wanted))
        if jobs:
            _encode(recipe, name, jobs, _encoder(base, recipe, extra, device))
            release_memory()


def read_extras(
    base: Base, recipe: Recipe, source: Source, view: View, key: tuple[object, ...], image_copy: int = 0
) -> dict[str, Tensor]:
    """One sample's extras, each with a batch axis. `key` decides the draws from posteriors.

    `image_copy` says which of a last frame's noised copies to take.
    """
    found = {}
    for name, extra in recipe.extras:
        if extra.kind == "caption":
            continue
        entry = read_entry(recipe.cache, _key(recipe, name, source, view))
        if "value" in entry:
            found[name] = _for_batch(base, extra, entry["value"])
            continue
        if extra.kind == "last frame":
            entry = {part: copies[image_copy] for part, copies in entry.items()}
        latents = entry["mean"].float()
        if extra.sample:
            latents += entry["std"].float() * torch.randn(latents.shape, generator=keyed_generator(*key, "extra", name))
        found[name] = latents[None]
    return found


@torch.no_grad()
def example_extra(
    base: Base, extra: Extra, shape: Shape, partner: Partner | None, cache: Path, device: torch.device
) -> Tensor:
    """Zeros of the size and type that a batch of one will hold, for the planner."""
    frames, channels, height, width = latent_shape(base, shape)
    if extra.kind == "caption":
        return torch.zeros(1, base.transformer["max_text_seq_length"], base.transformer["text_embed_dim"])
    if extra.kind == "mask":
        return torch.zeros(1, frames, 1, height, width)
    if extra.kind in _THROUGH_THE_VAE:
        return torch.zeros(1, (shape.frames + 3) // 4 if extra.kind == "video" else 1, channels, height, width)
    if extra.load:  # only the encoder knows its output's size, so it runs once for each shape
        key = make_key("example", extra.key, shape)
        if not has_entry(cache, key):
            blank = torch.zeros(shape.frames, 3, shape.height, shape.width, dtype=torch.uint8)
            write_entry(cache, key, _own_encoder(extra, device)(blank))
            release_memory()
        return torch.zeros_like(_for_batch(base, extra, read_entry(cache, key)["value"]))
    if partner is None:
        raise UserError(
            "the size of the script's tensor files is known only from the data: give a --data_root with usable clips"
        )
    size = list(partner.size)
    if extra.follows:
        size[0] = shape.frames
    if extra.follows == "pixels":
        size[2:] = shape.height, shape.width
    return _for_batch(base, extra, torch.zeros(1, *size, dtype=read_tensor(partner.path).dtype))


def _key(recipe: Recipe, name: str, source: Source, view: View) -> str:
    extra, partner = dict(recipe.extras)[name], partner_of(source, name)
    if extra.kind == "tensor" and extra.follows != "pixels":
        return make_key("extra", extra.key, partner.digest, partner.frames)
    window = (cover_size(source.size, *source.shape[1:]), source.shape, view.position, view.flip)
    vae = (recipe.vae, recipe.dtype, recipe.tiling) if extra.kind in _THROUGH_THE_VAE else None
    part = [(partner.region, bool(partner.stamps))] if partner.region or partner.stamps else []
    return make_key("extra", extra.key, partner.digest, partner.frames, window, vae, *part)


def partner_of(source: Source, name: str) -> Partner:
    """The file that is paired with the clip under this name, or else the clip itself."""
    taken = slice(-1, None) if name == LAST_IMAGE else slice(None)
    stamps = source.stamps and source.stamps[taken]
    itself = Partner(
        source.clip.path, source.digest, source.size, source.frames[taken], stamps=stamps, region=source.region
    )
    return dict(source.partners).get(name, itself)


@torch.no_grad()
def _encode(recipe: Recipe, name: str, jobs: Sequence[tuple[Source, list[View]]], encoder: _Encoder) -> None:
    extra = dict(recipe.extras)[name]
    with progress(f"encoding {name}", len(jobs)) as bar:
        for source, wanted in jobs:
            partner = partner_of(source, name)
            with user_input(f"{partner.path} "):
                whole = read_partner(extra, partner, source)
            check_unchanged(recipe.cache, partner.path, partner.digest)
            for view in wanted:
                is_picture = extra.kind != "tensor" or extra.follows == "pixels"
                seen = crop(whole, *source.shape[1:], view.position, view.flip) if is_picture else whole
                store_finite(
                    recipe, _key(recipe, name, source, view), encoder(seen), f"the {name} of {source.clip.name}"
                )
            bar.update()


def read_partner(extra: Extra, partner: Partner, source: Source) -> Tensor:
    """Scaled to the clip's own size, so that one crop fits both."""
    height, width = partner.size[-2:] if extra.kind in ("image", "last frame") else source.size
    size = cover_size((height, width), *source.shape[1:])
    if extra.kind != "tensor":
        return read_moments(
            partner.path, partner.frames, partner.stamps, size, partner.region, smooth=extra.kind != "mask"
        )
    tensor = read_tensor(partner.path)
    if extra.follows:
        tensor = tensor[list(partner.frames)]
    if extra.follows != "pixels":
        return tensor
    tensor = partner.region.of(tensor) if partner.region else tensor
    if tensor.is_floating_point():
        return F.interpolate(tensor.float(), size, mode="bilinear", antialias=True).to(tensor.dtype)
    return F.interpolate(tensor.double(), size, mode="nearest-exact").to(tensor.dtype)  # labels must not be blended


def _encoder(base: Base, recipe: Recipe, extra: Extra, device: torch.device) -> _Encoder:
    if extra.kind == "tensor":
        return lambda tensor: {"value": tensor[None]}
    if extra.kind == "mask":
        return lambda pixels: {"value": _latent_mask(pixels)[None]}
    if extra.kind == "encoded":
        return _own_encoder(extra, device)
    vae = load_vae(base, device, recipe.dtype, recipe.tiling)
    if extra.kind == "last frame":
        return lambda pixels: image_posteriors(vae, pixels, make_key("last frame", pixels.sum().item()))
    return lambda pixels: posterior(vae, pixels / 127.5 - 1)


def _own_encoder(extra: Extra, device: torch.device) -> _Encoder:
    assert extra.load
    encode = extra.load(device, *extra.arguments)

    def checked(pixels: Tensor) -> dict[str, Tensor]:
        value = encode(pixels)
        if not isinstance(value, Tensor):
            raise UserError(f"the script's encoder must return one tensor, not a {type(value).__name__}")
        return {"value": value[None]}

    return checked


def _latent_mask(pixels: Tensor) -> Tensor:
    """A latent covers 8x8 pixels: of one frame at first, and of four after that."""
    grey = pixels.float().mean(dim=1, keepdim=True)
    grey[grey < MASK_NOISE] = 0
    grey[grey > 255 - MASK_NOISE] = 255
    small = F.avg_pool2d(grey / 255, 8)
    small[small < 1 / 65] = 0  # less than one white pixel
    return torch.cat([small[:1], small[1:].unflatten(0, (len(small) // 4, 4)).mean(dim=1)])


def _for_batch(base: Base, extra: Extra, value: Tensor) -> Tensor:
    value = value.float() if value.is_floating_point() else value
    return pad_frames(base, value) if extra.kind == "mask" else value
