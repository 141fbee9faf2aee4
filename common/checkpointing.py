"""Save and load a run's state, and export its weights, plain or sharded. Imports no sibling, so it can be copied alone.

A checkpoint is a folder `checkpoint-N` with `checkpoint.json` (format version, step, checksums, the caller's notes)
and either `state.pt` or, for sharded parameters, `shards/` from torch.distributed.checkpoint.
"""

import errno
import hashlib
import inspect
import io
import json
import os
import pickle
import re
import shutil
import time
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

FORMAT_VERSION = 1
# A module's name to (down, up), with alpha / rank folded into `up`: the layer gains up @ down. Loaders differ in
# whether they honour an alpha, so every file says alpha = rank and none of them can get the strength wrong.
Adapter = dict[str, tuple[Tensor, Tensor]]
LORA_FILES = {
    "diffusers": "pytorch_lora_weights.safetensors",
    "peft": "peft/adapter_model.safetensors",
    "kohya": "kohya.safetensors",
    "comfyui": "comfyui.safetensors",
}
CHECKSUM_NOTE = "cogtune_crc32"
_COMFYUI = {f"attn1.to_{name}": name for name in "qkv"} | {"attn1.to_out.0": "attn_out"}
_COMFYUI |= {"ff.net.0.proj": "ff_proj", "ff.net.2": "ff_out"}
_STATE_FILES = ("checkpoint.json", "state.pt")
_WHOLE = ".whole"  # marks a finished folder that could not be given its name
_RETRY_SECONDS = (0.05, 0.2, 0.5, 1, 2)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)  # 524 is NFS's ENOTSUPP
_INDEX_TYPES = (
    r"torch\.distributed\.checkpoint\.(metadata:(\w*Meta\w*|TensorProperties|_MEM_FORMAT_ENCODING)|filesystem:_StorageInfo)"
    r"|torch:(Size|b?float\d+|u?int\d+|bool)|torch\.serialization:_get_layout|pathlib(\._local)?:\w*Path"
)


class DamagedCheckpoint(ValueError):
    """A checkpoint that is not as it was written."""


def named_trainable(parts: nn.Module | Iterable[nn.Module]) -> dict[str, nn.Parameter]:
    """The trainable parameters of a model, or of several parts of one (pipeline stages), by their names in it."""
    params: dict[str, nn.Parameter] = {}
    for part in [parts] if isinstance(parts, nn.Module) else parts:
        for name, p in part.named_parameters():
            if p.requires_grad and params.setdefault(name, p) is not p:
                raise ValueError(f"two model parts have a parameter named {name}: keep the whole model's names")
    return params


@contextmanager
def atomic_file(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `path` only when it is complete and, with `sync`, on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if sync:
            _sync(partial)
        move(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def atomic_folder(path: Path, all_ranks: bool = False) -> Iterator[Path]:
    """As `atomic_file`, for a folder. A folder that is left empty is dropped.

    With `all_ranks`, every rank must enter, all get the same folder, and it is in place when any of them leaves.
    Without, no rank waits for another, so rank 0 may enter alone.
    """
    is_together = all_ranks and dist.is_initialized()
    is_owner = not is_together or _rank() == 0
    tag = "" if is_together or _rank() == 0 else f".rank{_rank()}"
    partial = path.with_name(f".{path.name}{tag}.partial")

    def meet() -> None:
        if is_together:
            dist.barrier()

    if is_owner:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    try:
        meet()
        yield partial
        meet()
        entries = list(partial.rglob("*")) if is_owner else []
        for entry in entries:
            _sync(entry)
    except BaseException:
        if is_owner:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    if entries:
        _sync(partial)
        _put_in_place(partial, path)
    elif is_owner:
        shutil.rmtree(partial, ignore_errors=True)
    meet()


def check_output_folder(folder: Path) -> None:
    """Make the folder, and raise unless `atomic_folder` can work there. Some mounts of buckets rename no folders."""
    trial = folder / f".{uuid.uuid4().hex}.partial"
    renamed = trial.with_suffix(".renamed")
    trial.mkdir(parents=True)
    try:
        (trial / "file").touch()
        try:
            move(trial, renamed)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise ValueError(
                f"the file system of {folder} cannot rename folders ({error.strerror}), which a safe save needs. "
                "Write to a local disk, and copy the results there"
            ) from error
    finally:
        shutil.rmtree(trial, ignore_errors=True)
        shutil.rmtree(renamed, ignore_errors=True)


@contextmanager
def locked(path: Path, refusal: str, is_reentrant: bool = False) -> Iterator[bool]:
    """Hold a lock on this file, or raise ValueError with the `refusal` if another process has it.

    Yields whether it is held, since some network file systems have no locks.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(os.path.realpath(path), is_singleton=is_reentrant)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"{refusal}. If none is, on any machine, delete its lock {path}") from None
    except NotImplementedError:
        pass
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


def remember_folder(folder: Path) -> str:
    """Return a key for a folder, which only this machine can turn back into its path. It suits a published file."""
    from huggingface_hub import cached_assets_path

    path = os.path.abspath(folder)
    key = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    with suppress(OSError), atomic_file(cached_assets_path("cogtune") / key, sync=False) as partial:
        partial.write_bytes(os.fsencode(path))
    return key


def recall_folder(key: str) -> str | None:
    """Return the path that `remember_folder` gave this key for, if it did so on this machine."""
    from huggingface_hub import cached_assets_path

    with suppress(OSError):
        if re.fullmatch("[0-9a-f]{16}", key):
            return os.fsdecode((cached_assets_path("cogtune") / key).read_bytes())
    return None


def move(source: Path, target: Path) -> None:
    """Rename, and try again for a few seconds: on Windows, a virus scanner holds new files for a while."""
    for pause in _RETRY_SECONDS:
        try:
            return os.replace(source, target)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR, errno.EXDEV, errno.EROFS):
                raise
            time.sleep(pause)
    os.replace(source, target)


def checkpoint_folders(folder: Path) -> list[Path]:
    """Every `checkpoint-N` in `folder`, whole or not, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted((path for path in found if path.is_dir()), key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """The complete checkpoints in `folder`, oldest first."""
    return [path for path in checkpoint_folders(folder) if (path / "checkpoint.json").exists()]


def recover_checkpoints(folder: Path) -> None:
    """Rename any checkpoint that was written completely, but could not be renamed at the time."""
    for mark in folder.glob(f".checkpoint-*.partial/{_WHOLE}"):
        path = folder / mark.parent.name.removeprefix(".").removesuffix(".partial")
        if not path.exists():
            move(mark.parent, path)
            (path / _WHOLE).unlink()


def prune_checkpoints(folder: Path, keep: int | None, spare: Collection[Path] = ()) -> None:
    """Remove all but the newest `keep` (None keeps all) and those in `spare`, and whatever a killed save left.

    Only rank 0 acts.
    """
    if _rank() > 0:
        return
    for leftover in folder.glob(".checkpoint-*"):
        if not (leftover / _WHOLE).exists():
            shutil.rmtree(leftover, ignore_errors=True)
    for path in list_checkpoints(folder)[:-keep] if keep else []:
        if path not in spare:
            shutil.rmtree(_hide(path), ignore_errors=True)


def read_checkpoint_info(folder: Path) -> dict[str, Any]:
    """Read checkpoint.json. Raises DamagedCheckpoint if it is missing or does not match its checksum."""
    with _as_damage(f"{folder} is not a complete checkpoint: its checkpoint.json cannot be read"):
        info = json.loads((folder / "checkpoint.json").read_text(encoding="utf-8"))
        version = int(info["format_version"])
    if version > FORMAT_VERSION:
        raise ValueError(f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}: upgrade")
    has_basics = all(isinstance(info.get(key), int) for key in ("step", "sharded", "ema"))
    if not has_basics or (info.keys() & {"checksum", "files"} and info.get("checksum") != _info_checksum(info)):
        raise DamagedCheckpoint(f"{folder / 'checkpoint.json'} is damaged")
    return info


def verify_checkpoint(folder: Path) -> dict[str, Any]:
    """Read all of a checkpoint's state against its checksums, and return its description. One process is enough."""
    info = read_checkpoint_info(folder)
    index = shard_reader(folder).read_metadata() if info["sharded"] else None
    if "files" not in info:
        _verify_archives(folder, index)
    for name, checksum in info.get("files", {}).items():
        if not (folder / name).is_file() or _file_checksum(folder / name) != checksum:
            raise DamagedCheckpoint(f"{folder / name} is missing or damaged")
    return info


def save_state(
    folder: Path,
    step: int,
    params: Mapping[str, Tensor],
    optimizer: Optimizer,
    ema: Mapping[str, Tensor] | None = None,
    scaler: torch.amp.GradScaler | None = None,
    notes: Mapping[str, Any] | None = None,
    sharded: bool = False,
) -> None:
    """Write everything that a resume needs into `folder` (see `atomic_folder`). Every rank calls it.

    Parameters of FSDP2 are saved as shards. Pass `sharded` for plain ones that differ between ranks, as pipeline stages
    do. Files that are in the folder already get checksums too.
    """
    leader = _rank() == 0
    sharded = sharded or any(_is_sharded(p) for p in params.values())
    if sharded:
        folder = _from_all_ranks(folder)[0]  # without `all_ranks`, each has one of its own
    own_files = [path for path in folder.glob("*") if path.is_file() and path.name not in _STATE_FILES]
    files = {path.name: _file_checksum(path) for path in own_files} if leader else {}
    state: dict[str, Any] = {
        "weights": {name: p.detach() for name, p in params.items()},
        "optimizer": _optimizer_state(optimizer, params),
        "ema": dict(ema or {}),
    }
    groups = [_without_settings(optimizer, group) for group in optimizer.param_groups]
    running = {"each_group": groups, "shared": _shared_state(optimizer, params)}
    scaler_state = scaler.state_dict() if scaler else {}
    if sharded:
        import torch.distributed.checkpoint as dcp

        try:
            dcp.save(state, checkpoint_id=folder / "shards")
        except dcp.CheckpointException as error:
            raise _write_failure(folder, [failure for failure, _ in error.failures.values()]) from error
        files |= _shard_checksums(folder)
        if leader and (any(running["each_group"]) or any(running["shared"]) or scaler_state):
            files |= _save_plain_state(folder, running | {"scaler": scaler_state})
    elif leader:
        files |= _save_plain_state(folder, state | running | {"scaler": scaler_state})
    if leader:
        info = {"format_version": FORMAT_VERSION, "step": step, "sharded": sharded, "ema": bool(ema), **(notes or {})}
        info = json.loads(json.dumps(info | {"files": files}))
        info["checksum"] = _info_checksum(info)
        (folder / "checkpoint.json").write_text(json.dumps(info, indent=1), encoding="utf-8")


@torch.no_grad()
def load_state(
    folder: Path,
    params: Mapping[str, Tensor],
    optimizer: Optimizer,
    ema: Mapping[str, Tensor] | None = None,
    scaler: torch.amp.GradScaler | None = None,
    verify: bool = True,
) -> int:
    """Restore in place and return the step. The optimizer keeps the learning rate and options that it was built with.

    An average that the checkpoint lacks starts from the restored weights.
    """
    info = verify_checkpoint(folder) if verify else read_checkpoint_info(folder)
    if info["sharded"]:
        _load_shards(folder, params, optimizer, ema if info["ema"] else None)
        state = read_plain_state(folder) if "state.pt" in info.get("files", ()) else {}
        if state:
            _load_optimizer_state(optimizer, params, _optimizer_state(optimizer, params), state)
    else:
        state = read_plain_state(folder)
        if any(_is_sharded(value) and value.device_mesh.size() > 1 for value in state["weights"].values()):
            raise DamagedCheckpoint(f"{folder} holds only rank 0's part of each sharded parameter")
        _check_same_parameters(folder, {name: value.shape for name, value in state["weights"].items()}, params)
        for name, p in params.items():
            p.copy_(state["weights"][name])
        for name in state["ema"] if ema else ():
            ema[name].copy_(state["ema"][name])  # type: ignore[index]
        _load_optimizer_state(optimizer, params, state["optimizer"], state)
    if scaler and state.get("scaler"):
        scaler.load_state_dict(state["scaler"])
    if ema and not info["ema"]:
        for name, average in ema.items():
            average.copy_(params[name])
    return info["step"]


def read_plain_state(folder: Path) -> dict[str, Any]:
    """Read an unsharded checkpoint's state.pt, without running any code from it."""
    with suppress(ImportError):
        import torchao.optim  # noqa: F401  (declares its low-bit tensors safe for weights_only)
    with _as_damage(f"{folder / 'state.pt'} is missing or damaged: use an earlier checkpoint"):
        return torch.load(folder / "state.pt", map_location="cpu", weights_only=True)


def write_adapter(
    folder: Path,
    adapter: Mapping[str, tuple[Tensor, Tensor]],
    formats: Iterable[str] = ("diffusers",),
    dtype: torch.dtype = torch.float32,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Write one file per format into `folder`. `notes` go into each file's header.

    Sharded matrices are gathered, so then every rank calls it, and rank 0 writes.
    """
    if any(_is_sharded(down) for down, _ in adapter.values()):
        adapter = {module: (whole_tensor(down), whole_tensor(up)) for module, (down, up) in adapter.items()}
        if _rank() > 0:
            return
    rank = max(len(down) for down, _ in adapter.values())
    config = {"r": rank, "lora_alpha": rank, "target_modules": sorted(adapter)}
    for lora_format in formats:
        tensors, header = {}, dict(notes or {})
        for module, (down, up) in adapter.items():
            down_key, up_key = adapter_keys(module, lora_format)
            tensors[down_key] = nn.functional.pad(down, (0, 0, 0, rank - len(down))).to(dtype)  # loaders want one rank
            tensors[up_key] = nn.functional.pad(up, (0, rank - len(down))).to(dtype)
            if lora_format in ("kohya", "comfyui"):
                tensors[down_key.rsplit(".", 2)[0] + ".alpha"] = torch.tensor(float(rank))
        if lora_format == "diffusers":
            header["lora_adapter_metadata"] = json.dumps({f"transformer.{k}": v for k, v in config.items()})
        save_tensors(tensors, folder / LORA_FILES[lora_format], header)
        if lora_format == "peft":
            with atomic_file(folder / "peft/adapter_config.json") as partial:
                partial.write_text(json.dumps({"peft_type": "LORA"} | config, indent=2))


def read_own_adapter(folder: Path, modules: Iterable[str], lora_format: str = "diffusers") -> Adapter:
    """Read back these modules from a file of `write_adapter`. Other trainers' files may have another alpha."""
    with safe_open(folder / LORA_FILES[lora_format], "pt") as file:
        if CHECKSUM_NOTE not in (file.metadata() or {}):
            raise ValueError(f"the adapter in {folder} was not written by write_adapter, so its strength is not known")
        keys = {module: adapter_keys(module, lora_format) for module in modules}
        return {module: (file.get_tensor(down), file.get_tensor(up)) for module, (down, up) in keys.items()}


def adapter_keys(module: str, lora_format: str) -> tuple[str, str]:
    """Return a format's names for a module's two matrices."""
    if lora_format == "kohya":
        key = "lora_unet_" + module.replace(".", "_")
        return f"{key}.lora_down.weight", f"{key}.lora_up.weight"
    if lora_format not in LORA_FILES:
        raise ValueError(f"unknown format {lora_format!r}: choose from {', '.join(LORA_FILES)}")
    if lora_format == "comfyui" and module.split(".", 2)[-1] not in _COMFYUI:
        raise ValueError(f"the comfyui format has no name for {module}: it covers {', '.join(_COMFYUI)}")
    prefix = {"diffusers": "transformer.", "peft": "base_model.model.", "comfyui": "diffusion_model."}[lora_format]
    key = prefix + (comfyui_name(f"{module}.") if lora_format == "comfyui" else f"{module}.")
    return f"{key}lora_A.weight", f"{key}lora_B.weight"


def comfyui_name(name: str) -> str:
    """Return the name that ComfyUI's own CogVideoX has for one of the transformer's tensors."""
    for ours, theirs in (_COMFYUI | {"attn1.norm_q": "norm_q", "attn1.norm_k": "norm_k"}).items():
        name = name.replace(f".{ours}.", f".{theirs}.")
    return re.sub(r"^(time|ofs)_embedding\.", r"\1_embedding_", name).replace("transformer_blocks.", "blocks.")


def write_weights(
    folder: Path,
    weights: Mapping[str, Any],
    config: Mapping[str, Any],
    dtype: torch.dtype,
    notes: Mapping[str, str] | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a state dict that `from_pretrained` loads, one shard at a time. Every rank calls it, and rank 0 writes."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        {name: weight.shape for name, weight in weights.items()},
        get_storage_size=lambda shape: shape.numel() * dtype.itemsize,
        filename_pattern="diffusion_pytorch_model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    leader = _rank() == 0
    for file, names in split.filename_to_tensors.items():
        gathered = ((name, whole_tensor(weights[name])) for name in names)  # by every rank
        shard = {name: tensor.to(dtype) for name, tensor in gathered if leader}
        if leader:
            save_tensors(shard, folder / file, notes)
        del shard  # before the next is gathered
    if not leader:
        return
    for path in [*folder.glob("diffusion_pytorch_model-*-of-*"), *folder.glob("diffusion_pytorch_model.safetensors*")]:
        if path.name not in split.filename_to_tensors:  # an earlier write's, which a loader might prefer
            path.unlink()
    (folder / "config.json").write_text(json.dumps({**config, "_class_name": "CogVideoXTransformer3DModel"}, indent=2))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def whole_tensor(tensor: Any) -> Tensor:
    """Bring a tensor to the CPU. One with a `full_tensor` method, as under FSDP2, is gathered, so all ranks call it."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def save_tensors(tensors: Mapping[str, Tensor], path: Path, notes: Mapping[str, str] | None = None) -> None:
    """Write a safetensors file with a checksum in its header. A tensor that is not finite is refused."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if broken := [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()]:
        raise FloatingPointError(f"{broken[0]} is not finite in {tensors[broken[0]].dtype}, so it is not exported")
    with atomic_file(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # the umask's. safetensors puts a private temporary file in its place
        try:
            save_file(tensors, partial, {"format": "pt", **(notes or {}), CHECKSUM_NOTE: tensors_checksum(tensors)})
        except SafetensorError as error:  # it only quotes the system's reason
            number = re.search(r"os error (\d+)", str(error))
            raise OSError(int(number[1]) if number else errno.EIO, str(error), str(path)) from error
        with suppress(OSError):  # some file systems have no modes
            partial.chmod(mode)


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """The shards in `folder`: those that its index lists, else its safetensors, `.bin` or `.pt` files."""
    tag = rf"\.{re.escape(variant)}" if variant else ""
    names = sorted(path.name for path in folder.glob("*"))
    for suffix in ("safetensors", "bin", "pt"):
        for index in (name for name in names if re.fullmatch(rf"[^.]+\.{suffix}\.index{tag}\.json", name)):
            listed = json.loads((folder / index).read_text(encoding="utf-8"))["weight_map"].values()
            return [folder / name for name in sorted(set(listed))]
        if found := [folder / name for name in names if re.fullmatch(rf"[^.]+{tag}(-\d+-of-\d+)?\.{suffix}", name)]:
            return found
    raise ValueError(f"{folder} holds no weights" + (f" of the variant {variant}" if variant else ""))


def read_weights(folder: Path, variant: str | None = None) -> dict[str, Tensor]:
    """Read a folder of shards into a state dict. The files are mapped, so a tensor takes RAM only when it is used."""
    return {name: tensor for path in weight_files(folder, variant) for name, tensor in read_weight_file(path).items()}


def read_weight_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {name.removeprefix("module."): tensor for name, tensor in state.get("module", state).items()}  # DeepSpeed


def _save_plain_state(folder: Path, state: Mapping[str, Any]) -> dict[str, int]:
    """Write state.pt and return its checksum. Raise if it holds what `read_plain_state` would refuse."""
    path = folder / "state.pt"
    try:
        with open(path, "wb") as file:  # given a path, torch would hide why a write failed
            torch.save(state, file)
    except RuntimeError as error:
        raise _write_failure(folder, [error]) from error
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise ValueError(f"the optimizer's state holds a {unsafe[0]}, which cannot be loaded without running code")
    return {path.name: _file_checksum(path)}


def shard_reader(folder: Path) -> Any:
    """A reader for a sharded checkpoint. Its index is a pickle, so this admits only the index's own types."""
    import torch.distributed.checkpoint as dcp

    class IndexUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if not re.fullmatch(_INDEX_TYPES, f"{module}:{name}"):
                raise pickle.UnpicklingError(f"it names {module}.{name}")
            return super().find_class(module, name)

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            path = folder / "shards/.metadata"
            with _as_damage(f"the index in {path.parent} is missing or damaged", True), open(path, "rb") as file:
                index = IndexUnpickler(file).load()
                for name, entry in index.state_dict_metadata.items():
                    if type(entry) is not dcp.TensorStorageMetadata and not name.startswith("optimizer."):
                        raise ValueError(f"{name} is not a tensor")
            return index

        def read_data(self, plan: Any, planner: Any) -> Any:
            def load_bytes(item: Any, stream: io.BytesIO) -> None:  # torch's own would run what the bytes name
                safe = io.BytesIO()
                torch.save(torch.load(stream, weights_only=True), safe)
                type(planner).load_bytes(planner, item, io.BytesIO(safe.getvalue()))

            planner.load_bytes = load_bytes
            return super().read_data(plan, planner)

    return Reader(folder / "shards")


def _named_optimizers(optimizer: Any, params: Mapping[str, Tensor]) -> Iterator[tuple[Optimizer, list[str]]]:
    """Each real optimizer, with its parameters' names. An offloaded one is one per parameter, over CPU copies."""
    copies = getattr(optimizer, "param_d2h_map", {})
    names = {id(copies.get(p, p)): name for name, p in params.items()}
    for inner in filter(None, [*optimizer.optim_dict.values(), optimizer.d_opt]) if copies else [optimizer]:
        yield inner, [names[id(p)] for group in inner.param_groups for p in group["params"]]


def _optimizer_state(optimizer: Any, params: Mapping[str, Tensor]) -> dict[str, Any]:
    if hasattr(optimizer, "named_state"):  # an optimizer that partitions its own state gathers it itself
        return optimizer.named_state(params)
    named: dict[str, Any] = {}
    for inner, names in _named_optimizers(optimizer, params):
        state = inner.state_dict()["state"]
        named |= {name: state[index] for index, name in enumerate(names) if index in state}
    return named


def _shared_state(optimizer: Any, params: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """What each real optimizer saves that is of no parameter and no group, such as MADGRAD's step count."""
    found = []
    for inner, names in () if hasattr(optimizer, "named_state") else _named_optimizers(optimizer, params):
        saved = inner.state_dict()
        loose = {key: value for key, value in saved["state"].items() if key not in range(len(names))}
        others = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        found.append(others | {"state": loose} if loose else others)
    return found


def _without_settings(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """What the optimizer itself keeps in a group, such as Prodigy's step size."""
    settings = {"params", "param_names", "name", "lr", "lr_scale", "initial_lr"}
    for cls in type(optimizer).__mro__:
        settings |= inspect.signature(cls.__init__).parameters.keys()  # type: ignore[misc]
    for key, default in getattr(optimizer, "defaults", {}).items():
        if isinstance(group.get(key), int | float | str | tuple | None) and group.get(key) == default:
            settings.add(key)
    return {key: value for key, value in group.items() if key not in settings}


def _load_optimizer_state(
    optimizer: Any, params: Mapping[str, Tensor], saved: Mapping[str, Any], running: Mapping[str, Any]
) -> None:
    if hasattr(optimizer, "load_named_state"):
        return optimizer.load_named_state(params, saved)
    for p, cpu_copy in getattr(optimizer, "param_d2h_map", {}).items():
        cpu_copy.copy_(p)  # or its next step would write the old weights back
    each_group = running.get("each_group") or [running["groups"]]  # the first release has only one
    shared_states: Iterator[dict[str, Any]] = iter(running.get("shared", ()))
    for inner, names in _named_optimizers(optimizer, params):
        groups, shared = inner.state_dict()["param_groups"], next(shared_states, {})
        for index, group in enumerate(groups):
            group |= _without_settings(inner, each_group[min(index, len(each_group) - 1)])
        state = {i: saved[name] for i, name in enumerate(names) if name in saved} | shared.get("state", {})
        inner.load_state_dict(shared | {"state": state, "param_groups": groups})


def _check_same_parameters(folder: Path, saved: Mapping[str, torch.Size], params: Mapping[str, Tensor]) -> None:
    if different := saved.keys() ^ params.keys():
        raise ValueError(f"{folder} holds other parameters than this run trains, such as {min(different)}")
    for name, p in params.items():
        if saved[name] != p.shape:
            raise ValueError(f"{name} has the shape {list(saved[name])} in {folder}, and {list(p.shape)} in this run")


def _load_shards(
    folder: Path, params: Mapping[str, Tensor], optimizer: Optimizer, ema: Mapping[str, Tensor] | None
) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        index = shard_reader(folder).read_metadata()
        saved = index.state_dict_metadata
        sizes = {key.removeprefix("weights."): entry.size for key, entry in saved.items() if key.startswith("weights.")}
        # A pipeline stage holds only some of the parameters.
        elsewhere = {name for names in _from_all_ranks(list(params)) for name in names} - params.keys()
        _check_same_parameters(folder, {name: size for name, size in sizes.items() if name not in elsewhere}, params)
        # Shards load in place, and an optimizer makes its state in its first step. All that it changes is overwritten.
        with_state = {key.rpartition(".")[0] for key in saved}
        for name, p in params.items():
            p.grad = torch.zeros_like(p) if f"optimizer.{name}" in with_state else None
        with warnings.catch_warnings(action="ignore"):
            optimizer.step()
        optimizer.zero_grad()
        weights = {name: p.detach() for name, p in params.items()}
        state = {"weights": weights, "optimizer": _optimizer_state(optimizer, params), "ema": dict(ema or {})}
        mesh = getattr(next(iter(params.values())), "device_mesh", None)
        resharded = mesh is not None and mesh.shape[-1] != max(len(saved[f"weights.{n}"].chunks) for n in sizes)
        if resharded and type(optimizer).__module__.startswith("torchao"):
            for name, moments in state["optimizer"].items():
                state["optimizer"][name] = {"step": moments["step"]}
                for key in moments.keys() - {"step"}:
                    _load_low_bit(folder, index, f"optimizer.{name}.{key}", moments[key])
        dcp.load(state, storage_reader=shard_reader(folder))
    except dcp.CheckpointException as error:
        reason = str(error).strip().splitlines()[-1]
        raise ValueError(f"{folder} is damaged or does not suit this run: {reason}") from error


def _load_low_bit(folder: Path, index: Any, key: str, target: Any) -> None:
    """Load quantised optimizer state on another number of ranks. It cannot be cut in a block, so it is requantised."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    pieces = []
    for chunk in sorted(index.state_dict_metadata[key].chunks, key=lambda chunk: chunk.offsets):
        place = index.storage_data[MetadataIndex(key, chunk.offsets)]
        with open(folder / "shards" / place.relative_path, "rb") as file:
            file.seek(place.offset)
            piece = torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
        pieces.append(piece if type(piece) is Tensor else piece.dequantize())
    local, mesh = target.to_local(), target.device_mesh
    first = mesh.get_coordinate()[-1] * -(-len(target) // mesh.shape[-1])
    local.copy_(torch.cat(pieces)[first : first + len(local)].to(local.device))


def _file_checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while piece := file.read(2**24):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _info_checksum(info: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: info[key] for key in sorted(info) if key != "checksum"}).encode())


def _shard_checksums(folder: Path) -> dict[str, int]:
    """Each rank reads back the files that it wrote, which have its number in their names. Rank 0 wrote the index."""
    rank = _rank()
    mine = [*folder.glob(f"shards/__{rank}_*"), *([folder / "shards/.metadata"] if rank == 0 else [])]
    found = _from_all_ranks({f"shards/{path.name}": _file_checksum(path) for path in mine})
    return {name: checksum for checksums in found for name, checksum in checksums.items()}


def _verify_archives(folder: Path, index: Any) -> None:
    """Verify a checkpoint of the first release, which has no checksums of ours, by those in torch's zip archives."""
    for place in index.storage_data.values() if index else [None]:
        path = folder / (f"shards/{place.relative_path}" if place else "state.pt")
        with _as_damage(f"{path} is missing or damaged"), open(path, "rb") as file:
            file.seek(place.offset if place else 0)
            if damaged := zipfile.ZipFile(io.BytesIO(file.read(place.length)) if place else file).testzip():
                raise zipfile.BadZipFile(damaged)


@contextmanager
def _as_damage(message: str, gives_reason: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file raises almost any type
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE):
            raise
        raise DamagedCheckpoint(f"{message}: {error}" if gives_reason else message) from error


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module is slow to import


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _write_failure(folder: Path, errors: Sequence[BaseException | None]) -> BaseException:
    """Find the operating system's error behind one of torch's, so that a full disk is reported as one."""
    for error in errors:
        while error and not isinstance(error, OSError):
            error = error.__context__
        if isinstance(error, OSError):
            return OSError(error.errno, error.strerror, error.filename or str(folder))
    if "unexpected pos" in str(errors[0]) or "write failed" in str(errors[0]):
        return OSError(errno.EIO, "a write failed; the disk may be full", str(folder))
    return RuntimeError(f"cannot save {folder}: {errors[0]!r}")


def _put_in_place(partial: Path, path: Path) -> None:
    """Replace `path` with the finished folder. If the rename fails, both folders are kept."""
    hidden = None
    try:
        hidden = _hide(path) if path.exists() else None
        move(partial, path)
    except OSError:
        (partial / _WHOLE).touch()
        if hidden:
            move(hidden, path)
        raise
    _sync(path.parent)
    if hidden:
        shutil.rmtree(hidden, ignore_errors=True)


def _hide(path: Path) -> Path:
    """Rename a folder before deleting it, so that a kill never leaves half of it under a checkpoint's name."""
    hidden = path.with_name(f".{path.name}.old")
    shutil.rmtree(hidden, ignore_errors=True)
    move(path, hidden)
    return hidden


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Windows cannot open a folder, and some file systems cannot sync at all
        if not path.is_dir() and error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
