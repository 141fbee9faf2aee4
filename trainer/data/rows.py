"""A script's own dataset of latents. One thread makes it and reads it, and each row is checked when it is read."""

import hashlib
import random
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..console import each
from ..errors import UserError, user_input
from ..files.text import column_name
from ..model.cogvideox import Base, Shape
from ..signals import ReaderThread
from .clips import Clip
from .columns import (
    CAPTION_COLUMNS,
    cell_text,
    find_columns,
    split_of,
    tidy_caption,
    training_indices,
    with_trigger_word,
)
from .sources import Source

Row = dict[str, Any]
_ROWS_AT_EACH_END = 64
_VALUES_HASHED = 1000  # of a row's latents
_AXES = {
    "latents": "frames, channels, height / 8, width / 8",
    "image": "1, channels, height / 8, width / 8",
    "text": "tokens, features",
}


@dataclass(frozen=True, eq=False)
class Rows(Sequence[Source]):
    """Some of a dataset's rows, as clips that have no file."""

    read: Callable[[int], Row]
    numbers: Sequence[int]
    shape: Shape

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        number = self.numbers[index]
        name = f"row {number}"
        return Source(
            clip=Clip(name, Path(), caption=""),
            digest=name,
            image_digest=None,
            size=self.shape[1:],
            shape=self.shape,
            read_row=partial(self.read, number),
        )


def held_out_rows(rows: Rows) -> list[Source]:
    """Return the rows as eval clips. Each is known by its content, so it keeps its noise when other rows change."""
    sources = []
    for source in each("reading the held-out rows", rows, is_quick=True):
        assert source.read_row
        clip = replace(source.clip, name=f"eval {source.clip.name}")
        sources.append(replace(source, clip=clip, digest=_identity(source.read_row())))
    return sources


def open_dataset(
    make: Callable[[], Any], title: str = "dataset", takes_every_split: bool = False
) -> tuple[Callable[[int], Any], Sequence[int]]:
    """Make a dataset. Returns a function that reads a row from any thread, and the numbers of the rows to use.

    The dataset itself lives in one thread, since an open file or a database's connection cannot be shared.
    """
    thread = ReaderThread()
    dataset = thread.run(make)
    is_sequence = isinstance(dataset, Sized) and not isinstance(dataset, Mapping)
    count = thread.run(lambda: len(dataset)) if is_sequence else 0
    if not count:
        raise UserError(f"the script's {title} must be a sequence of dicts, with a length and at least one row")

    def read(number: int) -> Any:
        try:
            return thread.run(lambda: dataset[number])
        except Exception as error:
            error.add_note(f"while reading row {number} of the {title}")
            raise

    column = _split_column(read(0))
    if column is None or takes_every_split:
        return read, range(count)
    if hasattr(dataset, "column_names"):  # as in Hugging Face's, which give a column without the rest of the rows
        splits = thread.run(lambda: list(dataset[column]))
    else:
        splits = [read(number).get(column) for number in each("finding splits", range(count), is_quick=True)]
    return read, training_indices([split_of(split) for split in splits])


def _split_column(row: object) -> str | None:
    """Return the key under which a row names its split, if it has one."""
    if not isinstance(row, Mapping):
        return None
    names = [name for name in row if column_name(name) == "split"]
    return names[0] if names else None


def probe_rows(read: Callable[[int], Any], numbers: Sequence[int]) -> set[str]:
    """Return the digests by which a resume knows that a dataset is still the same project. Raises if reads are random.

    A small dataset is read whole. Of a large one, a run of rows at each end is read: most of a run stays when a few
    rows come or go, and one of the two runs stays when many are added before or after the others.
    """
    _refuse_random_reads(read, numbers)
    at_the_ends = {*numbers[:_ROWS_AT_EACH_END], *numbers[-_ROWS_AT_EACH_END:]}
    digests = {_identity(read(number)) for number in sorted(at_the_ends)}

    # A resume needs half of the digests to match. The rows beyond one run might be anywhere in the edited dataset, so
    # placeholders count them as matches. Those stay just under half, so at least one real row must match too.
    placeholders = min(len(numbers) - _ROWS_AT_EACH_END, len(digests) - 1)
    return digests | {f"unseen {index}" for index in range(placeholders)}


def _identity(row: object) -> str:
    """Hash a row's latents, so that its caption and its extras may be edited. A row without any is hashed whole."""
    if not isinstance(row, Mapping):
        return _digest(row)
    latents = {column_name(name): value for name, value in row.items()}.get("latents")
    if latents is None:
        return _digest(row)
    if isinstance(latents, Tensor | np.ndarray):  # hashing megabytes of each row would slow the start
        flat = latents.reshape(-1)
        latents = flat[:: len(flat) // _VALUES_HASHED + 1].tolist()
    return _digest({"latents": latents})


def _refuse_random_reads(read: Callable[[int], Any], numbers: Sequence[int]) -> None:
    """Read a few rows from all over the dataset twice, and raise if that draws random numbers.

    Rows are read ahead and in another thread, so no seed could make such a read repeat at a resume.
    """
    last_place = len(numbers) - 1
    powers_of_two = [2**power for power in range(last_place.bit_length())]
    for place in {0, *powers_of_two}:
        number = numbers[place]
        states_before = _generator_states()
        digest = _digest(read(number))
        digest_again = _digest(read(number))
        if digest != digest_again or _generator_states() != states_before:
            raise UserError(
                f"reading row {number} of the dataset draws random numbers, so a resume could not repeat the run. "
                "Give each window a row of its own, or draw in step_loss from the sample's `generator`"
            )


def _generator_states() -> tuple[object, ...]:
    """Return the states of Python's, NumPy's and torch's global generators, in a form that `==` can compare."""
    _, numpy_key, numpy_place, *_ = np.random.get_state()
    numpy_state = (np.asarray(numpy_key).tobytes(), numpy_place)
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state, torch_state


def _digest(row: object) -> str:
    """Hash a row's arrays, numbers and texts."""
    digest = hashlib.sha256()
    if isinstance(row, Mapping):  # any other row is refused when it is checked
        for value in row.values():
            if isinstance(value, Tensor):
                value = value.detach().cpu().double().numpy()
            if isinstance(value, np.ndarray) and value.dtype != object:
                digest.update(value.tobytes())
            elif isinstance(value, str | int | float | list):
                digest.update(ascii(value).encode())
    return digest.hexdigest()[:16]


def row_checker(
    read: Callable[[int], Any],
    first_number: int,
    base: Base,
    shape: Shape,
    *,
    title: str,
    id_token: str | None,
    caption_column: str | None,
    is_batched: bool,
) -> Callable[[int], Row]:
    """Make a function that reads a row as tensors and a caption, or raises with its number.

    Every row must have the tensors of the first, and in a batch their sizes too.
    """
    frame = (base.vae["latent_channels"], shape.height // 8, shape.width // 8)
    sizes: dict[str, tuple[int, ...]] = {
        "latents": (shape.latent_frames, *frame),
        "text": (base.text_tokens, base.transformer["text_embed_dim"]),
    }
    if base.takes_image:
        sizes["image"] = (1, *frame)

    def read_checked(number: int) -> Row:
        raw_row = read(number)
        with user_input(f"row {number} of the {title} "):
            row = _with_tensors(raw_row, sizes)
            row = _with_caption(row, id_token, caption_column)
            if number != first_number:
                in_one_only = _tensor_names(row) ^ _tensor_names(first_row)
                in_one_only.discard("text")  # T5 can supply that
                if in_one_only:
                    raise UserError(f"and row {first_number} differ in having {min(in_one_only)}")
        return row

    first_row = read_checked(first_number)
    if is_batched:
        sizes |= {name: first_row[name].shape for name in _tensor_names(first_row)}
    return read_checked


def _tensor_names(row: Row) -> set[str]:
    return {name for name, value in row.items() if isinstance(value, Tensor)}


def _with_tensors(raw_row: Any, sizes: Mapping[str, tuple[int, ...]]) -> Row:
    """Copy a row, with its arrays as tensors. Those in `sizes` must have that size."""
    if not isinstance(raw_row, Mapping):
        raise UserError(f"is a {type(raw_row).__name__}, and not a dict")
    row = {}
    for name, value in raw_row.items():
        if column_name(name) in _AXES:
            name = column_name(name)
        if value is None and name != "latents":
            continue
        is_caption = name == "text" and isinstance(value, str)
        if not is_caption and (name in sizes or isinstance(value, Tensor | np.ndarray)):
            value = _as_tensor(name, value, sizes.get(name))
        row[name] = value
    if "image" in sizes and "image" not in row:
        raise UserError("has no image, which an image-to-video model needs: the latents of its first frame alone")
    if "latents" not in row and "latent" in row:
        raise UserError("has a latent, and no latents: rename it")
    return row


def _as_tensor(name: str, value: Any, size: tuple[int, ...] | None) -> Tensor:
    """Turn a row's array into a tensor on the CPU, with floats in fp32, or raise if it cannot be trained on."""
    try:
        tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"has no array of numbers as its {name}") from None
    if size and tensor.shape != size:
        advice = _size_advice(name, tensor.shape, size)
        raise UserError(f"has {name} of the shape {list(tensor.shape)}, and needs {advice}")
    if not tensor.is_floating_point():
        if size and name in _AXES:
            raise UserError(
                f"has whole numbers ({tensor.dtype}) as its {name}. If they are the bits of bf16 or fp16 values, "
                "view them as that type first"
            )
        return tensor
    if not tensor.float().isfinite().all():
        raise UserError(f"has values in its {name} that are not finite")
    return tensor.float()


def _size_advice(name: str, shape: Sequence[int], size: Sequence[int]) -> str:
    """Say which size a tensor needs, and how to get there."""
    if name not in _AXES:
        return f"{list(size)}, as in the first row"
    needed = f"{list(size)}, with the axes ({_AXES[name]})"
    if sorted(shape) == sorted(size):
        return f"{needed}: put its axes in that order"
    if name != "text" and len(shape) == len(size) and shape[1] == size[1]:
        return f"{needed}, by --max_num_frames, --height and --width"
    return needed


def _with_caption(row: Row, id_token: str | None, caption_column: str | None) -> Row:
    """Give a row its final `caption`. If that gains the trigger word, the row's embedding under `text` is dropped."""
    cells = {column_name(name): value for name, value in row.items() if not isinstance(value, Tensor)}
    has_embedding = isinstance(row.get("text"), Tensor)
    has_words = any(isinstance(value, str) for name, value in cells.items() if name != "split")
    is_needed = has_words and not has_embedding  # then one of those must be the caption
    columns = find_columns([cells], caption_column, CAPTION_COLUMNS, "--caption_column", is_needed)

    row_caption = tidy_caption(cell_text(cells, columns)).replace("\n", " ")
    caption = with_trigger_word(row_caption, id_token)
    if not (caption or has_embedding):
        raise UserError("has neither a text, which is T5's output, nor a caption")
    if has_embedding and caption and not row_caption:
        raise UserError('has no caption to put --id_token before: give it one, or pass --id_token ""')
    keeps_embedding = has_embedding and caption == row_caption
    if not keeps_embedding:
        row = {name: value for name, value in row.items() if name != "text"}
    return row | {"caption": caption}
