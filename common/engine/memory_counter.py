"""Follow the memory and the work of the operators that run, whether on real tensors or on fake ones."""

import weakref
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ..system.errors import UserError
from .pinning import pinned_size

HOST = "meta"  # stands for the host while the CPU stands for the card


class Piece(NamedTuple):
    """A stretch of a trace. Bytes are on the device, then on the host, and relative to those in use at its start."""

    rise: tuple[int, ...]  # to its peak
    change: tuple[int, ...]  # by its end
    flop: int
    traffic: int

    def then(self, later: "Piece") -> "Piece":
        return Piece(
            rise=tuple(max(rise, change + more) for rise, change, more in zip(self.rise, self.change, later.rise)),
            change=tuple(change + more for change, more in zip(self.change, later.change)),
            flop=self.flop + later.flop,
            traffic=self.traffic + later.traffic,
        )


class Counter(TorchDispatchMode):
    """Follows the life of every storage that an operator makes, and adds up the operators' work."""

    def __init__(self, faked: bool = False) -> None:
        """When `faked`, a real tensor is one that the step got from elsewhere, and counts for as long as it runs."""
        super().__init__()
        self.faked, self.met = faked, dict[int, Tensor]()
        self.live, self.peak = {"device": 0, "host": 0}, {"device": 0, "host": 0}
        self.flop = self.traffic = 0
        self._at_cut = dict(self.live)

    def cut(self) -> Piece:
        """What has happened since the last cut. The peak and the work count from here again."""
        rise, change = (tuple(now[place] - self._at_cut[place] for place in now) for now in (self.peak, self.live))
        piece = Piece(rise, change, self.flop, self.traffic)
        self._at_cut, self.peak, self.flop, self.traffic = dict(self.live), dict(self.live), 0, 0
        return piece

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # over half of all calls, so it is answered here
        if op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        inputs = _tensors([*args, *(kwargs or {}).values()])
        if self.faked:
            if op is torch.ops.aten._local_scalar_dense.default:  # `.item()`, or a test of a tensor
                return 1.0 if args[0].is_floating_point() else 1
            for tensor in inputs:
                self._meet(tensor)
        is_fetch = self.faked and op is torch.ops.aten.copy_.default and args[0].device != args[1].device
        out = args[0] if is_fetch else op(*args, **(kwargs or {}))  # nothing can be copied out of the meta device
        if op.is_view:
            return out
        outputs = _tensors(out)
        known, made = {id(t.untyped_storage()) for t in inputs}, False
        for tensor in outputs:
            if id(storage := tensor.untyped_storage()) not in known:
                known.add(id(storage))
                place, made = "host" if tensor.device.type == HOST else "device", True
                size = pinned_size(storage.nbytes()) if place == "host" else storage.nbytes()
                self._add(place, size)
                weakref.finalize(storage, self._add, place, -size)
        packet = torch.ops.aten.addmm if op.overloadpacket is torch.ops.aten.addmm_ else op.overloadpacket
        if "_scaled_dot_product" in op.name():  # torch counts CPU attention as zero
            backward = "backward" in op.name()
            query, key = args[1:3] if backward else args[:2]
            self.flop += (10 if backward else 4) * query.numel() * key.shape[2]
            if backward and query.dtype != torch.float32:  # CUDA's kernels sum the query's gradient in fp32
                self.peak["device"] = max(self.peak["device"], self.live["device"] + 4 * query.numel())
        elif packet is torch.ops.aten._int_mm:
            self.flop += 2 * args[0].numel() * args[1].shape[1]
        elif packet in flop_registry:
            self.flop += flop_registry[packet](*args, **(kwargs or {}), out_val=out)
        elif made or op._schema.is_mutable:
            self.traffic += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in _tensors(args) + outputs)
        return out

    def _meet(self, tensor: Tensor) -> None:
        if isinstance(tensor, FakeTensor) or tensor.data_ptr() in self.met:
            return
        if tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled():
            raise UserError(
                f"step_loss uses a tensor of the shape {list(tensor.shape)} that requires a gradient but is not in "
                "the model, so it would not be trained. In make_model, set its module on the model; or freeze it"
            )
        self.met[tensor.data_ptr()] = tensor
        self._add("device", tensor.nbytes)

    def _add(self, place: str, size: int) -> None:
        self.live[place] += size
        self.peak[place] = max(self.peak[place], self.live[place])


def measure_peak(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `work` really holds at once, from torch's allocator: what a trace is checked against."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]  # type: ignore[union-attr]
    return max(accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))


def _tensors(values: Any) -> list[Tensor]:
    """An operator's tensors lie at most one list deep."""
    if isinstance(values, Tensor):
        return [values]
    return [tensor for value in values for tensor in _tensors(value)] if isinstance(values, list | tuple) else []
