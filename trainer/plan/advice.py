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


def check_plan(plan: Plan, is_dry_run: bool = False) -> None:
    """Raise if the plan is over a budget. It only warns where the modes were asked for, or the GPU is only assumed."""
    budget = plan.budget
    if plan.fits:
        return
    if budget.holds(plan.peak):
        need = f"the plan keeps {format_gib(plan.cost.host)} in CPU RAM, which is over the {budget.host_gib:.3g} GiB"
        need += " of --host_memory_budget" if budget.is_host_given else " that it can spare (--host_memory_budget)"
        is_binding = budget.is_host_given or (not plan.asked and "offload" in str(plan.modes) and not is_dry_run)
    else:
        what = "the step" if plan.peak == plan.cost.peak else "sampling for --validation_prompt"
        need = f"{what} needs {format_gib(plan.peak)}, and with the safety margin that is over the budget of "
        need += f"{budget.gib:.3g} GiB"
        if not (budget.on_cuda or budget.is_given):
            need += ", which is this computer's free RAM, as no GPU is in use"
        is_binding = budget.is_given or not (plan.asked or is_dry_run)
    if is_binding:
        raise UserError(f"{need}. {advice_for(plan)}")
    warn_once(f"{need}. {advice_for(plan)}")


def plan_sampling_only(
    plan_for: Callable[[Job], SamplePlan], job: Job, budget: Budget, swaps: int | None
) -> SamplePlan:
    """Plan for a model that only samples, and say the plan. Raise if it does not fit."""
    plan = with_fewest_swaps(plan_for, job, budget, swaps)
    blocks = f"{plan.job.blocks_to_swap} blocks ({format_gib(plan.host)})"
    say(f"{'plan':11}{job.dtype}: {format_gib(plan.peak)} of {budget.gib:.3g}, with {blocks} in CPU RAM")
    if budget.holds(plan.peak, plan.host):
        return plan
    advice = "lower --height, --width or --max_num_frames"
    for precision in ("nf4", "int8", "native"):  # the last that fits is the most exact
        other = with_fewest_swaps(plan_for, replace(job, base_precision=precision), budget, None)
        if budget.holds(other.peak, other.host):
            advice = f"--base_precision {precision} would fit, without --blocks_to_swap"
    raise UserError(f"with the safety margin, that is over the budget of the GPU or of CPU RAM: {advice}")


def advice_for(plan: Plan) -> str:
    """Plan again with each remedy, and name those that fit."""

    def planned(changes: dict[str, Any]) -> Plan:
        return plan_step(replace(plan.job, **changes), plan.budget)

    if planned({}).fits:
        if plan.asked:
            return "The step fits with --recompute auto."
        return "The step itself fits" + (
            ": drop --validation_prompt, or make the first shape smaller." if plan.sampling else "."
        )

    remedies, blocks = _remedies(plan.job), len(plan.modes)
    if not plan.job.shards and planned({}).peak > plan.budget.room:
        least = ["offload"] * blocks
        peaks = (count_step(replace(plan.job, blocks_to_swap=count), least).peak for count in range(blocks))
        swaps = next((count for count, peak in enumerate(peaks) if peak <= plan.budget.room), blocks)
        remedies[f"--blocks_to_swap {swaps}"] = {"blocks_to_swap": swaps}
    auto = " (with --recompute auto)" if plan.asked else ""
    if fitting := [flags for flags, changes in remedies.items() if planned(changes).fits]:
        return f"Each of these would fit{auto}: {'; '.join(fitting)}."
    remedies.pop("--base_precision fp8", None)
    together = planned({key: value for changes in remedies.values() for key, value in changes.items()})
    if together.fits:
        return f"These together would fit{auto}: {' '.join(remedies)}."
    needs = f"{format_gib(together.peak)}, and {together.cost.host / devices.GIB:.3g} in CPU RAM"
    return f"Even {' '.join(remedies)} needs {needs}: lower --height, --width or --max_num_frames."


def _remedies(job: Job) -> dict[str, dict[str, Any]]:
    """Flags that save memory, each with what it changes in the job."""
    remedies: dict[str, dict[str, Any]] = {}
    if job.batch_size > 1:
        flags = f"--train_batch_size 1 --gradient_accumulation_steps {job.batch_size * job.accumulation}"
        if job.optimizer_on_host:
            flags += " --no-offload_gradients"
        remedies[flags] = {"batch_size": 1, "accumulation": job.batch_size * job.accumulation}
    is_adam = job.optimizer in ("adam", "adamw")
    if not job.shards:
        remedies |= {f"--base_precision {name}": {"base_precision": name} for name in ("fp8", "nf4")}
        if is_adam and not (job.optimizer_on_host or uses_deepspeed()):
            remedies["--use_8bit_adam"] = {"optimizer": "adamw-bnb-8bit"}
        return remedies
    if job.optimizer == "muon":  # which needs its matrices on the GPU
        remedies["--optimizer adamw --cpu_offload"] = {"optimizer": "adamw", "shards_on_host": True}
    else:
        remedies["--cpu_offload"] = {"shards_on_host": True}
    if is_adam:
        remedies["--optimizer adamw-ao-8bit"] = {"optimizer": "adamw-ao-8bit"}
    wider = 2 * job.context_parallel
    if job.shards % wider == 0 and wider <= job.model.heads:
        remedies[f"--context_parallel {wider}"] = {"context_parallel": wider}
    return remedies
