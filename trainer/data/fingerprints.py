"""Describe the code of a script's own encoder or edit, so that an edit to it gives other cache keys."""

import ast
import inspect
import re
import sys
import sysconfig
import textwrap
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path
from types import CodeType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .cache import make_key

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OUR_FOLDER = str(Path(__file__).resolve().parents[1])
# Libraries' objects whose repr gives their settings, and is the same in every run.
_TOLD_BY_REPR = (Number, np.generic, slice, Enum, re.Pattern, np.dtype, torch.dtype, nn.Module)


def fingerprint(function: Any, arguments: tuple[Any, ...]) -> str:
    """Hash a function's source and its arguments, with the user's own functions and the constants that it names.

    Comments and the rest of the script do not count, so editing the loss encodes nothing again.
    """
    return make_key(list(_describe((function, *arguments), seen=set())))


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield texts that change whenever the value does, as far as that can be told without running anything.

    `seen` holds the ids of the objects that have been described, since objects may refer to each other.
    """
    if isinstance(value, str | bytes | int | float | Path | range | None):
        yield repr(value)
    elif isinstance(value, Tensor | np.ndarray):
        yield repr(value.reshape(-1)[:10_000].tolist())
    elif isinstance(value, tuple | list | deque):
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif id(value) not in seen:
        seen.add(id(value))
        yield from _describe_object(value, seen)


def _describe_object(value: Any, seen: set[int]) -> Iterator[str]:
    """Describe the user's own code by its source and by all that it refers to, and a library's by its name."""
    if isinstance(value, dict | MappingProxyType):
        yield from _describe(list(value.items()), seen)
    elif isinstance(value, SimpleNamespace):
        yield from _describe(vars(value), seen)
    elif isinstance(value, property):
        yield from _describe((value.fget, value.fset), seen)
    elif isinstance(value, cached_property):
        yield from _describe(value.func, seen)
    elif isinstance(value, partial):
        yield from _describe((value.func, value.args, value.keywords), seen)
    elif inspect.ismethod(value):
        yield from _describe((value.__func__, value.__self__), seen)
    elif not isinstance(value, ModuleType) and hasattr(value, "__wrapped__"):
        yield from _describe(value.__wrapped__, seen)
    elif not is_the_users(value):
        yield _library_label(value)
    elif inspect.isfunction(value):
        yield _source(value)
        yield from _describe((value.__defaults__, value.__kwdefaults__, *_named_by(value)), seen)
    elif isinstance(value, ModuleType):
        yield _source(value)
    elif inspect.isclass(value):
        yield from _describe(_members(value), seen)
    else:
        yield from _describe((type(value), getattr(value, "__dict__", None), *_slot_values(value)), seen)


def _library_label(value: Any) -> str:
    """Describe a library's object by its value where that is known to be stable, and otherwise by its name."""
    if isinstance(value, _TOLD_BY_REPR):
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # a layer may show a function's address
    return getattr(value, "__name__", type(value).__name__)


def _members(cls: type) -> list[Any]:
    """List a class's methods and constants, and the user's own classes that it inherits from.

    Python's own entries are left out, since one of them is the class's line number.
    """
    members = [member for name, member in vars(cls).items() if callable(member) or not name.startswith("__")]
    return members + [base for base in cls.__bases__ if is_the_users(base)]


def _slot_values(value: Any) -> Iterator[Any]:
    """Yield the attributes that an object keeps in `__slots__`."""
    for cls in filter(is_the_users, type(value).__mro__):
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType):
                yield getattr(value, name, None)


def _named_by(function: Any) -> Iterator[Any]:
    """Yield the values that a function takes from outside: from its closure, its file, and what it imports."""
    names = sorted(_names_in(function.__code__))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    for name in names:
        if name in function.__globals__:
            values.append(function.__globals__[name])
        elif "." not in name:  # it may be a file beside the function's, which is imported only when the function runs
            file = Path(function.__code__.co_filename).with_name(f"{name}.py")
            if file.is_file():
                values.append(file.read_bytes())
    for value in values:
        if isinstance(value, Namespace):  # only the flags that it reads, or every resume would encode again
            yield [getattr(value, name) for name in names if name in vars(value)]
        else:
            yield value


def _names_in(code: CodeType) -> set[str]:
    """Return the global names and the attributes that some code uses, with those of the functions inside it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def is_the_users(value: Any) -> bool:
    """Whether a function, class, object or module comes from the user's own files, and not from a library."""
    file = _file_of(value)
    if not file:
        return False
    if Path(file).parent.name == "recipes":  # ours lie among the libraries when cogtune is installed
        return True
    return not file.startswith((*_LIBRARY_FOLDERS, _OUR_FOLDER, "<frozen"))


def _file_of(value: Any) -> str | None:
    """Return the file that defines a function, class, object or module."""
    if inspect.isfunction(value):
        return value.__code__.co_filename
    if isinstance(value, ModuleType):
        return getattr(value, "__file__", None)
    module_name = getattr(value, "__module__", None) or ""
    return getattr(sys.modules.get(module_name), "__file__", None)


def _source(value: Any) -> str:
    """Return a function's or a module's source, without its comments and its layout."""
    try:
        text = textwrap.dedent(inspect.getsource(value))
    except (OSError, TypeError):  # it was typed at a prompt
        code = getattr(value, "__code__", None)
        return _compiled(code) if code else ""
    try:
        return ast.unparse(ast.parse(text))
    except SyntaxError:  # a lambda in the middle of a statement
        return text


def _compiled(code: CodeType) -> str:
    """Describe code whose source cannot be found, by its bytecode."""
    constants = [_compiled(item) if isinstance(item, CodeType) else repr(item) for item in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
