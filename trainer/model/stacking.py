"""Apply several adapters together: sum them into one adapter, or merge them into the base model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..console import warn, warn_once
from ..errors import UserError, first_few, plural, user_input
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
from .loading import stored_weights
from .lora import check_adapter, is_of_another_adapter
from .stock import linear_layers

# The keys that a stack takes over from its files' headers.
_CARRIED_KEYS = (
    "shape",
    "fps",
    "image_latent_scale",
    "needs",
    "last_frame",
    "padding_slot",
    "trigger",
    "trained_on",
    "needs_script",
    "num_inference_steps",
    "guidance_scale",
)
_SHARD_SIZE = "2GB"  # one shard is in memory at a time, and writing it may take as much again


@dataclass(frozen=True, eq=False)
class AdapterStack:
    """Adapters that apply together. They are read only when they are needed, since a comparison may have many."""

    adapters: tuple[tuple[Path, float], ...]  # each with its strength
    extras: tuple[Path, ...]  # the weights that were trained beside them, which no strength changes
    header: Mapping[str, str]  # what their headers say about sampling


def find_stack(sources: Sequence[str], scales: Sequence[float], downloads: Path) -> AdapterStack:
    """Find the files for `sources`, which are files, runs' folders or URLs. A single strength applies to all."""
    if len(scales) == 1:
        scales = [scales[0]] * len(sources)
    if len(scales) != len(sources):
        raise UserError(
            f"--lora_scale has {len(scales)} strengths for {plural(len(sources), 'adapter')}: give one for each"
        )

    adapters = []
    extras = []
    for source, scale in zip(sources, scales):
        path = Path(source)
        warn_if_outdated(path)
        extra = find_extra_weights(path)
        if extra and extra not in extras:
            extras.append(extra)
        has_only_extras = (path / EXTRA_FILE).is_file() and not has_lora_file(path)
        if not has_only_extras:
            adapters.append((find_adapter(source, downloads), scale))
    files = [file for file, _ in adapters] + extras
    return AdapterStack(tuple(adapters), tuple(extras), joint_header(files))


def joint_header(files: Sequence[Path]) -> dict[str, str]:
    """Merge the files' headers. The first file's value wins, but every trigger word is kept."""
    with user_input():
        headers = [read_metadata(path) for path in files if path.suffix == ".safetensors"]
    joint = {}
    for key in _CARRIED_KEYS:
        values = [header[key] for header in headers if key in header]
        values = list(dict.fromkeys(values))  # each once, in order
        if values:
            joint[key] = " ".join(values) if key == "trigger" else values[0]
        if key == "image_latent_scale" and len(values) > 1:
            warn(f"these were trained with different image scales ({first_few(values)}): the first is used")
    return joint


def joint_adapter(base: Base, stack: AdapterStack, strength: float = 1.0) -> checkpointing.Adapter:
    """Sum the adapters exactly, into one whose rank is the sum of theirs. The result is empty if there are none."""
    layers = linear_layers(base.transformer)
    joint: checkpointing.Adapter = {}
    for path, scale in stack.adapters:
        adapter = read_adapter(path, layers)
        check_adapter(adapter, layers)
        trained_on = joint_header([path]).get("trained_on", base.kind)
        if trained_on != base.kind:
            warn_once(f"{path} was trained on {trained_on}, and is applied to {base.kind}")
        # Joining the matrices along the rank sums their products: up1 @ down1 + up2 @ down2.
        for module, (down, up) in adapter.items():
            rank_zero = (down[:0], up[:, :0])
            earlier_down, earlier_up = joint.get(module, rank_zero)
            joint_down = torch.cat([earlier_down, down])
            joint_up = torch.cat([earlier_up, up * scale * strength], dim=1)
            joint[module] = (joint_down, joint_up)
    return joint


def joint_extras(stack: AdapterStack) -> dict[str, Tensor]:
    """Merge the adapters' extra weights. Refuse two files that give one tensor different values."""
    joint: dict[str, Tensor] = {}
    for path in stack.extras:
        tensors = {name: tensor for name, tensor in read_tensors(path).items() if not is_of_another_adapter(name)}
        both = [name for name in tensors if name in joint and not torch.equal(joint[name], tensors[name])]
        if both:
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
    """Write the base's transformer with the adapter and the extra weights merged in, one tensor at a time in fp32."""
    extra_shapes = {name: tensor.shape for name, tensor in extras.items()}
    config = fitted_config(base.transformer, extra_shapes)
    shapes = stock_shapes(config)
    foreign = [name for name, shape in extra_shapes.items() if shapes.get(name) != shape]
    if foreign:
        raise UserError(f"a stock transformer has no place for {first_few(foreign)}: only the training script has")
    stored = {name: tensor for name, tensor in stored_weights(base).items() if name not in extras}

    def merge(name: str) -> Tensor:
        weight = extras[name] if name in extras else stored.pop(name)  # popped, so that its pages are let go
        module = name.removesuffix(".weight")
        if module not in adapter:
            return weight
        down, up = adapter[module]
        if weight.shape != (len(up), down.shape[1]):
            raise UserError(f"one adapter widens {name} and another adapts it, so they cannot be merged")
        return torch.addmm(weight.float(), up, down)

    dtype = export_dtype(base, dtype, _merged_rows(stored, adapter))
    weights = {name: LazyTensor(shape, partial(merge, name)) for name, shape in shapes.items()}
    checkpointing.write_weights(folder, weights, config, dtype, notes, _SHARD_SIZE)


def _merged_rows(stored: Mapping[str, Tensor], adapter: checkpointing.Adapter) -> list[tuple[Tensor, Tensor]]:
    """Return the first rows of each adapted matrix, before and after the merge."""
    rows = []
    for module, (down, up) in adapter.items():
        if f"{module}.weight" in stored:
            before = stored[f"{module}.weight"][:PROBED_ROWS].float()
            after = torch.addmm(before, up[:PROBED_ROWS], down)
            rows.append((before, after))
    return rows
