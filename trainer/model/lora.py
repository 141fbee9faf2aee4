"""The live adapter: add a LoRA to the transformer, give it its starting values, and switch between several."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, suggest
from ..fast_paths import are_layers_checked, find_layer_edit, own_forward, random_tensor, replace_forward, verify
from ..library_types import Transformer
from ..toolbox import checkpointing, samplers
from .cogvideox import added_modules

DEFAULT_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")
BLOCK_TARGETS = (*DEFAULT_TARGETS, "ff.net.0.proj", "ff.net.2")


def add_lora(
    model: Transformer,
    rank: int,
    alpha: float,
    targets: Sequence[str] = DEFAULT_TARGETS,
    name: str = "default",
    *,
    seed: int = 0,
    start: checkpointing.Adapter | None = None,
) -> None:
    """Freeze the model and add an adapter that is ready to train: a new one from `seed`, or one that acts as `start`.

    What the script has already added or unfrozen stays trainable. An adapter of another `name` is active only inside
    `use_adapter`, and is exported among the extra weights.
    """
    from diffusers.models.modeling_utils import no_init_weights
    from peft import LoraConfig

    paths = list(target_layers(model, targets))
    chosen = [p for p in model.parameters() if p.requires_grad]
    if len(chosen) == len(list(model.parameters())):  # a new model, in which nothing has been chosen
        chosen = [p for module in added_modules(model).values() for p in module.parameters()]
    model.requires_grad_(False)
    pattern = "|".join(map(re.escape, paths))  # peft takes a list for endings, which a second transformer's have too
    with no_init_weights(), warnings.catch_warnings(action="ignore"):  # peft warns of a second adapter
        model.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern, init_lora_weights=False), name)
    for layer in _adapted_layers(model):
        layer._active_adapter = ["default"]
    for layer in map(model.get_submodule, paths):
        for linear in (layer.lora_A[name], layer.lora_B[name]):
            linear.weight = nn.Parameter(torch.zeros_like(linear.weight, dtype=torch.float32))
        replace_forward(layer, _forward)
        layer.find_edit = verify(layer, _fast_forward, _examples, {"base_layer": layer.out_features})
    for p in chosen:
        p.requires_grad_(True)
    if not getattr(model, "has_dummy_weights", False):  # the plan needs only the sizes, and drawing takes a while
        names = [f"{path}.lora_{side}.{name}.weight" for path in paths for side in "AB"]
        added = {matrix: model.get_parameter(matrix) for matrix in names}
        model.load_state_dict(initial_lora(added, seed, alpha / rank, start), strict=False)


def target_layers(model: nn.Module, targets: Sequence[str]) -> dict[str, nn.Linear]:
    """The linear layers whose names end in one of `targets`. A target that matches none is an error."""
    added = tuple(f"{name}." for name in added_modules(model))
    modules = {name: getattr(module, "base_layer", module) for name, module in model.named_modules()}
    linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    linears = {name: layer for name, layer in linears.items() if not re.search(r"\.(base_layer|lora_)", name)}
    linears = {name: layer for name, layer in linears.items() if not name.startswith(added)} or linears
    found = set()
    for target in targets:
        matches = {name for name in linears if f".{name}".endswith(f".{target}")}
        if not matches:
            known = sorted({name.split(".", 2)[2] if "blocks" in name else name for name in linears})
            raise UserError(
                f"--target_modules {target} matches no linear layer{suggest(target, known)}. "
                f"Give one of these, or its ending: {' '.join(known)}"
            )
        found |= matches
    return {name: layer for name, layer in linears.items() if name in found}


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run an adapted layer by the fast path if that gives peft's result."""
    is_plain = not (args or kwargs) and len(layer.active_adapters) == 1 and layer.active_adapters[0] in layer.lora_A
    if is_plain and (are_layers_checked() or not find_adapter_edit(layer)):
        return _fast_forward(layer, x)
    return own_forward(layer, x, *args, **kwargs)


def find_adapter_edit(layer: Any) -> str | None:
    """Say why an adapted layer must run peft's own forward pass, or return None."""
    return layer.find_edit(layer) or find_layer_edit(layer.base_layer, "base_layer")


def _fast_forward(layer: Any, x: Tensor) -> Tensor:
    """Compute peft's result in fewer passes: cast the small weights, not the activations, and add inside the matmul."""
    name = layer.active_adapters[0]
    down, up = layer.lora_A[name].weight.to(x.dtype), layer.lora_B[name].weight.to(x.dtype)
    rows = x.flatten(0, -2)
    out = layer.base_layer(rows)
    low = rows @ down.T
    return out.addmm_(low, up.T.to(low.dtype), alpha=layer.scaling[name]).unflatten(0, x.shape[:-1])


def _examples(twin: Any) -> Iterator[tuple[Tensor]]:
    for name in twin.lora_A:
        twin._active_adapter = [name]
        yield (random_tensor(2, 3, twin.in_features).requires_grad_(),)


def initial_lora(
    params: Mapping[str, Tensor], seed: int, scale: float = 1.0, start: checkpointing.Adapter | None = None
) -> dict[str, Tensor]:
    """Return the adapter's starting values by name: random A and zero B, or those with the effect of `start`.

    They depend only on the seed and the names, so every script and rank starts alike. `scale` is alpha / rank.
    """
    values = {}
    for name, p in params.items():
        module, _, rest = name.partition(".lora_")
        if not rest.startswith(("A.", "B.")):
            continue  # any other trainable weight keeps the value that it has
        if rest.startswith("A"):
            bound = p.shape[1] ** -0.5
            values[name] = torch.empty(p.shape).uniform_(-bound, bound, generator=samplers.keyed_generator(seed, name))
        else:
            values[name] = torch.zeros(p.shape)
        if start and module in start and rest.endswith(".default.weight"):
            down, up = start[module]
            if rest.startswith("A"):
                is_used = down.any(dim=1) | up.any(dim=0)  # a rank that is zero in both would never learn
                values[name][: len(down)][is_used] = down[is_used].float()
            else:
                values[name][:, : len(down)] = up / scale
    return values


def adapter_off(model: nn.Module) -> AbstractContextManager[None]:
    """Run as the base model inside a `with` block."""
    return _switched(model, "_disable_adapters", True)


def use_adapter(model: nn.Module, name: str) -> AbstractContextManager[None]:
    """Run with the adapter of this name, in place of the default one, inside a `with` block.

    A step updates only the adapters that its loss depends on. The others, and their optimizer state, stay as they are.
    """
    if name not in adapter_names(model):
        raise UserError(f"the model has no adapter named {name!r}, only {', '.join(adapter_names(model)) or 'none'}")
    return _switched(model, "_active_adapter", [name])


def adapter_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for layer in _adapted_layers(model) for name in layer.lora_A))


def is_of_another_adapter(name: str) -> bool:
    """Whether a parameter belongs to a named adapter, such as a critic. Stock sampling uses only the default one."""
    return bool(re.search(r"\.lora_[AB]\.(?!default\.)", name))


@contextmanager
def _switched(model: nn.Module, switch: str, value: Any) -> Iterator[None]:
    """Set one of peft's switches directly. Its own methods would also freeze adapters, in the middle of a step."""
    before = {layer: getattr(layer, switch) for layer in _adapted_layers(model)}
    try:
        for layer in before:
            setattr(layer, switch, value)
        yield
    finally:
        for layer, earlier in before.items():
            setattr(layer, switch, earlier)


def _adapted_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, "lora_A")]


def check_adapter(adapter: checkpointing.Adapter, layers: Mapping[str, nn.Linear], rank: int | None = None) -> None:
    """Refuse an adapter of which any part would be dropped or would not fit."""
    for name, (down, up) in adapter.items():
        if name not in layers:
            raise UserError(f"the adapter covers {name}, which is not in this model or not in --target_modules")
        if (len(up), down.shape[1]) != (layers[name].out_features, layers[name].in_features):
            raise UserError(f"the adapter's {name} has another width than this model's: it is for another base model")
    highest = max(len(down) for down, _ in adapter.values())  # layers of a lower rank are filled up
    if rank is not None and highest != rank:
        raise UserError(f"the adapter has rank {highest}, not {rank}: pass --rank {highest}")
