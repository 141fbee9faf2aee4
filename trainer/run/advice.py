"""Report a memory plan for --dry_run, and say which flags would help when one does not fit."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..console import say, warn
from ..distributed import rank, world_size
from ..engine.ddp import uses_deepspeed
from ..engine.trace import Job, Trace, TraceableStep, count_blocks, trace_step
from ..errors import RunError, UserError
from ..model.cogvideox import Base, count_tokens
from ..model.subsets import subset_shape
from ..settings.derived import frame_stages, rank_count, training_shapes, with_fewer_frames
from ..toolbox import GIB, atomic_file, free_memory_gib
from .planner import DRY_RUN_BUDGET, USABLE, Plan, describe_modes, fits, make_plan, modes_within, plan_within, usable


class OutOfMemory(RunError):
    """The GPU ran out of memory.

    `peak_limit` is the peak, in bytes, of a leaner plan to retry with, if there is one.
    """

    def __init__(self, message: str, peak_limit: int | None = None) -> None:
        super().__init__(message)
        self.peak_limit = peak_limit


def dry_run(args: Namespace, base: Base, step: TraceableStep | None = None) -> None:
    """Print the plan for a CUDA GPU, and write plan.json."""
    free = free_memory_gib(torch.device("cuda", 0)) if torch.cuda.is_available() else DRY_RUN_BUDGET
    shapes = with_fewer_frames(args, base, training_shapes(args))
    plan = make_plan(args, base, shapes, args.memory_budget or free, count_samples=True, step=step)
    job, trace, per_step = plan.job, plan.trace, args.gradient_accumulation_steps
    sizes = {name: getattr(trace, name) for name in ("weights", "optimizer", "ema", "buffers", "activations")}
    sizes |= {"sampling": plan.sample_peak, "peak": plan.peak, "host": trace.host}
    figures = {f"{name}_gib": size / GIB for name, size in sizes.items()}
    figures |= {"budget_gib": plan.budget, "tflop_per_step": trace.flop * per_step / 1e12}
    if math.isfinite(plan.host_budget):
        figures["host_budget_gib"] = plan.host_budget
    figures |= {"traffic_gb_per_step": trace.traffic * per_step / 1e9}
    if frame_stages(args):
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
    """Average the largest shape's FLOPs over a run with --frame_schedule."""
    total, begin = 0.0, 0.0
    for count, end in [*frame_stages(args), (plan.job.shape.frames, 1)]:
        shape = subset_shape(base, plan.job.shape, count)
        modes = plan.smaller[shape][0] if shape in plan.smaller else plan.modes
        total, begin = total + (end - begin) * trace_step(base, replace(plan.job, shape=shape), modes).flop, end
    return total


def check_plan(args: Namespace, base: Base, plan: Plan) -> None:
    """Raise, or warn, if the plan is over a budget, and name the flags that would make it fit."""
    if plan.holds(plan.peak, plan.trace.host):
        return
    if fits(plan.peak, plan.budget, plan.on_cuda):
        need = (
            f"the plan keeps {plan.trace.host / GIB:.3g} GiB in CPU RAM, which is over the {plan.host_budget:.3g} GiB"
        )
        need += " of --host_memory_budget" if args.host_memory_budget else " that it can spare (--host_memory_budget)"
        is_our_choice = any("offload" in mode for mode in plan.modes) and not args.offload_activations
        is_binding = args.host_memory_budget or (is_our_choice and not args.dry_run)
    else:
        what = "the step" if plan.peak == plan.trace.peak else "sampling for --validation_prompt"
        need = f"{what} needs {plan.peak / GIB:.3g} GiB, and with the safety margin that is over the budget of "
        need += f"{plan.budget:.3g} GiB"
        if not (plan.on_cuda or args.memory_budget):
            need += ", which is this computer's free RAM, as no GPU is in use"
        # Not where the mode was asked for without a budget, or the GPU is only assumed.
        is_binding = args.memory_budget or (args.recompute == "auto" and not args.dry_run)
    say("that is over the budget: counting what would fit")
    message = f"{need}. {_advice(args, base, plan)}"
    if is_binding:
        raise UserError(message)
    warn(message)


@contextmanager
def advice_on_out_of_memory(args: Namespace, base: Base, plan: Plan, may_retry: bool = False) -> Iterator[None]:
    """Turn a real out-of-memory error in the block into an `OutOfMemory` that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if not plan.peak:
            raise RunError("out of memory, in a step that could not be planned: try --offload_activations") from error
        smaller = 0.9 * min(plan.budget, plan.peak / GIB / USABLE)
        raise OutOfMemory(
            f"out of memory, though {plan.peak / GIB:.3g} GiB was planned (is another program using the GPU?). "
            f"Aim for --memory_budget {smaller:.3g}. {_advice(args, base, replace(plan, budget=smaller))} "
            "Checkpoints are intact: go on with --resume_from_checkpoint latest",
            _leaner_peak(args, base, plan) if may_retry and not hasattr(error, "must_end") else None,
        ) from error


def _leaner_peak(args: Namespace, base: Base, plan: Plan) -> int | None:
    """Find the peak of a plan that takes 15% less.

    There is none if the user chose the modes, or other ranks are waiting.
    """
    if args.recompute != "auto" or args.offload_activations or world_size() > 1 or uses_deepspeed():
        return None
    leaner = plan_within(args, base, plan, 0.85 * plan.peak, count_samples=bool(plan.sample_peak))
    return leaner.peak if leaner.peak < plan.peak and plan.holds(leaner.peak, leaner.trace.host) else None


def _advice(args: Namespace, base: Base, plan: Plan) -> str:
    """Trace each remedy, and name those that fit."""
    job, room = plan.job, usable(plan.budget, plan.on_cuda)

    def least(changes: Mapping[str, Any]) -> Trace:
        return trace_step(base, replace(job, **changes), ["offload"] * (count_blocks(base, job) - 1) + ["none"])

    def would_fit(changes: Mapping[str, Any]) -> bool:
        trace = least(changes)
        if trace.peak <= room and not plan.holds(trace.peak, trace.host):  # it may fit with less offloading
            trace = modes_within(base, replace(job, **changes), room)[1]
        return plan.holds(trace.peak, trace.host)

    if would_fit({}):
        if args.recompute != "auto" or args.offload_activations:
            return "The step fits with --recompute auto."
        if args.validation_prompt:
            return "The step itself fits: drop --validation_prompt, or make the first shape smaller."
        return "The step itself fits."
    remedies = _remedies(args, job)
    if not job.shards and least({}).peak > room:
        blocks = count_blocks(base, job)
        per_block = (least({}).peak - least({"blocks_to_swap": blocks}).peak) / max(blocks - job.blocks_to_swap, 1)
        swaps = min(blocks, job.blocks_to_swap + 1 + int((least({}).peak - room) / max(per_block, 1)))
        remedies[f"--blocks_to_swap {swaps}"] = {"blocks_to_swap": swaps}
    auto = "" if args.recompute == "auto" else " (with --recompute auto)"
    if fitting := [flags for flags, changes in remedies.items() if would_fit(changes)]:
        return f"Each of these would fit{auto}: {'; '.join(fitting)}."
    remedies.pop("--base_precision fp8", None)
    together = {key: value for changes in remedies.values() for key, value in changes.items()}
    if would_fit(together):
        return f"These together would fit{auto}: {' '.join(remedies)}."
    trace = least(together)
    needs = f"{trace.peak / GIB:.3g} GiB, and {trace.host / GIB:.3g} in CPU RAM"
    return f"Even {' '.join(remedies)} needs {needs}: lower --height, --width or --max_num_frames."


def _remedies(args: Namespace, job: Job) -> dict[str, dict[str, Any]]:
    """Flags that save memory, each with what it changes in the job."""
    remedies: dict[str, dict[str, Any]] = {}
    if job.batch_size > 1:
        flags = (
            f"--train_batch_size 1 --gradient_accumulation_steps {job.batch_size * args.gradient_accumulation_steps}"
        )
        remedies[flags] = {"batch_size": 1, "accumulates": True}
    if job.shards:
        remedies["--cpu_offload"] = {"shards_on_host": True}
        remedies["--optimizer adamw-ao-8bit"] = {"optimizer": "adamw-ao-8bit"}
        if rank_count(args) % (wider := 2 * job.context_parallel) == 0:
            remedies[f"--context_parallel {wider}"] = {"context_parallel": wider}
    else:
        remedies |= {f"--base_precision {name}": {"base_precision": name} for name in ("fp8", "nf4")}
        remedies["--use_8bit_adam"] = {"optimizer": "adamw-bnb-8bit"}
    return remedies
