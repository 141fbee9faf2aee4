"""Decide whether a fast path may stand in for a module's own forward pass.

It may while the module is made of diffusers' and peft's own types, with their own methods and no hooks, and while
nothing has changed since `verify` compared the two passes on a small random twin. The check before each call touches
no tensor, so it never waits for the GPU.
"""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves

from .errors import first_line

EditFinder = Callable[[nn.Module], str | None]  # says why a module must run as written, or returns None
Examples = Callable[[Any], Iterator[tuple[Any, ...]]]  # from a twin, to the arguments of some calls
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = ("torch.", "diffusers.", "peft.", __name__.partition("trainer")[0] + "trainer.")
_CALLED = ("linear", "layer_norm", "silu", "gelu", "dropout", "scaled_dot_product_attention")  # of F, by a block
# Attributes that the fast paths follow as they change, and peft's record of its constructor's arguments.
_HEEDED = ("training", "scaling", "recompute_mode", "instance_forward", "kwargs")
_TOLERANCE = 1e-5  # the twin is in float64, but diffusers rotates in float32
_switches = [True]
_checked = [False]
_verified: deque[EditFinder] = deque(maxlen=16)  # modules that are alike share one


@contextmanager
def fast_paths(enabled: bool) -> Iterator[None]:
    """Allow or forbid all fast paths inside the block."""
    _switches.append(enabled)
    try:
        yield
    finally:
        _switches.pop()


@contextmanager
def layers_checked() -> Iterator[None]:
    """Spare the layers their own check inside the block, as the caller has just made it."""
    _checked.append(True)
    try:
        yield
    finally:
        _checked.pop()


def are_layers_checked() -> bool:
    """Whether a layer may skip its check. Only unedited blocks are compiled."""
    return torch.compiler.is_compiling() or _checked[-1]


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Call `forward(module, ...)` in place of the module's own forward pass, which `own_forward` still reaches."""
    vars(module).setdefault("instance_forward", vars(module).get("forward"))
    vars(module)["forward"] = vars(module)["our_forward"] = MethodType(forward, module)


def own_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the module as written. Its class is asked at each call, so that a later patch counts."""
    if module.instance_forward:
        return module.instance_forward(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def find_layer_edit(layer: nn.Module, name: str = "") -> str | None:
    """Say why a layer that a fast path calls might not be a pure function of its input and its weights."""
    if not _switches[-1]:
        return "--no-fast_paths"
    for path, module in layer.named_modules(prefix=name):
        if has_other_forward(module):
            return f"{path} has a forward method of its own"
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
            return f"{path} is a dropout"
    return None


def has_other_forward(module: nn.Module) -> bool:
    """Whether the module's forward method, on itself or on its class, is not a library's or ours."""
    return bool(_instance_forward(module)) or not _is_stock(type(module).forward)


def has_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS))


def verify(module: nn.Module, fast: Callable[..., Any], examples: Examples, layers: Mapping[str, int]) -> EditFinder:
    """Compare `fast(module, ...)` with the module's own forward pass. Returns the check to make before each call.

    `layers` names the linear layers that both call as modules, each with its output's width. The twin has cheap random
    maps in their place.
    """
    if known := next((find_edit for find_edit in _verified if not find_edit(module)), None):
        return known
    parts = _parts(module, layers)
    functions = _functions(parts)
    problem = _find_hook(module) or _find_foreign(parts, functions)
    try:
        problem = problem or _compare(module, fast, examples, layers)
    except Exception as error:  # a setting with which the twin cannot run
        problem = first_line(error)
    if problem:
        return lambda module: problem
    types, settings = _types(parts), _settings(parts)

    def find_edit(module: nn.Module) -> str | None:
        if found := _find_hook(module):
            return found
        parts = _parts(module, layers)
        if _types(parts) != types:
            return "one of its parts, or a method of one, has been replaced"
        for path, part in parts.items():
            if not settings[path].items() <= vars(part).items():
                return f"a setting of {path or 'it'} has changed"
        for owner, known in functions.items():
            if not known.items() <= vars(owner).items():
                return f"a function of {owner.__name__} has been patched"
        return None

    _verified.appendleft(find_edit)
    return find_edit


def _find_hook(module: nn.Module) -> str | None:
    """Hooks on the module itself run around any forward pass. Those inside it would be skipped."""
    if not _switches[-1]:
        return "--no-fast_paths"
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        return "a hook on all modules"
    return next((f"a hook on {path}" for path, inner in module.named_modules() if path and has_hooks(inner)), None)


def _find_foreign(parts: Mapping[str, Any], functions: Mapping[Any, dict[str, Any]]) -> str | None:
    """Name a part or a function that is not the libraries' own. Equal numbers would not show one that only records."""
    for path, part in parts.items():
        if path and type(part) not in _stock_types():
            return f"{path} is a {type(part).__name__}"
        if _own_methods(part):
            return f"{path or 'it'} has a method of its own"
    for owner, found in functions.items():
        if name := next((name for name, function in found.items() if not _is_stock(function)), None):
            return f"{owner.__name__}.{name} is not the library's own"
    return None


@cache
def _stock_types() -> set[type]:
    from diffusers.models import activations, attention, attention_processor, normalization

    types = {nn.Linear, nn.LayerNorm, nn.SiLU, nn.Dropout, nn.Identity, nn.ModuleList, nn.ModuleDict, nn.ParameterDict}
    types |= {normalization.CogVideoXLayerNormZero, attention.FeedForward, activations.GELU}
    return types | {attention_processor.Attention, attention_processor.CogVideoXAttnProcessor2_0}


def _is_stock(function: Any) -> bool:
    """Whether a function is one of torch's, diffusers', peft's or ours. A wrapper may copy its name, but not this."""
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    wraps_another = hasattr(function, "__wrapped__") and not _is_stock(function.__wrapped__)  # as torch's decorators do
    return (inspect.isbuiltin(function) or home.startswith(_LIBRARIES)) and not wraps_another


def _functions(parts: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """The functions that the module's own forward pass may run, by their class or file."""
    from diffusers.models import embeddings

    found: dict[Any, dict[str, Any]] = {F: {name: vars(F)[name] for name in _CALLED}}
    found[embeddings] = {"apply_rotary_emb": embeddings.apply_rotary_emb}
    for cls in {cls for part in parts.values() for cls in type(part).__mro__}:
        names = ["__call__", "forward", "gelu", "_check_forward_args", "_cast_input_dtype"]
        found[cls] = {name: vars(cls)[name] for name in names if name in vars(cls)}
    return found


def _parts(module: nn.Module, layers: Collection[str], path: str = "") -> dict[str, Any]:
    """The module, its submodules and their attention processors by path, without the `layers`."""
    parts, prefix = {path: module}, f"{path}." if path else ""
    if processor := vars(module).get("processor"):
        parts[f"{prefix}processor"] = processor
    for name, child in module._modules.items():
        if child is not None and prefix + name not in layers:
            parts |= _parts(child, layers, prefix + name)
    return parts


def _types(parts: Mapping[str, Any]) -> list[Any]:
    """Each part's type and methods. The module's own class is left out, as FSDP changes it."""
    return [
        (path, path and type(part), getattr(type(part), "forward", None), type(part).__call__, _own_methods(part))
        for path, part in parts.items()
    ]


def _settings(parts: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Copy each part's plain attributes, such as a norm's epsilon or whether an adapter is merged."""
    found = {}
    for path, part in parts.items():
        names = [name for name in vars(part) if name[0] != "_" or name == "_disable_adapters"]
        plain = [name for name in names if isinstance(vars(part)[name], int | float | str | tuple | list | dict | None)]
        found[path] = {name: copy.copy(vars(part)[name]) for name in plain if name not in _HEEDED}
    return found


def _own_methods(part: Any) -> list[str]:
    """Name the methods that have been set on this one object, but for our own forward pass."""
    names = [name for name, value in vars(part).items() if callable(value) and hasattr(type(part), name)]
    return [name for name in names if name != "forward" or _instance_forward(part)]


def _instance_forward(module: nn.Module) -> Any:
    """The forward method that a script has set on this one module, if any."""
    found = vars(module)
    return found.get("instance_forward" if found.get("forward") is found.get("our_forward") else "forward")


def _compare(module: nn.Module, fast: Callable[..., Any], examples: Examples, layers: Mapping[str, int]) -> str | None:
    """Say how far the fast path's outputs or gradients are off, if they are."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        twin = _twin(module, layers)
        for arguments in examples(twin):
            leaves = [x for x in [*tree_leaves(arguments), *twin.parameters()] if x is not None and x.requires_grad]
            results = []
            for forward in (type(twin).forward, fast):
                outputs = tree_leaves(forward(twin, *arguments))
                loss = torch.stack([output.sin().sum() for output in outputs]).sum()
                results.append([*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)])
            for own, ours in zip(*results, strict=True):
                error = (ours - own).norm() / (own.norm() + 1e-3)
                if not error <= _TOLERANCE:
                    return f"the fast path is {error:.2%} off"
    return None


def _twin(module: nn.Module, layers: Mapping[str, int], path: str = "") -> Any:
    """Copy a module with random float64 weights on the CPU, and without our forward passes."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), training=True, _modules={}, _parameters={})
    vars(twin).pop("forward", None)
    for name, p in module._parameters.items():
        twin._parameters[name] = None if p is None else nn.Parameter(random_tensor(*p.shape) * p.shape[-1] ** -0.25)
    for name, child in module._modules.items():
        if path + name in layers:
            twin._modules[name] = _RandomMap(layers[path + name])
        else:
            twin._modules[name] = None if child is None else _twin(child, layers, f"{path}{name}.")
    return twin


class _RandomMap(nn.Module):
    """A fixed linear map of rank 8, from any width to `width`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = random_tensor(8, width) / 8**0.5
        self.down: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.down is None:
            self.down = random_tensor(x.shape[-1], 8) / x.shape[-1] ** 0.5
        return x @ self.down @ self.up


def random_tensor(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.float64, device="cpu")
