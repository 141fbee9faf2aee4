"""Count the memory and work of a step by running the real code on tensors that have shapes but no data."""

import functools
import inspect
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.cache import make_key, remember
from ..model.cogvideox import (
    Base,
    Batch,
    Shape,
    all_blocks,
    count_tokens,
    make_inputs,
    random_batch,
    replace_parameters,
)
from ..model.loading import load_transformer
from ..model.lora import DEFAULT_TARGETS, add_lora
from ..toolbox import named_trainable, rotary_tables
from .counter import HOST, BlockCost, MemoryCounter, RepeatedBlocks, TraceSegment, faked
from .fsdp import split_tokens, unsharded_parameters
from .offload import PinnedSlabs, pinned_size
from .precision import compute_in, parameter_dtype
from .recompute import tune_blocks
from .step_kinds import steps_to_try

_CPU = torch.device("cpu")
_LIBRARIES = ("torch", "diffusers", "peft", "transformers")


@dataclass(frozen=True, eq=False)
class TraceableStep:
    """A script's own model, batch and loss, with dummy weights and data."""

    blocks: int
    make_model: Callable[[], Any]
    make_batch: Callable[[Shape, int], Batch]  # of this shape and size
    loss: Callable[[Any, Batch], Tensor]
    denoise: Callable[[Any, Batch], object]  # one step of a sample
    idle: list[str] = field(default_factory=list)  # after a trace: the trainable parameters that got no gradient
    columns: set[str] = field(default_factory=set)  # and the table's columns that were read
    key: str | None = None  # changes when the step does; without one, its traces are not stored
    is_cached: bool = False  # whether an earlier start has stored traces under that key
    total_steps: int = 0  # the run's, if the script reads `batch.step`
    kinds: list[int] = field(default_factory=list)  # after a trace: one step for each different cost


@dataclass(frozen=True)
class Job:
    """All that decides one rank's memory, but for the recompute modes."""

    shape: Shape
    dtype: torch.dtype
    batch_size: int = 1
    rank: int | None = None  # None trains all weights, and 0 none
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
    step: TraceableStep | None = None  # without one, the stock model with the adapter above, and the plain loss
    cache: Path | None = None  # where counts are kept between runs
    matmul: str = "native"
    copies_ahead: bool = False  # which takes room for what is on its way


class Trace(NamedTuple):
    """The counted bytes of one rank, on its device and in CPU RAM (`host`), and the work of one micro-batch."""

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
    """Count one micro-batch of the dearest kind, forward and backward; or, when not `training`, one denoising step."""
    return _trace_step(base, job, tuple(modes), training)


@functools.cache  # a search asks for some twice
def _trace_step(base: Base, job: Job, modes: tuple[str, ...], training: bool) -> Trace:
    step = job.step or _plain_step(base, job)
    key = [base.transformer, step.key, repr(replace(job, step=None, cache=None)), modes, training]
    found = remember_count(job.cache if step.key else None, key, lambda: _dearest(base, job, step, modes, training))
    if training:
        step.idle[:], step.kinds[:] = found["idle"], found["kinds"]
    step.columns.update(found["columns"])
    return Trace(*found["trace"])


@functools.cache
def _block_costs(base: Base, job: Job, training: bool) -> dict[object, BlockCost]:
    """What earlier traces of this job found each kind of block to cost."""
    return {}


def count_blocks(base: Base, job: Job) -> int:
    return job.step.blocks if job.step else base.transformer["num_layers"]


def _dearest(base: Base, job: Job, step: TraceableStep, modes: Sequence[str], training: bool) -> dict[str, Any]:
    """Count each kind of step, and return the most that any takes of each thing."""
    kinds: dict[tuple[Trace, frozenset[str]], int] = {}
    for number in step.kinds or steps_to_try(step.total_steps) if training and step.total_steps else [0]:
        kinds.setdefault(_count(base, job, step, modes, training, number), int(number))
    traces, idle = zip(*kinds)
    return {
        "trace": [max(values) for values in zip(*traces)],
        "idle": sorted(frozenset.intersection(*idle)),
        "kinds": list(kinds.values()),
        "columns": sorted(step.columns),
    }


def _count(
    base: Base, job: Job, step: TraceableStep, modes: Sequence[str], training: bool, number: int
) -> tuple[Trace, frozenset[str]]:
    """Run one step on fake tensors under the memory counter. Also names the parameters that got no gradient."""
    with torch.random.fork_rng(devices=[]):
        model, batch = step.make_model(), step.make_batch(job.shape, job.batch_size).replace(step=number)
        rotary_tables(base.transformer, batch.noise.shape[1], *batch.noise.shape[3:])  # made once, in no step
        # FSDP hands the blocks all their weights in the compute type.
        dtype_of = (lambda p: job.dtype) if job.shards else partial(parameter_dtype, dtype=job.dtype)
        with faked(model, dtype_of, job.base_precision, job.blocks_to_swap, job.matmul):
            _tune(model, job, modes)
            trainable, counter, reached = named_trainable(model), MemoryCounter(faked=True), set[str]()
            blocks = RepeatedBlocks(model, counter, dict(_block_costs(base, job, training)))
            with counter, torch.set_grad_enabled(training):
                if training:
                    reached = _follow_gradients(trainable, job)
                    step.loss(model, batch).backward()
                else:
                    step.denoise(model.eval(), batch)
            trace = _add_up(model, job, blocks.total())
            trace = trace._replace(buffers=trace.buffers + job.copies_ahead * _prefetch_bytes(base, model, job, modes))
            _block_costs(base, job, training).update(blocks.costs)  # only from a trace that reached its end
            idle = [name for name, p in trainable.items() if name not in reached and p not in blocks.skipped]
    return trace, frozenset(idle)


def _tune(model: Any, job: Job, modes: Sequence[str]) -> None:
    if not job.shards:
        compute_in(model, job.dtype)
    tune_blocks(model, modes, host=HOST)
    if job.context_parallel > 1:
        split_tokens(model, 0, job.context_parallel, lambda flat, receive, send: flat[:1].repeat(sum(receive)))


def _add_up(model: Any, job: Job, whole_step: TraceSegment) -> Trace:
    """Add what stays between steps (weights, optimizer state, the EMA) to what the traced step allocates."""
    shards = job.shards or 1
    trainable = [p for p in model.parameters() if p.requires_grad]
    whole = unsharded_parameters(model) if job.shards else set()
    frozen = [p for p in model.parameters() if not p.requires_grad and p not in whole]
    packed = [t for module in model.modules() for t in getattr(module, "packed", ())]
    count = sum(p.numel() for p in trainable) // shards
    weights = 4 * count + _size(frozen) // shards + _size(t for t in packed if t.device.type != HOST)
    optimizer, ema = int(count * _state_bytes(job.optimizer)), 4 * count if job.ema else 0
    slabs = PinnedSlabs()
    for tensor in packed:
        if tensor.device.type == HOST:
            slabs.reserve(tensor.nbytes)
    activations, host = whole_step.rise[0], whole_step.rise[1] + slabs.size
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
        activations=activations,
        host=host,
        flop=whole_step.flop,
        traffic=whole_step.traffic,
    )


def _prefetch_bytes(base: Base, model: Any, job: Job, modes: Sequence[str]) -> int:
    """Count the room that prefetching takes: one more block's activations, and one more swapped layer."""
    width = base.transformer["num_attention_heads"] * base.transformer["attention_head_dim"]
    tokens = job.batch_size * count_tokens(base, job.shape) // job.context_parallel
    stash = max({"offload": 1, "selective_offload": 2}.get(mode, 0) for mode in modes) * tokens * width
    swapped = [_size(layer.packed) for layer in model.modules() if getattr(layer, "is_swapped", False)]
    return stash * job.dtype.itemsize + max(swapped, default=0)


def _follow_gradients(trainable: Mapping[str, nn.Parameter], job: Job) -> set[str]:
    """Allocate gradients as a real step does: from the start if they accumulate, and as fp32 shards under FSDP.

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
    """Estimate FSDP's buffers: the gathered root, a gathered block, the next with its copy, and a block's gradients."""
    block = list(model.transformer_blocks[0].parameters())
    in_blocks = sum(_size(one.parameters()) for one in all_blocks(model))
    root = _size(model.parameters()) - in_blocks - _size(unsharded_parameters(model))
    most_trained = max(sum(p.numel() for p in one.parameters() if p.requires_grad) for one in all_blocks(model))
    return root + 3 * _size(block) + most_trained * (job.dtype.itemsize + 4)


def _state_bytes(optimizer: str) -> float:
    """Return an optimizer's bytes of state per parameter. Unknown classes are taken to be like Adam."""
    low_bit = {"8bit": 2 + 8 / 256, "4bit": 1 + 8 / 128}  # two codes, and two scales a block
    return low_bit.get(optimizer[-4:], {"prodigy": 16, "came": 4, "none": 0}.get(optimizer, 8))


def _size(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def trace_vae(
    base: Base, shape: Shape, dtype: torch.dtype, tile: tuple[int, int] | None, decode: bool, cache: Path | None = None
) -> int:
    """Count the VAE's peak bytes, weights included.

    It works by tiles and 8 frames at a time, so 17 frames show the peak.
    """
    return remember_count(
        cache, [base.vae, shape, dtype, tile, decode], lambda: _count_vae(base, shape, dtype, tile, decode)
    )


def _count_vae(base: Base, shape: Shape, dtype: torch.dtype, tile: tuple[int, int] | None, decode: bool) -> int:
    vae = _empty_vae(base, dtype)
    frames, height, width = part = Shape(min(shape.frames, 17), *map(min, shape[1:], tile or shape[1:]))
    with faked(vae, lambda p: dtype), torch.no_grad(), MemoryCounter() as counter:
        if decode:
            size = (1, base.vae["latent_channels"], part.latent_frames, height // 8, width // 8)
            vae.decode(torch.empty(size, dtype=dtype))
        else:
            vae.encode(torch.empty(1, 3, frames, height, width, dtype=dtype))
    clip = 3 * shape.frames * shape.height * shape.width * dtype.itemsize
    return vae_size(base, dtype) + counter.peak["device"] + clip * (4 if decode else 1)  # tiles, rows, the whole


def vae_size(base: Base, dtype: torch.dtype) -> int:
    return _size(_empty_vae(base, dtype).parameters())


def _empty_vae(base: Base, dtype: torch.dtype) -> Any:
    from diffusers import AutoencoderKLCogVideoX

    with torch.device("meta"):
        return nn.Module.to(AutoencoderKLCogVideoX(**base.vae), dtype)


def _plain_step(base: Base, job: Job) -> TraceableStep:
    return TraceableStep(
        blocks=base.transformer["num_layers"],
        make_model=lambda: plain_model(base, job.rank, job.targets),
        make_batch=lambda shape, size: random_batch(base, shape, size),
        loss=lambda model, batch: plain_loss(base, model, batch, _CPU, job.dtype),
        denoise=lambda model, batch: model(**make_inputs(base, batch, _CPU, job.dtype)[0]),
        key="plain",
    )


def plain_model(base: Base, rank: int | None, targets: Sequence[str]) -> Any:
    """A shared stock model without weights. All of it trains if `rank` is None, and none of it if that is 0."""
    return _plain_model(base, rank, tuple(targets))


@functools.lru_cache(maxsize=1)
def _plain_model(base: Base, rank: int | None, targets: tuple[str, ...]) -> Any:
    model = load_transformer(replace(base, weightless=True)).train().requires_grad_(rank is None)
    if rank:
        add_lora(model, rank, rank, targets)
    replace_parameters(model, lambda p: torch.empty_like(p, device="meta"))
    return model


def plain_loss(
    base: Base, model: Any, batch: Batch, device: torch.device, dtype: torch.dtype, image_scale: float | None = None
) -> Tensor:
    """Compute the stock loss, for a plan that has no script."""
    inputs, target = make_inputs(base, batch, device, dtype, image_scale)
    return F.mse_loss(model(**inputs).sample.float(), target)


def remember_count(cache: Path | None, key: object, count: Callable[[], Any]) -> Any:
    """Return `count()`, or its earlier JSON result for this key while no code that took part has changed."""
    return remember(cache, __file__, (key, _code_stamp()), count) if cache else count()


def our_files() -> list[Path]:
    """The source files of `common/` and `trainer/`."""
    root = Path(__file__).parents[2]
    return [path for folder in ("common", "trainer") for path in (root / folder).rglob("*.py")]


@functools.cache
def _code_stamp() -> str:
    """Hash the libraries' versions, our own source, and whatever the script has imported from beside it."""
    modules = [vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)]
    own = {
        Path(file) for file in modules if isinstance(file, str) and not file.startswith((sys.prefix, sys.base_prefix))
    }
    files = sorted(path for path in own | set(our_files()) if path.suffix == ".py")
    contents = [zlib.crc32(path.read_bytes()) for path in files if path.is_file()]
    return make_key([version(name) for name in _LIBRARIES], contents)
