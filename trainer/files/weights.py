"""Check and read tensor files that may come from anywhere, and map a model's weights without loading them."""

import codecs
import json
import mmap
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..console import warn
from ..errors import UserError, first_few
from ..toolbox import checkpointing

_MAPPED_BYTES = 2**27  # the size of one mapping, unless a tensor is larger
_ZIP_MAGIC = b"PK\x03\x04"  # torch.save writes a zip archive
_WEB_PAGE = "is a web page that was saved in place of the weights: use the download button on that page"
TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", ".npz")


def check_weights(files: Iterable[Path]) -> None:
    """Raise ValueError for a missing shard, a cut-off download or a Git LFS pointer. Only the headers are read."""
    for path in files:
        if not path.is_file():
            raise ValueError(f"{path} is missing: download the model again")
        if path.suffix == ".safetensors":
            read_metadata(path)


def read_metadata(path: Path) -> dict[str, str]:
    """Read the metadata in a safetensors file's header. Raises ValueError if the file is incomplete or unreadable."""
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
        if "1455" in str(error):  # Windows' ERROR_COMMITMENT_LIMIT
            raise ValueError(f"{path} cannot be mapped, as Windows' page file is too small: enlarge it") from error
        raise ValueError(f"cannot read {path}: {error}") from error


def is_web_page(path: Path) -> bool:
    """Return whether a download holds the page about a file, or a login page, in place of the file."""
    with open(path, "rb") as file:
        head = file.read(256).removeprefix(codecs.BOM_UTF8)
    return bool(re.match(rb"\s*<(!doctype html|html|head)", head, re.I))


def mapped_weights(folder: Path, variant: str | None = None) -> dict[str, Tensor]:
    """Memory-map a folder's tensors. A tensor takes RAM only once it is changed, and the files never change."""
    tensors: dict[str, Tensor] = {}
    for path in checkpointing.weight_files(folder, variant):
        if path.suffix == ".safetensors":
            tensors |= _mapped_file(path)
        else:
            tensors |= checkpointing.read_weight_file(path)
    return tensors


def _mapped_file(path: Path) -> dict[str, Tensor]:
    """Map a safetensors file in pieces, since pages stay resident while any tensor of their mapping lives."""
    with safe_open(path, "pt") as file:
        layout = {name: file.get_tensor(name).to("meta") for name in file.offset_keys()}  # shapes and types, in order
    file_size = path.stat().st_size
    # The tensors follow the header and each other without gaps, up to the file's end.
    offset = file_size - sum(meta.nbytes for meta in layout.values())

    tensors = {}
    piece_start = piece_end = 0
    with open(path, "rb") as raw:
        for name, meta in layout.items():
            if offset + meta.nbytes > piece_end:
                piece_start = offset - offset % mmap.ALLOCATIONGRANULARITY
                piece_end = min(file_size, offset + max(meta.nbytes, _MAPPED_BYTES))
                piece = mmap.mmap(raw.fileno(), piece_end - piece_start, access=mmap.ACCESS_COPY, offset=piece_start)
            if meta.numel():
                flat = torch.frombuffer(piece, dtype=meta.dtype, count=meta.numel(), offset=offset - piece_start)
                tensors[name] = flat.view(meta.shape)
            else:  # `frombuffer` refuses an empty tensor
                tensors[name] = torch.empty_like(meta, device="cpu")
            offset += meta.nbytes
    return tensors


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read all the tensors of a small file: safetensors, or torch's format with `weights_only`. All must be finite."""
    if is_web_page(path):
        raise UserError(f"{path} {_WEB_PAGE}")
    with open(path, "rb") as file:
        is_torch = file.read(4) == _ZIP_MAGIC or path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True) if is_torch else load_file(path)
    except Exception as error:  # a damaged archive raises almost any type
        kind = "a file of plain tensors from torch.save" if is_torch else f"a whole safetensors file ({error})"
        raise UserError(f"{path} is not {kind}") from error

    if not _is_state_dict(tensors):
        raise UserError(f"{path} holds something other than tensors by name, such as a whole training state")
    diverged = [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()]
    if diverged:
        raise UserError(f"{path} holds values that are not finite, in {first_few(diverged)}: its training had diverged")
    if not is_torch:
        _warn_if_changed(path, tensors)
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _is_state_dict(contents: object) -> bool:
    if not isinstance(contents, dict):
        return False
    return all(type(name) is str and torch.is_tensor(value) for name, value in contents.items())


def _warn_if_changed(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Warn if an export does not match its checksum. A tool may have edited it on purpose, so it is still used."""
    checksum = read_metadata(path).get(checkpointing.CHECKSUM_NOTE)
    if checksum and checksum != checkpointing.tensors_checksum(tensors):
        warn(f"{path} is damaged, or was changed after it was exported: its tensors do not match their checksum")


def read_tensor(path: Path) -> Tensor:
    """Read the one tensor of a file that is paired with a clip. No code in the file is run."""
    if path.suffix.lower() not in TENSOR_SUFFIXES:
        raise UserError(f"is not a tensor file ({', '.join(TENSOR_SUFFIXES)})")
    try:
        contents = _load_by_suffix(path)
        values = list(contents.values()) if isinstance(contents, Mapping) else [contents]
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


def _load_by_suffix(path: Path) -> object:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return load_file(path)
    if suffix in (".npy", ".npz"):
        return np.load(path, allow_pickle=False)
    return torch.load(path, map_location="cpu", weights_only=True)


def join_shards(folder: Path, path: Path, rename: Callable[[str], str] = str) -> None:
    """Turn a folder of safetensors shards into one file, which safetensors could write only from memory.

    A safetensors file is the length of its header in 8 bytes, the header as JSON, and the tensors' bytes. Those are
    copied shard by shard, and each shard is then removed, so this needs little memory or room on the disk.
    """
    shards = checkpointing.weight_files(folder)
    header = json.dumps(_joined_header(shards, rename)).encode()
    header += b" " * (-len(header) % 8)  # so that the tensors start at a multiple of 8 bytes
    with checkpointing.atomic_file(path) as partial, open(partial, "wb") as joined:
        joined.write(len(header).to_bytes(8, "little") + header)
        for shard in shards:
            with open(shard, "rb") as file:
                _read_header(file)
                shutil.copyfileobj(file, joined)
            shard.unlink()
    shutil.rmtree(folder)


def _joined_header(shards: list[Path], rename: Callable[[str], str]) -> dict[str, Any]:
    """Return the header for one file that holds all of these shards' bytes, one shard after another."""
    header = {}
    shard_start = 0
    for shard in shards:
        with open(shard, "rb") as file:
            entries = json.loads(_read_header(file))
            data_size = shard.stat().st_size - file.tell()
        metadata = entries.pop("__metadata__")
        del metadata[checkpointing.CHECKSUM_NOTE]  # which covers only this shard
        header["__metadata__"] = metadata
        for name, entry in entries.items():
            offsets = [shard_start + offset for offset in entry["data_offsets"]]
            header[rename(name)] = entry | {"data_offsets": offsets}
        shard_start += data_size
    return header


def _read_header(file: BinaryIO) -> bytes:
    """Read a safetensors file's header, which leaves the file at its first tensor."""
    length = int.from_bytes(file.read(8), "little")
    return file.read(length)
