"""Count the memory and the FLOPs of torch's operators, on real tensors or on fake ones that have no data."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ..errors import UserError
from ..model.cogvideox import is_trainable, replace_buffers, replace_parameters
from ..toolbox import forget_tables
from .block import find_argument_edit, find_block_edit, find_projection_edit, joint_rotary_table
from .offload import pinned_size
from .precision import PackedLinear, pack_blocks

HOST = "meta"  # in a trace this device stands for CPU RAM, and "cpu" stands for the GPU
_CPU, _META = torch.device("cpu"), torch.device("meta")


class TraceSegment(NamedTuple):
    """A stretch of a trace. Bytes are on the device, then in CPU RAM, and relative to those at its start."""

    rise: tuple[int, ...]  # to its peak
    change: tuple[int, ...]  # by its end
    flop: int
    traffic: int

    def then(self, later: "TraceSegment") -> "TraceSegment":
        return TraceSegment(
            rise=tuple(max(rise, change + more) for rise, change, more in zip(self.rise, self.change, later.rise)),
            change=tuple(change + more for change, more in zip(self.change, later.change)),
            flop=self.flop + later.flop,
            traffic=self.traffic + later.traffic,
        )


class MemoryCounter(TorchDispatchMode):
    """Tracks every storage that an operator allocates until it is freed, and adds up the operators' work."""

    def __init__(self, faked: bool = False) -> None:
        """When `faked`, a real tensor is one that the step got from elsewhere, and counts for as long as it runs."""
        super().__init__()
        self.faked, self.met = faked, dict[int, Tensor]()
        self.live, self.peak = {"device": 0, "host": 0}, {"device": 0, "host": 0}
        self.flop = self.traffic = 0
        self._at_cut = dict(self.live)

    def cut(self) -> TraceSegment:
        """Return what has happened since the last cut. The peak and the work count from here again."""
        rise, change = (tuple(now[place] - self._at_cut[place] for place in now) for now in (self.peak, self.live))
        piece = TraceSegment(rise, change, self.flop, self.traffic)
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
    """Measure the most bytes that `work` really holds at once, from torch's allocator. Traces are tested against it."""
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


@contextmanager
def faked(
    model: nn.Module,
    dtype_of: Callable[[Tensor], torch.dtype],
    precision: str = "native",
    blocks_to_swap: int = 0,
    matmul: str = "native",
) -> Iterator[None]:
    """Give a model tensors with shapes but no data inside the block. Afterwards it is as it was.

    They claim to be on the CPU, because on the meta device attention would take the quadratic path. The model is
    restored because making one takes longer than tracing it.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def meta(tensor: Tensor) -> Tensor:
        dtype = dtype_of(tensor) if tensor.is_floating_point() else tensor.dtype
        return torch.empty(tensor.shape, dtype=dtype, device=_META)

    def fake(tensor: Tensor, device: torch.device = _CPU) -> Tensor:
        made = FakeTensor(mode, tensor, device)  # directly: through the mode's operators it takes ten times as long
        made._is_param = isinstance(tensor, nn.Parameter)  # type: ignore[attr-defined]
        return made

    before = {
        m: {k: v.copy() if type(v) in (dict, OrderedDict) else v for k, v in vars(m).items()} for m in model.modules()
    }
    try:
        replace_parameters(model, meta)
        if hasattr(model, "transformer_blocks"):
            pack_blocks(model, precision, blocks_to_swap, _META, HOST, matmul=matmul)
        replace_parameters(model, fake)
        replace_buffers(model, lambda buffer: fake(meta(buffer)))
        for layer in model.modules():
            if isinstance(layer, PackedLinear):
                layer.packed = [fake(t, torch.device(HOST) if layer.is_swapped else _CPU) for t in layer.packed]
        with mode:
            yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
        forget_tables()  # or a real step could be handed a fake table
        joint_rotary_table.cache_clear()


@dataclass
class BlockCost:
    forward: TraceSegment | None = None
    backward: TraceSegment | None = None


class RepeatedBlocks:
    """Shortens a trace: of the blocks that are alike, one runs, and its memory and work stand for the others'.

    The trace is cut where each block's forward and backward pass begin, and a skipped block takes its twin's segments.
    `costs` may come from earlier traces of the same job. `skipped` fills with the parameters that did not run.
    """

    def __init__(self, model: Any, counter: MemoryCounter, costs: dict[object, BlockCost]) -> None:
        self.blocks, self.counter, self.costs = list(model.transformer_blocks), counter, costs
        self.skipped: set[Tensor] = set()
        self._pieces: list[TraceSegment | Callable[[], TraceSegment | None]] = []
        self._filling: tuple[BlockCost, str] | None = None
        from diffusers import CogVideoXTransformer3DModel

        # Only in the stock loop over the blocks is it known that nothing else happens between them.
        if type(model).forward is CogVideoXTransformer3DModel.forward and "forward" not in vars(model):
            for index, block in enumerate(self.blocks):
                block.forward = partial(self._forward, index, block.forward)

    def total(self) -> TraceSegment:
        self._cut()
        pieces = (piece() if callable(piece) else piece for piece in self._pieces)
        return functools.reduce(TraceSegment.then, filter(None, pieces))

    def _forward(self, index: int, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._cut()
        key = None if args else self._likeness(index, kwargs)
        is_known = key in self.costs
        cost = self.costs.setdefault(key, BlockCost()) if key else None
        if cost and is_known:
            self.skipped.update(self.blocks[index].parameters())
            self._pieces.append(lambda: cost.forward)
            out = tuple(kwargs[name].view_as(kwargs[name]) for name in ("hidden_states", "encoder_hidden_states"))
        else:
            self._filling = (cost, "forward") if cost else None
            out = real(*args, **kwargs)
        self._cut_before_backward(out, cost, is_known)
        return out

    def _cut_before_backward(self, out: Any, cost: BlockCost | None, is_known: bool) -> None:
        has_begun = False

        def begin(gradient: Tensor) -> None:
            nonlocal has_begun
            if has_begun:
                return
            has_begun = True
            self._cut()
            if cost and is_known:
                self._pieces.append(lambda: cost.backward)
            elif cost:
                self._filling = (cost, "backward")

        for tensor in out if isinstance(out, tuple) else ():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(begin)

    def _cut(self) -> None:
        piece = self.counter.cut()
        self._pieces.append(piece)
        if self._filling:
            setattr(*self._filling, piece)
        self._filling = None

    def _likeness(self, index: int, arguments: Mapping[str, Any]) -> object:
        """Return a key that blocks of equal cost share, or None for one that must run: the ends, and edited ones."""
        block, video = self.blocks[index], arguments.get("hidden_states")
        if not 0 < index < len(self.blocks) - 1 or video is None:
            return None
        around = self.blocks[index - 1 : index + 2]
        if (
            any(b._forward_hooks or b._forward_pre_hooks for b in around)
            or find_block_edit(block)
            or (torch.is_grad_enabled() and find_projection_edit(block))
            or find_argument_edit(arguments)
        ):
            return None
        if torch.is_grad_enabled() and is_trainable(block) and not video.requires_grad:
            return None  # the backward pass ends in it
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        packed = [t for module in block.modules() for t in getattr(module, "packed", ())]
        kinds = tuple((t.shape, t.dtype, t.requires_grad) for t in [*tensors, *block.parameters()])
        adapters = tuple((m.disable_adapters, *m.active_adapters) for m in block.modules() if hasattr(m, "lora_A"))
        return block.recompute_mode, torch.is_grad_enabled(), adapters, kinds, tuple(t.device for t in packed[:1])
