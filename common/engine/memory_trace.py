"""Count the memory and work of a step by running the real code on tensors that have shapes but no data."""

import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from ..model.cogvideox import Base, Shape, make_inputs, random_batch
from ..model.loading import empty_transformer
from ..model.lora import DEFAULT_TARGETS, add_lora
from .context_parallel import split_tokens
from .frozen_weights import pack_blocks
from .recompute import tune_blocks

_HOST = "meta"  # stands for the host while the CPU stands for the card
_traces: dict[object, "Trace"] = {}  # a full-size trace takes seconds, and a search asks for some twice


@dataclass(frozen=True)
class Job:
    """All that decides one rank's memory, but for the recompute modes."""

    shape: Shape
    dtype: torch.dtype
    batch_size: int = 1
    rank: int | None = None  # None trains all weights
    targets: tuple[str, ...] = DEFAULT_TARGETS
    optimizer: str = "adamw"
    ema: bool = False
    accumulates: bool = False
    base_precision: str = "native"
    blocks_to_swap: int = 0
    optimizer_on_host: bool = False
    ddp: bool = False
    shards: int | None = None  # FSDP: how many ranks share a copy
    shards_on_host: bool = False
    context_parallel: int = 1


class Trace(NamedTuple):
    """Bytes on one rank's device, then bytes on its host; work and traffic are per micro-batch."""

    weights: int
    optimizer: int
    ema: int
    buffers: int  # for communication
    activations: int  # and gradients, at the moment of the peak
    host: int
    flop: int
    traffic: int  # bytes read and written outside matmul and attention

    @property
    def resident(self) -> int:
        return self.weights + self.optimizer + self.ema + self.buffers

    @property
    def peak(self) -> int:
        return self.resident + self.activations


class Counter(TorchDispatchMode):
    """Follows the life of every storage that an operator makes, and adds up the operators' work."""

    def __init__(self) -> None:
        super().__init__()
        self.live, self.peak = {"device": 0, "host": 0}, {"device": 0, "host": 0}
        self.flop = self.traffic = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if op.namespace == "prim" or op.is_view:
            return out
        inputs, outputs = ([t for t in tree_leaves(tree) if isinstance(t, Tensor)] for tree in (args, out))
        known, made = {id(t.untyped_storage()) for t in inputs}, False
        for tensor in outputs:
            if id(storage := tensor.untyped_storage()) not in known:
                known.add(id(storage))
                place, made = "host" if tensor.device.type == _HOST else "device", True
                size = _pinned(storage.nbytes()) if place == "host" else storage.nbytes()
                self._add(place, size)
                weakref.finalize(storage, self._add, place, -size)
        packet = torch.ops.aten.addmm if op.overloadpacket is torch.ops.aten.addmm_ else op.overloadpacket
        if "_scaled_dot_product" in op.name():  # torch counts CPU attention as zero
            backward = "backward" in op.name()
            query, key = args[backward : backward + 2]
            self.flop += (10 if backward else 4) * query.numel() * key.shape[2]
            if backward and query.dtype != torch.float32:  # CUDA's kernels sum the query's gradient in fp32
                self.peak["device"] = max(self.peak["device"], self.live["device"] + 4 * query.numel())
        elif packet in flop_registry:
            self.flop += flop_registry[packet](*args, **(kwargs or {}), out_val=out)
        elif made or op._schema.is_mutable:
            self.traffic += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in inputs + outputs)
        return out

    def _add(self, place: str, size: int) -> None:
        self.live[place] += size
        self.peak[place] = max(self.peak[place], self.live[place])


def trace_step(base: Base, job: Job, modes: Sequence[str], training: bool = True) -> Trace:
    """One micro-batch, forward and backward; or, when not `training`, one denoising step of a sample."""
    key = (json.dumps(base.transformer), job, tuple(modes), training)
    if key not in _traces:
        _traces[key] = _trace_step(base, job, modes, training)
    return _traces[key]


def trace_vae(base: Base, shape: Shape, dtype: torch.dtype, tile: tuple[int, int] | None, decode: bool) -> int:
    """Peak bytes of the VAE, weights included. It works tile by tile and 8 frames at a time, so 17 show the peak."""
    vae = _empty_vae(base, dtype)
    height, width = map(min, shape[1:], tile or shape[1:])
    frames = min(shape.frames, 17)
    with _faked(vae), torch.no_grad(), Counter() as counter:
        if decode:
            vae.decode(
                torch.empty(1, base.vae["latent_channels"], (frames + 3) // 4, height // 8, width // 8, dtype=dtype)
            )
        else:
            vae.encode(torch.empty(1, 3, frames, height, width, dtype=dtype))
    clip = 3 * shape.frames * shape.height * shape.width * dtype.itemsize
    return _size(vae.parameters()) + counter.peak["device"] + clip * (4 if decode else 1)  # tiles, rows, the whole


def vae_size(base: Base, dtype: torch.dtype) -> int:
    return _size(_empty_vae(base, dtype).parameters())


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


def _empty_vae(base: Base, dtype: torch.dtype) -> Any:
    from diffusers import AutoencoderKLCogVideoX

    with torch.device("meta"):
        return nn.Module.to(AutoencoderKLCogVideoX(**base.vae), dtype)


def _trace_step(base: Base, job: Job, modes: Sequence[str], training: bool) -> Trace:
    cpu = torch.device("cpu")
    model = nn.Module.to(empty_transformer(base), job.dtype)
    if job.rank:
        add_lora(model, job.rank, job.rank, job.targets)
    if job.shards:  # FSDP hands the blocks their weights in the compute type
        nn.Module.to(model, job.dtype)
    with torch.random.fork_rng(devices=[]):
        batch = make_inputs(base, random_batch(base, job.shape, job.batch_size), cpu, job.dtype)

    with _faked(model) as fake:
        inputs, target = tree_map_only(Tensor, fake.from_tensor, batch)
        pack_blocks(model, job.base_precision, job.blocks_to_swap, cpu, _HOST)
        tune_blocks(model, modes, host=_HOST)
        if job.context_parallel > 1:
            split_tokens(model, 0, job.context_parallel, lambda flat, receive, send: flat[:1].repeat(sum(receive)))
        trainable = [p for p in model.parameters() if p.requires_grad]
        with Counter() as counter, torch.set_grad_enabled(training):
            if training:
                _follow_gradients(trainable, job)
                nn.functional.mse_loss(model(**inputs).sample.float(), target).backward()
            else:
                model(**inputs)

    packed = [t for module in model.modules() for t in getattr(module, "packed", ())]
    count = sum(p.numel() for p in trainable) // (job.shards or 1)
    fixed = [p for p in model.parameters() if not p.requires_grad]
    state = {
        "weights": 4 * count + _size(fixed) // (job.shards or 1) + _size(t for t in packed if t.device.type != _HOST),
        "optimizer": int(count * _state_bytes(job.optimizer)),
        "ema": 4 * count * job.ema,
    }
    host = counter.peak["host"] + sum(_pinned(t.nbytes) for t in packed if t.device.type == _HOST)
    if job.shards_on_host or job.optimizer_on_host:  # the weights and gradients that it steps are there too
        host += state["optimizer"] + sum(2 * _pinned(4 * p.numel() // (job.shards or 1)) for p in trainable)
        state["optimizer"] = 0
    if job.shards_on_host:
        host += state["ema"] + sum(_pinned(p.nbytes // (job.shards or 1)) for p in fixed)
        state = dict.fromkeys(state, 0)
    state["weights"] += _size(model.buffers())
    buffers = 4 * count if job.ddp else _fsdp_buffers(model, job) if job.shards else 0
    activations = counter.peak["device"] + _size(t for t in tree_leaves(batch) if isinstance(t, Tensor))
    return Trace(*state.values(), buffers, activations, host, counter.flop, counter.traffic)  # type: ignore[call-arg]


def _follow_gradients(trainable: list[nn.Parameter], job: Job) -> None:
    """Gradients are there from the start when they accumulate. FSDP trades each for an fp32 shard as it appears."""
    shards: dict[int, Tensor] = {}

    def keep_shard(p: Tensor) -> None:
        p.grad = None
        if id(p) not in shards and not job.shards_on_host:
            shards[id(p)] = torch.empty(p.numel() // (job.shards or 1))

    for p in trainable:
        if job.shards:
            p.register_post_accumulate_grad_hook(keep_shard)
        if job.accumulates:
            keep_shard(p) if job.shards else setattr(p, "grad", torch.zeros_like(p))


def _fsdp_buffers(model: Any, job: Job) -> int:
    """The gathered root; a gathered block, and the next with its staging copy; a block's gradients being reduced."""
    block = list(model.transformer_blocks[0].parameters())
    root = _size(model.parameters()) - _size(model.transformer_blocks.parameters())
    gradients = sum(p.numel() for p in block if p.requires_grad) * (job.dtype.itemsize + 4)
    return root + 3 * _size(block) + gradients


def _state_bytes(optimizer: str) -> float:
    """Per parameter. Unknown classes are taken to be like Adam."""
    low_bit = {"8bit": 2 + 8 / 256, "4bit": 1 + 8 / 128}  # two codes, and two scales a block
    return low_bit.get(optimizer[-4:]) or {"prodigy": 16, "came": 4}.get(optimizer, 8)


def _pinned(size: int) -> int:
    """torch rounds every pinned allocation up to a power of two."""
    return 1 << (size - 1).bit_length()


def _size(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@contextmanager
def _faked(model: nn.Module) -> Iterator[FakeTensorMode]:
    """Give a meta model fake CPU tensors: on the meta device, attention would take the quadratic path."""
    with FakeTensorMode() as fake:
        for module in model.modules():
            for name, p in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        yield fake
