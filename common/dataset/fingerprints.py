"""Plain data that changes when a script's function does, for cache keys and for noticing edits."""

import inspect
import os
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch


def fingerprint(value: Any, seen: tuple[Any, ...] = ()) -> Any:
    """Plain data that changes when `value` does: a function's code and what it refers to, or a model's files."""
    if isinstance(value, partial):
        return [fingerprint(part, seen) for part in (value.func, *value.args, *sorted(value.keywords.items()))]
    if inspect.isfunction(value) and value not in seen:
        return fingerprint([value.__code__, value.__defaults__, *_referred_to(value)], (*seen, value))
    if isinstance(value, dict):
        return fingerprint(list(value.items()), seen)
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, fingerprint(value.co_consts, seen)]
    if isinstance(value, tuple | list):
        return [fingerprint(item, seen) for item in value]
    if isinstance(value, Path) or (isinstance(value, str) and len(value) > 2 and os.path.exists(value)):
        files = sorted(Path(value).glob("*")) or [Path(value)]
        return [str(value), [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]]
    if isinstance(value, str | int | float | torch.dtype | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def _referred_to(function: Any) -> Iterator[Any]:
    """The constants, flags and helper functions of its own file that a function uses."""
    names, enclosed = sorted(_names(function.__code__)), inspect.getclosurevars(function).nonlocals
    for value in [*enclosed.values(), *(function.__globals__.get(name) for name in names)]:
        if isinstance(value, Namespace):
            yield [getattr(value, name, None) for name in names]
        elif not inspect.isfunction(value) or value.__module__ == function.__module__:
            yield value


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if inspect.iscode(inner)))
