"""Decide whether a fast path may stand in for a module's own forward pass.

A fast path may stand in while the module is made of diffusers' and peft's own types, with their own methods and no
hooks, and while nothing has changed since `verify` compared the two passes on a small random copy of the module.
Anything else is an *edit*, and an edited module runs as written. The check for edits before each call touches no
tensor, so it never waits for the GPU.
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
Examples = Callable[[Any], Iterator[tuple[Any, ...]]]  # from a module's small copy, to the arguments of some calls
Parts = Mapping[str, Any]  # a module, its submodules and their attention processors, by path
Functions = Mapping[Any, dict[str, Any]]  # for each class or Python module, some of its functions by name

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OUR_PACKAGE = __name__.partition("trainer")[0] + "trainer."
_LIBRARIES = ("torch.", "diffusers.", "peft.", _OUR_PACKAGE)
# What a block or an adapter calls: functions of torch.nn.functional, and methods of its parts.
_CALLED_FUNCTIONS = ("linear", "layer_norm", "silu", "gelu", "dropout", "scaled_dot_product_attention")
_CALLED_METHODS = ("__call__", "forward", "gelu", "_check_forward_args", "_cast_input_dtype")
# Attributes that the fast paths follow as they change, and peft's record of its constructor's arguments.
_MAY_CHANGE = ("training", "scaling", "recompute_mode", "instance_forward", "kwargs")
_TOLERANCE = 1e-5  # the small copy is in float64, but diffusers rotates in float32

# Two stacks, in which the last entry counts.
_fast_paths_enabled = [True]
_layers_checked = [False]
_verified: deque[EditFinder] = deque(maxlen=16)  # modules that are alike share one check


# ---- Switches ----


@contextmanager
def fast_paths(enabled: bool) -> Iterator[None]:
    """Allow or forbid all fast paths inside the `with` block."""
    _fast_paths_enabled.append(enabled)
    try:
        yield
    finally:
        _fast_paths_enabled.pop()


@contextmanager
def layers_checked() -> Iterator[None]:
    """Let layers skip their check for edits inside the `with` block, as the caller has just made that check."""
    _layers_checked.append(True)
    try:
        yield
    finally:
        _layers_checked.pop()


def are_layers_checked() -> bool:
    """Return whether a layer may skip its check for edits. It may while compiling: edited blocks are not compiled."""
    return torch.compiler.is_compiling() or _layers_checked[-1]


# ---- Replacing a forward method ----


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Call `forward(module, ...)` in place of the module's own forward pass, which `original_forward` still reaches."""
    attributes = vars(module)
    attributes.setdefault("instance_forward", attributes.get("forward"))  # what a script has set there, or None
    method = MethodType(forward, module)
    attributes["forward"] = method
    attributes["our_forward"] = method  # so that we notice if a script replaces `forward` in its turn


def original_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the module as written. The module's class is asked at each call, so that a later patch counts."""
    if module.instance_forward:
        return module.instance_forward(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _instance_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the forward method that a script has set on this one module, if any."""
    attributes = vars(module)
    if attributes.get("forward") is attributes.get("our_forward"):
        return attributes.get("instance_forward")
    return attributes.get("forward")


def has_other_forward(module: nn.Module) -> bool:
    """Return whether the module's forward method, on itself or on its class, is not a library's or ours."""
    return bool(_instance_forward(module)) or not _is_from_a_library(type(module).forward)


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module itself has a forward or a backward hook."""
    return any(map(vars(module).get, _HOOKS))


# ---- Finding edits ----


def verify(module: nn.Module, fast: Callable[..., Any], examples: Examples, layers: Mapping[str, int]) -> EditFinder:
    """Compare `fast(module, ...)` with the module's own forward pass. Return the check to make before each call.

    `layers` names the linear layers that both passes call as modules, each with its output's width. The comparison runs
    on a small copy of the module, which has cheap random maps in place of those layers.
    """
    for find_edit in _verified:
        if not find_edit(module):  # the module is just like one that has passed
            return find_edit

    parts = _parts(module, layers)
    functions = _called_functions(parts)
    problem = _find_hook(module) or _find_foreign(parts, functions)
    if not problem:
        try:
            problem = _compare(module, fast, examples, layers)
        except Exception as error:  # a setting with which the small copy cannot run
            problem = first_line(error)
    if problem:
        return lambda module: problem

    find_edit = _make_edit_finder(parts, functions, layers)
    _verified.appendleft(find_edit)
    return find_edit


def _make_edit_finder(verified_parts: Parts, verified_functions: Functions, layers: Collection[str]) -> EditFinder:
    """Return a check that says how a module differs from a snapshot of the verified module, taken here."""
    verified_types = _types_and_methods(verified_parts)
    verified_settings = {path: _settings(part) for path, part in verified_parts.items()}

    def find_edit(module: nn.Module) -> str | None:
        if hook := _find_hook(module):
            return hook
        parts = _parts(module, layers)
        if _types_and_methods(parts) != verified_types:
            return "one of its parts, or a method of one, has been replaced"
        # `a.items() <= b.items()` says that b still has every entry of a.
        for path, part in parts.items():
            if not verified_settings[path].items() <= vars(part).items():
                return f"a setting of {path or 'it'} has changed"
        for owner, functions in verified_functions.items():
            if not functions.items() <= vars(owner).items():
                return f"a function of {owner.__name__} has been patched"
        return None

    return find_edit


def find_layer_edit(layer: nn.Module, name: str = "") -> str | None:
    """Say why a layer that a fast path calls might not be a pure function of its input and its weights."""
    if not _fast_paths_enabled[-1]:
        return "--no-fast_paths"
    for path, module in layer.named_modules(prefix=name):
        if has_other_forward(module):
            return f"{path} has a forward method of its own"
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
            return f"{path} is a dropout"
    return None


def _find_hook(module: nn.Module) -> str | None:
    """Name a hook that a fast path would skip. Hooks on the module itself run around any forward pass."""
    if not _fast_paths_enabled[-1]:
        return "--no-fast_paths"
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        return "a hook on all modules"
    for path, inner in module.named_modules():
        if inner is not module and has_hooks(inner):
            return f"a hook on {path}"
    return None


def _find_foreign(parts: Parts, functions: Functions) -> str | None:
    """Name a part or a function that is not the libraries' own.

    Comparing results would not reveal a part that only records what passes through.
    """
    for path, part in parts.items():
        if path and type(part) not in _library_types():
            return f"{path} is a {type(part).__name__}"
        if _instance_methods(part):
            return f"{path or 'it'} has a method of its own"
    for owner, by_name in functions.items():
        for name, function in by_name.items():
            if not _is_from_a_library(function):
                return f"{owner.__name__}.{name} is not the library's own"
    return None


@cache
def _library_types() -> set[type]:
    """Return the types of which an unedited block or adapter is made."""
    from diffusers.models.activations import GELU
    from diffusers.models.attention import FeedForward
    from diffusers.models.attention_processor import Attention, CogVideoXAttnProcessor2_0
    from diffusers.models.normalization import CogVideoXLayerNormZero

    layers = {nn.Linear, nn.LayerNorm, nn.SiLU, nn.Dropout, nn.Identity}
    containers = {nn.ModuleList, nn.ModuleDict, nn.ParameterDict}
    of_diffusers = {CogVideoXLayerNormZero, FeedForward, GELU, Attention, CogVideoXAttnProcessor2_0}
    return {*layers, *containers, *of_diffusers}


def _is_from_a_library(function: Any) -> bool:
    """Return whether a function is one of torch's, diffusers', peft's or ours."""
    # One of torch's decorators may wrap a script's function.
    if hasattr(function, "__wrapped__") and not _is_from_a_library(function.__wrapped__):
        return False
    if not inspect.isfunction(function):
        return inspect.isbuiltin(function)
    # A wrapper may copy a function's `__module__`, but not its globals.
    return function.__globals__.get("__name__", "").startswith(_LIBRARIES)


# ---- Describing a module ----


def _parts(module: nn.Module, layers: Collection[str], path: str = "") -> dict[str, Any]:
    """Return the module, its submodules and their attention processors by path, without the `layers`."""
    parts = {path: module}
    prefix = f"{path}." if path else ""
    if processor := vars(module).get("processor"):
        parts[f"{prefix}processor"] = processor
    for name, child in module._modules.items():
        child_path = prefix + name
        if child is not None and child_path not in layers:
            parts |= _parts(child, layers, child_path)
    return parts


def _called_functions(parts: Parts) -> Functions:
    """Return the functions that the module's own forward pass may run, by their class or Python module."""
    from diffusers.models import embeddings

    functions: dict[Any, dict[str, Any]] = {
        F: {name: vars(F)[name] for name in _CALLED_FUNCTIONS},
        embeddings: {"apply_rotary_emb": embeddings.apply_rotary_emb},
    }
    for part in parts.values():
        for cls in type(part).__mro__:
            functions[cls] = {name: vars(cls)[name] for name in _CALLED_METHODS if name in vars(cls)}
    return functions


def _types_and_methods(parts: Parts) -> list[tuple[object, ...]]:
    """List each part's type and methods, in a form that can be compared."""
    descriptions: list[tuple[object, ...]] = []
    for path, part in parts.items():
        cls = type(part)
        compared_class = cls if path else None  # FSDP changes the class of the module itself
        forward = getattr(cls, "forward", None)
        descriptions.append((path, compared_class, forward, cls.__call__, _instance_methods(part)))
    return descriptions


def _settings(part: object) -> dict[str, object]:
    """Copy a part's plain attributes, such as a norm's epsilon or whether an adapter is merged."""
    settings: dict[str, object] = {}
    for name, value in vars(part).items():
        is_setting = not name.startswith("_") or name == "_disable_adapters"
        is_plain = isinstance(value, int | float | str | tuple | list | dict | None)
        if is_setting and is_plain and name not in _MAY_CHANGE:
            settings[name] = copy.copy(value)
    return settings


def _instance_methods(part: Any) -> list[str]:
    """Name the methods that have been set on this one object, but for our own forward pass."""
    names = [name for name, value in vars(part).items() if callable(value) and hasattr(type(part), name)]
    if "forward" in names and not _instance_forward(part):
        names.remove("forward")
    return names


# ---- Comparing the two passes ----


def _compare(module: nn.Module, fast: Callable[..., Any], examples: Examples, layers: Mapping[str, int]) -> str | None:
    """Say how far the fast path's outputs or gradients are off, or return None if they are right."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        small_copy = _small_copy(module, layers)
        for arguments in examples(small_copy):
            references = _outputs_and_gradients(type(small_copy).forward, small_copy, arguments)
            results = _outputs_and_gradients(fast, small_copy, arguments)
            for reference, result in zip(references, results, strict=True):
                error = (result - reference).norm() / (reference.norm() + 1e-3)
                if not error <= _TOLERANCE:  # a NaN fails too
                    return f"the fast path is {error:.2%} off"
    return None


def _outputs_and_gradients(forward: Callable[..., Any], module: nn.Module, arguments: tuple[Any, ...]) -> list[Tensor]:
    """Return the outputs of `forward`, and the gradients of the arguments and of the module's parameters."""
    inputs = [*tree_leaves(arguments), *module.parameters()]
    inputs = [x for x in inputs if x is not None and x.requires_grad]
    outputs = tree_leaves(forward(module, *arguments))
    loss = torch.stack([output.sin().sum() for output in outputs]).sum()  # the sine gives each value its own gradient
    gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
    return [*outputs, *gradients]


def _small_copy(module: nn.Module, layers: Mapping[str, int], prefix: str = "") -> nn.Module:
    """Copy a module with random float64 weights on the CPU, with random maps for `layers`, and without our passes."""
    small_copy = object.__new__(type(module))
    vars(small_copy).update(vars(module), training=True, _modules={}, _parameters={})
    vars(small_copy).pop("forward", None)

    for name, p in module._parameters.items():
        if p is None:
            small_copy._parameters[name] = None
        else:
            small_copy._parameters[name] = nn.Parameter(random_tensor(*p.shape) * p.shape[-1] ** -0.25)

    for name, child in module._modules.items():
        path = prefix + name
        if path in layers:
            small_copy._modules[name] = _RandomMap(width=layers[path])
        elif child is None:
            small_copy._modules[name] = None
        else:
            small_copy._modules[name] = _small_copy(child, layers, prefix=f"{path}.")
    return small_copy


class _RandomMap(nn.Module):
    """A fixed linear map of low rank, from any width to `width`."""

    RANK = 8

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = random_tensor(self.RANK, width) / self.RANK**0.5
        self.down: Tensor | None = None  # made at the first call, which shows the input's width

    def forward(self, x: Tensor) -> Tensor:
        if self.down is None:
            input_width = x.shape[-1]
            self.down = random_tensor(input_width, self.RANK) / input_width**0.5
        return x @ self.down @ self.up


def random_tensor(*size: int) -> Tensor:
    """Return normal values in float64 on the CPU, as the small copies take them."""
    return torch.randn(size, dtype=torch.float64, device="cpu")
