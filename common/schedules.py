"""Learning rates as functions of the optimizer step, from 0. Imports no sibling, so it can be copied alone."""

import math
import re
from collections.abc import Callable, Mapping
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


def make_schedule(
    name: str,
    lr: float,
    total_steps: int,
    warmup_steps: int = 0,
    num_cycles: float = 1,
    power: float = 1.0,
    options: Mapping[str, Any] | None = None,
) -> Callable[[int], float]:
    """Return a function from the step to its learning rate. It has no state, so a resume has nothing to restore."""
    given = dict(options or {})
    _check(name, given)
    power = given.get("power", power)
    if name in ("constant", "inverse", "exponential"):
        inv_gamma, decay = given.get("inv_gamma", 1.0), given.get("decay", 0.5)
        num_steps, min_lr, warmup = given.get("num_steps", total_steps), given.get("min_lr", 0), given.get("warmup", 0)
        factor = {
            "constant": lambda step: 1.0,
            "inverse": lambda step: (1 + step / inv_gamma) ** -power,
            "exponential": lambda step: decay ** (step / num_steps),
        }[name]
        return lambda step: (1 - warmup ** (step + 1)) * max(min_lr, lr * factor(step))

    from diffusers.optimization import TYPE_TO_SCHEDULER_FUNCTION, SchedulerType

    span = {"num_warmup_steps": warmup_steps, "num_training_steps": total_steps}
    arguments: dict[str, dict[str, Any]] = {
        "constant_with_warmup": {"num_warmup_steps": warmup_steps},
        "piecewise_constant": {},
        "cosine_with_restarts": span | {"num_cycles": num_cycles},
        "polynomial": span | {"power": power},
    }
    # diffusers builds its curves around an optimizer; only the curve is kept.
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler = TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(name)](stand_in, **(arguments.get(name, span) | given))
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
        raise ValueError(
            "the schedule's warmup must be in [0, 1): the learning rate is scaled by 1 - warmup^(step + 1)"
        )
    rules, number = options.get("step_rules"), r"\s*\d*\.?\d+(e-?\d+)?\s*"
    if name == "piecewise_constant" and not re.fullmatch(rf"({number}:\d+,)+{number}", str(rules)):
        raise ValueError("piecewise_constant needs step_rules such as 1:10,0.1:20,0.01 (multiplier:end step, ...)")
