"""Turn a script's state into values that `torch.load(weights_only=True)` accepts, and back.

A packed value is a copy. Tensors, numbers, texts, lists and tuples stay what they are. Anything else becomes a dict
with its `_KIND` and its items.
"""

import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_KIND = "packed kind"
_SIMPLE = (bool, int, float, str, type(None))
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter, "defaultdict": defaultdict}
_SETS = {"set": set, "frozenset": frozenset}
_FACTORIES = {cls.__name__: cls for cls in (int, float, str, list, set, dict, deque, Counter)} | {"": None}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def pack(value: Any) -> Any:
    """Return a packed copy of a value. Of a part that cannot be packed, only enough is kept to tell if it changes."""
    cls = type(value)
    if cls in _SIMPLE:
        return value
    if cls is Tensor:
        return value.detach().clone()
    if cls in (list, tuple):
        return cls(map(pack, value))
    if cls is deque:
        return {_KIND: "deque", "items": pack(list(value)), "maxlen": value.maxlen}
    if cls in _SETS.values():
        return {_KIND: cls.__name__, "items": pack(sorted(value, key=repr))}
    if cls in _MAPPINGS.values():
        factory_name = getattr(getattr(value, "default_factory", None), "__name__", "")
        return {_KIND: cls.__name__, "items": pack(list(value.items())), "factory": factory_name}
    if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        array = np.array(value, dtype=value.dtype.newbyteorder("="))
        return {_KIND: "array" if cls is np.ndarray else "scalar", "items": torch.from_numpy(array)}
    if isinstance(value, _GENERATORS) and cls is not random.SystemRandom:
        return {_KIND: "other", "mark": _generator_state(value)}
    return {_KIND: "other", "mark": None if callable(value) else id(value)}  # a hook or a layer is code, not state


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def is_whole(packed: Any) -> bool:
    """Whether every part of a value could be packed."""
    if isinstance(packed, dict):
        return packed[_KIND] != "other" and is_whole(packed["items"])
    if isinstance(packed, list | tuple):
        return all(map(is_whole, packed))
    return True


def unpack(packed: Any, current: Any = None) -> Any:
    """Return a new copy of the value that was packed.

    `current` is the value that it will replace, which supplies what no file can hold: a defaultdict's function.
    Raises KeyError if that function is lacking.
    """
    if isinstance(packed, Tensor):
        return packed.clone()
    if isinstance(packed, list | tuple):
        olds = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
        return type(packed)(unpack(item, olds.get(index)) for index, item in enumerate(packed))
    if not isinstance(packed, dict):
        return packed

    kind = packed[_KIND]
    if kind in _MAPPINGS:
        return _unpack_mapping(packed, current)
    items = unpack(packed["items"])
    if kind in _SETS:
        return _SETS[kind](items)
    if kind == "deque":
        return deque(items, packed["maxlen"])
    array = items.cpu().numpy()
    return array if kind == "array" else array[()]


def _unpack_mapping(packed: dict[str, Any], current: Any) -> Any:
    mapping = _MAPPINGS[packed[_KIND]]()
    factory = None
    if isinstance(mapping, defaultdict):
        factory = getattr(current, "default_factory", None) or _FACTORIES[packed["factory"]]
        mapping.default_factory = factory
    for packed_key, item in packed["items"]:
        key = unpack(packed_key)
        old = current.get(key) if isinstance(current, dict) else None
        if old is None and factory and isinstance(item, dict) and item[_KIND] == "defaultdict":
            old = factory()  # a nested defaultdict gets its function from a fresh one
        mapping[key] = unpack(item, old)
    return mapping


def assign(owner: Any, name: str, packed: Any) -> None:
    """Give an attribute the packed value. It changes in place if it can, as a script may hold it under another name."""
    current: Any = getattr(owner, name, None)
    value = unpack(packed, current)
    if not _has_room(current, value):
        set_attribute = object.__setattr__ if is_dataclass(owner) else setattr  # a dataclass may be frozen
        set_attribute(owner, name, value)
    elif isinstance(value, Tensor | np.ndarray):
        current[...] = value
    elif isinstance(value, list | deque):
        current.clear()
        current.extend(value)
    else:
        current.clear()
        current.update(value)


def _has_room(current: Any, value: Any) -> bool:
    """Whether `current` can take on a value in place."""
    if isinstance(current, Tensor) and isinstance(value, Tensor):
        return is_alike(current, value)
    if type(current) is not type(value):
        return False
    if isinstance(value, np.ndarray):
        return current.flags.writeable and (current.shape, current.dtype) == (value.shape, value.dtype)
    if isinstance(value, deque):
        return current.maxlen == value.maxlen
    return isinstance(value, list | set | dict)


def is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
