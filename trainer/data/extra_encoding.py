"""Encode a script's extras into the cache, and read them back for a sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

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
from .encoding import (
    Augmentation,
    Encoding,
    Job,
    augmentations,
    image_posteriors,
    posterior,
    source_frames,
    store_finite,
)
from .extras import Extra
from .fingerprints import fingerprint
from .masks import latent_mask, mask_whiteness
from .sources import PairedFile, Source

_THROUGH_THE_VAE = ("video", "edited", "image", "last frame")
_Encoder = Callable[..., dict[str, Tensor]]


def encode_extras(
    base: Base, encoding: Encoding, sources: Sequence[tuple[Encoding, Source]], device: torch.device
) -> None:
    """Encode the extras that the cache lacks. Each clip comes with the encoding that it is read with.

    Only one encoder is in memory at a time.
    """
    for name, extra in encoding.extras:
        if not extra.is_encoded:
            continue
        jobs = _missing_jobs(name, extra, sources)
        if jobs:
            # No variable here holds the encoder, so that it is gone before memory is released.
            _run_jobs(encoding, name, jobs, _load_encoder(base, encoding, extra, device))
            release_memory()


def _missing_jobs(name: str, extra: Extra, sources: Sequence[tuple[Encoding, Source]]) -> list[Job]:
    """List the clips, with their crops and flips, for which the cache lacks this extra."""
    jobs = []
    for encoding, source in sources:
        if name not in dict(encoding.extras) or _lacks_mask(extra, name, source):
            continue
        missing = []
        for view in augmentations(encoding, source):
            if not has_entry(encoding.cache, _extra_key(encoding, name, source, view)):
                missing.append(view)
        if missing:
            jobs.append((source, missing))
    return jobs


@torch.no_grad()
def _run_jobs(encoding: Encoding, name: str, jobs: Sequence[Job], encoder: _Encoder) -> None:
    """Encode one extra for each of the jobs, and store the results."""
    extra = dict(encoding.extras)[name]
    sources = (source for source, _ in jobs)
    decoded = map_in_threads(partial(_read_inputs, encoding, name), sources, workers=1)
    for (source, views), inputs in zip(each(f"encoding {name}", jobs), decoded):
        for view in views:
            key = _extra_key(encoding, name, source, view)
            if has_entry(encoding.cache, key):  # an earlier job had the same view
                continue
            what = f"the {name} of {source.clip.name}"
            store_finite(encoding, key, encoder(*_crop_inputs(extra, inputs, source, view)), what)


def _read_inputs(encoding: Encoding, name: str, source: Source) -> list[Tensor]:
    """Read what an extra is made from, before the crop: one tensor, or two for an edit with a paired file."""
    extra = dict(encoding.extras)[name]
    paired = paired_file(source, name)
    with user_input(f"{paired.path} "):
        inputs = [read_paired_file(extra, paired, source)]
    if extra.kind == "mask":  # before the crop, which could leave out what shows that it holds labels
        inputs = [mask_whiteness(inputs[0], is_lossless=is_still(paired.path))]
    if extra.kind == "edited" and extra.source:
        inputs.insert(0, source_frames(source))
        check_unchanged(encoding.cache, source.clip.path, source.digest)
    check_unchanged(encoding.cache, paired.path, paired.digest)
    return inputs


def _crop_inputs(extra: Extra, inputs: list[Tensor], source: Source, view: Augmentation) -> list[Tensor]:
    """Crop and flip an extra's inputs like the clip, if they are pictures."""
    if not _is_pixels(extra):
        return inputs
    _, height, width = source.shape
    return [crop(pixels, height, width, view.position, view.flip) for pixels in inputs]


def _is_pixels(extra: Extra) -> bool:
    return extra.kind != "tensor" or extra.follows == "pixels"


def _load_encoder(base: Base, encoding: Encoding, extra: Extra, device: torch.device) -> _Encoder:
    """Make the function that turns an extra's cropped inputs into its cache entry."""
    if extra.kind == "tensor":
        return lambda tensor: {"value": tensor[None]}
    if extra.kind == "mask":
        return lambda whiteness: {"value": latent_mask(whiteness)[None]}
    if extra.kind == "encoded":
        return _load_script_encoder(extra, device)

    vae = load_vae(base, device, encoding.dtype, encoding.tiling)

    def encode_last_frame(pixels: Tensor) -> dict[str, Tensor]:
        noise_key = make_key("last frame", pixels.sum().item())
        return image_posteriors(vae, pixels, noise_key)

    def edit_and_encode(*inputs: Tensor) -> dict[str, Tensor]:
        pixels = _apply_edit(extra, *inputs)
        return posterior(vae, pixels) | {"edit": _thumbnail(pixels)}

    if extra.kind == "last frame":
        return encode_last_frame
    if extra.kind == "edited":
        return edit_and_encode
    return partial(posterior, vae)


def _load_script_encoder(extra: Extra, device: torch.device) -> _Encoder:
    """Load the script's own encoder, wrapped so that it is seeded and its result is checked."""
    assert extra.load
    encode = extra.load(device, *extra.arguments)

    def checked(pixels: Tensor) -> dict[str, Tensor]:
        _seed_by_content(pixels)
        value = encode(pixels)
        if not isinstance(value, Tensor):
            raise UserError(f"the script's encoder must return one tensor, not a {type(value).__name__}")
        return {"value": value[None]}

    return checked


def _apply_edit(extra: Extra, frames: Tensor, *paired: Tensor) -> Tensor:
    """Run the script's edit on a clip's frames, and check its result."""
    assert extra.load
    _seed_by_content(frames)
    edited = extra.load(frames, *paired, *extra.arguments)
    is_floats = isinstance(edited, Tensor) and edited.is_floating_point()
    if not is_floats or edited.shape != frames.shape:
        raise UserError(f"the script's edit must return floats from -1 to 1, in the clip's shape {list(frames.shape)}")
    return edited


def _seed_by_content(pixels: Tensor) -> None:
    """Seed torch from a clip's first frame, so that a script's draws repeat in every run and differ by clip."""
    torch.manual_seed(int(pixels[0].sum()))


@torch.no_grad()
def find_version(encoding: Encoding, name: str, sources: Sequence[Source], device: torch.device) -> str:
    """Return the cache version for a script's own encoder or edit.

    Other source code always gets another version. We cannot see whether its weights or a library have changed, so we
    also run it on the first and the last cached clip, and start a new version if the results differ.
    """
    extra = dict(encoding.extras)[name]

    @cache
    def script_encoder() -> _Encoder:
        return _load_script_encoder(extra, device)

    @cache
    def fresh_result(source: Source, view: Augmentation) -> Tensor:
        encoder = script_encoder() if extra.kind == "encoded" else None
        inputs = _crop_inputs(extra, _read_inputs(encoding, name, source), source, view)
        if encoder:
            return encoder(*inputs)["value"].cpu()
        return _thumbnail(_apply_edit(extra, *inputs))

    code_key = make_key(name, extra.key, fingerprint(extra.load, extra.arguments))
    for version in known_versions(encoding.cache, code_key):
        versioned = replace(encoding, extras=((name, replace(extra, version=version)),))
        stored = _first_and_last_results(versioned, name, sources)
        agreements = (_agree(fresh_result(source, view), result) for (source, view), result in stored.items())
        if stored and all(agreements):
            return version
    return new_version(encoding.cache, code_key)


def _first_and_last_results(
    encoding: Encoding, name: str, sources: Sequence[Source]
) -> dict[tuple[Source, Augmentation], Tensor]:
    """Read what a script's encoder or edit once gave for the first and the last view that are cached."""
    cached = []
    for source in sources:
        for view in augmentations(encoding, source):
            if has_entry(encoding.cache, _extra_key(encoding, name, source, view)):
                cached.append((source, view))

    results = {}
    for source, view in cached[:1] + cached[-1:]:
        entry = read_entry(encoding.cache, _extra_key(encoding, name, source, view))
        results[source, view] = entry["value"] if "value" in entry else entry["edit"]
    return results


def _agree(fresh: Tensor, stored: Tensor) -> bool:
    """Whether two results are the same, but for rounding."""
    if fresh.shape != stored.shape or fresh.dtype != stored.dtype:
        return False
    error = (fresh.double() - stored.double()).norm()
    return bool(error <= 1e-5 * stored.double().norm())


def _thumbnail(pixels: Tensor) -> Tensor:
    """Shrink an edit's result to what is stored beside its latents, so that checking the edit needs no VAE."""
    # Plain averages would not show a blur, so each pixel gets a random weight.
    weights = torch.randn(pixels.shape[-2:], generator=samplers.keyed_generator("edit"))
    return F.adaptive_avg_pool2d(pixels.float().cpu() * weights, 8)


def entry_keys(encoding: Encoding, source: Source) -> list[str]:
    """List the keys of all that is encoded of a clip, except its captions."""
    views = augmentations(encoding, source)
    keys = []
    for view in views:
        keys.append(view.video_key)
        if view.image_key:
            keys.append(view.image_key)
    for name, extra in encoding.extras:
        if extra.is_encoded and not _lacks_mask(extra, name, source):
            keys += [_extra_key(encoding, name, source, view) for view in views]
    return keys


def _extra_key(encoding: Encoding, name: str, source: Source, view: Augmentation) -> str:
    """Return the cache key of one extra, for one crop and flip of a clip."""
    extra = dict(encoding.extras)[name]
    paired = paired_file(source, name)
    parts: list[object] = ["extra", extra.key, paired.digest, paired.frames]
    if not _is_pixels(extra):
        return make_key(*parts)

    scaled_size = cover_size(source.size, *source.shape[1:])
    parts.append((scaled_size, source.shape, view.position, view.flip))
    vae = (encoding.vae, encoding.dtype, encoding.tiling)
    parts.append(vae if extra.kind in _THROUGH_THE_VAE else None)
    if paired.region or paired.stamps:
        parts.append((paired.region, bool(paired.stamps)))
    if extra.kind == "edited":
        parts.append(view.video_key)
    return make_key(*parts)


def _lacks_mask(extra: Extra, name: str, source: Source) -> bool:
    return extra.optional and name not in dict(source.paired_files)


def paired_file(source: Source, name: str) -> PairedFile:
    """Return the file that is paired with the clip under this name, or else the clip's own file."""
    paired_files = dict(source.paired_files)
    if name in paired_files:
        return paired_files[name]
    taken = slice(-1, None) if name == LAST_IMAGE else slice(None)
    return PairedFile(
        path=source.clip.path,
        digest=source.digest,
        size=source.size,
        frames=source.frames[taken],
        stamps=source.stamps and source.stamps[taken],
        region=source.region,
    )


def read_paired_file(extra: Extra, paired: PairedFile, source: Source) -> Tensor:
    """Read a paired file at the clip's own scale, so that one crop fits both."""
    has_own_proportions = extra.kind in ("image", "last frame")
    height, width = paired.size[-2:] if has_own_proportions else source.size
    size = cover_size((height, width), *source.shape[1:])
    if extra.kind != "tensor":
        smooth = extra.kind != "mask"
        return read_frames(paired.path, paired.frames, size, smooth, paired.region, paired.stamps)

    tensor = read_tensor(paired.path)
    if extra.follows:
        tensor = tensor[list(paired.frames)]
    if extra.follows != "pixels":
        return tensor
    if paired.region:
        tensor = paired.region.of(tensor)
    if tensor.is_floating_point():
        scaled = F.interpolate(tensor.float(), size, mode="bilinear", antialias=True)
    else:  # labels, which must not be blended
        scaled = F.interpolate(tensor.double(), size, mode="nearest-exact")
    return scaled.to(tensor.dtype)


def read_extras(
    base: Base,
    encoding: Encoding,
    source: Source,
    view: Augmentation,
    key: tuple[object, ...],
    image_copy: int = 0,
) -> dict[str, Tensor]:
    """Read one sample's extras, each with a batch axis.

    `key` seeds the draws from posteriors. `image_copy` says which of a last frame's noised copies to take.
    """
    extras = {}
    for name, extra in encoding.extras:
        if extra.kind == "caption":
            continue
        if extra.kind == "pixels":
            extras[name] = _read_pixels(encoding, source, view)[None]
            continue
        if _lacks_mask(extra, name, source):
            frames, _, height, width = latent_shape(base, source.shape)
            extras[name] = torch.ones(1, frames, 1, height, width)
            continue

        entry = read_entry(encoding.cache, _extra_key(encoding, name, source, view))
        if "value" in entry:
            extras[name] = _for_batch(base, extra, entry["value"])
            continue

        # The entry is a posterior of the VAE.
        if extra.kind == "last frame":
            entry = {part: copies[image_copy] for part, copies in entry.items()}
        latents = entry["mean"].float()
        if extra.sample:
            generator = samplers.keyed_generator(*key, "extra", name)
            latents += entry["std"].float() * torch.randn(latents.shape, generator=generator)
        extras[name] = latents[None]
    return extras


def _read_pixels(encoding: Encoding, source: Source, view: Augmentation) -> Tensor:
    """Decode the frames that this view's latents were encoded from."""
    frames = source_frames(source)
    check_unchanged(encoding.cache, source.clip.path, source.digest)
    _, height, width = source.shape
    return crop(frames, height, width, view.position, view.flip)


def read_mask(base: Base, encoding: Encoding, source: Source, view: Augmentation) -> Tensor:
    """Read only the mask of --masks."""
    mask_extra = dict(encoding.extras)[MASK]
    mask_only = replace(encoding, extras=((MASK, mask_extra),))
    return read_extras(base, mask_only, source, view, key=())[MASK]


def _for_batch(base: Base, extra: Extra, value: Tensor) -> Tensor:
    """Turn a stored value into what a batch holds: floats in fp32, and a mask padded like the latents."""
    if value.is_floating_point():
        value = value.float()
    return pad_frames(base, value) if extra.kind == "mask" else value
