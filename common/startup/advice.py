"""When a plan does not fit, say which flags would."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..device import GIB
from ..engine.deepspeed_zero import uses_deepspeed
from ..engine.memory_trace import Job, Trace, count_blocks, trace_step
from ..model.cogvideox import Base
from ..system.console import say, warn
from ..system.errors import RunError, UserError
from ..system.parallel import world_size
from .budget import USABLE, fits, usable
from .derived import rank_count
from .ladder import modes_within
from .planner import Plan, plan_within
from .retrying import OutOfMemory


def check_plan(args: Namespace, base: Base, plan: Plan) -> None:
    if plan.holds(plan.peak, plan.trace.host):
        return
    if fits(plan.peak, plan.budget, plan.on_cuda):
        need = (
            f"the plan keeps {plan.trace.host / GIB:.3g} GiB on the host, which is over the {plan.host_budget:.3g} GiB"
        )
        need += " of --host_memory_budget" if args.host_memory_budget else " that it can spare (--host_memory_budget)"
        is_our_choice = any("offload" in mode for mode in plan.modes) and not args.offload_activations
        is_binding = args.host_memory_budget or (is_our_choice and not args.dry_run)
    else:
        what = "the step" if plan.peak == plan.trace.peak else "sampling for --validation_prompt"
        need = f"{what} needs {plan.peak / GIB:.3g} GiB, and with the safety margin that is over the budget of "
        need += f"{plan.budget:.3g} GiB"
        if not (plan.on_cuda or args.memory_budget):
            need += ", which is this computer's free RAM, as no card is in use"
        # Not where the mode was asked for without a budget, or the card is only assumed.
        is_binding = args.memory_budget or (args.recompute == "auto" and not args.dry_run)
    say("that is over the budget: counting what would fit")
    message = f"{need}. {_advice(args, base, plan)}"
    if is_binding:
        raise UserError(message)
    warn(message)


@contextmanager
def advice_on_out_of_memory(args: Namespace, base: Base, plan: Plan, may_retry: bool = False) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        if not plan.peak:
            raise RunError("out of memory, in a step that could not be planned: try --offload_activations") from error
        smaller = 0.9 * min(plan.budget, plan.peak / GIB / USABLE)
        raise OutOfMemory(
            f"out of memory, though {plan.peak / GIB:.3g} GiB was planned (is another program using the card?). "
            f"Aim for --memory_budget {smaller:.3g}. {_advice(args, base, replace(plan, budget=smaller))} "
            "Checkpoints are whole: go on with --resume_from_checkpoint latest",
            _leaner_peak(args, base, plan) if may_retry and not hasattr(error, "must_end") else None,
        ) from error


def _leaner_peak(args: Namespace, base: Base, plan: Plan) -> int | None:
    """Only where the planner chooses the modes, and no other process is left waiting inside a step."""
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
        if trace.peak <= room and not plan.holds(trace.peak, trace.host):  # it may need less of the host than all that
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
    needs = f"{trace.peak / GIB:.3g} GiB, and {trace.host / GIB:.3g} on the host"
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
