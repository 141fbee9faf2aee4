"""Several adapters as one: for sampling with them, for one file with their joint effect, or baked into the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..formats.lora_files import Adapter, has_lora_file, with_one_rank
from ..formats.lora_reading import find_adapter, read_adapter
from ..formats.weights import read_metadata, read_tensors, stored_dtype, weight_readers, write_weights
from ..system.console import warn, warn_once
from ..system.errors import UserError, first_few, user_input
from .cogvideox import Base
from .exports import EXTRA_FILE, find_extra_weights, fitted_config, stock_shapes, warn_if_outdated
from .loading import empty_transformer
from .lora import check_adapter

_CARRIED_NOTES = ("shape", "fps", "image_latent_scale", "needs", "last_frame", "padding_slot", "trigger", "trained_on")
_SHARD_SIZE = "2GB"  # one is in memory at a time, and writing it may take as much again


@dataclass(frozen=True, eq=False)
class Stack:
    """Files that apply together. They are read only when they are needed, since a comparison may have many."""

    adapters: tuple[tuple[Path, float], ...]  # each with its strength
    extras: tuple[Path, ...]  # the weights that were trained beside them, which no strength changes
    notes: Mapping[str, str]  # what their headers say about sampling


def find_stack(sources: Sequence[str], scales: Sequence[float], downloads: Path) -> Stack:
    """`sources` are files, runs' folders or URLs. One strength serves them all."""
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
    return Stack(tuple(adapters), tuple(extras), joint_notes([*(path for path, _ in adapters), *extras]))


def joint_notes(files: Sequence[Path]) -> dict[str, str]:
    """The first file's word counts, but every trigger word is kept."""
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


def joint_adapter(base: Base, stack: Stack, strength: float = 1.0) -> Adapter:
    """Their exact sum, whose rank is the sum of theirs. It is empty if there are none."""
    layers = {name: m for name, m in empty_transformer(base).named_modules() if isinstance(m, torch.nn.Linear)}
    joint: Adapter = {}
    for path, scale in stack.adapters:
        adapter = read_adapter(path, layers)
        check_adapter(adapter, layers)
        if (kind := joint_notes([path]).get("trained_on", base.kind)) != base.kind:
            warn_once(f"{path} was trained on {kind}, and is applied to {base.kind}")
        for module, (down, up) in adapter.items():
            earlier_down, earlier_up = joint.get(module, (down[:0], up[:, :0]))
            joint[module] = torch.cat([earlier_down, down]), torch.cat([earlier_up, up * scale * strength], dim=1)
    return with_one_rank(joint) if joint else {}


def joint_extras(stack: Stack) -> dict[str, Tensor]:
    joint: dict[str, Tensor] = {}
    for path in stack.extras:
        tensors = read_tensors(path)
        if both := [name for name in tensors if name in joint and not torch.equal(joint[name], tensors[name])]:
            raise UserError(f"{path} and an earlier adapter both replace {first_few(both)}, so they cannot be stacked")
        joint |= tensors
    return joint


def write_merged(
    folder: Path,
    base: Base,
    adapter: Adapter,
    extras: Mapping[str, Tensor],
    dtype: torch.dtype | None,
    notes: Mapping[str, str],
) -> None:
    """The base's transformer with these baked in. It is read, summed in fp32 and written a tensor at a time."""
    config = fitted_config(base.transformer, {name: tensor.shape for name, tensor in extras.items()})
    shapes, source = stock_shapes(config), base.folder / "transformer"
    if foreign := [name for name, tensor in extras.items() if shapes.get(name) != tensor.shape]:
        raise UserError(f"a stock transformer has no place for {first_few(foreign)}: only the training script has")
    stored, dtype = weight_readers(source, base.variant), dtype or stored_dtype(source, base.variant)

    def fetch(name: str) -> Tensor:
        weight = extras[name] if name in extras else stored[name](...)
        if name.removesuffix(".weight") not in adapter:
            return weight
        down, up = adapter[name.removesuffix(".weight")]
        if weight.shape != (len(up), down.shape[1]):
            raise UserError(f"one adapter widens {name} and another adapts it, so they cannot be merged")
        return torch.addmm(weight.float(), up, down)

    write_weights(folder, shapes, fetch, config, dtype, notes, _SHARD_SIZE)
