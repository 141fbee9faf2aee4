"""Learning rates as functions of the optimizer step, from 0. Imports no sibling, so it can be copied alone."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

# Each schedule and the options that it takes.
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


def default_warmup(total_steps: int) -> int:
    """The usual length of a warm-up: a tenth of the run, and at most 500 steps."""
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
    """Return a function from the step to its learning rate. It has no state, so a resume has nothing to restore.

    Every schedule rises from zero over `warmup_steps`. An option that the schedule does not take is refused.
    """
    named = {"num_cycles": num_cycles, "power": power}
    given: dict[str, Any] = {key: value for key, value in named.items() if value is not None} | dict(options or {})
    _check(name, given)
    if name in WARM_UP_BY_DEFAULT:
        span = {} if name == "constant_with_warmup" else {"num_training_steps": total_steps}
        return _from_diffusers(name, lr, num_warmup_steps=warmup_steps, **span, **given)

    if name == "piecewise_constant":
        rate = _from_diffusers(name, lr, **given)
    else:
        rate = partial(_decayed, name, lr, {"num_steps": total_steps} | given)
    return lambda step: rate(step) * (step / warmup_steps if step < warmup_steps else 1)


def _decayed(name: str, lr: float, options: Mapping[str, float], step: int) -> float:
    if name == "inverse":
        lr *= (1 + step / options.get("inv_gamma", 1)) ** -options.get("power", 1)
    if name == "exponential":
        lr *= options.get("decay", 0.5) ** (step / options["num_steps"])
    return (1 - options.get("warmup", 0) ** (step + 1)) * max(options.get("min_lr", 0), lr)


def _from_diffusers(name: str, lr: float, **options: Any) -> Callable[[int], float]:
    from diffusers.optimization import TYPE_TO_SCHEDULER_FUNCTION, SchedulerType

    # diffusers builds its curves around an optimizer; only the curve is kept.
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler = TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(name)](stand_in, **options)
    return lambda step: lr * scheduler.lr_lambdas[0](step)


def _check(name: str, options: Mapping[str, Any]) -> None:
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
    rules, number = options.get("step_rules"), r"\s*\d*\.?\d+(e-?\d+)?\s*"
    if name == "piecewise_constant" and not re.fullmatch(rf"({number}:\d+,)+{number}", str(rules)):
        raise ValueError("piecewise_constant needs step_rules such as 1:10,0.1:20,0.01 (multiplier:end step, ...)")
