"""Learning rates as functions of the optimizer step, from 0. Imports no sibling, so it can be copied alone."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

# Each schedule and the options that it takes. `warmup` is k-diffusion's factor below 1, and not a count of steps.
SCHEDULES = {
    "constant": ("warmup",),
    "constant_with_warmup": (),
    "piecewise_constant": ("step_rules",),
    "linear": (),
    "cosine": ("num_cycles",),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "inverse": ("inv_gamma", "power", "min_lr", "warmup"),
    "exponential": ("num_steps", "decay", "min_lr", "warmup"),
}
WARM_UP_BY_DEFAULT = ("constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")

_MULTIPLIER = r"\s*\d*\.?\d+(e-?\d+)?\s*"
_STEP_RULES = rf"({_MULTIPLIER}:\d+,)+{_MULTIPLIER}"  # such as 1:10,0.1:20,0.01


def default_warmup(total_steps: int) -> int:
    """Return the default length of a warm-up: a tenth of the run, and at most 500 steps."""
    return min(total_steps // 10, 500)


def make_schedule(
    name: str,
    lr: float,
    total_steps: int,
    warmup_steps: int = 0,
    num_cycles: float | None = None,
    power: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[[int], float]:
    """Return a function from the step to the learning rate. It has no state, so a resume has nothing to restore.

    Every schedule rises from zero over `warmup_steps`. An option that the schedule does not take is refused.
    """
    settings: dict[str, Any] = {}
    if num_cycles is not None:
        settings["num_cycles"] = num_cycles
    if power is not None:
        settings["power"] = power
    settings.update(options or {})
    _check_options(name, settings)

    # diffusers' curves of these names have the warm-up built in.
    if name == "constant_with_warmup":
        return _from_diffusers(name, lr, num_warmup_steps=warmup_steps)
    if name in WARM_UP_BY_DEFAULT:
        return _from_diffusers(name, lr, num_warmup_steps=warmup_steps, num_training_steps=total_steps, **settings)

    if name == "piecewise_constant":
        curve = _from_diffusers(name, lr, **settings)
    else:
        curve = partial(_decayed_lr, name, lr, {"num_steps": total_steps} | settings)

    def with_warmup(step: int) -> float:
        if step < warmup_steps:
            return curve(step) * (step / warmup_steps)
        return curve(step)

    return with_warmup


def _decayed_lr(name: str, lr: float, options: Mapping[str, float], step: int) -> float:
    """Return the rate of the constant, inverse or exponential schedule at a step."""
    if name == "inverse":
        inv_gamma = options.get("inv_gamma", 1)
        power = options.get("power", 1)
        lr *= (1 + step / inv_gamma) ** -power
    elif name == "exponential":
        decay = options.get("decay", 0.5)  # the factor by which the rate falls over `num_steps`
        lr *= decay ** (step / options["num_steps"])
    lr = max(options.get("min_lr", 0), lr)

    # The option `warmup` is an exponential warm-up: the gap to the full rate shrinks by that factor in each step.
    gap = options.get("warmup", 0) ** (step + 1)
    return (1 - gap) * lr


def _from_diffusers(name: str, lr: float, **options: Any) -> Callable[[int], float]:
    """Return one of diffusers' schedules as a function of the step."""
    from diffusers.optimization import TYPE_TO_SCHEDULER_FUNCTION, SchedulerType

    # diffusers builds its curves around an optimizer; only the curve is kept.
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=lr)
    make_scheduler = TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(name)]
    multiplier = make_scheduler(stand_in, **options).lr_lambdas[0]
    return lambda step: lr * multiplier(step)


def _check_options(name: str, options: Mapping[str, Any]) -> None:
    """Raise ValueError for an unknown schedule, an option that the schedule does not take, or a bad value."""
    if name not in SCHEDULES:
        raise ValueError(f"unknown schedule {name!r}: choose from {', '.join(SCHEDULES)}")
    for key, value in options.items():
        if key not in SCHEDULES[name]:
            raise ValueError(f"the {name} schedule has no option {key!r}; it takes {list(SCHEDULES[name]) or 'none'}")
        if key == "step_rules":
            continue
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise ValueError(f"the schedule's {key} must be a number, 0 or more, not {value!r}")
        if value == 0 and key in ("inv_gamma", "num_steps", "decay"):
            raise ValueError(f"the schedule's {key} must be above 0")
    if options.get("warmup", 0) >= 1:
        raise ValueError("the schedule's warmup must be below 1: the rate is scaled by 1 - warmup^(step + 1)")
    if name == "piecewise_constant" and not re.fullmatch(_STEP_RULES, str(options.get("step_rules"))):
        raise ValueError("piecewise_constant needs step_rules such as 1:10,0.1:20,0.01 (multiplier:end step, ...)")
