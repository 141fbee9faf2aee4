"""Count the memory and work of a step by running the real code on tensors that have shapes but no data."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from ..checkpointing import named_trainable
from ..model.batch import Batch
from ..model.cogvideox import Base, Shape, make_inputs, random_batch
from ..model.lora import DEFAULT_TARGETS
from ..model.parts import all_blocks, replace_buffers, replace_parameters
from ..model.plain_step import plain_loss, plain_model
from ..rope import forget_tables, rotary_tables
from .blocks import joint_turns
from .context_parallel import split_tokens
from .frozen_weights import pack_blocks
from .memory_counter import HOST, Counter, pinned_size
from .precision import compute_in, parameter_dtype
from .recompute import tune_blocks
from .sharding import unsharded_parameters

_CPU = torch.device("cpu")
_traces: dict[object, "Trace"] = {}  # a full-size trace takes seconds, and a search asks for some twice


@dataclass(frozen=True, eq=False)
class Step:
    """A script's own model, batch and loss, with stand-ins for weights and data."""

    blocks: int
    make_model: Callable[[], Any]
    make_batch: Callable[[Shape, int], Batch]  # of this shape and size
    loss: Callable[[Any, Batch], Tensor]
    denoise: Callable[[Any, Batch], object]  # one step of a sample
    idle: list[str] = field(default_factory=list)  # after a trace: the trainable parameters that got no gradient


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
    step: Step | None = None  # without one, the stock model with the adapter above, and the plain loss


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


def trace_step(base: Base, job: Job, modes: Sequence[str], training: bool = True) -> Trace:
    """One micro-batch, forward and backward; or, when not `training`, one denoising step of a sample."""
    key = (json.dumps(base.transformer), job, tuple(modes), training)
    if key not in _traces:
        _traces[key] = _trace_step(base, job, modes, training)
    return _traces[key]


def count_blocks(base: Base, job: Job) -> int:
    return job.step.blocks if job.step else base.transformer["num_layers"]


def trace_vae(base: Base, shape: Shape, dtype: torch.dtype, tile: tuple[int, int] | None, decode: bool) -> int:
    """Peak bytes of the VAE, weights included. It works tile by tile and 8 frames at a time, so 17 show the peak."""
    vae = _empty_vae(base, dtype)
    height, width = map(min, shape[1:], tile or shape[1:])
    frames = min(shape.frames, 17)
    with _faked(vae, lambda p: dtype), torch.no_grad(), Counter() as counter:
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


def _empty_vae(base: Base, dtype: torch.dtype) -> Any:
    from diffusers import AutoencoderKLCogVideoX

    with torch.device("meta"):
        return nn.Module.to(AutoencoderKLCogVideoX(**base.vae), dtype)


def _trace_step(base: Base, job: Job, modes: Sequence[str], training: bool) -> Trace:
    step = job.step or _plain_step(base, job)
    with torch.random.fork_rng(devices=[]):
        model, batch = step.make_model(), step.make_batch(job.shape, job.batch_size)
        rotary_tables(base.transformer, batch.noise.shape[1], *batch.noise.shape[3:])  # made once, in no step
        # FSDP hands the blocks all their weights in the compute type.
        with _faked(model, lambda p: parameter_dtype(p, job.dtype) if not job.shards else job.dtype):
            _tune(model, job, modes)
            trainable = named_trainable(model)
            with Counter(faked=True) as counter, torch.set_grad_enabled(training):
                if training:
                    reached = _follow_gradients(trainable, job)
                    step.loss(model, batch).backward()
                    step.idle[:] = [name for name in trainable if name not in reached]
                else:
                    step.denoise(model.eval(), batch)
    return _add_up(model, job, counter)


def _plain_step(base: Base, job: Job) -> Step:
    return Step(
        blocks=base.transformer["num_layers"],
        make_model=lambda: plain_model(base, job.rank, job.targets),
        make_batch=lambda shape, size: random_batch(base, shape, size),
        loss=lambda model, batch: plain_loss(base, model, batch, _CPU, job.dtype),
        denoise=lambda model, batch: model(**make_inputs(base, batch, _CPU, job.dtype)[0]),
    )


def _tune(model: Any, job: Job, modes: Sequence[str]) -> None:
    pack_blocks(model, job.base_precision, job.blocks_to_swap, _CPU, HOST)
    if not job.shards:
        compute_in(model, job.dtype)
    tune_blocks(model, modes, host=HOST)
    if job.context_parallel > 1:
        split_tokens(model, 0, job.context_parallel, lambda flat, receive, send: flat[:1].repeat(sum(receive)))


def _add_up(model: Any, job: Job, counter: Counter) -> Trace:
    """The trace has counted what a step allocates. What stays between steps follows from the model."""
    shards = job.shards or 1
    trainable = [p for p in model.parameters() if p.requires_grad]
    whole = unsharded_parameters(model) if job.shards else set()
    frozen = [p for p in model.parameters() if not p.requires_grad and p not in whole]
    packed = [t for module in model.modules() for t in getattr(module, "packed", ())]
    count = sum(p.numel() for p in trainable) // shards
    weights = 4 * count + _size(frozen) // shards + _size(t for t in packed if t.device.type != HOST)
    optimizer, ema = int(count * _state_bytes(job.optimizer)), 4 * count if job.ema else 0
    host = counter.peak["host"] + sum(pinned_size(t.nbytes) for t in packed if t.device.type == HOST)
    if job.shards_on_host or job.optimizer_on_host:  # the weights and gradients that it steps are there too
        host += optimizer + sum(2 * pinned_size(4 * p.numel() // shards) for p in trainable)
        optimizer = 0
    if job.shards_on_host:
        host += ema + sum(pinned_size(p.nbytes // shards) for p in frozen)
        weights = ema = 0
    buffers = 4 * count if job.ddp else 0
    return Trace(
        weights=weights + _size(whole) + _size(model.buffers()),
        optimizer=optimizer,
        ema=ema,
        buffers=_fsdp_buffers(model, job) if job.shards else buffers,
        activations=counter.peak["device"],
        host=host,
        flop=counter.flop,
        traffic=counter.traffic,
    )


def _follow_gradients(trainable: Mapping[str, nn.Parameter], job: Job) -> set[str]:
    """Gradients are there from the start when they accumulate. FSDP trades each for an fp32 shard as it appears.

    Returns a set that fills with the names of the parameters that get one.
    """
    shards: dict[str, Tensor] = {}
    reached: set[str] = set()

    def keep_shard(name: str, p: Tensor) -> None:
        p.grad = None
        if name not in shards and not job.shards_on_host:
            shards[name] = torch.empty(p.numel() // (job.shards or 1))

    def arrive(name: str, p: Tensor) -> None:
        reached.add(name)
        if job.shards:
            keep_shard(name, p)

    for name, p in trainable.items():
        p.register_post_accumulate_grad_hook(partial(arrive, name))
        if job.accumulates and job.shards:
            keep_shard(name, p)
        elif job.accumulates:
            p.grad = torch.zeros_like(p)
    return reached


def _fsdp_buffers(model: Any, job: Job) -> int:
    """The gathered root; a gathered block, and the next with its staging copy; a block's gradients being reduced."""
    block = list(model.transformer_blocks[0].parameters())
    in_blocks = sum(_size(one.parameters()) for one in all_blocks(model))
    root = _size(model.parameters()) - in_blocks - _size(unsharded_parameters(model))
    most_trained = max(sum(p.numel() for p in one.parameters() if p.requires_grad) for one in all_blocks(model))
    return root + 3 * _size(block) + most_trained * (job.dtype.itemsize + 4)


def _state_bytes(optimizer: str) -> float:
    """Per parameter. Unknown classes are taken to be like Adam."""
    low_bit = {"8bit": 2 + 8 / 256, "4bit": 1 + 8 / 128}  # two codes, and two scales a block
    return low_bit.get(optimizer[-4:]) or {"prodigy": 16, "came": 4}.get(optimizer, 8)


def _size(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@contextmanager
def _faked(model: nn.Module, dtype_of: Callable[[Tensor], torch.dtype]) -> Iterator[None]:
    """Give a model fake CPU tensors: on the meta device, attention would take the quadratic path."""

    def fake(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=dtype_of(tensor) if tensor.is_floating_point() else tensor.dtype)

    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            replace_parameters(model, fake)
            replace_buffers(model, fake)
            yield
    finally:  # or a real step could be handed a fake table
        forget_tables()
        joint_turns.cache_clear()
