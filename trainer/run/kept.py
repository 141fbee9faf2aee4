"""What a script hands to `setup.keep`: state beside the model, such as a teacher, or a critic and its optimizer.

Each thing is copied after every step. That copy is what a checkpoint holds, so an error in mid-step still saves a whole
step's state, and whatever an eval changes can be undone.
"""

import hashlib
import io
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from ..console import warn
from ..distributed import barrier, gather, rank, sum_over_ranks, world_size
from ..errors import UserError
from ..toolbox import checkpointing, optimizers
from .packing import is_whole, pack, unpack


class Kept(Mapping[str, Any]):
    """The things that a script keeps, by their names."""

    def __init__(self) -> None:
        self._things: dict[str, Any] = {}
        self._settled: dict[str, Any] = {}  # each thing's state after the last finished step
        self._unclaimed: dict[str, Any] = {}  # a checkpoint's states, for things that the script has yet to keep

    def __getitem__(self, name: str) -> Any:
        return self._things[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._things)

    def __len__(self) -> int:
        return len(self._things)

    def add(self, name: str, thing: Any) -> None:
        """Keep a thing. If the run has already resumed, the thing takes its saved state at once."""
        if name in self._unclaimed:
            _restore(name, thing, self._unclaimed.pop(name))
        self._things[name] = thing
        if name in self._settled:  # a replacement, which counts from the end of this step
            return
        self._settled[name] = _copy_state(thing)
        without_tensors = tree_map_only(Tensor, lambda tensor: None, self._settled[name])  # tensors can always be saved
        if not is_whole(pack(without_tensors)):
            raise UserError(
                f"setup.keep cannot save {name}. Give it a tensor, a dict of tensors and numbers, or an object with "
                "state_dict and load_state_dict whose state is made of those"
            )

    def settle(self) -> None:
        """Note that every thing's state is now that of a finished step."""
        for name, thing in self._things.items():
            self._settled[name] = _copy_state(thing)

    @contextmanager
    def left_unchanged(self) -> Iterator[None]:
        """Put every thing back to its settled state after the block."""
        try:
            yield
        finally:
            for name, thing in self._things.items():
                _restore(name, thing, _copy_tensors(self._settled[name]))

    def save(self, folder: Path, alone: bool) -> None:
        """Write the settled states into a checkpoint's folder. Every rank calls it, unless `alone`.

        Ranks mostly hold the same values, so a rank writes a file of its own only if it differs from rank 0.
        """
        states = self._unclaimed | self._settled
        if not states:
            return
        buffer = io.BytesIO()
        tensors = [leaf for leaf in tree_leaves(states) if isinstance(leaf, Tensor)]
        on_device = [not tensor.is_cpu and not _is_sharded(tensor) for tensor in tensors]
        whole = tree_map_only(Tensor, checkpointing.whole_tensor, states)
        torch.save({"states": pack(whole), "on_device": on_device}, buffer)
        digest = hashlib.sha256(buffer.getbuffer()).hexdigest()
        differs = not alone and digest != gather(digest)[0]
        if rank() == 0 or differs:
            _file_of(folder, rank()).write_bytes(buffer.getbuffer())
        if not alone:
            barrier()  # rank 0 takes every file's checksum next

    def load(self, folder: Path, device: torch.device) -> None:
        """Restore what `save` wrote. A rank without a file of its own takes rank 0's."""
        files = [file for file in (_file_of(folder, rank()), _file_of(folder, 0)) if file.is_file()]
        if files:
            saved = torch.load(files[0], weights_only=True)
            on_device = iter(saved["on_device"])  # in the order of the tensors
            states = unpack(saved["states"])
            self._unclaimed = tree_map_only(
                Tensor, lambda tensor: tensor.to(device) if next(on_device) else tensor, states
            )
        for name, thing in self._things.items():
            if name in self._unclaimed:
                _restore(name, thing, self._unclaimed.pop(name))
            else:
                warn(f"{folder} does not hold {name}, which this script keeps, so that starts afresh")
        self.settle()

    def optimizers(self) -> list[Optimizer]:
        return [leaf for leaf in _leaves(self._things) if isinstance(leaf, Optimizer)]

    def parameters(self) -> list[Tensor]:
        """List the tensors that are kept, by themselves or as a module's parameters."""
        tensors: list[Tensor] = []
        for leaf in _leaves(self._things):
            if isinstance(leaf, nn.Module):
                tensors += leaf.parameters()
            elif isinstance(leaf, Tensor):
                tensors.append(leaf)
        return list(dict.fromkeys(tensors))


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"kept-{rank}.pt"


def _leaves(thing: Any) -> Iterator[Any]:
    """Yield the thing itself, or all that lies in it if it is a dict."""
    if not isinstance(thing, dict):
        yield thing
        return
    for item in thing.values():
        yield from _leaves(item)


# ---- A thing's state ----


def _copy_state(thing: Any) -> Any:
    """Return a copy of a thing's state, with each tensor on its own device."""
    if hasattr(thing, "state_dict"):
        return _copy_tensors(thing.state_dict())
    if isinstance(thing, dict):
        return {key: _copy_state(item) for key, item in thing.items()}
    return _copy_tensors(thing)


def _copy_tensors(state: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), state)


def _restore(name: str, thing: Any, state: Any) -> None:
    """Give a thing a state, in place, or raise if the state is another thing's."""
    try:
        _set_state(thing, state)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:  # whatever load_state_dict raises
        raise UserError(f"the saved state of {name} does not fit what this script keeps as that: {error}") from error


@torch.no_grad()
def _set_state(thing: Any, state: Any) -> None:
    if isinstance(thing, Tensor):
        if thing.shape != state.shape:
            raise ValueError(f"its shape is {list(state.shape)}, and not {list(thing.shape)}")
        thing.copy_(_sharded_like(thing, state))
    elif isinstance(thing, dict):
        for key in thing.keys() - state.keys():
            del thing[key]
        for key, item in state.items():
            _set_item(thing, key, item)
    elif isinstance(thing, Optimizer):
        thing.load_state_dict(state)
        _shard_moments(thing)
    else:
        thing.load_state_dict(state)


def _set_item(mapping: dict[Any, Any], key: Any, state: Any) -> None:
    """Give a dict's item a state. It changes in place if it can, since the script may hold it under another name."""
    item = mapping.get(key)
    has_grown = isinstance(item, Tensor) and not item.requires_grad and item.shape != getattr(state, "shape", None)
    if isinstance(item, list | deque):
        item.clear()
        item.extend(state)
    elif can_be_kept(item) and not has_grown:
        _set_state(item, state)
    else:
        mapping[key] = state


def can_be_kept(thing: Any) -> bool:
    """Whether a thing can take a saved state in place."""
    return isinstance(thing, Tensor | dict) or hasattr(thing, "load_state_dict")


def _shard_moments(optimizer: Optimizer) -> None:
    """Shard the moments that an optimizer has loaded whole, if it steps some of a sharded model's weights."""
    for p, moments in optimizer.state.items():
        for key, moment in moments.items():
            if isinstance(moment, Tensor) and moment.shape == p.shape:
                moments[key] = _sharded_like(p, moment)


def _sharded_like(target: Any, whole: Tensor) -> Tensor:
    """Return a whole tensor as this rank's shard, if `target` is sharded. Otherwise return it as it is."""
    if not _is_sharded(target) or _is_sharded(whole):
        return whole
    from torch.distributed.tensor import distribute_tensor

    sharded = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    return sharded.to(target.device)


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


# ---- Gradients ----


def ready_gradients(kept: Kept, model: nn.Module, scaler: GradScaler | None) -> float:
    """Give the kept parameters the gradients that one process in fp32 would have, and return their norm.

    DDP and FSDP average only the model's gradients, and the loop takes fp16's loss scale out of only its optimizer's.
    """
    if not kept:
        return 0.0
    outside = _trained_outside(kept, model)
    _average_over_ranks(outside)

    gradients = []
    for optimizer in _covering_optimizers(kept, outside):
        if scaler:
            _unscale(scaler, optimizer)
        gradients += [p.grad for p in optimizers.stepped_parameters(optimizer) if p.grad is not None]
    norm_of_plain = get_total_norm([grad for grad in gradients if not _is_sharded(grad)])
    norm_of_sharded = get_total_norm([grad for grad in gradients if _is_sharded(grad)])
    return math.hypot(norm_of_plain.item(), checkpointing.whole_tensor(norm_of_sharded).item())


def _trained_outside(kept: Kept, model: nn.Module) -> list[Tensor]:
    """List the kept parameters that require a gradient and are not the model's."""
    in_model = set(model.parameters())
    return [p for p in kept.parameters() if p.requires_grad and p not in in_model]


def _covering_optimizers(kept: Kept, params: list[Tensor]) -> list[Optimizer]:
    """List the kept optimizers, and one that never steps for those of the parameters that a script updates by hand."""
    stepped = {p for optimizer in kept.optimizers() for p in optimizers.stepped_parameters(optimizer)}
    by_hand = [p for p in params if p not in stepped]
    return [*kept.optimizers(), torch.optim.SGD(by_hand)] if by_hand else kept.optimizers()


def _unscale(scaler: GradScaler, optimizer: Optimizer) -> None:
    try:
        scaler.unscale_(optimizer)
    except RuntimeError as error:  # before the ranks have averaged, each would find an overflow of its own
        raise UserError(
            "a kept optimizer is unscaled for you: leave out its scaler.unscale_, and clip and step it in after_update"
        ) from error


def _average_over_ranks(params: list[Tensor]) -> None:
    """Average the gradients over all ranks. A rank whose loss did not use a parameter adds zeros."""
    if world_size() == 1 or not params:
        return
    ranks_with_gradient = sum_over_ranks(*(p.grad is not None for p in params))
    for p, count in zip(params, ranks_with_gradient):
        if not count:
            continue
        if p.grad is None:
            p.grad = torch.zeros_like(p)
        dist.all_reduce(p.grad)
        p.grad /= world_size()


def drop_gradients(kept: Kept, model: nn.Module) -> None:
    """Drop the gradients of a skipped step, which no `after_update` will use and clear."""
    for optimizer in _covering_optimizers(kept, _trained_outside(kept, model)):
        optimizer.zero_grad()
