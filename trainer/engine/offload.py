"""Keep activations and frozen weights in pinned CPU RAM, and prefetch them on a second CUDA stream.

Two things can wait in CPU RAM. A block in an offload mode sends its input there, (batch, tokens, width), and perhaps
its attention's output, which is as large: 104 MiB each in 5b at 49x480x720. A swapped layer keeps its frozen weight
there, and fetches the weight for each matmul. The RAM is pinned (never paged out), because only then can the GPU copy
while it computes.

On the main stream, the GPU would stand idle during each copy. So copies run on a second stream, a block ahead:

                    forward pass                        backward pass
    main stream     block 0 | block 1 | block 2 ...     block 2 | block 1 | block 0
    copy stream     send 0  | send 1  | send 2  ...     fetch 1 | fetch 0 |

All memory belongs to the main stream. A copy holds its tensors until the main stream has waited for the copy, so no
memory is reused too early. Outside `copies_ahead`, each copy simply runs in its turn.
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

_CHUNK_BYTES = 2**23  # a large activation is pinned in chunks of this size
_SLAB_BYTES = 2**28  # weights share pinned slabs of this size
_MIN_BYTES_IN_SLAB = 2**20  # below this, the rounding of an allocation does not matter
_SLAB_ALIGNMENT = 512


# ---- The second stream ----


@dataclass
class CopyStream:
    """The second stream, and what is known of the copies to come."""

    cuda: Any  # torch.cuda, or a test's stand-in
    stream: torch.cuda.Stream
    last_kept: "weakref.ref[KeptActivations] | None" = None  # what the latest block has kept in CPU RAM

    # A swapped weight is known by its address in CPU RAM.
    last_two_weights: tuple[int, int] = (0, 0)
    weight_after: dict[tuple[int, int], Sequence[Tensor]] = field(default_factory=dict)  # what followed each such pair
    prefetch: "tuple[list[Tensor], Copy] | None" = None  # the weight that is on its way to the device
    prefetch_address: int = 0


_copy_streams: list[CopyStream] = []


@contextmanager
def copies_ahead(is_on: bool, streams: Any = torch.cuda) -> Iterator[None]:
    """Inside the `with` block, run copies to and from CPU RAM on a second stream, ahead of the work that needs them."""
    if is_on:
        _copy_streams.append(CopyStream(cuda=streams, stream=streams.Stream()))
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
        self.done_event: torch.cuda.Event | None = None  # None when there is nothing to wait for
        copy_stream = current_copy_stream()
        if copy_stream is None:
            _copy(targets, sources)
            return

        self.cuda = copy_stream.cuda
        stream = copy_stream.stream
        stream.wait_stream(self.cuda.current_stream())  # until the sources are made, and the targets' memory is free
        with self.cuda.stream(stream):
            _copy(targets, sources)
        self.done_event = stream.record_event()
        self.held_tensors = [*targets, *sources]

    def wait(self) -> None:
        """Make the main stream wait for the copy, and let go of the tensors. Python itself does not wait."""
        if self.done_event is not None:
            self.cuda.current_stream().wait_event(self.done_event)
            self.done_event = None
            self.held_tensors = []

    __del__ = wait  # a copy that was never needed may still be writing


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking=target.is_cuda or source.is_cuda)


# ---- Pinned memory ----


def pinned_size(size: int) -> int:
    """Return the bytes that torch takes for one pinned allocation: the next power of two.

    Rounding up can double an allocation, and torch never reuses one size for another. So large tensors go in equal
    chunks, and weights share slabs.
    """
    if not size:
        return 0
    return 1 << (size - 1).bit_length()


def pinned_bytes(size: int) -> int:
    """Return the bytes that a `PinnedTensor` of this size takes."""
    if size <= _CHUNK_BYTES:
        return pinned_size(size)
    return _round_up(size, _CHUNK_BYTES)


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def check_pinning(device: torch.device, size: int) -> None:
    """Raise unless the system pins `size` bytes. A run may first need them at its largest shape, hours later."""
    if device.type != "cuda" or not size:
        return
    try:
        chunks = [_empty_pinned(_CHUNK_BYTES, torch.uint8) for _ in range(0, size, _CHUNK_BYTES)]
        chunks.clear()
    except RunError as error:
        raise UserError(f"the plan keeps {format_gib(size)} in pinned CPU RAM, but {error}") from error
    finally:
        release_pinned_memory()


def release_pinned_memory() -> None:
    """Free the pinned memory that torch has cached."""
    empty_host_cache = getattr(torch.accelerator, "empty_host_cache", None)
    if not empty_host_cache:  # only torch's later releases have a public name for it
        empty_host_cache = getattr(torch._C, "_host_emptyCache", None)
    if empty_host_cache and torch.cuda.is_initialized():
        empty_host_cache()


def _empty_pinned(size: Any, dtype: torch.dtype, is_pinned: bool = True) -> Tensor:
    """Allocate a tensor in CPU RAM. `size` is a length or a shape."""
    try:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=is_pinned)
    except RuntimeError as error:
        raise RunError(
            "the system will not pin so much memory. Lower --host_memory_budget or --blocks_to_swap, "
            "and if it then does not fit, use --base_precision"
        ) from error


# ---- Swapped weights ----


class PinnedSlabs:
    """Large pinned allocations, shared by tensors that live as long as the model."""

    def __init__(self) -> None:
        self.size = 0  # the bytes of all that has been reserved
        self._used_bytes: list[int] = []  # of each slab
        self._slabs: dict[int, Tensor] = {}

    def reserve(self, size: int) -> tuple[int, int] | None:
        """Return a slab's index and an offset for `size` bytes, or None where an allocation of their own is as good.

        This allocates nothing, so the memory plan can count with it too.
        """
        if not _MIN_BYTES_IN_SLAB <= size <= _SLAB_BYTES:
            self.size += pinned_size(size)
            return None
        index = self._slab_with_room(size)
        offset = self._used_bytes[index]
        self._used_bytes[index] += _round_up(size, _SLAB_ALIGNMENT)
        return index, offset

    def pin(self, tensor: Tensor) -> Tensor:
        """Return a copy of a tensor in pinned CPU RAM."""
        place = self.reserve(tensor.nbytes)
        if place is None:
            return _empty_pinned(tensor.shape, tensor.dtype).copy_(tensor)
        index, offset = place
        if index not in self._slabs:
            self._slabs[index] = _empty_pinned(_SLAB_BYTES, torch.uint8)
        raw_bytes = self._slabs[index][offset : offset + tensor.nbytes]
        return raw_bytes.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _slab_with_room(self, size: int) -> int:
        """Return the index of the first slab with room for `size` bytes. Start a new slab if none has room."""
        for index, used in enumerate(self._used_bytes):
            if used + size <= _SLAB_BYTES:
                return index
        self._used_bytes.append(0)
        self.size += _SLAB_BYTES
        return len(self._used_bytes) - 1


def fetch_weights_ahead(packed: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Fetch a swapped layer's tensors to the device, and prefetch the layer that came next the last time.

    The guess goes by the last two layers, since one alone would not tell the forward pass from the backward pass. Steps
    repeat their order, so from the second step on the guess is right. A wrong guess only wastes a copy.
    """
    copy_stream = current_copy_stream()
    if copy_stream is None:
        return packed

    address = packed[0].data_ptr()
    if copy_stream.prefetch and copy_stream.prefetch_address == address:
        fetched, copy = copy_stream.prefetch
    else:
        fetched, copy = _start_weight_fetch(packed, device)

    copy_stream.weight_after[copy_stream.last_two_weights] = packed
    copy_stream.last_two_weights = (copy_stream.last_two_weights[1], address)

    next_weight = copy_stream.weight_after.get(copy_stream.last_two_weights)
    if next_weight:
        copy_stream.prefetch = _start_weight_fetch(next_weight, device)
        copy_stream.prefetch_address = next_weight[0].data_ptr()
    else:
        copy_stream.prefetch = None

    copy.wait()
    return fetched


def _start_weight_fetch(packed: Sequence[Tensor], device: torch.device) -> tuple[list[Tensor], Copy]:
    """Return new tensors on the device, and the copy that is filling them."""
    # Hide these copies from selective checkpointing, which requires the same operations when it recomputes.
    with _disable_current_modes():
        targets = [torch.empty_like(tensor, device=device) for tensor in packed]
        return targets, Copy(targets, packed)


# ---- Offloaded activations ----


class PinnedTensor:
    """A tensor's copy in pinned CPU RAM, in chunks if the tensor is large. It comes back with the same strides."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device
        strides = tensor.stride()
        self.layout = sorted(range(tensor.ndim), key=strides.__getitem__, reverse=True)  # the outermost dimension first

        parts = self._split(tensor.detach())
        chunk_length = len(parts[0])  # for a shorter last part too, so that torch can reuse any chunk for any other
        chunks = [_empty_pinned(chunk_length, self.dtype, is_pinned=tensor.is_cuda) for _ in parts]
        self.pieces = [chunk[: len(part)] for chunk, part in zip(chunks, parts)]
        self.outgoing = Copy(self.pieces, parts)
        self.incoming: tuple[Tensor, Copy] | None = None

    def start_fetch(self) -> None:
        """Start the copy back to the device, unless that copy is under way."""
        if self.incoming is None:
            self.outgoing.wait()
            tensor = torch.empty_permuted(self.shape, self.layout, dtype=self.dtype, device=self.device)
            self.incoming = tensor, Copy(self._split(tensor), self.pieces)

    def fetch(self) -> Tensor:
        """Return the tensor on its device, ready for the main stream."""
        self.start_fetch()
        assert self.incoming
        tensor, copy = self.incoming
        self.incoming = None
        copy.wait()
        return tensor

    def _split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Flatten a tensor in the order of its memory, and cut it into chunks."""
        flat = tensor.permute(self.layout).flatten()
        if flat.nbytes <= _CHUNK_BYTES:
            return [flat]
        return flat.split(_CHUNK_BYTES // tensor.itemsize)


class KeptActivations:
    """What one block keeps for its backward pass: its input, and perhaps its attention's output.

    With `offloads`, the tensors wait in CPU RAM. Blocks are needed again in reverse order, so fetching one block's
    tensors also starts the fetch for the block before.
    """

    def __init__(self, offloads: bool) -> None:
        self.offloads = offloads
        self.is_fetching = False
        self.tensors: list[PinnedTensor] = []
        self.previous_block: weakref.ref[KeptActivations] | None = None

        copy_stream = current_copy_stream() if offloads else None
        if copy_stream:
            self.previous_block = copy_stream.last_kept
            copy_stream.last_kept = weakref.ref(self)
            # The previous block's tensors have had a block's time to leave, and their memory on the device is needed.
            for pinned in self._previous_tensors():
                pinned.outgoing.wait()

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Keep a tensor, and return the function that brings the tensor back."""
        if not self.offloads:
            return tensor.detach().detach  # each call gives a new view, with no history
        pinned = PinnedTensor(tensor)
        self.tensors.append(pinned)
        return partial(self._fetch, pinned)

    def saved_tensors(self) -> AbstractContextManager[None]:
        """Return a context in which the tensors that autograd saves go to CPU RAM, if this block offloads."""
        if not self.offloads:
            return nullcontext()
        return saved_tensors_hooks(pack_hook=self.keep, unpack_hook=lambda fetch: fetch())

    def attention_contexts(self) -> tuple[TorchDispatchMode, TorchDispatchMode]:
        """Return two contexts. In the first, attention runs and its results are kept. The second replays them."""
        results: list[AttentionResult] = []
        return _KeepAttention(self, results), _ReplayAttention(results)

    def _fetch(self, pinned: PinnedTensor) -> Tensor:
        """Bring one tensor back. The first call starts the copies for all of this block and the block before."""
        if current_copy_stream() and not self.is_fetching:
            self.is_fetching = True
            for upcoming in [*self.tensors, *self._previous_tensors()]:
                upcoming.start_fetch()
        return pinned.fetch()

    def _previous_tensors(self) -> list[PinnedTensor]:
        """List the previous block's tensors, unless they are gone or that block has begun to fetch them."""
        previous = self.previous_block() if self.previous_block else None
        if previous is None or previous.is_fetching:
            return []
        return previous.tensors


# ---- Keeping attention's output ----

AttentionResult = list[Callable[[], object]]  # for each value that a kernel returned, a function that brings it back


def is_attention(op: object) -> bool:
    """Return whether an operator is a fused attention kernel, on any device."""
    return "_scaled_dot_product" in str(op)


class _KeepAttention(TorchDispatchMode):
    """Runs every operator, and keeps what the attention kernels return."""

    def __init__(self, kept: KeptActivations, results: list[AttentionResult]) -> None:
        super().__init__()
        self.kept = kept
        self.results = results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if is_attention(op):
            self.results.append([self._keep(value) for value in out])
        return out

    def _keep(self, value: object) -> Callable[[], object]:
        if not isinstance(value, Tensor):  # a length or the like
            return lambda: value
        if value.ndim > 2 and value.numel():  # the output, or the log-sum of each token and head
            return self.kept.keep(value)
        return value.detach  # a seed or the like


class _ReplayAttention(TorchDispatchMode):
    """Runs every operator but the attention kernels, whose results come from `_KeepAttention`."""

    def __init__(self, results: list[AttentionResult]) -> None:
        super().__init__()
        self.results = results
        self.calls = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_attention(op):
            return op(*args, **(kwargs or {}))
        result = self.results[self.calls % len(self.results)]  # a second backward pass starts from the first again
        self.calls += 1
        return tuple(fetch() for fetch in result)
