"""When a plan does not fit, say which flags would."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..device import GIB
from ..engine.memory_trace import Job, count_blocks, trace_step
from ..model.cogvideox import Base
from ..system.console import warn
from ..system.errors import RunError, UserError
from .budget import USABLE, fits
from .derived import rank_count
from .planner import Plan


def check_plan(args: Namespace, base: Base, plan: Plan) -> None:
    if fits(plan.peak, plan.budget):
        return
    what = "the step" if plan.peak == plan.trace.peak else "sampling for --validation_prompt"
    message = (
        f"{what} needs {plan.peak / GIB:.3g} GiB, and with the safety margin that is over the budget of "
        f"{plan.budget:.3g} GiB. {_advice(args, base, plan.job, plan.budget)}"
    )
    if args.memory_budget or (args.recompute == "auto" and not args.dry_run):
        raise UserError(message)
    warn(message)  # no budget was given, and the mode was asked for or the card is only assumed


@contextmanager
def advice_on_out_of_memory(args: Namespace, base: Base, plan: Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        if not plan.peak:
            raise RunError("out of memory, in a step that could not be planned: try --offload_activations") from error
        smaller = 0.9 * min(plan.budget, plan.peak / GIB / USABLE)
        raise RunError(
            f"out of memory, though {plan.peak / GIB:.3g} GiB was planned (is another program using the card?). "
            f"Aim for --memory_budget {smaller:.3g}. {_advice(args, base, plan.job, smaller)} "
            "Checkpoints are whole: go on with --resume_from_checkpoint latest"
        ) from error


def _advice(args: Namespace, base: Base, job: Job, budget: float) -> str:
    """Trace each remedy at the leanest recompute, and name those that fit."""
    blocks = count_blocks(base, job)

    def peak(candidate: Job) -> int:
        return trace_step(base, candidate, ["offload"] * blocks).peak

    if fits(peak(job), budget):
        if args.recompute != "auto":
            return "The step fits with --recompute auto."
        return "The step itself fits" + (
            ": drop --validation_prompt, or make the first shape smaller." if args.validation_prompt else "."
        )
    remedies: dict[str, dict[str, object]] = {}
    if job.batch_size > 1:
        accumulate = job.batch_size * args.gradient_accumulation_steps
        remedies[f"--train_batch_size 1 --gradient_accumulation_steps {accumulate}"] = {
            "batch_size": 1,
            "accumulates": True,
        }
    if job.shards:
        remedies["--cpu_offload"] = {"shards_on_host": True}
        remedies["--optimizer adamw-ao-8bit"] = {"optimizer": "adamw-ao-8bit"}
        if rank_count(args) % (wider := 2 * job.context_parallel) == 0:
            remedies[f"--context_parallel {wider}"] = {"context_parallel": wider}
    else:
        remedies |= {f"--base_precision {name}": {"base_precision": name} for name in ("fp8", "nf4")}
        everything = replace(job, blocks_to_swap=blocks)
        per_block = (peak(job) - peak(everything)) / max(blocks - job.blocks_to_swap, 1)
        swaps = min(blocks, job.blocks_to_swap + 1 + int((peak(job) - USABLE * budget * GIB) / max(per_block, 1)))
        remedies[f"--blocks_to_swap {swaps}"] = {"blocks_to_swap": swaps}
        remedies["--use_8bit_adam"] = {"optimizer": "adamw-bnb-8bit"}
    auto = "" if args.recompute == "auto" else " (with --recompute auto)"
    if fitting := [flags for flags, change in remedies.items() if fits(peak(replace(job, **change)), budget)]:  # type: ignore[arg-type]
        return f"Each of these would fit{auto}: {'; '.join(fitting)}."
    remedies.pop("--base_precision fp8", None)
    least = peak(replace(job, **{key: value for change in remedies.values() for key, value in change.items()}))  # type: ignore[arg-type]
    if fits(least, budget):
        return f"These together would fit{auto}: {' '.join(remedies)}."
    return f"Even {' '.join(remedies)} needs {least / GIB:.3g} GiB: lower --height, --width or --max_num_frames."
