"""Choose the least work that fits the memory budget."""

import math
import sys
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..device import GIB, best_device
from ..engine.memory_trace import Job, Step, Trace, count_blocks, trace_step
from ..model.cogvideox import Base, Shape, count_tokens, latent_shape
from ..system.console import warn
from ..system.errors import UserError
from .budget import fits, host_memory_budget, spare_host_room, usable, vae_tile
from .derived import compute_dtype, rank_count, sample_shape
from .ladder import modes_within
from .sample_plan import choose_guidance, choose_tile


@dataclass(frozen=True)
class Plan:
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
        """0 when the step could not be counted."""
        return max(self.trace.peak, self.sample_peak, *(trace.peak for _, trace in self.smaller.values()))

    def holds(self, peak: int, host: int) -> bool:
        """Whether so many bytes on the device and on the host are within the budgets."""
        return fits(peak, self.budget, self.on_cuda) and host <= self.host_budget * GIB


def choose_modes(base: Base, job: Job, budget: float, on_cuda: bool = False) -> tuple[list[str], Trace]:
    """The least work that fits a budget in GiB, less its margin."""
    return modes_within(base, job, usable(budget, on_cuda))


def make_plan(
    args: Namespace, base: Base, shapes: Collection[Shape], budget: float, count_samples: bool, step: Step | None = None
) -> Plan:
    """The plan for the largest of `shapes`, and leaner modes for the others. It may not fit: see `check_plan`."""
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
        matmul=getattr(args, "_matmul", args.matmul_precision),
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
    blank = replace(blank, host_room=spare_host_room(args, blank.host_budget, blank.on_cuda))
    try:
        return plan_within(args, base, blank, getattr(args, "_peak_limit", math.inf), count_samples)
    except UserError:
        raise
    except Exception as error:  # a loss that needs real values, or a new torch; a real mistake shows again in step 1
        message = f"the step cannot be counted: it has a mistake, or needs its tensors' values ({_cause(error)})"
        if args.dry_run:
            raise UserError(message) from error
    warn(f"{message}. Memory is not planned, and every block takes the recompute mode {blank.modes[0]}")
    return blank


def plan_within(args: Namespace, base: Base, plan: Plan, limit: float, count_samples: bool) -> Plan:
    """The plan for the same job and budgets, with a peak of at most `limit` bytes if that can be had."""
    room = min(limit, usable(plan.budget, plan.on_cuda))
    for ahead in dict.fromkeys([plan.on_cuda, False]):  # copies run ahead, unless only their room is lacking
        job = replace(plan.job, copies_ahead=ahead)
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
    """A shape of nearly the size of the last one that was planned takes its modes, since planning takes seconds."""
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
    return text + (f"; needs {plan.trace.host / GIB:.3g} GiB of host memory" if plan.trace.host else "")


def _cause(error: Exception) -> str:
    """The error's first line, and the last line of the script that led to it."""
    ours = str(Path(__file__).parent.parent)
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((ours, sys.prefix, sys.base_prefix))]
    frame, first_line = (outside or frames)[-1], str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}, at {frame.filename}:{frame.lineno}"
