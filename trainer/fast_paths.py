"""Decide whether a fast path may stand in for a module's own forward pass.

`verify` runs both on a small random twin of the module, and compares their outputs and gradients. Equal numbers are not
enough, since a script's edit may start as the identity, or only record something. So it also watches which functions
run, and fails if one is the script's. Before each real call, those functions and the attributes that they name are
compared with what was verified, which touches no tensor, so it never waits for the GPU.
"""

import gc
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .errors import first_line

EditFinder = Callable[[nn.Module], str | None]  # says why a module must run as written, or returns None
Examples = Callable[[Any], Iterator[tuple[Any, ...]]]  # from a twin, to the arguments of some calls

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TOLERANCE = 1e-5  # the twin is in float64, but diffusers rotates in float32
_switches = [True]
_verified: deque[EditFinder] = deque(maxlen=16)  # modules that are alike share one


@contextmanager
def fast_paths(enabled: bool) -> Iterator[None]:
    """Allow or forbid all fast paths inside the block."""
    _switches.append(enabled)
    try:
        yield
    finally:
        _switches.pop()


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
        if has_users_forward(module):
            return f"{path} has a forward method of the script's"
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
            return f"{path} is a dropout"
    return None


def has_users_forward(module: nn.Module) -> bool:
    """Whether a script has given the module a forward method, on the module itself or on its class."""
    code = getattr(type(module).forward, "__code__", None)
    return bool(_instance_forward(module)) or not code or is_users_file(code.co_filename)


@cache
def is_users_file(filename: str) -> bool:
    """Whether a source file is a script's, and not Python's, an installed library's or ours."""
    places = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    places += [str(Path(__file__).parents[1] / folder / "_")[:-1] for folder in ("common", "trainer")]
    places += [path for name in ("torch", "diffusers", "peft") for path in __import__(name).__path__]
    is_recipe = Path(filename).parent.name == "recipes"  # even when it is installed
    return is_recipe or not (filename.startswith((*places, "<frozen")) or "site-packages" in filename)


def verify(
    module: nn.Module,
    fast: Callable[..., Any],
    examples: Examples,
    layers: Mapping[str, int],
    free: Collection[str] = (),
) -> EditFinder:
    """Compare `fast(module, ...)` with the module's own forward pass. Returns the check to make before each call.

    `layers` names the linear layers that both call as modules, each with its output's width. The twin has cheap random
    maps in their place. `free` names the attributes that the fast path heeds, and that may therefore change.
    """
    if known := next((find_edit for find_edit in _verified if not find_edit(module)), None):
        return known
    problem, names, namespaces = _find_hook(module), {"forward", "__call__"}, {id(vars(F)): vars(F)}
    if vars(module).get("instance_forward"):
        problem = "it has a forward method of the script's"
    try:
        problem = problem or _compare(module, fast, examples, layers, names, namespaces)
    except Exception as error:  # such as the script's code being reached
        problem = first_line(error)
    if problem:
        return lambda module: problem

    names -= {"training", "__init__", *free}
    settings = _settings(module, layers, names)
    classes = {cls for part in _parts(module, layers).values() for cls in type(part).__mro__}
    functions = [
        (namespace, name, namespace.get(name))
        for namespace in [*namespaces.values(), *map(vars, classes)]
        for name in names
        if callable(namespace.get(name)) or name in ("forward", "__call__")
    ]

    def find_edit(module: nn.Module) -> str | None:
        if found := _find_hook(module):
            return found
        for namespace, name, function in functions:
            if namespace.get(name) is not function:
                return f"the function {name} has been patched"
        now = _settings(module, layers, names)
        if now != settings:
            return f"{next(key for key in now | settings if now.get(key) != settings.get(key))} has changed"
        return None

    _verified.appendleft(find_edit)
    return find_edit


def _find_hook(module: nn.Module) -> str | None:
    """Hooks on the module itself run around any forward pass. Those inside it would be skipped."""
    if not _switches[-1]:
        return "--no-fast_paths"
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        return "a hook on all modules"
    for path, inner in module.named_modules():
        if path and (
            inner._forward_hooks or inner._forward_pre_hooks or inner._backward_hooks or inner._backward_pre_hooks
        ):
            return f"a hook on {path}"
    return None


def _instance_forward(module: nn.Module) -> Any:
    """The forward method that a script has set on this one module, if any."""
    found = vars(module)
    return found.get("instance_forward" if found.get("forward") is found.get("our_forward") else "forward")


def _parts(module: nn.Module, layers: Collection[str], path: str = "") -> dict[str, Any]:
    """The module, its submodules and their attention processors by path, without the `layers`."""
    parts: dict[str, Any] = {path: module}
    if processor := vars(module).get("processor"):
        parts[f"{path}processor."] = processor
    for name, child in module._modules.items():
        if child is not None and path + name not in layers:
            parts |= _parts(child, layers, f"{path}{name}.")
    return parts


def _settings(module: nn.Module, layers: Collection[str], names: set[str]) -> dict[str, Any]:
    """The parts' types, and the values of their attributes that have these names."""
    # The module's own class and hooks are left out, as FSDP changes both.
    settings = {"its forward": (type(module).forward, vars(module).get("instance_forward"))}
    for path, part in _parts(module, layers).items():
        for name in vars(part).keys() & names:
            if name != "forward" and "hook" not in name:
                settings[path + name] = _plain(vars(part)[name])
        if path:
            settings[path[:-1]] = (type(part), _instance_forward(part))
    return settings


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return f"{value:.9g}"  # diffusers scales an adapter and divides it again, which may leave a rounding error
    if isinstance(value, dict):
        return [(key, _plain(item)) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, nn.Module | Tensor):  # the first is a part, and the fast path reads the second
        return "set"
    return value if isinstance(value, MethodType) or hasattr(value, "__name__") else type(value)


def _compare(
    module: nn.Module,
    fast: Callable[..., Any],
    examples: Examples,
    layers: Mapping[str, int],
    names: set[str],
    namespaces: dict[int, Any],
) -> str | None:
    """Say how far off the fast path is, if it is. Adds the names and globals of the code that ran to the last two."""
    # The planner calls this among fake tensors, and sample.py without gradients.
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        twin = _twin(module, layers)
        for arguments in examples(twin):
            leaves = [x for x in [*tree_leaves(arguments), *twin.parameters()] if x is not None and x.requires_grad]
            results = []
            for forward in (type(twin).forward, fast):
                with _noting_code(names, namespaces):
                    outputs = tree_leaves(forward(twin, *arguments))
                loss = torch.stack([output.sin().sum() for output in outputs]).sum()
                results.append([*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)])
            for own, ours in zip(*results, strict=True):
                if not (ours - own).norm() <= _TOLERANCE * (own.norm() + 1e-3):
                    return f"the fast path is {(ours - own).norm() / (own.norm() + 1e-3):.2%} off"
    return None


def _twin(module: nn.Module, layers: Mapping[str, int], path: str = "") -> Any:
    """Copy a module with random float64 weights on the CPU, and without our forward passes."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), training=True, _modules={}, _parameters={})
    vars(twin).pop("forward", None)
    if forward := _instance_forward(module):
        twin.forward = forward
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


@contextmanager
def _noting_code(names: set[str], namespaces: dict[int, Any]) -> Iterator[None]:
    """Note each library function that is called. One of the script's raises before it can do anything."""

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if event != "call" or frame.f_globals.get("__name__", "").partition(".")[0] in ("inspect", "contextlib"):
            return
        if is_users_file(frame.f_code.co_filename):
            raise RuntimeError(f"it runs the script's {frame.f_code.co_qualname}")
        names.update(frame.f_code.co_names)
        namespaces[id(frame.f_globals)] = frame.f_globals

    profiler, collects = sys.getprofile(), gc.isenabled()
    is_users_file(__file__)  # so that its imports are done
    gc.disable()  # or some object's __del__ could be taken for part of the pass
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(profiler)
        if collects:
            gc.enable()
