"""Make a block's recompute give what its first pass gave, and check that it does.

A script may change a block between the forward and the backward pass: switch an adapter off, remove a hook, or set a
processor's attribute. A recompute would then differ, and the gradient would be wrong with no sign of it. So each
recompute runs with the block's state as the first pass found it. For state that lives elsewhere, checksums of the two
passes reveal a difference.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..library_types import TransformerBlock

# ---- Restoring a block's state ----

State = Any  # a dict or a list, which is changed in place


def make_repeatable(block: TransformerBlock, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `run` so that a recompute finds the block as the first pass did, whatever the script has set since."""
    restored = snapshot_block(block)
    calls = itertools.count()

    def repeatable(*args: Any) -> Any:
        if next(calls) == 0:
            return run(*args)
        with restored():
            return run(*args)

    return repeatable


def snapshot_block(block: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the attributes, hooks and processors of a block's modules are as they are now."""
    states = _mutable_states(block)
    snapshots = [state.copy() if state else () for state in states]  # nearly all are empty dicts of hooks

    @contextmanager
    def restored() -> Iterator[None]:
        earlier = []
        current = []
        for state, snapshot in zip(states, snapshots):
            if (state or snapshot) and _identities(state) != _identities(snapshot):
                earlier.append((state, snapshot))
                current.append((state, state.copy()))
        _refill(earlier)
        try:
            yield
        finally:
            _refill(current)

    return restored


def _mutable_states(block: nn.Module) -> list[State]:
    """List the attribute dicts of a block's modules and their helpers, and the dicts and lists among the attributes."""
    of_modules = [vars(module) for module in block.modules()]
    of_helpers = []
    for attributes in of_modules:
        if "processor" in attributes:
            of_helpers.append(vars(attributes["processor"]))
        if "token_split" in attributes:
            of_helpers.append(vars(attributes["token_split"]))

    attribute_dicts = of_modules + of_helpers
    values = itertools.chain.from_iterable(map(dict.values, attribute_dicts))
    containers = [value for value in values if isinstance(value, (dict, list))]  # hooks, parameters and submodules
    return attribute_dicts + containers


def _refill(states_and_contents: list[tuple[State, State]]) -> None:
    """Replace the contents of each dict or list in place."""
    for state, contents in states_and_contents:
        state.clear()
        if isinstance(state, dict):
            state.update(contents)
        else:
            state.extend(contents)


def _identities(state: State) -> list[int]:
    """List the ids of the values in a dict or a list. Tensors cannot be compared with `==`."""
    values = state.values() if isinstance(state, dict) else state
    return list(map(id, values))


# ---- Comparing two passes ----


class AttentionChecksums(TorchFunctionMode):
    """A context that collects a checksum of each argument that attention is given."""

    def __init__(self) -> None:
        super().__init__()
        self.checksums: list[Tensor] = []

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "scaled_dot_product_attention":
            device = args[0].device if args else None
            for value in tree_leaves([args, kwargs]):
                if isinstance(value, Tensor | float):
                    self.checksums.append(checksum(torch.as_tensor(value, device=device)))
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def checksum(x: Tensor) -> Tensor:
    """Return a weighted mean over the tokens, which changes if any token changes or moves."""
    if not x.is_floating_point():  # such as a mask
        x = x.sum(dim=-1).float()
    x = torch.atleast_2d(x)
    tokens = x.shape[-2]
    weights = torch.arange(tokens, device=x.device).cos() * tokens**-0.5
    means = (weights.to(x.dtype) @ x).flatten().float()
    return means.nan_to_num(nan=0, posinf=0, neginf=0)


def checksums_match(first: Tensor, again: Tensor) -> bool:
    """Return whether two passes' checksums are equal but for rounding."""
    if first is again:
        return True
    if first.shape != again.shape:
        return False
    with _disable_current_modes():  # a selective recompute allows only the operations of the first pass
        return bool(torch.isclose(first, again, rtol=1e-3, atol=1e-5).all())
