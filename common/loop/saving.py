"""A run's checkpoints and exports: gather what the ranks hold, and hand it to the writers."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpointing import atomic_folder, load_state, prune_checkpoints, save_state
from ..formats.lora_files import write_adapter
from ..formats.weights import stored_dtype, write_weights
from ..model.lora import adapter_from
from ..startup.derived import DTYPES, export_notes
from ..startup.hub import push_results
from ..startup.model_card import write_model_card
from ..startup.run import Run
from ..system.console import say
from ..system.errors import user_input
from ..system.parallel import barrier, from_leader, rank, wait_for_leader

Tensors = Mapping[str, Tensor]


def resume(run: Run, params: Tensors, optimizer: Any, ema: Tensors | None, scaler: Any = None) -> None:
    if run.checkpoint:
        with user_input():
            load_state(run.checkpoint, params, optimizer, ema, scaler)


def save_checkpoint(
    run: Run, step: int, params: Tensors, optimizer: Any, ema: Tensors | None, scaler: Any = None
) -> None:
    """Every rank calls it. Older checkpoints go only once this one is whole."""
    with atomic_folder(run.folder / f"checkpoint-{step}", all_ranks=True) as folder:
        save_state(folder, step, params, optimizer, ema, scaler, run.notes, sharded=run.args.sharded)
        if run.args.rank:
            _write_adapters(run, folder, params, ["diffusers"])
        if rank() == 0:
            shutil.copyfile(run.folder / "metrics.csv", folder / "metrics.csv")
    if rank() == 0:
        prune_checkpoints(run.folder, run.args.checkpoints_total_limit)
    barrier()


def export(run: Run, folder: Path, model: Any, params: Tensors, ema: Tensors | None) -> None:
    """Write loadable weights into `folder`, and their average into its `ema/`. Every rank calls it."""
    for place, weights in ((folder, params), (folder / "ema", ema)):
        if weights and run.args.rank:
            _write_adapters(run, place, weights, run.args.lora_formats)
        elif weights:
            _write_transformer(run, place, model.state_dict() | dict(weights))  # buffers are taken as they are
    barrier()


def finish(run: Run, model: Any, params: Tensors, ema: Tensors | None) -> None:
    """The exports and the model card, and the upload if the schedule has run to its end."""
    export(run, run.folder, model, params, ema)
    from_leader(lambda: write_model_card(run.args, run.base, run.hub_repository, run.steps.stop))
    say(f"weights after step {run.steps.stop} are in {run.folder}")
    if (repository := run.hub_repository) and run.steps.stop >= run.total_steps:
        wait_for_leader(lambda: push_results(run.args, repository))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[attr-defined]


def _write_adapters(run: Run, folder: Path, weights: Tensors, formats: list[str]) -> None:
    args = run.args
    adapter = adapter_from({name: _whole(value).cpu() for name, value in weights.items()}, args.lora_alpha / args.rank)
    if rank() == 0:
        write_adapter(folder, adapter, formats, DTYPES[args.save_dtype or "fp32"], export_notes(args))


def _write_transformer(run: Run, folder: Path, state: Tensors) -> None:
    base, shapes = run.base, {name: value.shape for name, value in state.items()}
    chosen = run.args.save_dtype
    dtype: torch.dtype = DTYPES[chosen] if chosen else stored_dtype(base.folder / "transformer", base.variant)
    with atomic_folder(folder / "transformer", all_ranks=True) as partial:
        target = partial if rank() == 0 else None
        write_weights(target, shapes, lambda name: _whole(state[name]), base.transformer, dtype, export_notes(run.args))
