"""Keep activations and frozen weights in pinned CPU RAM, and prefetch them on a second CUDA stream.

All memory belongs to the main stream. A copy holds its tensors until that stream has waited for it, so none is reused
too early. Outside `copies_ahead`, each copy simply runs in its turn.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..errors import RunError, UserError, format_gib

_SMALL = 2**20  # bytes; below this, rounding does not matter
_SLAB = 2**28
_CHUNK = 2**23


@dataclass
class CopyStream:
    """The side stream, and what is known of the copies to come."""

    streams: Any  # torch.cuda
    stream: Any
    last_kept: Any = None  # a weak reference to what the block before has kept in CPU RAM
    uses: tuple[int, ...] = (0, 0)  # the last two weights that were fetched
    followers: dict[tuple[int, ...], Sequence[Tensor]] = field(default_factory=dict)  # what came after each such pair
    coming: tuple[int, list[Tensor], "Copy"] | None = None


_copy_streams: list[CopyStream] = []


@contextmanager
def copies_ahead(is_on: bool, streams: Any = torch.cuda) -> Iterator[None]:
    """Inside the block, run copies to and from CPU RAM on a second stream, ahead of the work that needs them."""
    if is_on:
        _copy_streams.append(CopyStream(streams, streams.Stream()))
    try:
        yield
    finally:
        if is_on:
            _copy_streams.pop()


def current_copy_stream() -> CopyStream | None:
    """Return the second stream, if there is one."""
    return _copy_streams[-1] if _copy_streams else None


class Copy:
    """A copy that starts at once. Call `wait` before the main stream touches a target."""

    def __init__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self.event, copy_stream = None, current_copy_stream()
        if copy_stream is None:
            _copy(targets, sources)
            return
        streams, stream = copy_stream.streams, copy_stream.stream
        stream.wait_stream(streams.current_stream())  # until the sources are made, and the targets' memory is free
        with streams.stream(stream):
            _copy(targets, sources)
        self.streams, self.event, self.held = streams, stream.record_event(), [*targets, *sources]

    def wait(self) -> None:
        if self.event is not None:
            self.streams.current_stream().wait_event(self.event)
            self.event, self.held = None, []

    __del__ = wait  # one that was never needed may still be writing


def fetch_weights_ahead(packed: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Fetch a swapped layer's tensors to the device, and prefetch those that came next the last time.

    Steps repeat their order, so from the second step on the guess is right. A wrong one only wastes a copy.
    """
    copy_stream = current_copy_stream()
    if copy_stream is None:
        return packed

    def start(tensors: Sequence[Tensor]) -> tuple[int, list[Tensor], Copy]:
        with _disable_current_modes():  # selective recompute would expect the very copies of its forward pass again
            targets = [torch.empty_like(tensor, device=device) for tensor in tensors]
            return tensors[0].data_ptr(), targets, Copy(targets, tensors)

    key = packed[0].data_ptr()
    _, fetched, copy = copy_stream.coming if copy_stream.coming and copy_stream.coming[0] == key else start(packed)
    copy_stream.followers[copy_stream.uses], copy_stream.uses = packed, (copy_stream.uses[1], key)
    following = copy_stream.followers.get(copy_stream.uses)
    copy_stream.coming = start(following) if following else None
    copy.wait()
    return fetched


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking=target.is_cuda or source.is_cuda)


def pinned_size(size: int) -> int:
    """Return the bytes that torch takes for one pinned allocation: the next power of two.

    That can double it, and torch never reuses one size for another. So large tensors go in equal chunks, and weights
    share slabs.
    """
    return 1 << (size - 1).bit_length() if size else 0


def pinned_bytes(size: int) -> int:
    """Return the bytes that a `PinnedTensor` of this size takes."""
    return pinned_size(size) if size <= _CHUNK else -(-size // _CHUNK) * _CHUNK


def check_pinning(device: torch.device, size: int) -> None:
    """Raise unless the system pins so many bytes. A run may first need them at its largest shape, hours later."""
    if device.type != "cuda" or not size:
        return
    try:
        chunks = [_pinned(_CHUNK, torch.uint8) for _ in range(0, size, _CHUNK)]
        chunks.clear()
    except RunError as error:
        raise UserError(f"the plan keeps {format_gib(size)} in pinned CPU RAM, but {error}") from error
    finally:
        release_pinned_memory()


def release_pinned_memory() -> None:
    """Free the pinned memory that torch has cached. Only its later releases name this call."""
    empty = getattr(torch.accelerator, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None)
    if empty and torch.cuda.is_initialized():
        empty()


def _pinned(size: Any, dtype: torch.dtype, is_pinned: bool = True) -> Tensor:
    try:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=is_pinned)
    except RuntimeError as error:
        raise RunError(
            "the system will not pin so much memory. Lower --host_memory_budget or --blocks_to_swap, "
            "and if it then does not fit, use --base_precision"
        ) from error


class PinnedTensor:
    """A tensor's copy in pinned CPU RAM, in chunks if it is large. It comes back with the same strides."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.layout = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        parts = self._split(tensor.detach())
        chunks = [_pinned(len(parts[0]), self.dtype, is_pinned=tensor.is_cuda) for _ in parts]
        self.pieces = [chunk[: len(part)] for chunk, part in zip(chunks, parts)]
        self.sent = Copy(self.pieces, parts)
        self.coming: tuple[Tensor, Copy] | None = None

    def start_fetch(self) -> None:
        if self.coming is None:
            self.sent.wait()
            tensor = torch.empty_permuted(self.shape, self.layout, dtype=self.dtype, device=self.device)
            self.coming = tensor, Copy(self._split(tensor), self.pieces)

    def fetch(self) -> Tensor:
        self.start_fetch()
        assert self.coming
        (tensor, copy), self.coming = self.coming, None
        copy.wait()
        return tensor

    def _split(self, tensor: Tensor) -> Sequence[Tensor]:
        flat = tensor.permute(self.layout).flatten()
        return flat.split(_CHUNK // tensor.itemsize) if flat.nbytes > _CHUNK else [flat]


class PinnedSlabs:
    """Large pinned allocations, shared by tensors that live as long as the model."""

    def __init__(self) -> None:
        self.size = 0  # of all that has been set aside
        self._used: list[int] = []
        self._slabs: dict[int, Tensor] = {}

    def reserve(self, size: int) -> tuple[int, int] | None:
        """The slab and the offset for so many bytes, or None where an allocation of their own is as good."""
        if not _SMALL <= size <= _SLAB:
            self.size += pinned_size(size)
            return None
        index = next((i for i, used in enumerate(self._used) if used + size <= _SLAB), len(self._used))
        if index == len(self._used):
            self._used.append(0)
            self.size += _SLAB
        offset = self._used[index]
        self._used[index] += -(-size // 512) * 512
        return index, offset

    def pin(self, tensor: Tensor) -> Tensor:
        place = self.reserve(tensor.nbytes)
        if place is None:
            return _pinned(tensor.shape, tensor.dtype).copy_(tensor)
        index, offset = place
        if index not in self._slabs:
            self._slabs[index] = _pinned(_SLAB, torch.uint8)
        return self._slabs[index][offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def is_attention(op: Any) -> bool:
    return "_scaled_dot_product" in str(op)  # every fused kernel, on every device


class KeptActivations:
    """What one block keeps for its backward pass: its input, and perhaps its attention's output.

    If it `offloads`, they wait in CPU RAM. Blocks are needed again in reverse order, so fetching one block's starts the
    fetch of the block before.
    """

    def __init__(self, offloads: bool) -> None:
        self.offloads, self.earlier, self.is_fetching = offloads, None, False
        self.items: list[PinnedTensor] = []
        if offloads and (copy_stream := current_copy_stream()):
            self.earlier, copy_stream.last_kept = copy_stream.last_kept, weakref.ref(self)
        for item in self._earlier_items():  # they have had a block's time to leave, and their memory is wanted
            item.sent.wait()

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Keep a tensor, and return the function that brings it back."""
        if not self.offloads:
            return tensor.detach().detach
        self.items.append(PinnedTensor(tensor))
        return partial(self._fetch, self.items[-1])

    def saved_tensors(self) -> AbstractContextManager[Any]:
        return saved_tensors_hooks(self.keep, lambda fetch: fetch()) if self.offloads else nullcontext()

    def attention_modes(self) -> tuple[TorchDispatchMode, TorchDispatchMode]:
        """Return two contexts: in one, attention runs and its results are kept. In the other they are fetched."""
        results: list[Any] = []
        return _Keeping(self, results), _Replaying(results)

    def _fetch(self, wanted: PinnedTensor) -> Tensor:
        if current_copy_stream() and not self.is_fetching:
            self.is_fetching = True
            for item in [*self.items, *self._earlier_items()]:
                item.start_fetch()
        return wanted.fetch()

    def _earlier_items(self) -> list[PinnedTensor]:
        earlier = self.earlier and self.earlier()
        return earlier.items if earlier and not earlier.is_fetching else []


class _Keeping(TorchDispatchMode):
    def __init__(self, kept_activations: KeptActivations, results: list[Any]) -> None:
        super().__init__()
        self.kept_activations, self.results = kept_activations, results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if is_attention(op):
            self.results.append([self._keep(value) for value in out])
        return out

    def _keep(self, value: Any) -> Callable[[], Any]:
        if isinstance(value, Tensor) and value.ndim > 2 and value.numel():
            return self.kept_activations.keep(value)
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
