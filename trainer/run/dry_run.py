"""Answer what a person who rents a GPU asks: whether the job fits, how long it takes, and how much disk it needs."""

import json
import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ..console import say
from ..distributed import rank
from ..errors import format_gib, plural
from ..files.run_files import PLAN
from ..model.cogvideox import Base, Shape, sample_shape
from ..plan.advice import check_plan
from ..plan.arithmetic import Job
from ..plan.search import Budget, Plan, describe_modes, find_budget, latent_size
from ..settings.derived import frame_stages, main_shape, rank_count, training_shapes, with_fewer_frames
from ..toolbox import checkpointing, devices
from .disk import disk_bytes
from .planning import largest_shape, plan_run
from .script import Script, Setup
from .whole_job import job_flop, job_size, mean_step_flop, uncounted_work

# A step's counted work over its timed seconds, for 5b in bf16 and at the slowest of the recompute modes.
# docs/measurements.md has the seconds.
H100_FLOP_PER_SECOND = 400e12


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
    size = job_size(args, encodes=not script.dataset)
    flop_by_part = job_flop(args, base, plan, shape, size)
    hours = _h100_hours(plan.job, flop_by_part, rank_count(args))
    uncounted = uncounted_work(script)
    disk_by_part = disk_bytes(args, base, plan.job, shape, size)
    contents = {
        **figures,
        "job_tflop": {part: flop / 1e12 for part, flop in flop_by_part.items()},
        "h100_hours": hours,
        "uncounted": uncounted,
        "disk_gib": {part: count / devices.GIB for part, count in disk_by_part.items()},
        **_choices(args, base, plan, shape),
    }
    if rank() == 0:
        with checkpointing.atomic_file(Path(args.output_dir) / PLAN) as unfinished:
            unfinished.write_text(json.dumps(contents, indent=1))

    say(_about_memory(plan))
    if size.steps:
        say(_about_time(hours, rank_count(args), uncounted))
    say(_about_disk(disk_by_part))
    say(
        f"\nThe details, for each GPU: {base.kind} at {shape}, {setup.dtype}, on {plural(rank_count(args), 'CUDA GPU')}"
    )
    for name, value in figures.items():
        if value:
            say(f"  {name:22}{value:10,.2f}")
    say(f"  blocks by mode: {describe_modes(plan)}")
    _print_whole_job(flop_by_part, encodes=not script.dataset)
    check_plan(plan, is_dry_run=True)


def _h100_hours(job: Job, flop_by_part: Mapping[str, float], gpus: int) -> float | None:
    """Estimate the hours that the job takes. Return None if its length is not known, or if our pace is not for it."""
    if "steps" not in flop_by_part or job.dtype == torch.float32:
        return None
    seconds = sum(flop_by_part.values()) / (gpus * H100_FLOP_PER_SECOND)
    return seconds / 3600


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


# ---- What is printed ----


def _print_whole_job(flop_by_part: Mapping[str, float], encodes: bool) -> None:
    if "steps" not in flop_by_part:
        say("For the work and the hours of the whole job, give --max_train_steps, or a folder of clips")
        return
    if encodes and "encoding" not in flop_by_part:
        say("The whole job in TFLOP, but for encoding, as no clips are here to count:")
    else:
        say("The whole job in TFLOP:")
    total = sum(flop_by_part.values())
    for part, flop in flop_by_part.items():
        say(f"  {part:22}{flop / 1e12:10,.0f}{flop / total:6.0%}")


def _about_memory(plan: Plan) -> str:
    verdict = "It fits" if plan.fits else "It does not fit"
    text = f"{verdict}: it needs {format_gib(plan.peak)} of the GPU's {plan.budget.gib:.3g}, plus a safety margin"
    if plan.cost.host:
        text += f", and {format_gib(plan.cost.host)} of CPU RAM"
    return f"{text}."


def _about_time(hours: float | None, gpus: int, uncounted: Sequence[str]) -> str:
    if hours is None:
        text = "There is no estimate of the hours, since our pace was timed in bf16, and fp32 is far slower."
    else:
        hardware = "an H100" if gpus == 1 else f"{gpus} H100s that never wait for each other"
        length = f"about {hours:,.1f} hours" if hours >= 0.1 else "under 0.1 hours"
        text = f"It takes {length} on {hardware}. That is an estimate, and leaves out the download."
    if uncounted:
        text += f"\nThis script does more than the count can know: {' and '.join(uncounted)}. So it takes longer."
    return text


def _about_disk(disk_by_part: Mapping[str, int]) -> str:
    parts = ", ".join(f"{part} {size / devices.GIB:,.1f}" for part, size in disk_by_part.items())
    text = f"It needs {sum(disk_by_part.values()) / devices.GIB:,.1f} GiB of disk, with the download: {parts}"
    if missing := [part for part in ("cache", "checkpoints") if part not in disk_by_part]:
        text += f". That is without the {' and the '.join(missing)}"
    return f"{text}."
