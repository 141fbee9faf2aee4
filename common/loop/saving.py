"""A run's checkpoints and exports: gather what the ranks hold, and hand it to the writers."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpointing import atomic_folder, load_state, prune_checkpoints, save_state
from ..model.exports import Layout, Weight, describe_model, live_weights, recorded_layout, write_exports
from ..optimizers import stepped_parameters
from ..startup.derived import DTYPES, export_notes
from ..startup.hub import push_results
from ..startup.model_card import write_model_card
from ..startup.run import Run
from ..system.console import say
from ..system.errors import UserError, first_few, user_input
from ..system.parallel import barrier, from_leader, rank, wait_for_leader
from .metrics_file import BASELINE_FILE

Tensors = Mapping[str, Tensor]


def resume(run: Run, params: Tensors, optimizer: Any, ema: Tensors | None, scaler: Any = None) -> None:
    _check_optimizer(optimizer, params)
    if run.checkpoint:
        with user_input():
            load_state(run.checkpoint, params, optimizer, ema, scaler)


def save_checkpoint(
    run: Run, step: int, params: Tensors, optimizer: Any, ema: Tensors | None, scaler: Any = None
) -> None:
    """Every rank calls it. Older checkpoints go only once this one is whole."""
    layout = recorded_layout(run.notes, run.base.transformer, {name: p.shape for name, p in params.items()})
    with atomic_folder(run.folder / f"checkpoint-{step}", all_ranks=True) as folder:
        save_state(folder, step, params, optimizer, ema, scaler, run.notes, sharded=run.args.sharded)
        if layout.adapter:
            _write(run, folder, params, layout, ["diffusers"])
        for name in ("metrics.csv", BASELINE_FILE):
            if rank() == 0 and (run.folder / name).is_file():
                shutil.copyfile(run.folder / name, folder / name)
    if rank() == 0:
        prune_checkpoints(run.folder, run.args.checkpoints_total_limit)
    barrier()


def export(run: Run, folder: Path, model: Any, params: Tensors, ema: Tensors | None) -> None:
    """Write loadable weights into `folder`, and their average into its `ema/`. Every rank calls it."""
    layout = describe_model(model, run.base, may_be_whole=run.args.sharded)
    frozen = live_weights(model.state_dict())
    _write(run, folder, params, layout, run.args.lora_formats, frozen)
    if ema:
        _write(run, folder / "ema", ema, layout, run.args.lora_formats, frozen)
    barrier()


def _write(
    run: Run,
    folder: Path,
    weights: Tensors,
    layout: Layout,
    formats: list[str],
    frozen: Mapping[str, Weight] | None = None,
) -> None:
    dtype = DTYPES.get(run.args.save_dtype)
    write_exports(folder, live_weights(weights), layout, run.base, formats, dtype, export_notes(run.args), frozen)


def _check_optimizer(optimizer: Any, params: Tensors) -> None:
    """What is stepped and what is saved must be the same parameters."""
    if not hasattr(optimizer, "defaults") or hasattr(optimizer, "param_d2h_map"):
        return  # DeepSpeed and the offloaded optimizer step copies
    stepped = {p for p in stepped_parameters(optimizer) if p.requires_grad}
    if missing := [name for name, p in params.items() if p not in stepped]:
        raise UserError(f"these require a gradient but are not in the optimizer: {first_few(missing)}")
    if len(stepped) > len(set(params.values())):
        raise UserError("the optimizer has parameters that would not be saved: set their module on the model")


def finish(run: Run, model: Any, params: Tensors, ema: Tensors | None) -> None:
    """The exports and the model card, and the upload if the schedule has run to its end."""
    export(run, run.folder, model, params, ema)
    from_leader(lambda: write_model_card(run.args, run.base, run.hub_repository, run.steps.stop))
    say(f"weights after step {run.steps.stop} are in {run.folder}")
    if (repository := run.hub_repository) and run.steps.stop >= run.total_steps:
        wait_for_leader(lambda: push_results(run.args, repository))
