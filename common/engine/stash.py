"""What one pass of a block keeps on the host for its backward pass: its input, and perhaps its attention's output."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .copying import current_lane
from .pinning import OnHost


def is_attention(op: Any) -> bool:
    return "_scaled_dot_product" in str(op)  # every fused kernel, on every device


class Stash:
    """Blocks are needed again in reverse order, so fetching from one stash starts the fetch of the one before."""

    def __init__(self, host: str) -> None:
        self.host, self.earlier, self.is_fetching = host, None, False
        self.items: list[OnHost] = []
        if lane := current_lane():
            self.earlier, lane.last_stash = lane.last_stash, weakref.ref(self)
        for item in self._earlier_items():  # they have had a block's time to leave, and their memory is wanted
            item.sent.wait()

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns the function that brings it back."""
        self.items.append(OnHost(tensor, self.host))
        return partial(self._fetch, self.items[-1])

    def saved_tensors(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self.keep, lambda fetch: fetch())

    def attention_modes(self) -> tuple[TorchDispatchMode, TorchDispatchMode]:
        """Under the first, attention runs and its results are kept. Under the second, they are only fetched."""
        results: list[Any] = []
        return _Keeping(self, results), _Replaying(results)

    def _fetch(self, wanted: OnHost) -> Tensor:
        if current_lane() and not self.is_fetching:
            self.is_fetching = True
            for item in [*self.items, *self._earlier_items()]:
                item.start_fetch()
        return wanted.fetch()

    def _earlier_items(self) -> list[OnHost]:
        earlier = self.earlier and self.earlier()
        return earlier.items if earlier and not earlier.is_fetching else []


class _Keeping(TorchDispatchMode):
    def __init__(self, stash: Stash, results: list[Any]) -> None:
        super().__init__()
        self.stash, self.results = stash, results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if is_attention(op):
            self.results.append([self._keep(value) for value in out])
        return out

    def _keep(self, value: Any) -> Callable[[], Any]:
        if isinstance(value, Tensor) and value.ndim > 2 and value.numel():
            return self.stash.keep(value)
        return value.detach if isinstance(value, Tensor) else lambda: value  # a seed, a length or the like


class _Replaying(TorchDispatchMode):
    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self.results, self.calls = results, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_attention(op):
            return op(*args, **(kwargs or {}))
        self.calls += 1
        return tuple(fetch() for fetch in self.results[(self.calls - 1) % len(self.results)])
