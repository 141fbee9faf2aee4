"""--dry_run: the plan for a CUDA card, from the configs alone."""

import json
import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch

from ..checkpointing import atomic_file
from ..dataset.buckets import scaled_shape
from ..device import GIB, free_memory_gib
from ..engine.memory_trace import Step, trace_step
from ..model.cogvideox import Base, count_tokens
from ..system.console import say
from ..system.parallel import rank
from .advice import check_plan
from .derived import rank_count, size_stages, training_shapes, with_smaller_shapes
from .planner import Plan, describe_modes, make_plan

_DRY_RUN_BUDGET = 22.5  # a 24 GB card, when there is neither a budget nor a GPU to ask


def dry_run(args: Namespace, base: Base, step: Step | None = None) -> None:
    """Print the plan for a CUDA card, and write plan.json."""
    card = free_memory_gib(torch.device("cuda", 0)) if torch.cuda.is_available() else _DRY_RUN_BUDGET
    shapes = with_smaller_shapes(args, training_shapes(args))
    plan = make_plan(args, base, shapes, args.memory_budget or card, count_samples=True, step=step)
    job, trace, per_step = plan.job, plan.trace, args.gradient_accumulation_steps
    sizes = {name: getattr(trace, name) for name in ("weights", "optimizer", "ema", "buffers", "activations")}
    sizes |= {"sampling": plan.sample_peak, "peak": plan.peak, "host": trace.host}
    figures = {f"{name}_gib": size / GIB for name, size in sizes.items()}
    figures |= {"budget_gib": plan.budget, "tflop_per_step": trace.flop * per_step / 1e12}
    if math.isfinite(plan.host_budget):
        figures["host_budget_gib"] = plan.host_budget
    figures |= {"traffic_gb_per_step": trace.traffic * per_step / 1e9}
    if size_stages(args):
        figures["mean_tflop_per_step"] = _mean_flop(args, base, plan) * per_step / 1e12
    choices = {
        "fits": plan.holds(plan.peak, trace.host),
        "model": base.kind,
        "shape": str(job.shape),
        "tokens": count_tokens(base, job.shape),
        "ranks": rank_count(args),
        "mixed_precision": args.mixed_precision,
        "base_precision": job.base_precision,
        "blocks_to_swap": job.blocks_to_swap,
        "offload_activations": any("offload" in mode for mode in plan.modes),
        "copies_ahead": job.copies_ahead,
        "recompute": plan.modes,
        "recompute_by_shape": {str(shape): modes for shape, (modes, _) in plan.smaller.items()},
    }
    if rank() == 0:
        with atomic_file(Path(args.output_dir) / "plan.json") as partial:
            partial.write_text(json.dumps(figures | choices, indent=1))
    say(f"{base.kind} at {job.shape}, {job.dtype}, on {rank_count(args)} x CUDA. Counted, per rank:")
    for name, value in figures.items():
        if value:
            say(f"  {name:22}{value:10,.2f}")
    say(f"  blocks: {describe_modes(plan)}")
    check_plan(args, base, plan)


def _mean_flop(args: Namespace, base: Base, plan: Plan) -> float:
    """Of the largest shape, over a run with --size_schedule."""
    total, begin = 0.0, 0.0
    for scale, end in [*size_stages(args), (1, 1)]:
        shape = scaled_shape(plan.job.shape, scale)
        modes = plan.smaller[shape][0] if shape in plan.smaller else plan.modes
        total, begin = total + (end - begin) * trace_step(base, replace(plan.job, shape=shape), modes).flop, end
    return total
