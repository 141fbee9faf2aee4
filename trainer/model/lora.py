"""The live adapter: add a LoRA to the transformer, give it its starting values, and switch between several."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import UserError, suggest
from ..fast_paths import are_layers_checked, find_layer_edit, original_forward, random_tensor, replace_forward, verify
from ..library_types import LoraLayer, Transformer
from ..toolbox import checkpointing, samplers
from .cogvideox import added_modules
from .stock import LinearSize

DEFAULT_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")
BLOCK_TARGETS = (*DEFAULT_TARGETS, "ff.net.0.proj", "ff.net.2")

Layer = TypeVar("Layer", nn.Linear, LinearSize)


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
    paths = list(target_layers(model, targets))
    stay_trainable = _trained_by_script(model)
    model.requires_grad_(False)
    _add_empty_adapter(model, paths, rank, alpha, name)
    for p in stay_trainable:
        p.requires_grad_(True)

    if getattr(model, "has_dummy_weights", False):
        return  # the plan needs only the sizes, and drawing the values takes a while
    matrices = {}
    for path in paths:
        for key in (f"{path}.lora_A.{name}.weight", f"{path}.lora_B.{name}.weight"):
            matrices[key] = model.get_parameter(key)
    model.load_state_dict(initial_lora(matrices, seed, scale=alpha / rank, start=start), strict=False)


def _trained_by_script(model: Transformer) -> list[nn.Parameter]:
    """List the parameters that the script means to train beside the adapter."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    if len(trainable) < len(list(model.parameters())):
        return trainable
    # Nothing is frozen, as in a newly made model. So the script has chosen only the modules that it added.
    added: list[nn.Parameter] = []
    for module in added_modules(model).values():
        added.extend(module.parameters())
    return added


def _add_empty_adapter(model: Transformer, paths: Sequence[str], rank: int, alpha: float, name: str) -> None:
    """Have peft wrap the layers at `paths`. Give each layer fp32 matrices of zeros, and our fast forward pass."""
    from accelerate import init_empty_weights
    from diffusers.models.modeling_utils import no_init_weights
    from peft import LoraConfig

    # peft matches a list by endings, which a second transformer's layers share. A pattern matches whole paths.
    pattern = "|".join(map(re.escape, paths))
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern, init_lora_weights=False)
    # peft's own matrices are replaced below, so they get no memory. It warns of a second adapter.
    with init_empty_weights(), no_init_weights(), warnings.catch_warnings(action="ignore"):
        model.add_adapter(config, name)
    for layer in _adapted_layers(model):
        layer._active_adapter = ["default"]  # peft has switched to the new adapter
    # Among dummy weights, all the matrices of one shape share their memory.
    zeros = cache(torch.zeros) if getattr(model, "has_dummy_weights", False) else torch.zeros
    for path in paths:
        layer = model.get_submodule(path)
        device = layer.base_layer.weight.device
        for linear in (layer.lora_A[name], layer.lora_B[name]):
            linear.weight = nn.Parameter(zeros(linear.weight.shape, dtype=torch.float32, device=device))
        replace_forward(layer, _forward)
        layer.find_edit = verify(layer, _fast_forward, _examples, {"base_layer": layer.out_features})


def target_layers(model: nn.Module, targets: Sequence[str]) -> dict[str, nn.Linear]:
    """Find the model's linear layers that `targets` name."""
    return matching_layers(_adaptable_layers(model), targets)


def matching_layers(linears: Mapping[str, Layer], targets: Sequence[str]) -> dict[str, Layer]:
    """Return the layers whose names end in one of `targets`. A target that matches none is an error."""
    matched = set()
    for target in targets:
        matches = {name for name in linears if name == target or name.endswith(f".{target}")}
        if not matches:
            # All blocks have the same layers, so those are listed once, without "transformer_blocks.N.".
            known = sorted({name.split(".", 2)[2] if "blocks" in name else name for name in linears})
            raise UserError(
                f"--target_modules {target} matches no linear layer{suggest(target, known)}. "
                f"Give one of these, or its ending: {' '.join(known)}"
            )
        matched |= matches
    return {name: layer for name, layer in linears.items() if name in matched}


def _adaptable_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Find the stock model's linear layers, adapted or not. If it has none, those of added modules count."""
    linears = {}
    for name, module in model.named_modules():
        layer = getattr(module, "base_layer", module)  # look through peft's wrapper
        is_inside_wrapper = ".base_layer" in name or ".lora_" in name
        if isinstance(layer, nn.Linear) and not is_inside_wrapper:
            linears[name] = layer
    added_prefixes = tuple(f"{name}." for name in added_modules(model))
    stock = {name: layer for name, layer in linears.items() if not name.startswith(added_prefixes)}
    return stock or linears


def _forward(layer: LoraLayer, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run an adapted layer by the fast path if that gives peft's result."""
    active = layer.active_adapters
    has_one_adapter = len(active) == 1 and active[0] in layer.lora_A
    is_plain_call = has_one_adapter and not args and not kwargs
    if is_plain_call and (are_layers_checked() or not find_adapter_edit(layer)):
        return _fast_forward(layer, x)
    return original_forward(layer, x, *args, **kwargs)


def find_adapter_edit(layer: LoraLayer) -> str | None:
    """Say why an adapted layer must run peft's own forward pass, or return None."""
    return layer.find_edit(layer) or find_layer_edit(layer.base_layer, "base_layer")


def _fast_forward(layer: LoraLayer, x: Tensor) -> Tensor:
    """Compute peft's result in fewer passes: cast the small weights, not the activations, and add inside the matmul."""
    name = layer.active_adapters[0]
    down = layer.lora_A[name].weight.to(x.dtype)
    up = layer.lora_B[name].weight.to(x.dtype)
    rows = x.flatten(0, -2)
    out = layer.base_layer(rows)
    low_rank = rows @ down.T
    out = out.addmm_(low_rank, up.T.to(low_rank.dtype), alpha=layer.scaling[name])
    return out.unflatten(0, x.shape[:-1])


def _examples(layer: LoraLayer) -> Iterator[tuple[Tensor]]:
    """Switch `verify`'s copy of a layer to each adapter in turn, and yield an input to compare the two paths on."""
    for name in layer.lora_A:
        layer._active_adapter = [name]
        yield (random_tensor(2, 3, layer.in_features).requires_grad_(),)


def initial_lora(
    params: Mapping[str, Tensor], seed: int, scale: float = 1.0, start: checkpointing.Adapter | None = None
) -> dict[str, Tensor]:
    """Return the adapter's starting values by name: random A and zero B, or those with the effect of `start`.

    They depend only on the seed and the names, so every script and rank starts alike. `scale` is alpha / rank.
    Any other trainable weight in `params` is left out, and so keeps the value that it has.
    """
    values = {}
    for name, p in params.items():
        module, _, matrix = name.partition(".lora_")  # `matrix` is "A.default.weight", for example
        start_pair = start.get(module) if start and matrix.endswith(".default.weight") else None
        if matrix.startswith("A."):
            bound = p.shape[1] ** -0.5
            generator = samplers.keyed_generator(seed, name)
            values[name] = torch.empty(p.shape).uniform_(-bound, bound, generator=generator)
            if start_pair:
                down, up = start_pair
                # A rank that is zero in both matrices would never learn, so it keeps its random row.
                is_used = down.any(dim=1) | up.any(dim=0)
                values[name][: len(down)][is_used] = down[is_used].float()
        elif matrix.startswith("B."):
            values[name] = torch.zeros(p.shape)
            if start_pair:
                down, up = start_pair
                values[name][:, : len(down)] = up / scale
    return values


def adapter_off(model: nn.Module) -> AbstractContextManager[None]:
    """Run as the base model inside a `with` block."""
    return _switched(model, "_disable_adapters", True)


def use_adapter(model: nn.Module, name: str) -> AbstractContextManager[None]:
    """Run with the adapter of this name, in place of the default one, inside a `with` block.

    A step updates only the adapters that its loss depends on. The others, and their optimizer state, stay as they are.
    """
    names = adapter_names(model)
    if name not in names:
        raise UserError(f"the model has no adapter named {name!r}, only {', '.join(names) or 'none'}")
    return _switched(model, "_active_adapter", [name])


def adapter_names(model: nn.Module) -> list[str]:
    """List the names of the model's adapters, each once."""
    names: list[str] = []
    for layer in _adapted_layers(model):
        names.extend(layer.lora_A)
    return list(dict.fromkeys(names))


def is_of_another_adapter(name: str) -> bool:
    """Whether a parameter belongs to a named adapter, such as a critic. Stock sampling uses only the default one."""
    return bool(re.search(r"\.lora_[AB]\.(?!default\.)", name))


@contextmanager
def _switched(model: nn.Module, switch: str, value: bool | list[str]) -> Iterator[None]:
    """Set one of peft's switches on each adapted layer, inside a `with` block.

    The switch is set directly, since peft's methods would also freeze adapters, in the middle of a step.
    """
    before = {layer: getattr(layer, switch) for layer in _adapted_layers(model)}
    try:
        for layer in before:
            setattr(layer, switch, value)
        yield
    finally:
        for layer, earlier in before.items():
            setattr(layer, switch, earlier)


def _adapted_layers(model: nn.Module) -> list[LoraLayer]:
    return [layer for layer in model.modules() if hasattr(layer, "lora_A")]


def check_adapter(adapter: checkpointing.Adapter, layers: Mapping[str, Layer], rank: int | None = None) -> None:
    """Refuse an adapter of which any part would be dropped or would not fit."""
    for name, (down, up) in adapter.items():
        if name not in layers:
            raise UserError(f"the adapter covers {name}, which is not in this model or not in --target_modules")
        layer = layers[name]
        if len(up) != layer.out_features or down.shape[1] != layer.in_features:
            raise UserError(f"the adapter's {name} has another width than this model's: it is for another base model")
    highest = max(len(down) for down, _ in adapter.values())  # layers of a lower rank are filled up
    if rank is not None and highest != rank:
        raise UserError(f"the adapter has rank {highest}, not {rank}: pass --rank {highest}")
