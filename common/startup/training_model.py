"""The model that a run trains, from the script's own function, and its optimizer."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from ..model.exports import describe_model, load_extra_weights
from ..model.loading import changed_frozen_weights
from ..system.console import warn
from ..system.errors import UserError, first_few, user_input
from .derived import optimizer_for
from .run import Run
from .script import Setup, script_model


def build_model(run: Run, make_model: Callable[[Setup], Any]) -> Any:
    """The script's model with its starting values, still on the host. Checkpoints record its layout from here on.

    `make_model` serves a run that was started without a `Script`.
    """
    model = script_model(run.script.make_model if run.script else make_model, run.setup)
    if run.init_extra and (left := load_extra_weights(model, run.init_extra)):
        hint = ". If it was trained with --controls, pass that again" if "patch_embed.proj.weight" in left else ""
        raise UserError(f"--init_lora: this script's model has no place for the extra weights {first_few(left)}{hint}")
    layout = describe_model(model, run.base, may_be_whole=run.args.sharded)
    changed = changed_frozen_weights(model, run.base)
    run.notes.update(layout=asdict(layout), changed_frozen=changed)
    if changed and not layout.config:
        warn(f"make_model changes frozen weights, which exports leave out: {first_few(changed)}")
    if idle := run.plan.job.step and run.plan.job.step.idle:
        warn(f"these require a gradient, but the loss does not depend on them: {first_few(idle)}")
    return model


def build_optimizer(run: Run, params: dict[str, Any]) -> torch.optim.Optimizer:
    """The optimizer that the flags describe. Parameters in none of the script's groups share one of their own."""
    groups = []
    if run.script and run.script.parameter_groups:
        groups = run.script.parameter_groups(run.setup, params)
    with user_input("parameter_groups: "):
        return optimizer_for(run.args, [*params.values(), *groups])
