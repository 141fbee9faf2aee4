"""Host memory that a card copies from without waiting. torch rounds each such allocation up to a power of two, which
can double it, and never reuses one size for another. So large tensors go in equal chunks, and weights in slabs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..system.errors import RunError
from .copying import Copy

_SMALL = 2**20  # bytes; below this, rounding does not matter
_SLAB = 2**28
_CHUNK = 2**23


def pinned_size(size: int) -> int:
    """What torch takes for one pinned allocation."""
    return 1 << (size - 1).bit_length() if size else 0


class OnHost:
    """A copy of a tensor on the host, in chunks if it is large. It comes back laid out as it was."""

    def __init__(self, tensor: Tensor, host: str) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.layout = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        parts = self._split(tensor.detach())
        try:
            chunks = [
                torch.empty(len(parts[0]), dtype=self.dtype, device=host, pin_memory=tensor.is_cuda) for _ in parts
            ]
        except RuntimeError as error:
            raise RunError("the system will not pin more memory: go on with a lower --host_memory_budget") from error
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


class Slabs:
    """Pinned homes for tensors that live as long as the model."""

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
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        index, offset = place
        if index not in self._slabs:
            self._slabs[index] = torch.empty(_SLAB, dtype=torch.uint8, pin_memory=True)
        return self._slabs[index][offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
