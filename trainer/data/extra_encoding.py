"""Encode a script's extras into the cache, and read them back for a sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import each
from ..distributed import map_in_threads
from ..errors import UserError, user_input
from ..files.video import cover_size, crop, is_still, read_frames
from ..files.weights import read_tensor
from ..model.cogvideox import LAST_IMAGE, MASK, Base, latent_shape, pad_frames
from ..model.loading import load_vae, release_memory
from ..toolbox import samplers
from .cache import check_unchanged, has_entry, known_versions, make_key, new_version, read_entry
from .encoding import Augmentation, Encoding, augmentations, image_posteriors, posterior, source_frames, store_finite
from .extras import Extra
from .fingerprints import fingerprint
from .masks import latent_mask, mask_whiteness
from .sources import PairedFile, Source

_THROUGH_THE_VAE = ("video", "edited", "image", "last frame")
_Encoder = Callable[..., dict[str, Tensor]]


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
