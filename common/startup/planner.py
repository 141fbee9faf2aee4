"""Choose the least work that fits the memory budget."""

import sys
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ..device import GIB
from ..engine.memory_trace import Job, Step, Trace, count_blocks, trace_step, trace_vae, vae_size
from ..engine.recompute import MODES
from ..model.cogvideox import Base, Shape, count_tokens
from ..system.console import warn
from ..system.errors import UserError
from .budget import USABLE, fits, vae_tile
from .derived import compute_dtype, rank_count, sample_shape

_SMALLER_TILES = ((144, 200), (96, 120))  # their overlaps are whole latents, as the VAE's blending needs


@dataclass(frozen=True)
class Plan:
    job: Job
    modes: list[str]  # one per block
    trace: Trace
    budget: float  # GiB
    decode_tile: tuple[int, int] | None  # for samples; None decodes whole frames
    sample_peak: int  # bytes; 0 when it was not counted

    @property
    def peak(self) -> int:
        """0 when the step could not be counted."""
        return max(self.trace.peak, self.sample_peak)


def choose_modes(base: Base, job: Job, budget: float) -> tuple[list[str], Trace]:
    """The first rung of the ladder that fits, or else its last.

    The ladder moves one block at a time to the next mode. Selective recompute frees a dozen tensors for about the
    work that full recompute then spends on one, so every block takes a step before any takes the next.
    """
    blocks = count_blocks(base, job)
    span = max(blocks - 1, 1)  # the last block's activations are needed at once, so recomputing it saves nothing

    def rung(index: int) -> list[str]:
        level, moved = divmod(index, span)
        return [MODES[level + (i < moved)] if i < span else "none" for i in range(blocks)]

    def excess(index: int) -> float:
        return trace_step(base, job, rung(index)).peak - USABLE * budget * GIB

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
    )
    try:
        return _traced_plan(args, base, job, budget, count_samples)
    except UserError:
        raise
    except Exception as error:  # a loss that needs real values, or a new torch; a real mistake shows again in step 1
        message = f"the step cannot be counted: it has a mistake, or needs its tensors' values ({_cause(error)})"
        if args.dry_run:
            raise UserError(message) from error
    mode = _asked_mode(args) or "full"
    warn(f"{message}. Memory is not planned, and every block takes the recompute mode {mode}")
    nothing = Trace._make([0] * len(Trace._fields))
    return Plan(job, [mode] * count_blocks(base, job), nothing, budget, vae_tile(base, args.enable_tiling), 0)


def _asked_mode(args: Namespace) -> str | None:
    if args.offload_activations:
        return "offload"
    return None if args.recompute == "auto" else args.recompute


def _traced_plan(args: Namespace, base: Base, job: Job, budget: float, count_samples: bool) -> Plan:
    if mode := _asked_mode(args):
        modes = [mode] * count_blocks(base, job)
        trace = trace_step(base, job, modes)
    else:
        modes, trace = choose_modes(base, job, budget)

    tile, sample_peak = vae_tile(base, args.enable_tiling), 0
    if args.validation_prompt and count_samples:
        sample = replace(job, shape=sample_shape(args), batch_size=2 if args.guidance_scale > 1 else 1)
        for tile in (vae_tile(base, args.enable_tiling), *_SMALLER_TILES):
            sample_peak = trace.resident + trace_vae(base, sample.shape, job.dtype, tile, decode=True)
            if fits(sample_peak, budget):
                break
        sample_peak = max(sample_peak, trace_step(base, sample, modes, training=False).peak + vae_size(base, job.dtype))
    return Plan(job, modes, trace, budget, tile, sample_peak)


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
