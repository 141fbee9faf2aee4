"""A script's own dataset of latents. Each row is read, and checked, only when it is drawn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, user_input
from ..model.cogvideox import Base, Shape
from .clips import Clip
from .scan import Source

Row = dict[str, Any]
_OURS = {"latents", "text", "image"}


@dataclass(frozen=True, eq=False)
class Rows(Sequence[Source]):
    """Some of a dataset's rows, as clips that have no file."""

    read: Callable[[int], Row]
    numbers: range
    shape: Shape

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        name, read = f"row {self.numbers[index]}", partial(self.read, self.numbers[index])
        return Source(Clip(name, Path(), ""), name, None, self.shape[1:], self.shape, read_row=read)


def row_reader(
    dataset: Sequence[Mapping[str, Any]], base: Base, shape: Shape, id_token: str | None, is_batched: bool
) -> Callable[[int], Row]:
    """Make a function that reads a row, or raises with its number. Every row must have the tensors of the first."""
    frame = (base.vae["latent_channels"], shape.height // 8, shape.width // 8)
    sizes = {"latents": (shape.latent_frames, *frame)}
    sizes["text"] = base.text_tokens, base.transformer["text_embed_dim"]  # type: ignore[assignment]
    if base.takes_image:
        sizes["image"] = (1, *frame)

    def read(number: int) -> Row:
        try:
            given = dataset[number]
        except Exception as error:
            error.add_note(f"while reading row {number} of the dataset")
            raise
        with user_input(f"row {number} of the dataset "):
            row = _with_caption(_with_tensors(given, sizes), id_token)
            if number and (odd := (_tensors(row) ^ _tensors(first)) - {"text"}):
                raise UserError(f"and row 0 differ in having {min(odd)}")
        return row

    first = read(0)
    if is_batched:
        sizes |= {name: first[name].shape for name in _tensors(first)}
    return read


def _tensors(row: Row) -> set[str]:
    return {name for name, value in row.items() if isinstance(value, Tensor)}


def _with_tensors(given: Any, sizes: Mapping[str, Any]) -> Row:
    """Copy a row, with its arrays as tensors. Those in `sizes` must have that size."""
    if not isinstance(given, Mapping):
        raise UserError(f"is a {type(given).__name__}, and not a dict")
    row = {name: value for name, value in given.items() if value is not None or name == "latents"}
    if isinstance(row.get("text"), str):
        row["caption"] = row.pop("text")
    for name, value in row.items():
        if name not in sizes and not isinstance(value, Tensor | np.ndarray):
            continue
        try:
            tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"has no array of numbers as its {name}") from None
        row[name] = tensor.float() if tensor.is_floating_point() or name in _OURS else tensor
        if tensor.shape != sizes.get(name, tensor.shape):
            advice = ", by --max_num_frames, --height and --width" * (name == "latents")
            raise UserError(f"has {name} of the shape {list(tensor.shape)}, and needs {list(sizes[name])}{advice}")
        if not tensor.isfinite().all():
            raise UserError(f"has values in its {name} that are not finite")
    if "image" in sizes and "image" not in row:
        raise UserError("has no image, which an image-to-video model needs: the latents of its first frame alone")
    return row


def _with_caption(row: Row, id_token: str | None) -> Row:
    """Give a row its final caption. If that gains the trigger word, the row's own `text` no longer holds."""
    caption = row.get("caption", "")
    if not isinstance(caption, str) or not (caption or "text" in row or id_token):
        raise UserError("has neither a text, which is T5's output, nor a caption")
    if id_token and not f"{caption} ".startswith(f"{id_token} "):
        if row.pop("text", None) is not None and not caption:
            raise UserError('has no caption to put --id_token before: give it one, or pass --id_token ""')
        caption = f"{id_token} {caption}".strip()
    return row | {"caption": caption}
