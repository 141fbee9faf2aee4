"""Check and read tensor files that may come from anywhere, and map a model's weights without loading them."""

import json
import mmap
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..console import warn
from ..errors import UserError, first_few
from ..toolbox import checkpointing

_MAPPED_BYTES = 2**27
_WEB_PAGE = "is a web page that was saved in place of the weights: use the download button on that page"
TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", ".npz")


def check_weights(files: Iterable[Path]) -> None:
    """Find a missing shard, a cut-off download or a Git LFS pointer, from the headers alone."""
    for path in files:
        if not path.is_file():
            raise ValueError(f"{path} is missing: download the model again")
        if path.suffix == ".safetensors":
            read_metadata(path)


def read_metadata(path: Path) -> dict[str, str]:
    """Read a safetensors file's header notes. Raises ValueError if the file is incomplete, or cannot be read."""
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        if is_web_page(path):
            raise ValueError(f"{path} {_WEB_PAGE}") from error
        raise ValueError(f"{path} is not a whole safetensors file ({error}): download it again") from error
    except OSError as error:
        if "1455" in str(error):  # Windows' number
            raise ValueError(f"{path} cannot be mapped, as Windows' page file is too small: enlarge it") from error
        raise ValueError(f"cannot read {path}: {error}") from error


def is_web_page(path: Path) -> bool:
    """Whether a download holds the page about a file, or a login page, in place of the file."""
    with open(path, "rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head)", file.read(256), re.I))


def mapped_weights(folder: Path, variant: str | None = None) -> dict[str, Tensor]:
    """Memory-map a folder's tensors. One takes RAM only once it is changed, and the files never change."""
    tensors: dict[str, Tensor] = {}
    for path in checkpointing.weight_files(folder, variant):
        tensors |= _mapped_file(path) if path.suffix == ".safetensors" else checkpointing.read_weight_file(path)
    return tensors


def _mapped_file(path: Path) -> dict[str, Tensor]:
    """Map a safetensors file in pieces, since pages stay resident while any tensor of their mapping lives."""
    with safe_open(path, "pt") as file:
        layout = {name: file.get_tensor(name).to("meta") for name in file.offset_keys()}
    size = path.stat().st_size
    place = size - sum(tensor.nbytes for tensor in layout.values())  # the format allows no gaps
    tensors, start, end = {}, 0, 0
    with open(path, "rb") as raw:
        for name, tensor in layout.items():
            if place + tensor.nbytes > end:
                start = place - place % mmap.ALLOCATIONGRANULARITY
                end = min(size, place + max(tensor.nbytes, _MAPPED_BYTES))
                piece = mmap.mmap(raw.fileno(), end - start, access=mmap.ACCESS_COPY, offset=start)
            if tensor.numel():
                flat = torch.frombuffer(piece, dtype=tensor.dtype, count=tensor.numel(), offset=place - start)
            tensors[name] = flat.view(tensor.shape) if tensor.numel() else torch.empty_like(tensor, device="cpu")
            place += tensor.nbytes
    return tensors


def read_tensors(path: Path) -> dict[str, Tensor]:
    """All the tensors of a small file: safetensors, or torch's format read with `weights_only`. All must be finite."""
    if is_web_page(path):
        raise UserError(f"{path} {_WEB_PAGE}")
    with open(path, "rb") as file:
        is_torch = file.read(4) == b"PK\x03\x04" or path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True) if is_torch else load_file(path)
    except Exception as error:  # a damaged archive raises almost any type
        kind = "a file of plain tensors from torch.save" if is_torch else f"a whole safetensors file ({error})"
        raise UserError(f"{path} is not {kind}") from error
    if not isinstance(tensors, dict) or not all(type(k) is str and torch.is_tensor(v) for k, v in tensors.items()):
        raise UserError(f"{path} holds something other than tensors by name, such as a whole training state")
    if broken := [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()]:
        raise UserError(f"{path} holds values that are not finite, in {first_few(broken)}: its training had diverged")
    recorded = None if is_torch else read_metadata(path).get(checkpointing.CHECKSUM_NOTE)
    if recorded and recorded != checkpointing.tensors_checksum(
        tensors
    ):  # a tool may have edited it, so it is still used
        warn(f"{path} is damaged, or was changed after it was exported: its tensors do not match their checksum")
    return {name: tensor.clone() for name, tensor in tensors.items()}


def read_tensor(path: Path) -> Tensor:
    """Read the one tensor of a file that is paired with a clip. No code in the file is run."""
    if path.suffix.lower() not in TENSOR_SUFFIXES:
        raise UserError(f"is not a tensor file ({', '.join(TENSOR_SUFFIXES)})")
    try:
        found = _load(path)
        values = list(found.values()) if isinstance(found, Mapping) else [found]
        tensors = [torch.as_tensor(value) for value in values]
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # each reader has its own types, and a damaged archive raises almost any
        raise UserError(f"is damaged, or holds something other than numbers ({type(error).__name__})") from error
    if len(tensors) != 1:
        raise UserError(f"holds {len(tensors)} tensors, not one")
    if not tensors[0].isfinite().all():
        raise UserError("holds values that are not finite")
    return tensors[0].detach()


def _load(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return load_file(path)
    if suffix in (".npy", ".npz"):
        return np.load(path, allow_pickle=False)
    return torch.load(path, map_location="cpu", weights_only=True)


def join_shards(folder: Path, path: Path, rename: Callable[[str], str] = str) -> None:
    """Turn a folder of safetensors shards into one file, which safetensors could write only from memory.

    The bytes are copied shard by shard, and each is then removed, so it needs little memory or room on the disk.
    """
    shards, header, end = checkpointing.weight_files(folder), {}, 0
    for shard in shards:
        with open(shard, "rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            size = shard.stat().st_size - file.tell()
        header["__metadata__"] = entries.pop("__metadata__")
        del header["__metadata__"][checkpointing.CHECKSUM_NOTE]  # which is of one shard
        for name, entry in entries.items():
            header[rename(name)] = entry | {"data_offsets": [end + offset for offset in entry["data_offsets"]]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with checkpointing.atomic_file(path) as partial, open(partial, "wb") as joined:
        joined.write(len(text).to_bytes(8, "little") + text)
        for shard in shards:
            with open(shard, "rb") as file:
                file.seek(8 + int.from_bytes(file.read(8), "little"))
                shutil.copyfileobj(file, joined)
            shard.unlink()
    shutil.rmtree(folder)
