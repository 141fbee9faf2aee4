"""The memory planner: choose the least recomputation and offloading that fit the GPU, for training and sampling."""

import math
import os
import platform
import sys
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import torch

from ..console import say, warn, warn_once
from ..distributed import gather, local_world_size
from ..engine.trace import Job, Trace, TraceableStep, count_blocks, our_files, trace_step, trace_vae, vae_size
from ..errors import UserError, first_line
from ..model.cogvideox import Base, Shape, count_tokens, latent_shape
from ..model.loading import empty_text_encoder, text_weight_dtype
from ..model.sampling import SMALLER_TILES
from ..settings.derived import compute_dtype, rank_count, sample_shape, settings_info
from ..toolbox import GIB, best_device, free_memory_gib

USABLE = 0.94  # of the budget; the rest is for fragmentation and the kernels' workspaces
CUDA_MARGIN = 0.8  # GiB, at least: without expandable segments, fragmentation takes about as much on any GPU
DRY_RUN_BUDGET = 22.5  # GiB: a 24 GB GPU, when there is neither a budget nor a GPU to ask
_HOST_RESERVE = 2.0  # GiB for the batches, the libraries and the rest of the system
Tile = tuple[int, int] | None


@dataclass(frozen=True)
class Plan:
    """Each block's recompute mode, and the memory that they take."""

    job: Job
    modes: list[str]  # one per block
    trace: Trace
    budget: float  # GiB
    decode_tile: tuple[int, int] | None  # for samples; None decodes whole frames
    sample_peak: int  # bytes; 0 when it was not counted
    on_cuda: bool = False  # which takes a wider margin
    host_budget: float = math.inf  # GiB
    split_guidance: bool = False  # for samples
    host_room: float = 0  # bytes of that budget that may be used just to save work
    shapes: tuple[Shape, ...] = ()  # all that the run has, largest first
    smaller: Mapping[Shape, tuple[list[str], Trace]] = field(default_factory=dict)  # the modes of those that differ
    by_size: Mapping[tuple[int, int, int], list[str]] = field(default_factory=dict)  # the same, for `tune_blocks`

    @property
    def peak(self) -> int:
        """The most bytes on the device at any time, or 0 if the step could not be counted."""
        return max(self.trace.peak, self.sample_peak, *(trace.peak for _, trace in self.smaller.values()))

    def holds(self, peak: int, host: int) -> bool:
        """Whether so many bytes on the device and in CPU RAM are within the budgets."""
        return fits(peak, self.budget, self.on_cuda) and host <= self.host_budget * GIB


def make_plan(
    args: Namespace,
    base: Base,
    shapes: Collection[Shape],
    budget: float,
    count_samples: bool,
    step: TraceableStep | None = None,
    matmul: str | None = None,
) -> Plan:
    """Plan for the largest of `shapes`, with less recomputation for smaller ones. It may not fit: see `check_plan`."""
    blank = blank_plan(args, base, shapes, budget, step, matmul)
    try:
        plan = plan_within(args, base, blank, settings_info(args).peak_limit, count_samples)
        if step and step.is_cached and not plan.holds(plan.peak, plan.trace.host):  # never refuse on an old count
            say("that is over the budget: counting again, without the cache")
            afresh = replace(blank.job, step=replace(step, key=None, kinds=[]))
            plan = plan_within(args, base, replace(blank, job=afresh), settings_info(args).peak_limit, count_samples)
        return plan
    except UserError:
        raise
    except Exception as error:  # a loss that needs real values, or a new torch; a real mistake shows again in step 1
        message = why_uncounted(error)
        if args.dry_run:
            raise UserError(message) from error
    warn(f"{message}. Memory is not planned, and every block takes the recompute mode {blank.modes[0]}")
    return blank


def blank_plan(
    args: Namespace,
    base: Base,
    shapes: Collection[Shape],
    budget: float,
    step: TraceableStep | None,
    matmul: str | None,
) -> Plan:
    """Make the plan that the flags give before anything is counted."""
    ranks, by_tokens = rank_count(args), sorted(sorted(shapes), key=lambda shape: -count_tokens(base, shape))
    job = Job(
        by_tokens[0],
        compute_dtype(args),
        batch_size=args.train_batch_size,
        rank=args.rank,
        targets=tuple(args.target_modules),
        optimizer=args.optimizer,
        ema=args.use_ema,
        accumulates=args.gradient_accumulation_steps > 1,
        base_precision=args.base_precision,
        blocks_to_swap=args.blocks_to_swap,
        optimizer_on_host=args.use_cpu_offload_optimizer,
        ddp=not args.sharded and ranks > 1,
        shards=ranks // args.dp_replicate if args.sharded else None,
        shards_on_host=args.cpu_offload,
        context_parallel=args.context_parallel,
        step=step,
        cache=Path(args.latent_cache_dir),
        matmul=matmul or args.matmul_precision,
    )
    device = best_device()
    blank = Plan(
        job=job,
        modes=[_asked_mode(args) or "full"] * count_blocks(base, job),
        trace=Trace._make([0] * len(Trace._fields)),
        budget=budget,
        decode_tile=vae_tile(base, args.enable_tiling),
        sample_peak=0,
        on_cuda=args.dry_run or device.type == "cuda",
        host_budget=host_memory_budget(args, device),
        shapes=tuple(by_tokens),
    )
    return replace(blank, host_room=spare_host_room(args, blank.host_budget, blank.on_cuda))


def plan_within(args: Namespace, base: Base, plan: Plan, limit: float, count_samples: bool) -> Plan:
    """Plan the same job for a peak of at most `limit` bytes, if that can be had."""
    room = min(limit, usable(plan.budget, plan.on_cuda))
    for prefetch in (True, False) if plan.on_cuda else (False,):  # it takes a little room of its own
        job = replace(plan.job, copies_ahead=prefetch)
        if _asked_mode(args):
            modes, trace = plan.modes, trace_step(base, job, plan.modes)
        else:
            modes, trace = modes_within(base, job, room, plan.host_room)
        if trace.peak <= room and trace.host <= plan.host_budget * GIB:
            break
    plan = replace(plan, job=job, modes=modes, trace=trace, smaller={}, by_size={})
    if not _asked_mode(args) and trace.peak <= room and set(modes) != {"none"}:
        plan = _with_smaller_shapes(base, plan, room)
    if not (args.validation_prompt and count_samples):
        return plan
    sample = replace(job, shape=sample_shape(args))
    tile, decoding = choose_tile(base, sample, args.enable_tiling, room - plan.trace.resident)
    split, _, denoising = choose_guidance(base, sample, args.guidance_scale > 1, room)
    peak = max(plan.trace.resident + decoding, denoising)
    return replace(plan, decode_tile=tile, split_guidance=split, sample_peak=peak)


def _with_smaller_shapes(base: Base, plan: Plan, room: float) -> Plan:
    """Add modes for the smaller shapes. Those of nearly one size share them, since planning takes seconds."""
    smaller, found, planned_tokens = {}, (plan.modes, plan.trace), count_tokens(base, plan.job.shape)
    for shape in plan.shapes[1:]:
        if count_tokens(base, shape) < 0.8 * planned_tokens and set(found[0]) != {"none"}:
            modes, trace = modes_within(base, replace(plan.job, shape=shape), room, plan.host_room)
            if trace.peak <= room and trace.host <= max(plan.host_room, plan.trace.host):
                found = modes, trace
            planned_tokens = count_tokens(base, shape)
        if found[0] != plan.modes:
            smaller[shape] = found
    sizes = {shape: latent_shape(base, shape) for shape in smaller}
    by_size = {(size[0], size[2], size[3]): smaller[shape][0] for shape, size in sizes.items()}
    return replace(plan, smaller=smaller, by_size=by_size)


def _asked_mode(args: Namespace) -> str | None:
    if args.offload_activations:
        return "selective_offload" if args.recompute == "selective" else "offload"
    return None if args.recompute == "auto" else args.recompute


def describe_modes(plan: Plan) -> str:
    text = ", ".join(f"{count} {mode}" for mode, count in Counter(plan.modes).items())
    if plan.smaller:
        text += f", and less for {len(plan.smaller)} smaller shapes"
    return text + (f"; needs {plan.trace.host / GIB:.3g} GiB of CPU RAM" if plan.trace.host else "")


def why_uncounted(error: Exception) -> str:
    """Describe an error in a trace by its first line, and the last line of the script that led to it."""
    ours = map(str, our_files())
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (*ours, sys.prefix, sys.base_prefix)
    outside = [frame for frame in frames if not frame.filename.startswith(libraries)]
    frame = (outside or frames)[-1]
    cause = f"{type(error).__name__}: {first_line(error)}, at {frame.filename}:{frame.lineno}"
    return f"the step cannot be counted: it has a mistake, or needs its tensors' values ({cause})"


def choose_modes(base: Base, job: Job, budget: float, on_cuda: bool = False) -> tuple[list[str], Trace]:
    """Choose the recompute modes with the least work that fit a budget in GiB, less its margin."""
    return modes_within(base, job, usable(budget, on_cuda))


def modes_within(base: Base, job: Job, room: float, host_room: float = 0) -> tuple[list[str], Trace]:
    """Choose the recompute modes with the least work that fit in `room` bytes, or else those with the least memory.

    Attention's output is offloaded for as many blocks as `host_room` bytes of CPU RAM hold, and inputs if they must be.
    """
    span = max(count_blocks(base, job) - 1, 1)  # the last block's activations are needed at once, so it keeps them

    def trace(modes: list[str]) -> Trace:
        return trace_step(base, job, [*modes, "none"][: count_blocks(base, job)])

    def least_work(on_host: int) -> list[str]:
        plans, ends = _candidate_plans(span, on_host)
        return plans[first_that_fits(lambda index: trace(plans[index]).peak, ends, room)]

    on_host = 0
    if host_room and trace(["none"] * span).peak > room and trace(["selective"] * span).peak > room:
        least, most = (trace([mode] * span).host for mode in ("selective", "selective_offload"))
        on_host = int(span * min(1, max(0, (host_room - least) / (most - least))))
    modes = least_work(on_host)
    if on_host and trace(modes).host > host_room:
        modes = least_work(0)
    return [*modes, "none"][: count_blocks(base, job)], trace(modes)


def first_that_fits(peak_of: Callable[[int], int], ends: Sequence[int], room: float) -> int:
    """Search options that take less and less memory for the first within `room` bytes, or else take the last.

    The peak is nearly linear in the option's index from one of `ends` to the next, so interpolation needs few traces.
    """
    stretches = pairwise([-1, *ends])
    low, high = next(((a, b) for a, b in stretches if peak_of(b) <= room), (ends[-1] - 1, ends[-1]))
    while high - low > 1:
        guess = low + int((high - low) * (peak_of(low) - room) / (peak_of(low) - peak_of(high)))
        guess = min(max(guess, low + 1), high - 1)
        low, high = (low, guess) if peak_of(guess) <= room else (guess, high)
    return high


def _candidate_plans(span: int, on_host: int) -> tuple[list[list[str]], list[int]]:
    """List plans that each take less GPU memory than the one before, and the indices where one kind of change ends.

    Selective recompute frees a dozen tensors for about the work that full recompute then spends on one, so every block
    takes that step first. Offloading costs no work, so it comes next.
    """
    traded = min(on_host, span - on_host)
    stages = [
        [{block: "selective"} for block in range(span)],
        [{block: "selective_offload"} for block in range(on_host)],
        [{block: "full"} for block in range(on_host, span)],
        # With CPU RAM full, one block gives up its attention's output there to make room for another's input.
        [{block: "offload", on_host + block: "offload"} for block in range(traded)],
        [{block: "offload"} for block in [*range(traded, on_host), *range(on_host + traded, span)]],
    ]
    plans, ends = [["none"] * span], [0]
    for moves in filter(None, stages):
        for move in moves:
            plans.append([move.get(block, mode) for block, mode in enumerate(plans[-1])])
        ends.append(len(plans) - 1)
    return plans, ends


def choose_tile(base: Base, job: Job, tiling: bool, room: float) -> tuple[Tile, int]:
    """Choose the largest VAE tile with which decoding fits in `room` bytes, or else the smallest.

    Also returns its peak.
    """
    for tile in (vae_tile(base, tiling), *SMALLER_TILES):
        peak = trace_vae(base, job.shape, job.dtype, tile, decode=True, cache=job.cache)
        if peak <= room:
            break
    return tile, peak


def choose_guidance(base: Base, job: Job, is_guided: bool, room: float) -> tuple[bool, Trace, int]:
    """Decide whether the two halves of guidance must run in turn to fit in `room` bytes.

    Also returns the trace and peak.
    """
    vae = vae_size(base, job.dtype) if base.takes_image else 0  # otherwise it waits in CPU RAM
    for size in (2, 1) if is_guided else (1,):
        trace = trace_step(base, replace(job, batch_size=size), ["none"] * count_blocks(base, job), training=False)
        if trace.peak + vae <= room:
            break
    return is_guided and size == 1, trace, trace.peak + vae


def memory_budget(args: Namespace, device: torch.device) -> float:
    """Return each rank's GPU memory budget in GiB. They all take the smallest, so that they make the same plan."""
    free = min(gather(free_memory_gib(device) / (local_world_size() if device.type == "cpu" else 1)))
    if args.memory_budget and device.type == "cuda" and args.memory_budget > free:
        warn_once(f"--memory_budget {args.memory_budget:g} is more than the GPU has free: planning for what it has")
        return free
    return args.memory_budget or free


def host_memory_budget(args: Namespace, device: torch.device) -> float:
    """Return the GiB of CPU RAM that each rank may offload to. On a CPU, the device's own budget covers that."""
    if args.host_memory_budget or device.type != "cuda":
        return args.host_memory_budget or math.inf
    free = free_memory_gib(torch.device("cpu")) - _HOST_RESERVE
    return max(0, min(gather(free / local_world_size())))


def spare_host_room(args: Namespace, budget: float, on_cuda: bool) -> float:
    """Return the bytes of CPU RAM that a plan may fill just to save work."""
    if args.host_memory_budget:
        return budget * GIB
    if not on_cuda:  # on a CPU, offloading would save no memory
        return 0
    # Decoding samples takes a few GiB too. Windows, also under WSL, pins only about half of its memory.
    is_windows = os.name == "nt" or "microsoft" in platform.release().lower()
    return budget * GIB * (0.45 if is_windows else 0.75)


def usable(budget: float, on_cuda: bool = False) -> float:
    """Return the bytes that a plan may take of a budget in GiB.

    A budget under 2 GiB is a test, and gets no CUDA margin.
    """
    margin = max((1 - USABLE) * budget, CUDA_MARGIN if on_cuda and budget >= 2 else 0)
    return (budget - margin) * GIB


def fits(size: int, budget: float, on_cuda: bool = False) -> bool:
    return size <= usable(budget, on_cuda)


def vae_tile(base: Base, tiling: bool) -> tuple[int, int] | None:
    return (base.vae["sample_height"] // 2, base.vae["sample_width"] // 2) if tiling else None


def text_encoder_fits(base: Base, dtype: torch.dtype, budget: float) -> bool:
    weights = empty_text_encoder(base).named_parameters()
    return fits(sum(p.numel() * text_weight_dtype(name, dtype).itemsize for name, p in weights), budget, on_cuda=True)


def check_vae_fits(base: Base, shapes: Collection[Shape], dtype: torch.dtype, tiling: bool, budget: float) -> None:
    """Raise if encoding the largest clip would exceed the budget."""
    try:
        peak = max(trace_vae(base, shape, dtype, vae_tile(base, tiling), decode=False) for shape in shapes)
    except Exception as error:  # a new torch may break the tracer, and encoding does not need it
        return warn(f"the VAE's memory cannot be counted ({type(error).__name__}), so encoding goes ahead unchecked")
    if not fits(peak, budget, on_cuda=torch.cuda.is_available()):
        advice = "run --cache_only with a larger budget" if tiling else "pass --enable_tiling"
        raise UserError(f"encoding needs {peak / GIB:.3g} GiB, which is over the budget of {budget:.3g} GiB: {advice}")
