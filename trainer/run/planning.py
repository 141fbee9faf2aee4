"""Plan the memory of a run from its flags and its script's model, and print that for --dry_run."""

import json
import math
from argparse import Namespace
from collections.abc import Collection, Mapping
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
from ..plan.arithmetic import Job, count_decoder_backward, count_vae, vae_parameters
from ..plan.search import Budget, Plan, default_tile, describe_modes, find_budget, latent_size, plan_samples, plan_step
from ..plan.sizes import size_of
from ..settings.asked import flags_with, was_given
from ..settings.derived import frame_stages, main_shape, rank_count, training_shapes, with_fewer_frames
from ..toolbox import checkpointing, devices
from .kept import Kept
from .script import Script, Setup, script_model
from .whole_job import job_flop, mean_step_flop


def make_job(setup: Setup, script: Script, shape: Shape, matmul: str) -> Job:
    """Describe the run for the plan. The script's `make_model` is called once, on dummy weights."""
    args = setup.args
    ranks = rank_count(args)
    weightless_base = replace(setup.base, weightless=True)
    weightless_setup = replace(setup, base=weightless_base, device=torch.device("cpu"), kept=Kept())
    extra_gib = script.extra_gib(setup) if callable(script.extra_gib) else script.extra_gib
    model = script_model(script.make_model, weightless_setup)
    if args.rank and not adapter_names(model):
        unused_flags = [f"--{name}" for name in flags_with(args, "for_adapter") if was_given(args, name)]
        if unused_flags:
            warn(f"the script's model has no adapter, so it does not use {', '.join(unused_flags)}")
    return Job(
        size_of(model),
        count_tokens(setup.base, shape),
        setup.dtype,
        batch_size=args.train_batch_size,
        passes=script.passes,
        runs_again=script.runs_again,
        extra_bytes=int(extra_gib * devices.GIB),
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


def vae_gib(setup: Setup, decodes: bool = False) -> float:
    """Count the GiB that `encode_pixels` takes for a micro-batch of the run's largest clips, without gradients.

    With `decodes`, count `decode_pixels` with its gradient. The VAE's weights are left out, since the plan counts
    whatever is set on the model.
    """
    args = setup.args
    base = setup.base
    shape = largest_shape(base, training_shapes(args))
    tile = default_tile(base, args.enable_tiling)
    size = count_vae(base, shape, setup.dtype, tile, decodes) - vae_parameters(base) * setup.dtype.itemsize
    if decodes:
        size += count_decoder_backward(base, shape, setup.dtype, tile)
    # The VAE takes one clip at a time. All the clips' pixels are held in fp32, with some copies and their gradients.
    size += 6 * args.train_batch_size * 3 * math.prod(shape) * torch.float32.itemsize
    return size / devices.GIB


def plan_run(
    setup: Setup, script: Script, shapes: Collection[Shape], sample: Shape | None, budget: Budget, matmul: str
) -> Plan:
    """Plan for the largest of `shapes`, with less recomputation for the others, and for a `sample` of that shape."""
    args = setup.args
    base = setup.base
    job = make_job(setup, script, largest_shape(base, shapes), matmul)
    all_shapes = with_fewer_frames(args, base, shapes)
    tokens_by_size = {latent_size(base, shape): count_tokens(base, shape) for shape in all_shapes}
    plan = plan_step(job, budget, _forced_mode(args), tokens_by_size)
    if not sample:
        return plan
    is_guided = args.guidance_scale > 1
    sampling = plan_samples(base, plan.job, sample, budget, is_guided=is_guided, tiling=args.enable_tiling)
    return replace(plan, sampling=sampling)


def _forced_mode(args: Namespace) -> str | None:
    """Return the recompute mode that the flags give every block, or None if the plan may choose."""
    if args.offload_activations:
        return "selective_offload" if args.recompute == "selective" else "offload"
    return None if args.recompute == "auto" else args.recompute


def largest_shape(base: Base, shapes: Collection[Shape]) -> Shape:
    """Return the shape with the most tokens. The shapes are sorted first, so a tie always ends the same way."""
    return max(sorted(shapes), key=partial(count_tokens, base))


# ---- --dry_run ----


def dry_run(setup: Setup, script: Script) -> None:
    """Print the plan for a CUDA GPU, and write plan.json."""
    args = setup.args
    base = setup.base
    shapes = training_shapes(args)
    budget = find_budget(setup.device, args.memory_budget, args.host_memory_budget, is_dry_run=True)
    sample = sample_shape(base, main_shape(shapes)) if args.validation_prompt else None
    plan = plan_run(setup, script, shapes, sample, budget, args.matmul_precision)

    shape = largest_shape(base, shapes)
    figures = _figures(args, base, plan, shape, budget)
    encodes = not script.dataset
    flop_by_part = job_flop(args, base, plan, shape, encodes=encodes)
    job_tflop = {part: flop / 1e12 for part, flop in flop_by_part.items()}
    contents = {**figures, "job_tflop": job_tflop, **_choices(args, base, plan, shape)}
    if rank() == 0:
        with checkpointing.atomic_file(Path(args.output_dir) / PLAN) as unfinished:
            unfinished.write_text(json.dumps(contents, indent=1))

    say(f"{base.kind} at {shape}, {setup.dtype}, on {rank_count(args)} x CUDA. Estimated, per rank:")
    for name, value in figures.items():
        if value:
            say(f"  {name:22}{value:10,.2f}")
    say(f"  blocks: {describe_modes(plan)}")
    _print_whole_job(flop_by_part, encodes)
    check_plan(plan, is_dry_run=True)


def _figures(args: Namespace, base: Base, plan: Plan, shape: Shape, budget: Budget) -> dict[str, float]:
    """Return one rank's memory in GiB and its work in TFLOP, by their names in plan.json."""
    sizes = {name: size for name, size in plan.cost._asdict().items() if name != "flop"}
    sizes["sampling"] = plan.sampling.peak if plan.sampling else 0
    sizes["peak"] = plan.peak
    figures = {f"{name}_gib": size / devices.GIB for name, size in sizes.items()}
    figures["budget_gib"] = budget.gib
    if math.isfinite(budget.host_gib):
        figures["host_budget_gib"] = budget.host_gib
    figures["tflop_per_step"] = plan.cost.flop * plan.job.accumulation / 1e12
    if frame_stages(args):
        figures["mean_tflop_per_step"] = mean_step_flop(args, base, plan, shape) / 1e12
    return figures


def _choices(args: Namespace, base: Base, plan: Plan, shape: Shape) -> dict[str, object]:
    """Return what was planned for and what the plan chose, by their names in plan.json."""
    recompute_by_shape = {}
    for smaller in sorted(with_fewer_frames(args, base, training_shapes(args))):
        size = latent_size(base, smaller)
        if size in plan.by_size:
            recompute_by_shape[str(smaller)] = plan.by_size[size]
    return {
        "fits": plan.fits,
        "model": base.kind,
        "shape": str(shape),
        "tokens": plan.job.tokens,
        "ranks": rank_count(args),
        "mixed_precision": args.mixed_precision,
        "base_precision": args.base_precision,
        "blocks_to_swap": args.blocks_to_swap,
        "offload_activations": any("offload" in mode for mode in plan.modes),
        "copies_ahead": plan.job.copies_ahead,
        "recompute": plan.modes,
        "recompute_by_shape": recompute_by_shape,
    }


def _print_whole_job(flop_by_part: Mapping[str, float], encodes: bool) -> None:
    if "steps" not in flop_by_part:
        say("For the work of the whole job, give --max_train_steps, or a folder of clips")
        return
    if encodes and "encoding" not in flop_by_part:
        say("The whole job in TFLOP, but for encoding, as no clips are here to count:")
    else:
        say("The whole job in TFLOP:")
    total = sum(flop_by_part.values())
    for part, flop in flop_by_part.items():
        say(f"  {part:22}{flop / 1e12:10,.0f}{flop / total:6.0%}")
