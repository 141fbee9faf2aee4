"""A run's checkpoints and exports: gather what the ranks hold, and hand it to the writers."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpointing import (
    atomic_file,
    atomic_folder,
    load_state,
    save_state,
)
from ..formats.metrics_file import BASELINE_FILE
from ..model.exports import Layout, Weight, describe_model, exports_in, live_weights, recorded_layout, write_exports
from ..optimizers import stepped_parameters
from ..startup.derived import DTYPES, export_notes
from ..startup.hub import push_results
from ..startup.model_card import write_model_card
from ..startup.output_folder import move_aside, prepare_folder
from ..startup.run import Run
from ..system.console import never_fatal, say
from ..system.errors import Diverged, UserError, first_few, user_input
from ..system.parallel import barrier, from_leader, rank, total, wait_for_leader
from .pruning import last_sound_step, looks_healthy, own_parts, prune

Tensors = Mapping[str, Tensor]


def resume(run: Run, params: Tensors, optimizer: Any, ema: Tensors | None, scaler: Any = None) -> None:
    """Load the checkpoint, if there is one. Only then is anything in the output folder moved or rewritten."""
    _check_optimizer(optimizer, params)
    if not run.checkpoint:
        return
    with user_input():
        load_state(run.checkpoint, params, optimizer, ema, scaler, verify=False)  # find_resume has done that
    if not _are_finite(params):
        raise UserError(f"{run.checkpoint} holds weights that are not finite: resume from an earlier checkpoint")
    from_leader(lambda: prepare_folder(run.args, run.checkpoint))


def save_checkpoint(
    run: Run, step: int, params: Tensors, optimizer: Any, ema: Tensors | None, scaler: Any = None, alone: bool = False
) -> None:
    """Every rank calls it, unless rank 0 must save `alone`. Older checkpoints go only once this one is whole."""
    if not _are_finite(params, alone):
        raise Diverged(f"the weights are not finite after step {step}: resume with a lower --learning_rate")
    layout = recorded_layout(run.notes, run.base.transformer, {name: p.shape for name, p in params.items()})
    with atomic_folder(run.folder / f"checkpoint-{step}", all_ranks=not alone) as folder:
        save_state(folder, step, params, optimizer, ema, scaler, run.notes, sharded=run.args.sharded)
        if layout.adapter:
            _write(run, folder, params, layout, ["diffusers"])
        for name in ("metrics.csv", BASELINE_FILE):
            if rank() == 0 and (run.folder / name).is_file():
                with (
                    never_fatal(f"checkpoint-{step} has no copy of {name}"),
                    atomic_file(folder / name, sync=False) as copy,
                ):
                    shutil.copyfile(run.folder / name, copy)
    if rank() == 0:
        last_sound = last_sound_step(run, step)
        prune(run, math.inf if last_sound == run.steps.stop and looks_healthy(params) else last_sound)
    if not alone:
        barrier()


def export(run: Run, folder: Path, model: Any, params: Tensors, ema: Tensors | None) -> None:
    """Write loadable weights into `folder`, and their average into its `ema/`. Every rank calls it."""
    layout = describe_model(model, run.base, may_be_whole=run.args.sharded)
    frozen = live_weights(model.state_dict())
    origin = {"step": str(run.steps.stop), "run_id": run.notes["run_id"]} if folder == run.folder else {}
    written = _write(run, folder, params, layout, run.args.lora_formats, frozen, origin)
    if ema:
        written += [*_write(run, folder / "ema", ema, layout, run.args.lora_formats, frozen), folder / "ema"]
    # What an earlier part of the run exported, and this one does not, would pass for current.
    stale = [
        path for path in [*exports_in(folder), *(exports_in(folder / "ema") if ema else ())] if path not in written
    ]
    from_leader(lambda: move_aside(run.folder, stale))


def _write(
    run: Run,
    folder: Path,
    weights: Tensors,
    layout: Layout,
    formats: list[str],
    frozen: Mapping[str, Weight] | None = None,
    origin: dict[str, str] | None = None,
) -> list[Path]:
    dtype, notes = DTYPES.get(run.args.save_dtype), export_notes(run.args) | (origin or {})
    return write_exports(folder, live_weights(weights), layout, run.base, formats, dtype, notes, frozen)


def _are_finite(params: Tensors, alone: bool = False) -> bool:
    is_broken = not torch.stack([p.isfinite().all() for p in own_parts(params)]).all().item()
    return not (is_broken if alone else total(is_broken)[0])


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
    if rank() == 0:
        with never_fatal("the model card could not be written"):
            write_model_card(run.args, run.base, run.hub_repository, run.steps.stop)
    say(f"weights after step {run.steps.stop} are in {run.folder}")
    if (repository := run.hub_repository) and run.steps.stop >= run.total_steps:
        wait_for_leader(lambda: push_results(run.args, repository))
