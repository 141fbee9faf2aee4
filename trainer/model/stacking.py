"""Apply several adapters together: sum them into one adapter, or merge them into the base model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..console import warn, warn_once
from ..errors import UserError, first_few, user_input
from ..files.run_files import EXTRA_FILE
from ..files.weights import read_metadata, read_tensors
from ..toolbox import checkpointing
from .adapter_files import find_adapter, has_lora_file, read_adapter
from .cogvideox import Base
from .exports import (
    PROBED_ROWS,
    LazyTensor,
    export_dtype,
    find_extra_weights,
    fitted_config,
    stock_shapes,
    warn_if_outdated,
)
from .loading import empty_transformer, stored_weights
from .lora import check_adapter, is_of_another_adapter

_CARRIED_NOTES = (
    *("shape", "fps", "image_latent_scale", "needs", "last_frame", "padding_slot", "trigger", "trained_on"),
    *("needs_script", "num_inference_steps", "guidance_scale"),
)
_SHARD_SIZE = "2GB"  # one is in memory at a time, and writing it may take as much again


@dataclass(frozen=True, eq=False)
class AdapterStack:
    """Adapters that apply together. They are read only when they are needed, since a comparison may have many."""

    adapters: tuple[tuple[Path, float], ...]  # each with its strength
    extras: tuple[Path, ...]  # the weights that were trained beside them, which no strength changes
    notes: Mapping[str, str]  # what their headers say about sampling


def find_stack(sources: Sequence[str], scales: Sequence[float], downloads: Path) -> AdapterStack:
    """Find the files for `sources`, which are files, runs' folders or URLs. A single strength applies to all."""
    if len(scales) not in (1, len(sources)):
        raise UserError(f"--lora_scale has {len(scales)} strengths for {len(sources)} adapters: give one for each")
    adapters, extras = [], []
    for source, scale in zip(sources, list(scales) * len(sources)):
        warn_if_outdated(Path(source))
        if extra := find_extra_weights(Path(source)):
            extras.append(extra)
        if not Path(source, EXTRA_FILE).is_file() or has_lora_file(Path(source)):
            adapters.append((find_adapter(source, downloads), scale))
    extras = list(dict.fromkeys(extras))
    return AdapterStack(tuple(adapters), tuple(extras), joint_notes([*(path for path, _ in adapters), *extras]))


def joint_notes(files: Sequence[Path]) -> dict[str, str]:
    """Merge the files' header notes. The first file's value wins, but every trigger word is kept."""
    with user_input():
        headers = [read_metadata(path) for path in files if path.suffix == ".safetensors"]
    notes = {}
    for name in _CARRIED_NOTES:
        values = list(dict.fromkeys(header[name] for header in headers if name in header))
        if values:
            notes[name] = " ".join(values) if name == "trigger" else values[0]
        if name == "image_latent_scale" and len(values) > 1:
            warn(f"these were trained with different image scales ({first_few(values)}): the first is used")
    return notes


def joint_adapter(base: Base, stack: AdapterStack, strength: float = 1.0) -> checkpointing.Adapter:
    """Sum the adapters exactly, into one whose rank is the sum of theirs. It is empty if there are none."""
    layers = {name: m for name, m in empty_transformer(base).named_modules() if isinstance(m, torch.nn.Linear)}
    joint: checkpointing.Adapter = {}
    for path, scale in stack.adapters:
        adapter = read_adapter(path, layers)
        check_adapter(adapter, layers)
        if (kind := joint_notes([path]).get("trained_on", base.kind)) != base.kind:
            warn_once(f"{path} was trained on {kind}, and is applied to {base.kind}")
        for module, (down, up) in adapter.items():
            earlier_down, earlier_up = joint.get(module, (down[:0], up[:, :0]))
            joint[module] = torch.cat([earlier_down, down]), torch.cat([earlier_up, up * scale * strength], dim=1)
    return joint


def joint_extras(stack: AdapterStack) -> dict[str, Tensor]:
    """Merge the adapters' extra weights. Two that replace the same tensor are refused."""
    joint: dict[str, Tensor] = {}
    for path in stack.extras:
        tensors = {name: tensor for name, tensor in read_tensors(path).items() if not is_of_another_adapter(name)}
        if both := [name for name in tensors if name in joint and not torch.equal(joint[name], tensors[name])]:
            raise UserError(f"{path} and an earlier adapter both replace {first_few(both)}, so they cannot be stacked")
        joint |= tensors
    return joint


def write_merged(
    folder: Path,
    base: Base,
    adapter: checkpointing.Adapter,
    extras: Mapping[str, Tensor],
    dtype: torch.dtype | None,
    notes: Mapping[str, str],
) -> None:
    """Write the base's transformer with these weights merged in. It sums in fp32, one tensor at a time."""
    config = fitted_config(base.transformer, {name: tensor.shape for name, tensor in extras.items()})
    shapes = stock_shapes(config)
    if foreign := [name for name, tensor in extras.items() if shapes.get(name) != tensor.shape]:
        raise UserError(f"a stock transformer has no place for {first_few(foreign)}: only the training script has")
    stored = {name: tensor for name, tensor in stored_weights(base).items() if name not in extras}

    def fetch(name: str) -> Tensor:
        weight = extras[name] if name in extras else stored.pop(name)  # popped, so that its pages are let go
        if name.removesuffix(".weight") not in adapter:
            return weight
        down, up = adapter[name.removesuffix(".weight")]
        if weight.shape != (len(up), down.shape[1]):
            raise UserError(f"one adapter widens {name} and another adapts it, so they cannot be merged")
        return torch.addmm(weight.float(), up, down)

    rows = []
    for module, (down, up) in adapter.items():
        if f"{module}.weight" in stored:
            before = stored[f"{module}.weight"][:PROBED_ROWS].float()
            rows.append((before, torch.addmm(before, up[:PROBED_ROWS], down)))
    dtype = export_dtype(base, dtype, rows)
    del rows
    weights = {name: LazyTensor(shape, partial(fetch, name)) for name, shape in shapes.items()}
    checkpointing.write_weights(folder, weights, config, dtype, notes, _SHARD_SIZE)
