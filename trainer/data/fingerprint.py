"""Describe a script's function, with all that it can reach, as plain data that changes when any of that does.

Cache keys and checkpoints hold hashes of the result, so for an unchanged function it must never change.
"""

import dis
import hashlib
import importlib.util
import inspect
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ..fast_paths import is_users_file

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npy", ".npz")
_BOOKKEEPING = ("__builtins__", "__spec__", "__loader__", "__file__", "__cached__", "__path__", "__slotnames__")


@dataclass
class _Walk:
    objects: list[Any] = field(default_factory=list)  # to be described after the rest, each once
    places: dict[int, int] = field(default_factory=dict)  # in that list, by id
    names: set[str] = field(default_factory=set)  # the names and texts in all the code so far
    flags: list[tuple[Namespace, set[str]]] = field(default_factory=list)  # each with the names that are described


def fingerprint(value: Any, seen: tuple[Any, ...] = ()) -> Any:
    """Follow code, globals, closures, tensors, objects, the user's modules, named files and environment variables.

    The functions in `seen` are only named.
    """
    return _walk(value, seen)[0]


def names_used(value: Any) -> set[str]:
    """The names of the globals and attributes in all the code that `fingerprint` reaches."""
    return _walk(value)[1]


def _walk(value: Any, seen: tuple[Any, ...] = ()) -> tuple[Any, set[str]]:
    walk = _Walk()
    first = _describe(walk, value, seen)
    more = [_describe(walk, _contents(found)) for found in walk.objects]  # the list grows meanwhile
    for flags, described in walk.flags:  # a helper may read a flag that its caller does not name
        read = vars(flags).keys() if {"vars", "__dict__"} & walk.names else vars(flags).keys() & walk.names
        more += [_describe(walk, [name, getattr(flags, name)]) for name in sorted(read - described - {"_info"})]
    return [first, *more] if more else first, walk.names


def _describe(walk: _Walk, value: Any, callers: tuple[Any, ...] = (), is_in_code: bool = False) -> Any:
    if isinstance(value, partial):
        value = [value.func, *value.args, *sorted(value.keywords.items())]
    if any(value is caller for caller in callers):
        return getattr(value, "__name__", "itself")
    if isinstance(value, dict | tuple | list):
        items = value.items() if isinstance(value, dict) else value
        return [_describe(walk, item, (*callers, value), is_in_code) for item in items]
    if inspect.isfunction(value):
        parts = [value.__code__, value.__defaults__, *_referred_to(walk, value)]
        return _describe(walk, parts, (*callers, value), is_in_code=True)
    if inspect.iscode(value):
        walk.names.update(value.co_names, (text for text in value.co_consts if isinstance(text, str)))
        return [value.co_code.hex(), value.co_names, _describe(walk, value.co_consts, callers, is_in_code=True)]
    if isinstance(value, Path | str) and (files := _files(value, is_in_code)) is not None:
        return [str(value), files]
    if isinstance(value, str) and len(value) > 2 and value in os.environ:
        return [value, os.environ[value]]
    if isinstance(value, str | int | float | torch.dtype | None):
        return repr(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Namespace):
        walk.flags.append((value, set()))
    elif _has_contents(value):
        return _later(walk, value)
    return getattr(value, "__name__", type(value).__name__)


def _later(walk: _Walk, value: Any) -> str:
    if id(value) not in walk.places:
        walk.places[id(value)] = len(walk.objects)
        walk.objects.append(value)
    return f"object {walk.places[id(value)]}"


def _files(name: Path | str, is_in_code: bool) -> list[tuple[str, int, int]] | None:
    """The sizes and times of a file, or of a folder's files. None if `name` does not stand for either."""
    if isinstance(name, str) and not (len(name) > 2 and os.path.exists(os.path.expanduser(name))):
        return None
    path = Path(os.path.expanduser(name))
    files = sorted(path.glob("*")) or [path]
    files += sorted(file for file in path.glob("*/*") if file.suffix in _WEIGHT_SUFFIXES)
    # A word in the code, such as "clips", may be the name of something in the working folder by chance.
    looks_meant = path.suffix if os.path.isfile(path) else any(file.suffix in _WEIGHT_SUFFIXES for file in files)
    if is_in_code and isinstance(name, str) and not (looks_meant or "/" in name):
        return None
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if os.path.isfile(file)]


def _referred_to(walk: _Walk, function: Any) -> Iterator[Any]:
    """What a function takes from its closure, its globals and its imports."""
    codes = list(_codes(function.__code__))
    names, enclosed = sorted({name for code in codes for name in code.co_names}), []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet set
            enclosed.append(cell.cell_contents)
    for value in [*enclosed, *(function.__globals__.get(name) for name in names)]:
        if isinstance(value, Namespace):
            walk.flags.append((value, set(names)))
            yield [getattr(value, name, None) for name in names]
        elif not inspect.isfunction(value) or value.__module__ == function.__module__:
            yield value
        elif _has_contents(value):
            yield _later(walk, value)
    if is_users_file(function.__code__.co_filename):
        yield from filter(None, [function.__kwdefaults__, vars(function)])
        yield from (module for code in codes for module in _users_imports(code, function.__globals__))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _codes(inner)


def _users_imports(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    """Import those of the user's own modules that the code would import when it runs."""
    modules, steps = [], [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:]):
        with suppress(ImportError, ValueError):
            if step.opname == "IMPORT_NAME" and (level.argval or _is_users_module(step.argval.partition(".")[0])):
                modules.append(__import__(step.argval, namespace, None, members.argval, level.argval))
    return modules


def _is_users_module(name: str) -> bool:
    if name in ("common", "trainer", "cogtune") or name.startswith("common."):
        return False
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # such as __main__
        spec = None
    if not spec or not (spec.has_location or spec.submodule_search_locations):
        return name.partition(".")[0] not in {*sys.stdlib_module_names, "torch"}
    return is_users_file(spec.origin or next(iter(spec.submodule_search_locations or ())))


def _has_contents(value: Any) -> bool:
    """Whether it is more than a library's module, class or function, which is known by its name."""
    if inspect.ismodule(value):
        return _is_users_module(value.__name__)
    if inspect.isclass(value):
        return _is_users_module(value.__module__)
    if inspect.isfunction(value):
        return is_users_file(value.__code__.co_filename) or _wraps_contents(value)
    is_library = hasattr(value, "__name__") or value is ... or value is os.environ
    return inspect.ismethod(value) or _wraps_contents(value) or not is_library


def _wraps_contents(value: Any) -> bool:
    return callable(value) and hasattr(value, "__wrapped__") and _has_contents(value.__wrapped__)


def _contents(value: Any) -> Any:
    if inspect.isfunction(value):
        return [value, inspect.unwrap(value)]
    if inspect.ismodule(value) or inspect.isclass(value):
        members = [(name, member) for name, member in vars(value).items() if name not in _BOOKKEEPING]
        own = [pair for pair in members if not inspect.isfunction(pair[1]) or _has_contents(pair[1])]
        return [getattr(value, "__bases__", ()), own]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return value.fget
    if isinstance(value, Tensor):
        is_dummy = value.is_meta or isinstance(value, FakeTensor)  # as the planner may have left in a global
        content = b"" if is_dummy else value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
        return [value.dtype, value.shape, hashlib.sha256(content).hexdigest()]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if callable(value) and hasattr(value, "__wrapped__"):
        return value.__wrapped__
    try:  # what pickle would store: its class, its attributes and its items
        return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
    except Exception:  # such as an open file or a lock
        return [type(value), getattr(value, "__dict__", None)]
