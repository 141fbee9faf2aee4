"""--dry_run: the plan for a CUDA card, from the configs alone."""

import json
import math
from argparse import Namespace
from pathlib import Path

import torch

from ..checkpointing import atomic_file
from ..device import GIB, free_memory_gib
from ..engine.memory_trace import Step
from ..model.cogvideox import Base, count_tokens
from ..system.console import say
from ..system.parallel import rank
from .advice import check_plan
from .derived import rank_count, training_shapes
from .planner import describe_modes, make_plan

_DRY_RUN_BUDGET = 22.5  # a 24 GB card, when there is neither a budget nor a GPU to ask


def dry_run(args: Namespace, base: Base, step: Step | None = None) -> None:
    """Print the plan for a CUDA card, and write plan.json."""
    card = free_memory_gib(torch.device("cuda", 0)) if torch.cuda.is_available() else _DRY_RUN_BUDGET
    plan = make_plan(args, base, training_shapes(args), args.memory_budget or card, count_samples=True, step=step)
    job, trace, per_step = plan.job, plan.trace, args.gradient_accumulation_steps
    sizes = {name: getattr(trace, name) for name in ("weights", "optimizer", "ema", "buffers", "activations")}
    sizes |= {"sampling": plan.sample_peak, "peak": plan.peak, "host": trace.host}
    figures = {f"{name}_gib": size / GIB for name, size in sizes.items()}
    figures |= {"budget_gib": plan.budget, "tflop_per_step": trace.flop * per_step / 1e12}
    if math.isfinite(plan.host_budget):
        figures["host_budget_gib"] = plan.host_budget
    figures |= {"traffic_gb_per_step": trace.traffic * per_step / 1e9}
    choices = {
        "fits": plan.holds(plan.peak, trace.host),
        "model": base.kind,
        "shape": str(job.shape),
        "tokens": count_tokens(base, job.shape),
        "ranks": rank_count(args),
        "mixed_precision": args.mixed_precision,
        "base_precision": job.base_precision,
        "blocks_to_swap": job.blocks_to_swap,
        "offload_activations": "offload" in plan.modes,
        "recompute": plan.modes,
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
