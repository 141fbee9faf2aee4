"""Refuse a plan that does not fit, and say which flags would make it fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..console import say, warn_once
from ..engine.ddp import uses_deepspeed
from ..errors import UserError, format_gib
from ..toolbox import devices
from .arithmetic import Job, count_step
from .search import Budget, Plan, SamplePlan, plan_step, with_fewest_swaps

JobChanges = dict[str, Any]  # new values for some fields of a Job


def check_plan(plan: Plan, is_dry_run: bool = False) -> None:
    """Raise if the plan is over a budget.

    Where no flag set that budget, only warn if the user asked for the modes, or if a dry run assumes the GPU.
    """
    if plan.fits:
        return
    budget = plan.budget
    only_warns = bool(plan.asked) or is_dry_run
    if budget.holds(plan.peak):
        problem = _describe_host_shortage(plan)
        offloads = any("offload" in mode for mode in plan.modes)
        is_error = budget.is_host_from_flag or (offloads and not only_warns)
    else:
        problem = _describe_device_shortage(plan)
        is_error = budget.is_from_flag or not only_warns

    message = f"{problem}. {advice_for(plan)}"
    if is_error:
        raise UserError(message)
    warn_once(message)


def _describe_host_shortage(plan: Plan) -> str:
    budget = plan.budget
    text = f"the plan keeps {format_gib(plan.cost.host)} in CPU RAM, which is over the {budget.host_gib:.3g} GiB"
    if budget.is_host_from_flag:
        return f"{text} of --host_memory_budget"
    return f"{text} that it can spare (--host_memory_budget)"


def _describe_device_shortage(plan: Plan) -> str:
    budget = plan.budget
    largest = "the step" if plan.peak == plan.cost.peak else "sampling for --validation_prompt"
    text = (
        f"{largest} needs {format_gib(plan.peak)}, "
        f"and with the safety margin that is over the budget of {budget.gib:.3g} GiB"
    )
    if not budget.on_cuda and not budget.is_from_flag:
        text += ", which is this computer's free RAM, as no GPU is in use"
    return text


def plan_sampling_only(
    plan_for: Callable[[Job], SamplePlan], job: Job, budget: Budget, swaps: int | None
) -> SamplePlan:
    """Plan for a model that only samples, and print the plan. Raise if the plan does not fit."""
    plan = with_fewest_swaps(plan_for, job, budget, swaps)
    blocks = f"{plan.job.blocks_to_swap} blocks ({format_gib(plan.host)})"
    say(f"{'plan':11}{job.dtype}: {format_gib(plan.peak)} of {budget.gib:.3g}, with {blocks} in CPU RAM")
    if budget.holds(plan.peak, plan.host):
        return plan

    advice = "lower --height, --width or --max_num_frames"
    for precision in ("native", "int8", "nf4"):  # the most exact first
        alternative = with_fewest_swaps(plan_for, replace(job, base_precision=precision), budget, swaps=None)
        if budget.holds(alternative.peak, alternative.host):
            advice = f"--base_precision {precision} would fit, without --blocks_to_swap"
            break
    raise UserError(f"with the safety margin, that is over the budget of the GPU or of CPU RAM: {advice}")


def advice_for(plan: Plan) -> str:
    """Plan again with each remedy, and return a sentence that names the remedies that fit."""
    job = plan.job
    budget = plan.budget

    def plan_with(changes: JobChanges) -> Plan:
        return plan_step(replace(job, **changes), budget)

    automatic = plan_step(job, budget)
    if automatic.fits:
        if plan.asked:
            return "The step fits with --recompute auto."
        if plan.sampling:
            return "The step itself fits: drop --validation_prompt, or make the first shape smaller."
        return "The step itself fits."

    remedies = _remedies(job)
    if not job.shards and automatic.peak > budget.room:
        swaps = _fewest_swaps_for_step(job, budget)
        remedies[f"--blocks_to_swap {swaps}"] = {"blocks_to_swap": swaps}

    with_auto = " (with --recompute auto)" if plan.asked else ""
    fitting = [flags for flags, changes in remedies.items() if plan_with(changes).fits]
    if fitting:
        return f"Each of these would fit{with_auto}: {'; '.join(fitting)}."

    remedies.pop("--base_precision fp8", None)  # nf4 takes its place
    all_flags = " ".join(remedies)
    all_changes: JobChanges = {}
    for changes in remedies.values():
        all_changes |= changes
    together = plan_with(all_changes)
    if together.fits:
        return f"These together would fit{with_auto}: {all_flags}."
    needs = f"{format_gib(together.peak)}, and {together.cost.host / devices.GIB:.3g} in CPU RAM"
    return f"Even {all_flags} needs {needs}: lower --height, --width or --max_num_frames."


def _fewest_swaps_for_step(job: Job, budget: Budget) -> int:
    """Return how many blocks must be swapped for a step to fit with all its activations offloaded, or else all."""
    block_count = len(job.model.blocks)
    modes = ["offload"] * block_count
    for count in range(block_count):
        if count_step(replace(job, blocks_to_swap=count), modes).peak <= budget.room:
            return count
    return block_count


def _remedies(job: Job) -> dict[str, JobChanges]:
    """Return flags that save memory, each with what it changes in the job."""
    remedies: dict[str, JobChanges] = {}
    if job.batch_size > 1:
        accumulation = job.batch_size * job.accumulation
        flags = f"--train_batch_size 1 --gradient_accumulation_steps {accumulation}"
        if job.optimizer_on_host:
            flags += " --no-offload_gradients"
        remedies[flags] = {"batch_size": 1, "accumulation": accumulation}

    is_adam = job.optimizer in ("adam", "adamw")
    if not job.shards:  # an adapter on a frozen model
        remedies["--base_precision fp8"] = {"base_precision": "fp8"}
        remedies["--base_precision nf4"] = {"base_precision": "nf4"}
        if is_adam and not job.optimizer_on_host and not uses_deepspeed():
            remedies["--use_8bit_adam"] = {"optimizer": "adamw-bnb-8bit"}
        return remedies

    if job.optimizer == "muon":  # Muon needs its matrices on the GPU
        remedies["--optimizer adamw --cpu_offload"] = {"optimizer": "adamw", "shards_on_host": True}
    else:
        remedies["--cpu_offload"] = {"shards_on_host": True}
    if is_adam:
        remedies["--optimizer adamw-ao-8bit"] = {"optimizer": "adamw-ao-8bit"}
    doubled = 2 * job.context_parallel
    if job.shards % doubled == 0 and doubled <= job.model.heads:
        remedies[f"--context_parallel {doubled}"] = {"context_parallel": doubled}
    return remedies
