"""Atomic resume state, plain and sharded, keyed by parameter name. Imports no sibling, so it can be copied alone.

A checkpoint is a folder `checkpoint-N` with `checkpoint.json` (format version, step, the caller's notes) and either
`state.pt` or, for sharded parameters, `shards/` from torch.distributed.checkpoint.
"""

import inspect
import io
import json
import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

FORMAT_VERSION = 1
_INDEX_TYPES = (
    r"torch\.distributed\.checkpoint\.(metadata:(\w*Meta\w*|TensorProperties|_MEM_FORMAT_ENCODING)|filesystem:_StorageInfo)"
    r"|torch:(Size|b?float\d+|u?int\d+|bool)|torch\.serialization:_get_layout|pathlib(\._local)?:\w*Path"
)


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
    """Yield a path to write. It takes the place of `path` only when it is whole and, with `sync`, on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if sync:
            _sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, all_ranks: bool = False) -> Iterator[Path]:
    """As `atomic_file`, for a folder. With `all_ranks`, every rank enters and may write into it."""
    together = all_ranks and dist.is_initialized()
    leader = not together or dist.get_rank() == 0
    partial = path.with_name(f".{path.name}.partial")
    if leader:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    try:
        if together:
            dist.barrier()
        yield partial
        if together:
            dist.barrier()
        if leader:
            for entry in [*partial.rglob("*"), partial]:
                _sync(entry)
            with _removed_afterwards(path):
                partial.rename(path)
                _sync(path.parent)
    except BaseException:
        if leader:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    if together:
        dist.barrier()


def list_checkpoints(folder: Path) -> list[Path]:
    """The complete checkpoints in `folder`, oldest first."""
    found = [p.parent for p in folder.glob("checkpoint-*/checkpoint.json")]
    return sorted((p for p in found if re.fullmatch(r"checkpoint-\d+", p.name)), key=lambda p: int(p.name[11:]))


def prune_checkpoints(folder: Path, keep: int | None) -> None:
    """Remove all but the newest `keep` (None keeps all), and whatever a killed save left behind."""
    for leftover in folder.glob(".checkpoint-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    for path in list_checkpoints(folder)[:-keep] if keep else []:
        with _removed_afterwards(path):
            pass


def read_checkpoint_info(folder: Path) -> dict[str, Any]:
    try:
        info = json.loads((folder / "checkpoint.json").read_text(encoding="utf-8"))
        version = int(info["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder} is not a complete checkpoint: its checkpoint.json cannot be read") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}: upgrade")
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
    """Write everything that a resume needs into `folder` (see `atomic_folder`). Every rank calls it."""
    leader = not dist.is_initialized() or dist.get_rank() == 0
    state: dict[str, Any] = {
        "weights": {name: p.detach() for name, p in params.items()},
        "optimizer": _optimizer_state(optimizer, params),
        "ema": dict(ema or {}),
    }
    if sharded:
        import torch.distributed.checkpoint as dcp

        dcp.save(state, checkpoint_id=folder / "shards")
    elif leader:
        running = _running_values(optimizer)
        state |= {"groups": running[0], "each_group": running, "scaler": scaler.state_dict() if scaler else {}}
        with open(folder / "state.pt", "wb") as file:  # given a path, torch would hide why a write failed
            torch.save(state, file)
    if leader:
        info = {"format_version": FORMAT_VERSION, "step": step, "sharded": sharded, "ema": bool(ema), **(notes or {})}
        (folder / "checkpoint.json").write_text(json.dumps(info, indent=1), encoding="utf-8")


@torch.no_grad()
def load_state(
    folder: Path,
    params: Mapping[str, Tensor],
    optimizer: Optimizer,
    ema: Mapping[str, Tensor] | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> int:
    """Restore in place and return the step. The optimizer keeps the rate and options that it was built with.

    An average that the checkpoint lacks starts from the restored weights.
    """
    info = read_checkpoint_info(folder)
    if info["sharded"]:
        _load_shards(folder, params, optimizer, ema if info["ema"] else None)
    else:
        state = read_plain_state(folder)
        _check_same_parameters(folder, {name: value.shape for name, value in state["weights"].items()}, params)
        for name, p in params.items():
            p.copy_(state["weights"][name])
        for name in state["ema"] if ema else ():
            ema[name].copy_(state["ema"][name])  # type: ignore[index]
        _load_optimizer_state(optimizer, params, state["optimizer"], state.get("each_group") or [state["groups"]])
        if scaler and state["scaler"]:
            scaler.load_state_dict(state["scaler"])
    if ema and not info["ema"]:
        for name, average in ema.items():
            average.copy_(params[name])
    return info["step"]


def read_plain_state(folder: Path) -> dict[str, Any]:
    with suppress(ImportError):
        import torchao.optim  # noqa: F401  (declares its low-bit tensors safe for weights_only)
    try:
        return torch.load(folder / "state.pt", map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive raises almost any type
        raise ValueError(f"{folder / 'state.pt'} is missing or damaged: resume from an earlier checkpoint") from error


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
            try:
                with open(folder / "shards/.metadata", "rb") as file:
                    return IndexUnpickler(file).load()
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise ValueError(f"the index in {folder / 'shards'} is missing or damaged: {error}") from error

    return Reader(folder / "shards")


def _named_optimizers(optimizer: Any, params: Mapping[str, Tensor]) -> Iterator[tuple[Optimizer, list[str]]]:
    """Each real optimizer, with its parameters' names. An offloaded one is one per parameter, over host copies."""
    copies = getattr(optimizer, "param_d2h_map", {})
    names = {id(copies.get(p, p)): name for name, p in params.items()}
    for inner in filter(None, [*optimizer.optim_dict.values(), optimizer.d_opt]) if copies else [optimizer]:
        yield inner, [names[id(p)] for group in inner.param_groups for p in group["params"]]


def _optimizer_state(optimizer: Any, params: Mapping[str, Tensor]) -> dict[str, Any]:
    if hasattr(optimizer, "named_state"):  # an optimizer that partitions its own state gathers it itself
        return optimizer.named_state(params)
    pairs = _named_optimizers(optimizer, params)
    return {names[i]: state for inner, names in pairs for i, state in inner.state_dict()["state"].items()}


def _running_values(optimizer: Optimizer) -> list[dict[str, Any]]:
    """For each group, what the optimizer itself keeps there, such as Prodigy's step size. Settings are left out."""
    return [_without_settings(optimizer, group) for group in optimizer.param_groups]


def _without_settings(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"lr", "lr_scale", "initial_lr"}
    for cls in type(optimizer).__mro__:
        settings |= inspect.signature(cls.__init__).parameters.keys()  # type: ignore[misc]
    defaults = getattr(optimizer, "defaults", {})
    numbers = {key: value for key, value in group.items() if isinstance(value, int | float)}
    return {key: value for key, value in numbers.items() if key not in settings and value != defaults.get(key)}


def _load_optimizer_state(
    optimizer: Any, params: Mapping[str, Tensor], saved: Mapping[str, Any], running: Sequence[Mapping[str, Any]]
) -> None:
    if hasattr(optimizer, "load_named_state"):
        return optimizer.load_named_state(params, saved)
    for p, host_copy in getattr(optimizer, "param_d2h_map", {}).items():
        host_copy.copy_(p)  # or its next step would write the old weights back
    for inner, names in _named_optimizers(optimizer, params):
        groups = inner.state_dict()["param_groups"]
        for index, group in enumerate(groups):
            group |= _without_settings(inner, running[min(index, len(running) - 1)])
        state = {i: saved[name] for i, name in enumerate(names) if name in saved}
        inner.load_state_dict({"state": state, "param_groups": groups})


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
        _check_same_parameters(folder, sizes, params)
        # Shards load in place, and an optimizer makes its state in its first step. All that it changes is overwritten.
        for name, p in params.items():
            p.grad = torch.zeros_like(p) if f"optimizer.{name}.step" in saved else None
        with warnings.catch_warnings(action="ignore"):
            optimizer.step()
        optimizer.zero_grad()
        weights = {name: p.detach() for name, p in params.items()}
        state = {"weights": weights, "optimizer": _optimizer_state(optimizer, params), "ema": dict(ema or {})}
        mesh = getattr(next(iter(params.values())), "device_mesh", None)
        resharded = mesh is not None and mesh.shape[-1] != max(len(entry.chunks) for entry in saved.values())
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
    """Quantised state cannot be cut inside a block, as other ranks' shards would need. So it is quantised anew."""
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


@contextmanager
def _removed_afterwards(path: Path) -> Iterator[None]:
    """Hide `path` at once and delete it after the block, so that a kill never leaves half of it in sight."""
    hidden = path.with_name(f".{path.name}.old")
    shutil.rmtree(hidden, ignore_errors=True)
    if path.exists():
        path.rename(hidden)
    yield
    shutil.rmtree(hidden, ignore_errors=True)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
