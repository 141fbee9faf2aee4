"""Read and write tensor files. A model's weights are read one tensor at a time, and written one shard at a time."""

import errno
import json
import mmap
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from .console import warn
from .errors import RunError, UserError, first_few
from .toolbox import atomic_file

_SHARD = r"(-\d+-of-\d+)?"
_CHECKSUM = "cogtune_crc32"
_MAPPED_BYTES = 2**27
TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", ".npz")


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """The shards in `folder`: those that its index lists, else its safetensors, `.bin` or `.pt` files."""
    tag = rf"\.{re.escape(variant)}" if variant else ""
    names = sorted(path.name for path in folder.glob("*"))
    for suffix in ("safetensors", "bin", "pt"):
        for index in (name for name in names if re.fullmatch(rf"[^.]+\.{suffix}\.index{tag}\.json", name)):
            listed = json.loads((folder / index).read_text(encoding="utf-8"))["weight_map"].values()
            return [folder / name for name in sorted(set(listed))]
        if found := [folder / name for name in names if re.fullmatch(rf"[^.]+{tag}{_SHARD}\.{suffix}", name)]:
            return found
    raise ValueError(f"{folder} holds no weights" + (f" of the variant {variant}" if variant else ""))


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
        raise ValueError(f"{path} is not a whole safetensors file ({error}): download it again") from error
    except OSError as error:
        if "1455" in str(error):  # Windows' number
            raise ValueError(f"{path} cannot be mapped, as Windows' page file is too small: enlarge it") from error
        raise ValueError(f"cannot read {path}: {error}") from error


def weight_readers(folder: Path, variant: str | None = None) -> dict[str, Callable[[Any], Tensor]]:
    """For each tensor's name, a function that reads an index of it: `...` for all, a slice for some rows."""

    def from_safetensors(path: Path, name: str) -> Callable[[Any], Tensor]:
        def read(index: Any) -> Tensor:
            with safe_open(path, "pt") as file:  # opened anew, so that mapped pages do not pile up
                return file.get_slice(name)[index].clone()

        return read

    readers: dict[str, Callable[[Any], Tensor]] = {}
    for path in weight_files(folder, variant):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                readers |= {name: from_safetensors(path, name) for name in file.offset_keys()}
        else:
            readers |= {name: tensor.__getitem__ for name, tensor in _torch_file(path).items()}
    return readers


def read_weights(folder: Path, variant: str | None = None) -> dict[str, Tensor]:
    return {name: read(...) for name, read in weight_readers(folder, variant).items()}


def mapped_weights(folder: Path, variant: str | None = None) -> dict[str, Tensor]:
    """Memory-map a folder's tensors. One takes RAM only once it is changed, and the files never change."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(folder, variant):
        if path.suffix != ".safetensors":
            tensors |= _torch_file(path)
        else:
            tensors |= _mapped_file(path)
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


def _torch_file(path: Path) -> dict[str, Tensor]:
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    state = state.get("module", state)  # DeepSpeed's wrapper
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}


def stored_layout(folder: Path, variant: str | None = None) -> dict[str, Tensor]:
    """A folder's tensors with their shapes and types, and no data."""
    return {name: tensor.to("meta") for name, tensor in mapped_weights(folder, variant).items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """All the tensors of a small file: safetensors, or torch's format read with `weights_only`. All must be finite."""
    with open(path, "rb") as file:
        is_torch = file.read(4) == b"PK\x03\x04" or path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True) if is_torch else load_file(path)
    except Exception as error:  # a damaged archive raises almost any type
        kind = "a file of plain tensors from torch.save" if is_torch else f"a whole safetensors file ({error})"
        raise UserError(f"{path} is not {kind}") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in tensors.items()
    ):
        raise UserError(f"{path} holds something other than tensors by name, such as a whole training state")
    if broken := _not_finite(tensors):
        raise UserError(f"{path} holds values that are not finite, in {first_few(broken)}: its training had diverged")
    recorded = None if is_torch else read_metadata(path).get(_CHECKSUM)
    if recorded and recorded != _checksum(tensors):  # a tool may have edited it and kept the header, so it is used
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


def write_weights(
    folder: Path | None,
    shapes: Mapping[str, torch.Size],
    fetch: Callable[[str], Tensor],
    config: Mapping[str, Any],
    dtype: torch.dtype,
    notes: Mapping[str, str] | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a transformer that `from_pretrained` loads, holding one shard in memory at a time.

    With no `folder`, fetch every tensor in the same order and keep none: the other ranks' side of a gather.
    """
    from diffusers import __version__
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=lambda shape: shape.numel() * dtype.itemsize,
        filename_pattern="diffusion_pytorch_model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        shard = {}
        for name in names:
            tensor = fetch(name)
            if folder:
                shard[name] = tensor.detach().to("cpu", dtype).contiguous()
        if folder:
            save_tensors(shard, folder / file, {"format": "pt", **(notes or {})})
    if folder:
        header = {"_class_name": "CogVideoXTransformer3DModel", "_diffusers_version": __version__}
        (folder / "config.json").write_text(json.dumps(header | dict(config), indent=2))
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_tensors(tensors: dict[str, Tensor], path: Path, header: dict[str, str]) -> None:
    """Write a safetensors file with a checksum in its header. Tensors that are not finite are refused."""
    if broken := _not_finite(tensors):
        raise RunError(
            f"{broken[0]} is not finite in {tensors[broken[0]].dtype}, so it is not exported. If it is only too large "
            "for that type, run export.py on the last checkpoint with --save_dtype fp32"
        )
    path.touch()
    mode = path.stat().st_mode  # the umask's. safetensors puts a private temporary file in its place
    try:
        save_file(tensors, path, header | {_CHECKSUM: _checksum(tensors)})
    except SafetensorError as error:  # it only quotes the system's reason
        raise OSError(errno.EIO, str(error), str(path)) from error
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def join_shards(folder: Path, path: Path, rename: Callable[[str], str] = str) -> None:
    """Turn a folder of safetensors shards into one file, which safetensors could write only from memory.

    The bytes are copied shard by shard, and each is then removed, so it needs little memory or room on the disk.
    """
    shards, header, end = weight_files(folder), {}, 0
    for shard in shards:
        with open(shard, "rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            size = shard.stat().st_size - file.tell()
        header["__metadata__"] = {name: note for name, note in entries.pop("__metadata__").items() if name != _CHECKSUM}
        for name, entry in entries.items():
            header[rename(name)] = entry | {"data_offsets": [end + offset for offset in entry["data_offsets"]]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_file(path) as partial, open(partial, "wb") as joined:
        joined.write(len(text).to_bytes(8, "little") + text)
        for shard in shards:
            with open(shard, "rb") as file:
                file.seek(8 + int.from_bytes(file.read(8), "little"))
                shutil.copyfileobj(file, joined)
            shard.unlink()
    shutil.rmtree(folder)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()]
