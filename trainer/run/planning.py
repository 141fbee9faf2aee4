"""Plan the memory of a run from its flags and its script's model, and print that for --dry_run."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..console import say, warn
from ..distributed import rank
from ..files.run_files import PLAN
from ..model.cogvideox import Base, Shape, count_tokens, sample_shape
from ..model.lora import adapter_names
from ..plan.advice import check_plan
from ..plan.arithmetic import Job
from ..plan.search import Budget, Plan, describe_modes, find_budget, latent_size, plan_samples, plan_step
from ..plan.sizes import size_of
from ..settings.asked import flags_with, was_given
from ..settings.derived import frame_stages, main_shape, rank_count, training_shapes, with_fewer_frames
from ..toolbox import checkpointing, devices
from .script import Script, Setup, script_model
from .whole_job import job_flop, mean_step_flop


def make_job(setup: Setup, script: Script, shape: Shape, matmul: str) -> Job:
    """Describe the run for the plan. The script's `make_model` is called once, on dummy weights."""
    args, ranks = setup.args, rank_count(setup.args)
    model = script_model(
        script.make_model, replace(setup, base=replace(setup.base, weightless=True), device=torch.device("cpu"))
    )
    if not adapter_names(model) and (
        flags := [f"--{name}" for name in flags_with(args, "for_adapter") if args.rank and was_given(args, name)]
    ):
        warn(f"the script's model has no adapter, so it does not use {', '.join(flags)}")
    return Job(
        size_of(model),
        count_tokens(setup.base, shape),
        setup.dtype,
        batch_size=args.train_batch_size,
        passes=script.passes,
        optimizer=args.optimizer,
        ema=args.use_ema,
        accumulation=args.gradient_accumulation_steps,
        base_precision=args.base_precision,
        blocks_to_swap=args.blocks_to_swap,
        optimizer_on_host=args.use_cpu_offload_optimizer,
        ddp=not args.sharded and ranks > 1,
        shards=ranks // args.dp_replicate if args.sharded else None,
        shards_on_host=args.cpu_offload,
        context_parallel=args.context_parallel,
        matmul=matmul,
    )


def plan_run(
    setup: Setup, script: Script, shapes: Collection[Shape], sample: Shape | None, budget: Budget, matmul: str
) -> Plan:
    """Plan for the largest of `shapes`, with less recomputation for the others, and for a `sample` of that shape."""
    args, base = setup.args, setup.base
    job, asked = make_job(setup, script, largest_shape(base, shapes), matmul), args.recompute
    if args.offload_activations:
        asked = "selective_offload" if asked == "selective" else "offload"
    sizes = {latent_size(base, shape): count_tokens(base, shape) for shape in with_fewer_frames(args, base, shapes)}
    plan = plan_step(job, budget, None if asked == "auto" else asked, sizes)
    if not sample:
        return plan
    return replace(
        plan, sampling=plan_samples(base, plan.job, sample, budget, args.guidance_scale > 1, args.enable_tiling)
    )


def largest_shape(base: Base, shapes: Collection[Shape]) -> Shape:
    return max(sorted(shapes), key=partial(count_tokens, base))


def dry_run(setup: Setup, script: Script) -> None:
    """Print the plan for a CUDA GPU, and write plan.json."""
    args, base, shapes = setup.args, setup.base, training_shapes(setup.args)
    budget = find_budget(setup.device, args.memory_budget, args.host_memory_budget, is_dry_run=True)
    sample = sample_shape(base, main_shape(shapes)) if args.validation_prompt else None
    plan, shape = plan_run(setup, script, shapes, sample, budget, args.matmul_precision), largest_shape(base, shapes)

    sizes = {name: size for name, size in plan.cost._asdict().items() if name != "flop"}
    sizes |= {"sampling": plan.sampling.peak if plan.sampling else 0, "peak": plan.peak}
    figures = {f"{name}_gib": size / devices.GIB for name, size in sizes.items()} | {"budget_gib": budget.gib}
    if math.isfinite(budget.host_gib):
        figures["host_budget_gib"] = budget.host_gib
    figures["tflop_per_step"] = plan.cost.flop * plan.job.accumulation / 1e12
    if frame_stages(args):
        figures["mean_tflop_per_step"] = mean_step_flop(args, base, plan, shape) / 1e12
    smaller = [own for own in with_fewer_frames(args, base, shapes) if latent_size(base, own) in plan.by_size]
    parts = job_flop(args, base, plan, shape, encodes=not script.dataset)
    choices = {
        "job_tflop": {name: flop / 1e12 for name, flop in parts.items()},
        "fits": plan.fits,
        "model": base.kind,
        "shape": str(shape),
        "tokens": plan.job.tokens,
        "ranks": rank_count(args),
        **{name: getattr(args, name) for name in ("mixed_precision", "base_precision", "blocks_to_swap")},
        "offload_activations": any("offload" in mode for mode in plan.modes),
        "copies_ahead": plan.job.copies_ahead,
        "recompute": plan.modes,
        "recompute_by_shape": {str(own): plan.by_size[latent_size(base, own)] for own in sorted(smaller)},
    }
    if rank() == 0:
        with checkpointing.atomic_file(Path(args.output_dir) / PLAN) as path:
            path.write_text(json.dumps(figures | choices, indent=1))

    say(f"{base.kind} at {shape}, {setup.dtype}, on {rank_count(args)} x CUDA. Estimated, per rank:")
    for name, value in figures.items():
        if value:
            say(f"  {name:22}{value:10,.2f}")
    say(f"  blocks: {describe_modes(plan)}")
    if "steps" in parts:
        lacking = "" if "encoding" in parts or script.dataset else ", but for encoding, as no clips are here to count"
        say(f"The whole job in TFLOP{lacking}:")
        for name, flop in parts.items():
            say(f"  {name:22}{flop / 1e12:10,.0f}{flop / sum(parts.values()):6.0%}")
    else:
        say("For the work of the whole job, give --max_train_steps, or a folder of clips")
    check_plan(plan, is_dry_run=True)
