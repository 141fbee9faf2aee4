"""Choose the least work that fits the memory budget."""

import math
import sys
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ..device import GIB, best_device
from ..engine.memory_trace import Job, Step, Trace, count_blocks, trace_step
from ..engine.recompute import MODES
from ..model.cogvideox import Base, Shape, count_tokens
from ..system.console import warn
from ..system.errors import UserError
from .budget import fits, host_memory_budget, usable, vae_tile
from .derived import compute_dtype, rank_count, sample_shape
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

    @property
    def peak(self) -> int:
        """0 when the step could not be counted."""
        return max(self.trace.peak, self.sample_peak)

    def holds(self, peak: int, host: int) -> bool:
        """Whether so many bytes on the device and on the host are within the budgets."""
        return fits(peak, self.budget, self.on_cuda) and host <= self.host_budget * GIB


def choose_modes(base: Base, job: Job, budget: float, on_cuda: bool = False) -> tuple[list[str], Trace]:
    """The least work that fits a budget in GiB, less its margin."""
    return modes_within(base, job, usable(budget, on_cuda))


def modes_within(base: Base, job: Job, room: float) -> tuple[list[str], Trace]:
    """The first rung of the ladder that fits in `room` bytes, or else its last.

    The ladder moves one block at a time to the next mode. Selective recompute frees a dozen tensors for about the
    work that full recompute then spends on one, so every block takes a step before any takes the next.
    """
    blocks = count_blocks(base, job)
    span = max(blocks - 1, 1)  # the last block's activations are needed at once, so recomputing it saves nothing

    def rung(index: int) -> list[str]:
        level, moved = divmod(index, span)
        return [MODES[level + (i < moved)] if i < span else "none" for i in range(blocks)]

    def excess(index: int) -> float:
        return trace_step(base, job, rung(index)).peak - room

    low, high = next(
        ((low, high) for low, high in pairwise([-1, *range(0, 4 * span, span)]) if excess(high) <= 0),
        (3 * span - 1, 3 * span),
    )
    while high - low > 1:  # the peak is nearly linear between corners, so interpolation needs few traces
        guess = low + int((high - low) * excess(low) / (excess(low) - excess(high)))
        guess = min(max(guess, low + 1), high - 1)
        low, high = (low, guess) if excess(guess) <= 0 else (guess, high)
    return rung(high), trace_step(base, job, rung(high))


def make_plan(
    args: Namespace, base: Base, shapes: Collection[Shape], budget: float, count_samples: bool, step: Step | None = None
) -> Plan:
    """The plan for the largest of `shapes`. It may not fit: see `check_plan`."""
    ranks = rank_count(args)
    job = Job(
        max(sorted(shapes), key=lambda shape: count_tokens(base, shape)),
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
    )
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
    job, room = plan.job, min(limit, usable(plan.budget, plan.on_cuda))
    if _asked_mode(args):
        plan = replace(plan, trace=trace_step(base, job, plan.modes))
    else:
        modes, trace = modes_within(base, job, room)
        plan = replace(plan, modes=modes, trace=trace)
    if not (args.validation_prompt and count_samples):
        return plan
    sample = replace(job, shape=sample_shape(args))
    tile, decoding = choose_tile(base, sample, args.enable_tiling, room - plan.trace.resident)
    split, _, denoising = choose_guidance(base, sample, args.guidance_scale > 1, room)
    peak = max(plan.trace.resident + decoding, denoising)
    return replace(plan, decode_tile=tile, split_guidance=split, sample_peak=peak)


def _asked_mode(args: Namespace) -> str | None:
    if args.offload_activations:
        return "offload"
    return None if args.recompute == "auto" else args.recompute


def describe_modes(plan: Plan) -> str:
    text = ", ".join(f"{count} {mode}" for mode, count in Counter(plan.modes).items())
    return text + (f"; needs {plan.trace.host / GIB:.3g} GiB of host memory" if plan.trace.host else "")


def _cause(error: Exception) -> str:
    """The error's first line, and the last line of the script that led to it."""
    ours = str(Path(__file__).parent.parent)
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((ours, sys.prefix, sys.base_prefix))]
    frame, first_line = (outside or frames)[-1], str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}, at {frame.filename}:{frame.lineno}"
