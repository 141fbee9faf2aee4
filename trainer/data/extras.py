"""What a script can load with each clip. Each extra is checked with the data, cached, and put in `batch.extras`.

A `source` is a column of the table, a list file beside videos.txt, or a folder that mirrors the clips' names.
"""

import inspect
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from .cache import make_key


@dataclass(frozen=True, eq=False)
class Extra:
    """Something to load with each clip. Make one with the functions below."""

    kind: str  # video, image, last frame, mask, tensor, encoded or caption
    source: str | None  # None is the clip itself
    sample: bool = False
    follows: str | None = None
    load: Callable[..., Callable[[Tensor], Tensor]] | None = None
    arguments: tuple[Any, ...] = ()
    rewrite: Callable[[str], str] | None = None

    @cached_property
    def key(self) -> str:
        """A hash of all that decides its values, beside the file, the crop and the flip."""
        code = fingerprint(self.load) if self.load else None
        kind = "unblended mask" if self.kind == "mask" else self.kind  # older caches may hold blended ones
        return make_key(kind, self.follows, code, [fingerprint(argument) for argument in self.arguments])


def paired_video(source: str, sample: bool = False) -> Extra:
    """Latents like `batch.latents`, of the clip's own moments, crop and flip: the posterior's mode, or a `sample`."""
    return Extra("video", _required(source), sample=sample)


def paired_image(source: str) -> Extra:
    """One latent frame of a picture of any proportions, cropped and flipped like the clip."""
    return Extra("image", _required(source))


def paired_mask(source: str) -> Extra:
    """A still or moving mask's whiteness from 0 to 1, shaped like a step's target but with one channel."""
    return Extra("mask", _required(source))


def tensor_file(source: str, follows: str | None = None) -> Extra:
    """The one tensor of a .safetensors, .pt, .npy or .npz file.

    With `follows="frames"`, its first axis has an entry for each frame of the clip's file, and the chosen ones are
    taken. With `"pixels"` it is (frames, channels, height, width), and is also scaled, cropped and flipped.
    """
    if follows not in (None, "frames", "pixels"):
        raise ValueError(f"a tensor file follows 'frames', 'pixels' or nothing, not {follows!r}")
    return Extra("tensor", _required(source), follows=follows)


def encoded(load: Callable[..., Callable[[Tensor], Tensor]], *arguments: Any, source: str | None = None) -> Extra:
    """What the script's own encoder makes of the clip, or of the paired video in `source`.

    `load(device, *arguments)` returns a function of uint8 frames (frames, 3, height, width), already cropped and
    flipped. It is called only if the cache lacks something. The cache is keyed by its code and its arguments.
    """
    return Extra("encoded", source, load=load, arguments=arguments)


def rewritten_caption(rewrite: Callable[[str], str]) -> Extra:
    """Like `batch.text`, for what `rewrite` makes of the sample's caption."""
    return Extra("caption", None, rewrite=rewrite)


def _required(source: str | None) -> str:
    if not source:
        raise UserError("the script pairs a file with each clip, but no column, list file or folder was named for it")
    return str(source)


def fingerprint(value: Any, seen: tuple[Any, ...] = ()) -> Any:
    """Describe a function's code and what it refers to, or a model's files, as plain data that changes when they do.

    Cache keys and checkpoints hold hashes of it, so its result for an unchanged function must never change.
    """
    if isinstance(value, partial):
        return [fingerprint(part, seen) for part in (value.func, *value.args, *sorted(value.keywords.items()))]
    if inspect.isfunction(value) and value not in seen:
        return fingerprint([value.__code__, value.__defaults__, *_referred_to(value)], (*seen, value))
    if isinstance(value, dict):
        return fingerprint(list(value.items()), seen)
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, fingerprint(value.co_consts, seen)]
    if isinstance(value, tuple | list):
        return [fingerprint(item, seen) for item in value]
    if isinstance(value, Path) or (isinstance(value, str) and len(value) > 2 and os.path.exists(value)):
        files = sorted(Path(value).glob("*")) or [Path(value)]
        return [str(value), [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]]
    if isinstance(value, str | int | float | torch.dtype | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def _referred_to(function: Any) -> Iterator[Any]:
    """The constants, flags and helper functions of its own file that a function uses."""
    names, enclosed = sorted(_names(function.__code__)), inspect.getclosurevars(function).nonlocals
    for value in [*enclosed.values(), *(function.__globals__.get(name) for name in names)]:
        if isinstance(value, Namespace):
            yield [getattr(value, name, None) for name in names]
        elif not inspect.isfunction(value) or value.__module__ == function.__module__:
            yield value


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if inspect.iscode(inner)))
