"""Save and load a run's state, and export its weights, plain or sharded. Imports no sibling, so it can be copied alone.

A checkpoint is a folder `checkpoint-N` with `checkpoint.json` (format version, step, checksums, the caller's record)
and either `state.pt` or, for sharded parameters, `shards/` from torch.distributed.checkpoint.

The file has five sections, each with its public functions first:

1. Atomic writes and locks
2. Finding and pruning checkpoints
3. State: saving, verifying and loading
4. Exports: adapters and whole models
5. Reading the first release's checkpoints
"""

import errno
import hashlib
import inspect
import io
import json
import math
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
from typing import IO, TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

if TYPE_CHECKING:  # these are slow to import, and only sharded runs need them
    from torch.distributed.checkpoint import LoadPlan, Metadata, ReadItem
    from torch.distributed.tensor import DTensor

T = TypeVar("T")


# ---------------------------------------------------------------------------------------------------------------------
# 1. Atomic writes and locks
#
# A run can be killed at any moment. So everything is written under a hidden name, flushed to the disk, and only then
# renamed. A rename happens whole or not at all, so a reader sees the old contents or the new, and never half of them.
# ---------------------------------------------------------------------------------------------------------------------

_COMPLETE_MARK = ".whole"  # a file in a finished folder that could not be given its name
_RETRY_SECONDS = (0.05, 0.2, 0.5, 1, 2)
_LASTING_ERRORS = (errno.ENOENT, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR, errno.EXDEV, errno.EROFS)
_NFS_ENOTSUPP = 524
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, _NFS_ENOTSUPP)


@contextmanager
def atomic_file(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once it is complete and, with `sync`, on the disk."""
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
    """Yield a temporary folder to fill, which replaces `path` once it is complete. An empty folder is dropped.

    With `all_ranks`, every rank must enter, all get the same folder, and the folder is in place when any rank leaves.
    Without `all_ranks`, no rank waits for another, so rank 0 may enter alone.
    """
    is_shared = all_ranks and dist.is_initialized()
    is_owner = not is_shared or _rank() == 0  # the owner makes the folder, and renames it
    tag = "" if is_shared or _rank() == 0 else f".rank{_rank()}"
    partial = path.with_name(f".{path.name}{tag}.partial")

    def wait_for_other_ranks() -> None:
        if is_shared:
            dist.barrier()

    if is_owner:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    try:
        wait_for_other_ranks()
        yield partial
        wait_for_other_ranks()
        if is_owner:
            entries = list(partial.rglob("*"))
            for entry in entries:
                _sync(entry)
    except BaseException:
        if is_owner:
            shutil.rmtree(partial, ignore_errors=True)
        raise

    if is_owner:
        if entries:
            _sync(partial)
            _put_in_place(partial, path)
        else:
            shutil.rmtree(partial, ignore_errors=True)
    wait_for_other_ranks()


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


def move(source: Path, target: Path) -> None:
    """Rename, and try again for a few seconds: on Windows, a virus scanner holds new files for a while."""
    for pause in _RETRY_SECONDS:
        try:
            os.replace(source, target)
            return
        except OSError as error:
            if error.errno in _LASTING_ERRORS:
                raise
            time.sleep(pause)
    os.replace(source, target)


@contextmanager
def locked(path: Path, refusal: str, is_reentrant: bool = False) -> Iterator[bool]:
    """Hold a lock on this file, or raise ValueError with the `refusal` if another process has the lock.

    Yields whether the lock is held, since some network file systems have no locks.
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


def _put_in_place(partial: Path, path: Path) -> None:
    """Replace `path` with the finished folder. If the rename fails, both folders are kept."""
    old_folder = None
    try:
        if path.exists():
            old_folder = _hide(path)
        move(partial, path)
    except OSError:
        (partial / _COMPLETE_MARK).touch()  # for `recover_checkpoints`
        if old_folder:
            move(old_folder, path)
        raise
    _sync(path.parent)
    if old_folder:
        shutil.rmtree(old_folder, ignore_errors=True)


def _hide(path: Path) -> Path:
    """Give a folder a hidden name before deleting it, so that a kill never leaves half a checkpoint in view."""
    hidden = path.with_name(f".{path.name}.old")
    shutil.rmtree(hidden, ignore_errors=True)
    move(path, hidden)
    return hidden


def _sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to the disk."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Windows cannot open a folder, and some file systems cannot sync at all
        if not path.is_dir() and error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


# ---------------------------------------------------------------------------------------------------------------------
# 2. Finding and pruning checkpoints
# ---------------------------------------------------------------------------------------------------------------------


def list_checkpoints(folder: Path) -> list[Path]:
    """List the complete checkpoints in `folder`, oldest first."""
    return [path for path in checkpoint_folders(folder) if (path / "checkpoint.json").exists()]


def checkpoint_folders(folder: Path) -> list[Path]:
    """List every `checkpoint-N` in `folder`, complete or not, oldest first."""
    checkpoints = []
    for path in folder.glob("checkpoint-*"):
        if re.fullmatch(r"checkpoint-[0-9]+", path.name) and path.is_dir():
            checkpoints.append(path)
    return sorted(checkpoints, key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def recover_checkpoints(folder: Path) -> None:
    """Rename any checkpoint that was written completely, but could not be renamed at the time."""
    for mark in folder.glob(f".checkpoint-*.partial/{_COMPLETE_MARK}"):
        partial = mark.parent
        path = folder / partial.name.removeprefix(".").removesuffix(".partial")
        if not path.exists():
            move(partial, path)
            (path / _COMPLETE_MARK).unlink()


def prune_checkpoints(folder: Path, keep: int | None, spare: Collection[Path] = ()) -> None:
    """Remove old checkpoints, and whatever a killed save left. Only rank 0 acts.

    The newest `keep` checkpoints stay (None keeps all), and so do the checkpoints in `spare`.
    """
    if _rank() > 0:
        return
    for leftover in folder.glob(".checkpoint-*"):
        if not (leftover / _COMPLETE_MARK).exists():
            shutil.rmtree(leftover, ignore_errors=True)
    if not keep:
        return
    for path in list_checkpoints(folder)[:-keep]:
        if path not in spare:
            shutil.rmtree(_hide(path), ignore_errors=True)


def remember_folder(folder: Path) -> str:
    """Return a key for a folder, which only this machine can turn back into the folder's path.

    A file that may be published can hold the key, where the path would tell too much.
    """
    from huggingface_hub import cached_assets_path

    path = os.fsencode(os.path.abspath(folder))
    key = hashlib.sha256(path).hexdigest()[:16]
    with suppress(OSError), atomic_file(cached_assets_path("cogtune") / key, sync=False) as partial:
        partial.write_bytes(path)
    return key


def recall_folder(key: str) -> str | None:
    """Return the path behind a key from `remember_folder`, or None if the key was not made on this machine."""
    from huggingface_hub import cached_assets_path

    if not re.fullmatch("[0-9a-f]{16}", key):
        return None
    try:
        return os.fsdecode((cached_assets_path("cogtune") / key).read_bytes())
    except OSError:
        return None


# ---------------------------------------------------------------------------------------------------------------------
# 3. State: saving, verifying and loading
#
# The state has two parts. The first is kept by parameter name, and may be sharded: "weights", "optimizer" and "ema".
# The second is small and of no one parameter, so it is always in state.pt: "each_group", "shared" and "scaler".
# ---------------------------------------------------------------------------------------------------------------------

FORMAT_VERSION = 1
_STATE_FILES = ("checkpoint.json", "state.pt")
_ACCESS_ERRORS = (errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE)  # these say nothing of a file's contents
# What the index of a sharded checkpoint, which is a pickle, may name. Each is a pattern for "module:name".
_INDEX_TYPES = (
    r"torch\.distributed\.checkpoint\.metadata:(\w*Meta\w*|TensorProperties|_MEM_FORMAT_ENCODING)",
    r"torch\.distributed\.checkpoint\.filesystem:_StorageInfo",
    r"torch:(Size|b?float\d+|u?int\d+|bool)",
    r"torch\.serialization:_get_layout",
    r"pathlib(\._local)?:\w*Path",
)


class DamagedCheckpoint(ValueError):
    """A checkpoint that is not as it was written."""


def named_trainable(parts: nn.Module | Iterable[nn.Module]) -> dict[str, nn.Parameter]:
    """Return the trainable parameters of a model, or of several parts of a model (pipeline stages), by name."""
    if isinstance(parts, nn.Module):
        parts = [parts]
    params: dict[str, nn.Parameter] = {}
    for part in parts:
        for name, p in part.named_parameters():
            if not p.requires_grad:
                continue
            if name in params and params[name] is not p:
                raise ValueError(f"two model parts have a parameter named {name}: keep the whole model's names")
            params[name] = p
    return params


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
    """Write everything that a resume needs into `folder` (see `atomic_folder`). Every rank must call this.

    Parameters of FSDP2 are saved as shards. Pass `sharded` for plain parameters that differ between ranks, as pipeline
    stages do. `notes` are added to the record in checkpoint.json. Files already in the folder get checksums too.
    """
    is_leader = _rank() == 0
    sharded = sharded or any(_is_sharded(p) for p in params.values())
    if sharded:
        folder = _from_all_ranks(folder)[0]  # without `all_ranks`, `atomic_folder` gave each rank a different folder

    checksums = {}
    if is_leader:
        for path in folder.glob("*"):
            if path.is_file() and path.name not in _STATE_FILES:
                checksums[path.name] = _file_checksum(path)

    parameter_state = _parameter_state(params, optimizer, ema)
    other_state: dict[str, Any] = {
        "each_group": [_group_state(optimizer, group) for group in optimizer.param_groups],
        "shared": _shared_state(optimizer, params),
        "scaler": scaler.state_dict() if scaler else {},
    }
    if sharded:
        checksums |= _save_shards(folder, parameter_state)
        has_other_state = any(other_state["each_group"]) or any(other_state["shared"]) or other_state["scaler"]
        if is_leader and has_other_state:
            checksums |= _save_plain_state(folder, other_state)
    elif is_leader:
        checksums |= _save_plain_state(folder, parameter_state | other_state)

    if is_leader:
        record = {"format_version": FORMAT_VERSION, "step": step, "sharded": sharded, "ema": bool(ema)}
        record.update(notes or {})
        _write_record(folder, record | {"files": checksums})


@torch.no_grad()
def load_state(
    folder: Path,
    params: Mapping[str, Tensor],
    optimizer: Optimizer,
    ema: Mapping[str, Tensor] | None = None,
    scaler: torch.amp.GradScaler | None = None,
    verify: bool = True,
) -> int:
    """Restore a checkpoint in place, and return its step.

    The optimizer keeps the learning rate and options that it was built with. If the checkpoint has no moving average,
    `ema` starts from the restored weights.
    """
    record = verify_checkpoint(folder) if verify else read_checkpoint_info(folder)
    if record["sharded"]:
        _load_shards(folder, params, optimizer, ema if record["ema"] else None)
        state = read_plain_state(folder) if "state.pt" in record.get("files", ()) else {}
        if state:
            _load_optimizer_state(optimizer, params, _optimizer_state(optimizer, params), other_state=state)
    else:
        state = read_plain_state(folder)
        _load_plain_weights(folder, state, params, ema)
        _load_optimizer_state(optimizer, params, state["optimizer"], other_state=state)

    if scaler and state.get("scaler"):
        scaler.load_state_dict(state["scaler"])
    if ema and not record["ema"]:
        for name, average in ema.items():
            average.copy_(params[name])
    return record["step"]


def verify_checkpoint(folder: Path) -> dict[str, Any]:
    """Check all of a checkpoint's files against their checksums, and return its record. One process is enough."""
    record = read_checkpoint_info(folder)
    index = shard_reader(folder).read_metadata() if record["sharded"] else None
    if "files" not in record:
        _verify_first_release(folder, index)
        return record
    for name, checksum in record["files"].items():
        path = folder / name
        if not path.is_file() or _file_checksum(path) != checksum:
            raise DamagedCheckpoint(f"{path} is missing or damaged")
    return record


def read_checkpoint_info(folder: Path) -> dict[str, Any]:
    """Read the record in checkpoint.json. Raises DamagedCheckpoint if it is missing or does not match its checksum."""
    path = folder / "checkpoint.json"
    with _as_damage(f"{folder} is not a complete checkpoint: its checkpoint.json cannot be read"):
        record = json.loads(path.read_text(encoding="utf-8"))
        version = int(record["format_version"])
    if version > FORMAT_VERSION:
        raise ValueError(f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}: upgrade")

    has_basics = all(isinstance(record.get(key), int) for key in ("step", "sharded", "ema"))
    has_checksums = "checksum" in record or "files" in record  # the first release wrote none
    if not has_basics or (has_checksums and record.get("checksum") != _record_checksum(record)):
        raise DamagedCheckpoint(f"{path} is damaged")
    return record


def read_plain_state(folder: Path) -> dict[str, Any]:
    """Read an unsharded checkpoint's state.pt, without running any code from the file."""
    path = folder / "state.pt"
    with _as_damage(f"{path} is missing or damaged: use an earlier checkpoint"):
        if torch.serialization.get_unsafe_globals_in_checkpoint(path):  # or else spare the seconds of this import
            with suppress(ImportError):
                import torchao.optim  # noqa: F401  (declares its low-bit tensors safe for weights_only)
        return torch.load(path, map_location="cpu", weights_only=True)


def shard_reader(folder: Path) -> Any:
    """Return a FileSystemReader for a sharded checkpoint. Unlike torch's own, it runs no code from the files."""
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> "Metadata":
            path = folder / "shards/.metadata"
            message = f"the index in {path.parent} is missing or damaged"
            with _as_damage(message, gives_reason=True), open(path, "rb") as file:
                index = _IndexUnpickler(file).load()
                for name, entry in index.state_dict_metadata.items():
                    is_tensor = type(entry) is dcp.TensorStorageMetadata
                    if not is_tensor and not name.startswith("optimizer."):
                        raise ValueError(f"{name} is not a tensor")
            return index

        def read_data(self, plan: "LoadPlan", planner: Any) -> torch.futures.Future[None]:
            def load_bytes(item: "ReadItem", stream: io.BytesIO) -> None:
                # torch's planner would run whatever the bytes name. So it gets them only after a safe load and a save.
                safe = io.BytesIO()
                torch.save(torch.load(stream, weights_only=True), safe)
                type(planner).load_bytes(planner, item, io.BytesIO(safe.getvalue()))

            planner.load_bytes = load_bytes
            return super().read_data(plan, planner)

    return Reader(folder / "shards")


# The record and the checksums


def _write_record(folder: Path, record: Mapping[str, Any]) -> None:
    """Write checkpoint.json, with a checksum of its own contents."""
    as_read_back = json.loads(json.dumps(record))  # JSON turns every key into a string, and a reader checks that form
    as_read_back["checksum"] = _record_checksum(as_read_back)
    (folder / "checkpoint.json").write_text(json.dumps(as_read_back, indent=1), encoding="utf-8")


def _record_checksum(record: Mapping[str, Any]) -> int:
    contents = {key: record[key] for key in sorted(record) if key != "checksum"}
    return zlib.crc32(json.dumps(contents).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while piece := file.read(2**24):
            checksum = zlib.crc32(piece, checksum)
    return checksum


@contextmanager
def _as_damage(message: str, gives_reason: bool = False) -> Iterator[None]:
    """Turn an error in the block into DamagedCheckpoint, unless the file only could not be reached."""
    try:
        yield
    except Exception as error:  # a damaged file raises almost any type
        if isinstance(error, OSError) and error.errno in _ACCESS_ERRORS:
            raise
        raise DamagedCheckpoint(f"{message}: {error}" if gives_reason else message) from error


# Plain state


def _parameter_state(
    params: Mapping[str, Tensor], optimizer: Optimizer, ema: Mapping[str, Tensor] | None
) -> dict[str, Any]:
    """Collect the state that is kept by parameter name."""
    return {
        "weights": {name: p.detach() for name, p in params.items()},
        "optimizer": _optimizer_state(optimizer, params),
        "ema": dict(ema or {}),
    }


def _save_plain_state(folder: Path, state: Mapping[str, Any]) -> dict[str, int]:
    """Write state.pt and return its checksum. Raise if the state holds what `read_plain_state` would refuse."""
    path = folder / "state.pt"
    try:
        with open(path, "wb") as file:  # given a path, torch would hide why a write failed
            torch.save(state, file)
    except RuntimeError as error:
        raise _write_failure(folder, [error]) from error
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if unsafe:
        raise ValueError(f"the optimizer's state holds a {unsafe[0]}, which cannot be loaded without running code")
    return {path.name: _file_checksum(path)}


def _write_failure(folder: Path, errors: Sequence[BaseException | None]) -> BaseException:
    """Return the operating system's error behind torch's errors, so that a full disk is reported as a full disk."""
    for error in errors:
        while error and not isinstance(error, OSError):
            error = error.__context__
        if isinstance(error, OSError):
            return OSError(error.errno, error.strerror, error.filename or str(folder))
    message = str(errors[0])
    if "unexpected pos" in message or "write failed" in message:
        return OSError(errno.EIO, "a write failed; the disk may be full", str(folder))
    return RuntimeError(f"cannot save {folder}: {errors[0]!r}")


def _load_plain_weights(
    folder: Path, state: Mapping[str, Any], params: Mapping[str, Tensor], ema: Mapping[str, Tensor] | None
) -> None:
    """Copy the weights and their moving average from an unsharded checkpoint's state."""
    weights = state["weights"]
    if any(_is_sharded(weight) and weight.device_mesh.size() > 1 for weight in weights.values()):
        raise DamagedCheckpoint(f"{folder} holds only the first process's part of each sharded parameter")
    _check_same_parameters(folder, {name: weight.shape for name, weight in weights.items()}, params)
    for name, p in params.items():
        p.copy_(weights[name])
    if ema:
        for name, average in state["ema"].items():
            ema[name].copy_(average)


def _check_same_parameters(folder: Path, shapes: Mapping[str, torch.Size], params: Mapping[str, Tensor]) -> None:
    """Raise unless the saved `shapes` have exactly the names and shapes of `params`."""
    unmatched = shapes.keys() ^ params.keys()
    if unmatched:
        raise ValueError(f"{folder} holds other parameters than this run trains, such as {min(unmatched)}")
    for name, p in params.items():
        if shapes[name] != p.shape:
            raise ValueError(f"{name} has the shape {list(shapes[name])} in {folder}, and {list(p.shape)} in this run")


# The optimizer's state. torch numbers it by each parameter's position, and a checkpoint keeps it by name.


def _optimizer_state(optimizer: Optimizer, params: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the optimizer's state for each parameter, such as Adam's moments, by the parameter's name."""
    if hasattr(optimizer, "named_state"):  # an optimizer that partitions its own state gathers it itself
        return optimizer.named_state(params)
    state_by_name = {}
    for inner, names in _inner_optimizers(optimizer, params):
        state = inner.state_dict()["state"]
        for index, name in enumerate(names):
            if index in state:
                state_by_name[name] = state[index]
    return state_by_name


def _group_state(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the optimizer itself keeps in a parameter group, such as Prodigy's step size.

    The group's settings are left out, so that a resumed run may change them.
    """
    settings = {"params", "param_names", "name", "lr", "lr_scale", "initial_lr"}
    for cls in type(optimizer).__mro__:
        settings |= inspect.signature(cls.__init__).parameters.keys()  # type: ignore[misc]
    for key, default in getattr(optimizer, "defaults", {}).items():
        value = group.get(key)
        if isinstance(value, int | float | str | tuple | None) and value == default:
            settings.add(key)
    return {key: value for key, value in group.items() if key not in settings}


def _shared_state(optimizer: Optimizer, params: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Return each inner optimizer's state that is of no parameter and no group, such as MADGRAD's step count."""
    if hasattr(optimizer, "named_state"):
        return []
    shared_states = []
    for inner, names in _inner_optimizers(optimizer, params):
        saved = inner.state_dict()
        shared = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        parameter_indices = range(len(names))
        other_entries = {key: value for key, value in saved["state"].items() if key not in parameter_indices}
        if other_entries:
            shared["state"] = other_entries
        shared_states.append(shared)
    return shared_states


def _load_optimizer_state(
    optimizer: Optimizer, params: Mapping[str, Tensor], state_by_name: Mapping[str, Any], other_state: Mapping[str, Any]
) -> None:
    """Put back what `_optimizer_state`, `_group_state` and `_shared_state` took from an optimizer."""
    if hasattr(optimizer, "load_named_state"):
        optimizer.load_named_state(params, state_by_name)
        return
    for p, cpu_copy in getattr(optimizer, "param_d2h_map", {}).items():
        cpu_copy.copy_(p)  # or an offloaded optimizer's next step would write the old weights back

    saved_groups = other_state.get("each_group") or _first_release_groups(other_state)
    shared_states: Iterator[dict[str, Any]] = iter(other_state.get("shared", ()))
    for inner, names in _inner_optimizers(optimizer, params):
        groups = inner.state_dict()["param_groups"]
        for index, group in enumerate(groups):
            saved_group = saved_groups[min(index, len(saved_groups) - 1)]
            group.update(_group_state(inner, saved_group))
        shared = next(shared_states, {})
        state = {index: state_by_name[name] for index, name in enumerate(names) if name in state_by_name}
        state.update(shared.get("state", {}))
        inner.load_state_dict(shared | {"state": state, "param_groups": groups})


def _inner_optimizers(optimizer: Any, params: Mapping[str, Tensor]) -> Iterator[tuple[Optimizer, list[str]]]:
    """Yield each optimizer that really steps, with the names of its parameters in order.

    Usually that is `optimizer` itself. torchao's CPUOffloadOptimizer has one for each parameter, over a CPU copy.
    """
    cpu_copies = getattr(optimizer, "param_d2h_map", {})
    name_by_id = {id(cpu_copies.get(p, p)): name for name, p in params.items()}
    inner_optimizers = [optimizer]
    if cpu_copies:
        inner_optimizers = list(optimizer.optim_dict.values())
        if optimizer.d_opt:
            inner_optimizers.append(optimizer.d_opt)
    for inner in inner_optimizers:
        names = []
        for group in inner.param_groups:
            names += [name_by_id[id(p)] for p in group["params"]]
        yield inner, names


# Sharded state


class _IndexUnpickler(pickle.Unpickler):
    """An unpickler that admits only the types of a sharded checkpoint's index."""

    def find_class(self, module: str, name: str) -> Any:
        if not any(re.fullmatch(pattern, f"{module}:{name}") for pattern in _INDEX_TYPES):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def _save_shards(folder: Path, state: dict[str, Any]) -> dict[str, int]:
    """Write each rank's part of the state into `shards/`, and return the checksums of all ranks' files."""
    import torch.distributed.checkpoint as dcp

    try:
        dcp.save(state, checkpoint_id=folder / "shards")
    except dcp.CheckpointException as error:
        failures = [failure for failure, _ in error.failures.values()]
        raise _write_failure(folder, failures) from error

    # Each rank reads back the files that it wrote, which have its number in their names. Rank 0 wrote the index.
    written = list(folder.glob(f"shards/__{_rank()}_*"))
    if _rank() == 0:
        written.append(folder / "shards/.metadata")
    local_checksums = {f"shards/{path.name}": _file_checksum(path) for path in written}
    checksums: dict[str, int] = {}
    for rank_checksums in _from_all_ranks(local_checksums):
        checksums |= rank_checksums
    return checksums


def _load_shards(
    folder: Path, params: Mapping[str, Tensor], optimizer: Optimizer, ema: Mapping[str, Tensor] | None
) -> None:
    """Load `shards/` in place. The number of ranks may differ from the number that saved the checkpoint."""
    import torch.distributed.checkpoint as dcp

    try:
        index = shard_reader(folder).read_metadata()
        saved_weights = _saved_weights(index)
        _check_same_sharded_parameters(folder, saved_weights, params)
        _allocate_optimizer_state(optimizer, params, index)
        state = _parameter_state(params, optimizer, ema)

        is_low_bit = type(optimizer).__module__.startswith("torchao")
        if is_low_bit and _is_resharded(saved_weights, params):
            for name, moments in state["optimizer"].items():
                state["optimizer"][name] = {"step": moments["step"]}  # all that is left for `dcp.load`
                for key in moments.keys() - {"step"}:
                    _load_low_bit(folder, index, f"optimizer.{name}.{key}", moments[key])
        dcp.load(state, storage_reader=shard_reader(folder))
    except dcp.CheckpointException as error:
        reason = str(error).strip().splitlines()[-1]
        raise ValueError(f"{folder} is damaged or does not suit this run: {reason}") from error


def _saved_weights(index: "Metadata") -> dict[str, Any]:
    """Return the index's entry for each weight, by parameter name. An entry has the weight's `size` and `chunks`."""
    entries = index.state_dict_metadata
    return {key.removeprefix("weights."): entries[key] for key in entries if key.startswith("weights.")}


def _check_same_sharded_parameters(
    folder: Path, saved_weights: Mapping[str, Any], params: Mapping[str, Tensor]
) -> None:
    """Check the saved weights against this rank's parameters, which in a pipeline stage are only some of them."""
    all_names: set[str] = set()
    for names in _from_all_ranks(list(params)):
        all_names.update(names)
    on_other_ranks = all_names - params.keys()
    shapes = {name: entry.size for name, entry in saved_weights.items() if name not in on_other_ranks}
    _check_same_parameters(folder, shapes, params)


def _allocate_optimizer_state(optimizer: Optimizer, params: Mapping[str, Tensor], index: "Metadata") -> None:
    """Take a step with zero gradients, since shards load in place and an optimizer makes its state in its first step.

    The load then overwrites all that the step changed.
    """
    prefixes = {key.rpartition(".")[0] for key in index.state_dict_metadata}  # of "optimizer.NAME.exp_avg" and so on
    for name, p in params.items():
        has_saved_state = f"optimizer.{name}" in prefixes
        p.grad = torch.zeros_like(p) if has_saved_state else None
    with warnings.catch_warnings(action="ignore"):
        optimizer.step()
    optimizer.zero_grad()


def _is_resharded(saved_weights: Mapping[str, Any], params: Mapping[str, Tensor]) -> bool:
    """Return whether the parameters are now cut into another number of shards than when they were saved."""
    first_param = next(iter(params.values()))
    mesh = getattr(first_param, "device_mesh", None)
    if mesh is None:
        return False
    saved_shards = max(len(entry.chunks) for entry in saved_weights.values())
    return mesh.shape[-1] != saved_shards


def _load_low_bit(folder: Path, index: "Metadata", key: str, target: "DTensor") -> None:
    """Load one quantised moment on another number of ranks.

    A quantised block cannot be cut, so the whole moment is dequantised, and this rank's rows are quantised again.
    """
    from torch.distributed.checkpoint.metadata import MetadataIndex

    entry: Any = index.state_dict_metadata[key]
    pieces = []
    for chunk in sorted(entry.chunks, key=lambda chunk: chunk.offsets):
        location = index.storage_data[MetadataIndex(key, chunk.offsets)]
        with open(folder / "shards" / location.relative_path, "rb") as file:
            file.seek(location.offset)
            stream = io.BytesIO(file.read(location.length))
        piece = torch.load(stream, map_location="cpu", weights_only=True)
        pieces.append(piece if type(piece) is Tensor else piece.dequantize())

    local = target.to_local()
    mesh: Any = target.device_mesh
    rows_per_shard = math.ceil(len(target) / mesh.shape[-1])
    first_row = mesh.get_coordinate()[-1] * rows_per_shard
    rows = torch.cat(pieces)[first_row : first_row + len(local)]
    local.copy_(rows.to(local.device))


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module is slow to import


def _from_all_ranks(value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


# ---------------------------------------------------------------------------------------------------------------------
# 4. Exports: adapters and whole models
# ---------------------------------------------------------------------------------------------------------------------

# A module's name to (down, up), with alpha / rank folded into `up`: the layer gains up @ down. Loaders differ in
# whether they honour an alpha, so every file says alpha = rank and none of them can get the strength wrong.
Adapter = dict[str, tuple[Tensor, Tensor]]

LORA_FILES = {
    "diffusers": "pytorch_lora_weights.safetensors",
    "peft": "peft/adapter_model.safetensors",
    "kohya": "kohya.safetensors",
    "comfyui": "comfyui.safetensors",
}
CHECKSUM_NOTE = "cogtune_crc32"  # the checksum's key in a safetensors header

_KEY_PREFIXES = {"diffusers": "transformer.", "peft": "base_model.model.", "comfyui": "diffusion_model."}
# diffusers' name for each layer of a block, and ComfyUI's.
_COMFYUI_LINEARS = {
    "attn1.to_q": "q",
    "attn1.to_k": "k",
    "attn1.to_v": "v",
    "attn1.to_out.0": "attn_out",
    "ff.net.0.proj": "ff_proj",
    "ff.net.2": "ff_out",
}
_COMFYUI_NORMS = {"attn1.norm_q": "norm_q", "attn1.norm_k": "norm_k"}


def write_adapter(
    folder: Path,
    adapter: Mapping[str, tuple[Tensor, Tensor]],
    formats: Iterable[str] = ("diffusers",),
    dtype: torch.dtype = torch.float32,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Write one file per format into `folder`. `notes` go into each file's header.

    Sharded matrices are gathered, so with those every rank must call this, and rank 0 writes.
    """
    if any(_is_sharded(down) for down, _ in adapter.values()):
        adapter = {module: (whole_tensor(down), whole_tensor(up)) for module, (down, up) in adapter.items()}
        if _rank() > 0:
            return

    lora_rank = max(len(down) for down, _ in adapter.values())
    config = {"r": lora_rank, "lora_alpha": lora_rank, "target_modules": sorted(adapter)}
    for lora_format in formats:
        tensors = _adapter_tensors(adapter, lora_format, lora_rank, dtype)
        header = dict(notes or {})
        if lora_format == "diffusers":
            prefixed_config = {f"transformer.{key}": value for key, value in config.items()}
            header["lora_adapter_metadata"] = json.dumps(prefixed_config)
        save_tensors(tensors, folder / LORA_FILES[lora_format], header)
        if lora_format == "peft":
            with atomic_file(folder / "peft/adapter_config.json") as partial:
                partial.write_text(json.dumps({"peft_type": "LORA"} | config, indent=2))


def read_own_adapter(folder: Path, modules: Iterable[str], lora_format: str = "diffusers") -> Adapter:
    """Read back these modules from a file of `write_adapter`. Other trainers' files may have another alpha."""
    with safe_open(folder / LORA_FILES[lora_format], "pt") as file:
        header = file.metadata() or {}
        if CHECKSUM_NOTE not in header:
            raise ValueError(f"the adapter in {folder} was not written by write_adapter, so its strength is not known")
        adapter = {}
        for module in modules:
            down_key, up_key = adapter_keys(module, lora_format)
            adapter[module] = (file.get_tensor(down_key), file.get_tensor(up_key))
        return adapter


def adapter_keys(module: str, lora_format: str) -> tuple[str, str]:
    """Return a format's names for a module's two matrices, down and up."""
    if lora_format not in LORA_FILES:
        raise ValueError(f"unknown format {lora_format!r}: choose from {', '.join(LORA_FILES)}")
    if lora_format == "kohya":
        key = "lora_unet_" + module.replace(".", "_")
        return f"{key}.lora_down.weight", f"{key}.lora_up.weight"

    stem = f"{module}."
    if lora_format == "comfyui":
        name_in_block = module.split(".", 2)[-1]  # what follows "transformer_blocks.N."
        if name_in_block not in _COMFYUI_LINEARS:
            raise ValueError(f"the comfyui format has no name for {module}: it covers {', '.join(_COMFYUI_LINEARS)}")
        stem = comfyui_name(stem)
    prefix = _KEY_PREFIXES[lora_format]
    return f"{prefix}{stem}lora_A.weight", f"{prefix}{stem}lora_B.weight"


def comfyui_name(name: str) -> str:
    """Return the name that ComfyUI's own CogVideoX has for one of the transformer's tensors."""
    for in_diffusers, in_comfyui in (_COMFYUI_LINEARS | _COMFYUI_NORMS).items():
        name = name.replace(f".{in_diffusers}.", f".{in_comfyui}.")
    name = re.sub(r"^(time|ofs)_embedding\.", r"\1_embedding_", name)
    return name.replace("transformer_blocks.", "blocks.")


def write_weights(
    folder: Path,
    weights: Mapping[str, Any],
    config: Mapping[str, Any],
    dtype: torch.dtype,
    notes: Mapping[str, str] | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a state dict that `from_pretrained` loads, one shard at a time. `notes` go into each shard's header.

    Every rank must call this, and rank 0 writes.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        {name: weight.shape for name, weight in weights.items()},
        get_storage_size=lambda shape: shape.numel() * dtype.itemsize,
        filename_pattern="diffusion_pytorch_model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    is_leader = _rank() == 0
    for filename, names in split.filename_to_tensors.items():
        shard = {}
        for name in names:
            tensor = whole_tensor(weights[name])  # every rank takes part in the gathering
            if is_leader:
                shard[name] = tensor.to(dtype)
            del tensor
        if is_leader:
            save_tensors(shard, folder / filename, notes)
        del shard  # before the next shard is gathered
    if not is_leader:
        return

    _remove_stale_weights(folder, current_files=split.filename_to_tensors)
    config = {**config, "_class_name": "CogVideoXTransformer3DModel"}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def read_weights(folder: Path, variant: str | None = None) -> dict[str, Tensor]:
    """Read a folder of shards into a state dict. The files are mapped, so a tensor takes RAM only when it is used."""
    weights: dict[str, Tensor] = {}
    for path in weight_files(folder, variant):
        weights |= read_weight_file(path)
    return weights


def read_weight_file(path: Path) -> dict[str, Tensor]:
    """Read one shard, in safetensors' format or torch's."""
    if path.suffix == ".safetensors":
        return load_file(path)
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    weights = state.get("module", state)  # DeepSpeed wraps them
    return {name.removeprefix("module."): tensor for name, tensor in weights.items()}


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """List the shards in `folder`: the files that its index names, or else its safetensors, `.bin` or `.pt` files."""
    tag = rf"\.{re.escape(variant)}" if variant else ""
    names = sorted(path.name for path in folder.glob("*"))
    for suffix in ("safetensors", "bin", "pt"):
        index_pattern = rf"[^.]+\.{suffix}\.index{tag}\.json"  # model.safetensors.index.fp16.json
        index_names = [name for name in names if re.fullmatch(index_pattern, name)]
        if index_names:
            index = json.loads((folder / index_names[0]).read_text(encoding="utf-8"))
            return [folder / name for name in sorted(set(index["weight_map"].values()))]

        shard_pattern = rf"[^.]+{tag}(-\d+-of-\d+)?\.{suffix}"  # model.fp16-00001-of-00002.safetensors
        shards = [folder / name for name in names if re.fullmatch(shard_pattern, name)]
        if shards:
            return shards
    of_variant = f" of the variant {variant}" if variant else ""
    raise ValueError(f"{folder} holds no weights{of_variant}")


def save_tensors(tensors: Mapping[str, Tensor], path: Path, notes: Mapping[str, str] | None = None) -> None:
    """Write a safetensors file with `notes` and a checksum in its header. A tensor that is not finite is refused."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if not tensor.float().isfinite().all():
            raise FloatingPointError(f"{name} is not finite in {tensor.dtype}, so it is not exported")
    header = {"format": "pt", **(notes or {}), CHECKSUM_NOTE: tensors_checksum(tensors)}

    with atomic_file(path) as partial:
        # safetensors puts a private temporary file in the path's place. So learn first which mode the umask gives.
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, header)
        except SafetensorError as error:  # which only quotes the system's reason
            quoted = re.search(r"os error (\d+)", str(error))
            error_number = int(quoted[1]) if quoted else errno.EIO
            raise OSError(error_number, str(error), str(path)) from error
        with suppress(OSError):  # some file systems have no modes
            partial.chmod(mode)


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the tensors' bytes, taken in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        as_bytes = tensors[name].flatten().view(torch.uint8)
        checksum = zlib.crc32(as_bytes.numpy().data, checksum)
    return f"{checksum:08x}"


def whole_tensor(tensor: Any) -> Tensor:
    """Bring a tensor to the CPU. One with a `full_tensor` method, as under FSDP2, is gathered by all ranks together."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.detach().cpu()


def _adapter_tensors(
    adapter: Mapping[str, tuple[Tensor, Tensor]], lora_format: str, lora_rank: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return an adapter's tensors under a format's names. Loaders want one rank, so smaller ones are zero-padded."""
    tensors = {}
    for module, (down, up) in adapter.items():
        down_key, up_key = adapter_keys(module, lora_format)
        padding = lora_rank - len(down)
        tensors[down_key] = nn.functional.pad(down, (0, 0, 0, padding)).to(dtype)  # (rank, in_features)
        tensors[up_key] = nn.functional.pad(up, (0, padding)).to(dtype)  # (out_features, rank)
        if lora_format in ("kohya", "comfyui"):
            module_key = down_key.rsplit(".", 2)[0]
            tensors[f"{module_key}.alpha"] = torch.tensor(float(lora_rank))
    return tensors


def _remove_stale_weights(folder: Path, current_files: Collection[str]) -> None:
    """Remove the shards and the index of an earlier write, which a loader might prefer to the current files."""
    for pattern in ("diffusion_pytorch_model-*-of-*", "diffusion_pytorch_model.safetensors*"):
        for path in list(folder.glob(pattern)):
            if path.name not in current_files:
                path.unlink()


# ---------------------------------------------------------------------------------------------------------------------
# 5. Reading the first release's checkpoints
#
# `verify_checkpoint` and `load_state` read these too. They have no checksums of ours, and only one group's state.
# ---------------------------------------------------------------------------------------------------------------------


def _verify_first_release(folder: Path, index: "Metadata | None") -> None:
    """Verify a checkpoint by the checksums in torch's zip archives, which state.pt and each piece of a shard are."""
    if index is None:
        path = folder / "state.pt"
        with _as_damage(f"{path} is missing or damaged"), open(path, "rb") as file:
            _verify_archive(file)
        return
    for location in index.storage_data.values():
        path = folder / f"shards/{location.relative_path}"
        with _as_damage(f"{path} is missing or damaged"), open(path, "rb") as file:
            file.seek(location.offset)
            _verify_archive(io.BytesIO(file.read(location.length)))


def _verify_archive(archive: IO[bytes]) -> None:
    damaged_member = zipfile.ZipFile(archive).testzip()
    if damaged_member:
        raise zipfile.BadZipFile(damaged_member)


def _first_release_groups(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the state of the only parameter group that was saved, in the form of today's "each_group"."""
    return [state["groups"]]
