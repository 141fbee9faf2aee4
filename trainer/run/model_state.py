"""What a script changes in its model beside the trained weights: a buffer, a counter, or a teacher that follows.

Checkpoints hold whatever of this differs from the model as it was built, so a resume is exact.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import FrozenInstanceError
from enum import Enum
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from ..console import warn_once
from ..data.fingerprints import is_the_users
from ..distributed import gather, rank
from ..errors import UserError
from ..model.cogvideox import added_modules
from ..toolbox import checkpointing
from .packing import assign, is_alike, is_whole, pack

MODEL_STATE_FILE = "model_state.pt"
Values = dict[str, Any]  # packed, by path in the model
_OUR_PACKAGE = __name__.removesuffix("run.model_state")  # "trainer.", or another name once it is installed
_LIBRARIES = ("torch.", "diffusers.", "transformers.", "peft.", _OUR_PACKAGE)
# What torch, diffusers and our engine keep on modules.
_NOT_STATE = frozenset(
    {
        *vars(nn.Module()),
        "gradient_checkpointing",
        "pos_embedding",
        "_diffusers_hook",
        "modes_by_size",
        "recompute_mode",
        "compute_dtype",
        "find_edit",
        "forward",
        "our_forward",
        "instance_forward",
        "token_split",
    }
)


class ModelState:
    """Follows a model's buffers, the attributes that a script gives any of its modules, and its frozen parameters.

    The first two are small, so they are copied after each step. An error in mid-step then still saves a whole step's
    state. Frozen parameters are only compared, by checksums, when a checkpoint is written.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = dict(model.named_modules())
        # The script may use any attribute of the model and of the modules that it has added. Deeper down, comparing
        # the settings of thousands of layers would slow each step.
        outermost = {"", *added_modules(model)}
        self.ignored_names = {
            path: _NOT_STATE if path in outermost else _library_names(module.__class__)
            for path, module in self.modules.items()
        }
        self.as_built = self.settled = self._copy_values()
        self.checksums = _frozen_checksums(model)

    def settle(self) -> None:
        """Note that the model's state is now that of a finished step."""
        self.settled = self._copy_values()

    @contextmanager
    def left_unchanged(self) -> Iterator[None]:
        """Undo what the block changes. The eval and samples run the script's code, and must not steer training."""
        try:
            yield
        finally:
            values = self._copy_values()
            changed = _changed(self.settled, values)
            self._set_values({path: value for path, value in changed.items() if is_whole(value)})
            for path in values.keys() - self.settled.keys():
                if is_whole(values[path]):
                    owner_path, _, name = path.rpartition(".")
                    with suppress(FrozenInstanceError):
                        delattr(self._owner(owner_path), name)

    def save(self, folder: Path, alone: bool) -> None:
        """Write what has changed into a checkpoint's folder, if anything has. Every rank calls it, unless `alone`."""
        checksums = _frozen_checksums(self.model)
        changed = [name for name, checksum in checksums.items() if checksum != self.checksums.get(name)]
        if not alone:
            changed = sorted(set().union(*gather(changed)))  # a sharded one may have changed on other ranks only
        parameters = dict(self.model.named_parameters()) if changed else {}
        frozen = {name: checkpointing.whole_tensor(parameters[name]) for name in changed}
        values = self._values_to_save()
        on_device = [path for path, value in values.items() if any(map(_is_on_device, tree_flatten(value)[0]))]
        rank_state = {"values": tree_map_only(Tensor, Tensor.cpu, values), "on_device": on_device}
        by_rank = [rank_state] if alone else gather(rank_state)  # each rank has seen other clips
        if rank() == 0 and (frozen or any(state["values"] for state in by_rank)):
            torch.save({"frozen": frozen, "by_rank": by_rank}, folder / MODEL_STATE_FILE)

    @torch.no_grad()
    def load(self, folder: Path, device: torch.device) -> None:
        """Restore what `save` wrote. Ranks that the saved run did not have take another rank's values."""
        if not (folder / MODEL_STATE_FILE).is_file():
            return
        saved = torch.load(folder / MODEL_STATE_FILE, weights_only=True)
        parameters = dict(self.model.named_parameters())
        for name, value in saved["frozen"].items():
            if name not in parameters or parameters[name].shape != value.shape:
                raise UserError(f"{folder} holds a changed {name}, for which this script's model has no place")
            _copy_into(parameters[name], value)
        rank_state = saved["by_rank"][rank() % len(saved["by_rank"])]
        values = rank_state["values"]
        for path in rank_state["on_device"]:
            values[path] = tree_map_only(Tensor, lambda tensor: tensor.to(device), values[path])
        self._set_values(values)
        self.settle()

    def _values_to_save(self) -> Values:
        """Return the values that have changed since the model was built, and warn of those that cannot be saved.

        An error here would cost the checkpoint, and the value may be only a cache.
        """
        values = {}
        for path, value in _changed(self.settled, self.as_built).items():
            if is_whole(value):
                values[path] = value
            else:
                warn_once(
                    f"a checkpoint cannot hold {_spelled(path)}, which has changed, so a resume starts it afresh. "
                    "Keep state in tensors, arrays, numbers and texts, or in lists, dicts, sets and deques of them"
                )
        return values

    def _copy_values(self) -> Values:
        values = {}
        for prefix, module in self.modules.items():
            attributes = vars(module)
            ignored_names = self.ignored_names[prefix]
            if ignored_names.issuperset(attributes) and not module._buffers:  # as for nearly all
                continue
            for name in set(attributes) - ignored_names:
                value = attributes[name]
                if name == "processor" or _is_scripts_object(value.__class__):
                    for field, item in getattr(value, "__dict__", {}).items():
                        values[f"{prefix}.{name}.{field}"] = pack(item)
                else:
                    values[f"{prefix}.{name}"] = pack(value)
            for name, buffer in module._buffers.items():
                if name not in _NOT_STATE:
                    values[f"{prefix}.{name}"] = pack(buffer)
        return values

    @torch.no_grad()
    def _set_values(self, values: Values) -> None:
        for path, value in values.items():
            owner_path, _, name = path.rpartition(".")
            owner = self._owner(owner_path)
            if owner is None:
                warn_once(f"the model has no {_spelled(owner_path)}, so its saved {name} is not restored")
                continue
            try:
                assign(owner, name, value)
            except KeyError:
                raise UserError(f"{_spelled(path)} cannot be restored: make its defaultdict in make_model") from None

    def _owner(self, path: str) -> Any:
        """Return the module at this path, or a module's attribute. It is None if the model has no such thing."""
        if path in self.modules:
            return self.modules[path]
        module_path, _, name = path.rpartition(".")
        return getattr(self.modules.get(module_path), name, None)


def _spelled(path: str) -> str:
    """Write a path as a script would."""
    return f"model.{path.removeprefix('.')}"


@cache
def _library_names(cls: type) -> frozenset[str]:
    """Return the names of a layer's attributes that are not a script's: those that a library's class defines or sets.

    If a script has subclassed the layer, any of its attributes may be the script's.
    """
    if any(issubclass(base, nn.Module) and not base.__module__.startswith(_LIBRARIES) for base in cls.__mro__):
        return _NOT_STATE
    names = {*_NOT_STATE, *dir(cls)}
    for base in cls.__mro__:
        constructor = inspect.unwrap(vars(base).get("__init__", object))
        if inspect.isfunction(constructor):
            names.update(constructor.__code__.co_names)  # every name that it mentions, so all that it sets
    return frozenset(names - {"processor"})


@cache
def _is_scripts_object(cls: type) -> bool:
    """Whether objects of a class are followed attribute by attribute, as modules are."""
    if issubclass(cls, tuple | list | dict | set | Enum):
        return False
    return cls is SimpleNamespace or is_the_users(cls)


def _changed(values: Values, other: Mapping[str, Any]) -> Values:
    """Return those of the values that the other lacks, or has otherwise."""
    return {path: value for path, value in values.items() if path not in other or not _is_equal(value, other[path])}


def _is_equal(first: Any, second: Any) -> bool:
    first_leaves, first_layout = tree_flatten(first)
    second_leaves, second_layout = tree_flatten(second)
    if first_layout != second_layout:
        return False
    for one, other in zip(first_leaves, second_leaves):
        if type(one) is not type(other):
            return False
        if isinstance(one, Tensor):
            if not (is_alike(one, other) and torch.equal(one, other)):
                return False
        elif one != other:
            return False
    return True


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _frozen_checksums(model: nn.Module) -> dict[str, int]:
    """Sum the bits of this rank's part of each frozen parameter. torch's own count of changes misses `p.data`."""
    checksums = {}
    for name, p in model.named_parameters():
        if not p.requires_grad:
            local = p.to_local() if hasattr(p, "to_local") else p
            raw = local.detach().flatten().view(torch.uint8)
            is_aligned = len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0
            checksums[name] = int((raw.view(torch.int32) if is_aligned else raw).sum(dtype=torch.int32))
    return checksums


def _copy_into(p: Any, whole: Tensor) -> None:
    if hasattr(p, "to_local"):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, p.device_mesh, p.placements, src_data_rank=None).to_local()
        p = p.to_local()
    p.copy_(whole)
