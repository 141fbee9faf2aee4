"""What a script can load with each clip. Each extra is checked with the data, cached, and put in `batch.extras`.

A `source` is a column of the table, a list file beside videos.txt, a folder that mirrors the clips' names, or one
picture or video for all clips.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import UserError
from .cache import make_key


@dataclass(frozen=True, eq=False)
class Extra:
    """Something to load with each clip. Make one with the functions below."""

    kind: str  # video, image, last frame, mask, tensor, edited, encoded, pixels or caption
    source: str | None  # None is the clip itself
    sample: bool = False
    follows: str | None = None
    load: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    rewrite: Callable[[str], str] | None = None
    optional: bool = False  # a mask that a clip may lack. All of that clip then counts
    version: str | None = None  # in the cache, of what `load` gives; see `find_version`

    @property
    def reads_the_clip(self) -> bool:
        return self.kind in ("edited", "pixels") or (self.kind == "encoded" and not self.source)

    @property
    def is_encoded(self) -> bool:
        """Whether the cache has an entry of it for each view of a clip. Captions and pixels have none."""
        return self.kind not in ("caption", "pixels")

    @property
    def key(self) -> str:
        """A hash of all that decides its values, beside the file, the crop and the flip."""
        # Older caches may hold blended masks, under the kind "mask".
        kind = "unblended mask" if self.kind == "mask" else self.kind
        plain_arguments = [value for value in self.arguments if isinstance(value, str | int | float | Path)]
        return make_key(kind, self.follows, self.version, plain_arguments)


def pixels() -> Extra:
    """Load the clip's own uint8 frames (frames, 3, height, width), with its crop and flip.

    They are decoded from the file for each step, in the thread that draws the batches, and are not cached.
    """
    return Extra("pixels", None)


def paired_video(source: str, sample: bool = False) -> Extra:
    """Load a paired video as latents like `batch.latents`, at the clip's own moments, crop and flip.

    The latents are the posterior's mode, or with `sample` a fresh draw from the posterior.
    """
    return Extra("video", _required(source), sample=sample)


def paired_image(source: str) -> Extra:
    """Load a picture of any proportions as one latent frame, cropped and flipped like the clip."""
    return Extra("image", _required(source))


def paired_mask(source: str) -> Extra:
    """Load a still or moving mask's whiteness from 0 to 1, shaped like a step's target but with one channel."""
    return Extra("mask", _required(source))


def tensor_file(source: str, follows: str | None = None) -> Extra:
    """Load the one tensor of a .safetensors, .pt, .npy or .npz file.

    With `follows="frames"`, its first axis has an entry for each frame of the clip's file, and the chosen ones are
    taken. With `"pixels"` it is (frames, channels, height, width), and is also scaled, cropped and flipped.
    """
    if follows not in (None, "frames", "pixels"):
        raise ValueError(f"a tensor file follows 'frames', 'pixels' or nothing, not {follows!r}")
    return Extra("tensor", _required(source), follows=follows)


def encoded(load: Callable[..., Callable[[Tensor], Tensor]], *arguments: Any, source: str | None = None) -> Extra:
    """Load what the script's own encoder makes of the clip, or of the paired video in `source`.

    `load(device, *arguments)` returns a function of uint8 frames (frames, 3, height, width), already cropped and
    flipped. All clips are encoded again if the encoder's code changes, or if it now gives something else for the first
    or the last cached clip.
    """
    return Extra("encoded", source, load=load, arguments=arguments)


def edited_video(edit: Callable[..., Tensor], *arguments: Any, source: str | None = None) -> Extra:
    """Load the script's edit of the clip, such as a blurred or partly hidden one, as latents like `batch.latents`.

    `edit(frames, *arguments)` takes uint8 frames (frames, 3, height, width), and returns frames from -1 to 1. With a
    `source`, that paired video's or picture's frames come second. The posterior's mode is cached, as for `encoded`.
    """
    return Extra("edited", source, load=edit, arguments=arguments)


def rewritten_caption(rewrite: Callable[[str], str]) -> Extra:
    """Load T5's output, like `batch.text`, for what `rewrite` makes of the sample's caption."""
    return Extra("caption", None, rewrite=rewrite)


def _required(source: str | None) -> str:
    if not source:
        raise UserError("the script pairs a file with each clip, but no column, list file or folder was named for it")
    return str(source)
