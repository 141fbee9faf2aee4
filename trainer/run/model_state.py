"""What a script changes in its model beside the trained weights: a buffer, a counter, or a teacher that follows.

Checkpoints hold whatever of this differs from the model as it was built, so a resume is exact.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from ..distributed import gather, rank
from ..errors import UserError
from ..model.cogvideox import added_modules
from ..toolbox import checkpointing

MODEL_STATE_FILE = "model_state.pt"
Values = dict[str, Any]  # by path in the model
_LIBRARIES = ("torch.", "diffusers.", "transformers.", "peft.", __name__.rpartition("run.")[0])
_NOT_STATE = ("training", "modes_by_size", "gradient_checkpointing", "pos_embedding")


class ModelState:
    """Follows a model's buffers, the plain attributes that a script gives it, and its frozen parameters.

    The first two are small, so they are copied after each step. An error in mid-step then still saves a whole step's
    state. Frozen parameters are only compared, by checksums, when a checkpoint is written.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.owners = _state_owners(model)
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
            self._set_values(_changed(self.settled, self._copy_values()))

    def save(self, folder: Path, alone: bool) -> None:
        """Write what has changed into a checkpoint's folder, if anything has. Every rank calls it, unless `alone`."""
        checksums = _frozen_checksums(self.model)
        changed = [name for name, checksum in checksums.items() if checksum != self.checksums.get(name)]
        if not alone:
            changed = sorted(set().union(*gather(changed)))  # a sharded one may have changed on other ranks only
        parameters = dict(self.model.named_parameters()) if changed else {}
        frozen = {name: checkpointing.whole_tensor(parameters[name]) for name in changed}
        own = _changed(self.settled, self.as_built)
        on_device = [path for path, value in own.items() if any(_is_on_device(leaf) for leaf in tree_flatten(value)[0])]
        mine = {"values": tree_map_only(Tensor, Tensor.cpu, own), "on_device": on_device}
        by_rank = [mine] if alone else gather(mine)  # each rank has seen other clips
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
        mine = saved["by_rank"][rank() % len(saved["by_rank"])]
        values = mine["values"]
        for path in mine["on_device"]:
            values[path] = tree_map_only(Tensor, lambda tensor: tensor.to(device), values[path])
        self._set_values({path: value for path, value in values.items() if path.rpartition(".")[0] in self.owners})
        self.settle()

    def _copy_values(self) -> Values:
        values = {}
        for prefix, module in self.owners.items():
            has_own_attributes = "." not in prefix or _is_scripts_class(module)
            attributes = vars(module) if has_own_attributes else {}
            for name, value in (attributes | module._buffers).items():
                is_public = name in module._buffers or not name.startswith("_")
                if is_public and name not in _NOT_STATE and _is_plain(value):
                    values[f"{prefix}.{name}"] = _copied(value)
        return values

    @torch.no_grad()
    def _set_values(self, values: Values) -> None:
        for path, value in values.items():
            prefix, _, name = path.rpartition(".")
            current = getattr(self.owners[prefix], name, None)
            if isinstance(current, Tensor) and isinstance(value, Tensor) and _is_alike(current, value):
                current.copy_(value)  # in place, as the script may hold it under another name too
            else:
                setattr(self.owners[prefix], name, _copied(value))


def _state_owners(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by path, the modules in which a script may keep state. Looking at all would slow each step."""
    added = tuple(added_modules(model))
    owners = {}
    for path, module in model.named_modules():
        is_added = path.partition(".")[0] in added
        if not path or module._buffers or path in added or (is_added and _is_scripts_class(module)):
            owners[path] = module
    return owners


def _is_scripts_class(module: nn.Module) -> bool:
    """Whether a module's attributes are the script's. Those of a library's layers are its settings."""
    classes = [cls for cls in type(module).__mro__ if issubclass(cls, nn.Module)]
    return any(not cls.__module__.startswith(_LIBRARIES) for cls in classes)


def _is_plain(value: Any) -> bool:
    """Whether a value is tensors, numbers and texts, perhaps in lists and dicts. Those load without running code."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    return type(value) in (Tensor, bool, int, float, str, type(None))


def _copied(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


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
        is_same = _is_alike(one, other) and torch.equal(one, other) if isinstance(one, Tensor) else one == other
        if not is_same:
            return False
    return True


def _is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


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
