"""Put a peft adapter on the transformer, with fp32 weights that start the same in every script and on every rank."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.lora_files import Adapter
from ..samplers import keyed_generator
from ..system.errors import UserError, suggest
from .parts import added_modules

DEFAULT_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")


def target_layers(model: nn.Module, targets: Sequence[str]) -> dict[str, nn.Linear]:
    """The linear layers whose names end in one of `targets`. A target that matches none is an error."""
    added = tuple(f"{name}." for name in added_modules(model))
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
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


def add_lora(model: Any, rank: int, alpha: float, targets: Sequence[str] = DEFAULT_TARGETS) -> None:
    """Freeze the model and add an adapter. Its values come from `initial_lora`, since the model may have none yet.

    What the script has already added or unfrozen stays trainable.
    """
    from peft import LoraConfig

    names = list(target_layers(model, targets))
    chosen = [p for p in model.parameters() if p.requires_grad]
    if len(chosen) == len(list(model.parameters())):  # a new model, in which nothing has been chosen
        chosen = [p for module in added_modules(model).values() for p in module.parameters()]
    model.requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        model.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=names, init_lora_weights=False))
    for name in names:
        layer = model.get_submodule(name)
        for linear in (layer.lora_A["default"], layer.lora_B["default"]):
            linear.weight = nn.Parameter(torch.zeros_like(linear.weight, dtype=torch.float32))
        layer.forward, layer.trained_scaling = MethodType(_forward, layer), layer.scaling["default"]
    for p in chosen:
        p.requires_grad_(True)


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Run as the base model. peft's own switch would also freeze the adapter, in the middle of a step."""
    before = {layer: layer._disable_adapters for layer in model.modules() if hasattr(layer, "lora_A")}
    try:
        for layer in before:
            layer._disable_adapters = True  # type: ignore[assignment]
        yield
    finally:
        for layer, value in before.items():
            layer._disable_adapters = value


def initial_lora(
    params: Mapping[str, Tensor], seed: int, scale: float = 1.0, start: Adapter | None = None
) -> dict[str, Tensor]:
    """The adapter's starting values by name: peft's usual ones, or those with the effect of `start` at `scale`."""
    values = {}
    for name, p in params.items():
        module, _, rest = name.partition(".lora_")
        if not rest.startswith(("A.", "B.")):
            continue  # any other trainable weight keeps the value that it has
        if rest.startswith("A"):
            bound = p.shape[1] ** -0.5
            values[name] = torch.empty(p.shape).uniform_(-bound, bound, generator=keyed_generator(seed, name))
        else:
            values[name] = torch.zeros(p.shape)
        if start and module in start:
            down, up = start[module]
            if rest.startswith("A"):
                values[name][: len(down)] = down
            else:
                values[name][:, : len(down)] = up / scale
    return values


def check_adapter(adapter: Adapter, layers: Mapping[str, nn.Linear], rank: int | None = None) -> None:
    """Refuse an adapter of which any part would be dropped or would not fit."""
    for name, (down, up) in adapter.items():
        if name not in layers:
            raise UserError(f"the adapter covers {name}, which is not in this model or not in --target_modules")
        if (len(up), down.shape[1]) != (layers[name].out_features, layers[name].in_features):
            raise UserError(f"the adapter's {name} has another width than this model's: it is for another base model")
    highest = max(len(down) for down, _ in adapter.values())  # layers of a lower rank are filled up
    if rank is not None and highest != rank:
        raise UserError(f"the adapter has rank {highest}, not {rank}: pass --rank {highest}")


def adapter_from(weights: Mapping[str, Tensor], scale: float) -> Adapter:
    """Trained weights by parameter name, as an adapter of strength 1."""
    suffix = ".lora_A.default.weight"
    return {
        name.removesuffix(suffix): (
            down.detach().cpu(),
            weights[name.replace("lora_A", "lora_B")].detach().cpu() * scale,
        )
        for name, down in weights.items()
        if name.endswith(suffix)
    }


def _forward(layer: Any, x: Tensor) -> Tensor:
    """peft's result in fewer passes: the small weights are cast, not the activations, and the sum is in the matmul."""
    if layer.disable_adapters or layer.merged or layer.active_adapters != ["default"]:
        return type(layer).forward(layer, x)
    down, up = layer.lora_A["default"].weight.to(x.dtype), layer.lora_B["default"].weight.to(x.dtype)
    rows = x.flatten(0, -2)
    out = layer.base_layer(rows)
    low = rows @ down.T
    return out.addmm_(low, up.T.to(low.dtype), alpha=layer.scaling["default"]).unflatten(0, x.shape[:-1])
