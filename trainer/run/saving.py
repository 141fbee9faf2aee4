"""Write checkpoints and exports, load them to resume, and remove old ones."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..console import say, warn, warn_on_error
from ..distributed import any_rank, barrier, from_rank_zero, rank, wait_for_rank_zero, world_size
from ..engine.ddp import uses_deepspeed
from ..errors import Diverged, NoRetry, SharedError, UserError, first_few, user_input
from ..files.checkpoints import read_checkpoint
from ..files.earlier_releases import header_names_a_path
from ..files.metrics import read_metrics
from ..files.run_files import BASELINE_FILE, CARD, METRICS, REPORT, SAMPLE_NAME, exports_in, move_aside
from ..library_types import Transformer
from ..model.adapter_files import has_lora_file
from ..model.exports import ExportLayout, describe_model, export_header, exported_step, write_exports
from ..reports.best import best_checkpoint
from ..reports.model_card import write_model_card
from ..reports.report import Pace
from ..settings.derived import DTYPES, best_by
from ..toolbox import checkpointing, optimizers
from .card import card_facts
from .folder import prepare_folder
from .hub import push_results
from .logs import refresh_report
from .record import as_trained
from .run import Run

Tensors = Mapping[str, Tensor]


def save_checkpoint(
    run: Run,
    step: int,
    params: Tensors,
    optimizer: Optimizer,
    ema: Tensors | None,
    scaler: GradScaler | None = None,
    alone: bool = False,
) -> None:
    """Write checkpoint-N/ in the output folder, and then remove old ones.

    Every rank calls it, unless rank 0 must save `alone` after an error.
    """
    if not _are_finite(params, alone):
        raise Diverged(f"the weights are not finite after step {step}: resume with a lower --learning_rate")
    layout = ExportLayout(**run.progress.for_export["layout"])
    with checkpointing.atomic_folder(run.folder / f"checkpoint-{step}", all_ranks=not alone) as folder:
        if run.progress.model_state:
            run.progress.model_state.save(folder, alone)
        run.setup.kept.save(folder, alone)
        record = run.record.as_dict() | run.progress.for_export
        if run.progress.owes_eval:
            record["owes_eval"] = True
        checkpointing.save_state(folder, step, params, optimizer, ema, scaler, record, sharded=run.args.sharded)
        if layout.adapter:
            _write(run, folder, params, layout, ["diffusers"])
        if rank() == 0:
            _copy_metrics(run.folder, folder, step)
    if rank() == 0:
        prune(run, last_finite_step(run, step))
    if not alone:
        barrier()


def _copy_metrics(run_folder: Path, checkpoint: Path, step: int) -> None:
    """Copy the run's numbers into a checkpoint, so that its curves go on if it is resumed somewhere else."""
    for name in (METRICS, BASELINE_FILE):
        if not (run_folder / name).is_file():
            continue
        with (
            warn_on_error(f"checkpoint-{step} has no copy of {name}"),
            checkpointing.atomic_file(checkpoint / name, sync=False) as copy,
        ):
            shutil.copyfile(run_folder / name, copy)


def resume(
    run: Run, params: Tensors, optimizer: Optimizer, ema: Tensors | None, scaler: GradScaler | None = None
) -> None:
    """Load the checkpoint, if there is one. Nothing in the output folder is moved or rewritten until it has loaded."""
    _check_optimizer(optimizer, params, others=run.setup.kept.optimizers())
    if not run.checkpoint:
        return
    with user_input():  # `find_resume` has verified it
        checkpointing.load_state(run.checkpoint, params, optimizer, ema, scaler, verify=False)
    run.setup.kept.load(run.checkpoint, run.device)
    if not _are_finite(params):
        raise UserError(f"{run.checkpoint} holds weights that are not finite: resume from an earlier checkpoint")
    from_rank_zero(lambda: prepare_folder(run.args, run.resumed, trains=bool(run.steps)))


def _check_optimizer(optimizer: Optimizer, params: Tensors, others: list[Optimizer]) -> None:
    """Raise unless the optimizer steps exactly the parameters that are saved, but for those that the `others` step."""
    if not hasattr(optimizer, "defaults") or hasattr(optimizer, "param_d2h_map"):
        return  # DeepSpeed's and the offloaded optimizer update copies of the parameters, which cannot be compared
    stepped = {p for p in optimizers.stepped_parameters(optimizer) if p.requires_grad}
    by_others = {p for other in others for p in optimizers.stepped_parameters(other)}
    if missing := [name for name, p in params.items() if p not in stepped and p not in by_others]:
        raise UserError(
            f"these require a gradient but are not in the optimizer: {first_few(missing)}. "
            "If they have an optimizer of their own, give that to setup.keep before this call"
        )
    if twice := [name for name, p in params.items() if p in stepped and p in by_others]:
        raise UserError(f"these are in the optimizer and in a kept one, so each would step twice: {first_few(twice)}")
    if not stepped <= set(params.values()):
        raise UserError("the optimizer has parameters that would not be saved: set their module on the model")


def _are_finite(params: Tensors, alone: bool = False) -> bool:
    is_broken = not torch.stack([p.isfinite().all() for p in local_shards(params)]).all().item()
    if not alone:
        is_broken = any_rank(is_broken)
    return not is_broken


def local_shards(params: Mapping[str, Tensor]) -> list[Tensor]:
    """Return this rank's part of each parameter."""
    return [(p.to_local() if hasattr(p, "to_local") else p).detach() for p in params.values()]


@contextmanager
def save_on_error(
    run: Run, params: Tensors, optimizer: Optimizer, ema: Tensors | None, scaler: GradScaler | None = None
) -> Iterator[Callable[[int, bool], AbstractContextManager[None]]]:
    """Save the finished steps if an error ends the block. Yields `updating(step, is_finite)`.

    That is a context for the lines that change the weights, where `is_finite` says whether the step's loss was. An
    error inside it may leave half an update, so nothing is saved then.
    """
    done = run.steps.start
    is_in_update = False

    @contextmanager
    def updating(step: int, is_finite: bool) -> Iterator[None]:
        nonlocal done, is_in_update
        done = step
        is_in_update = True
        yield
        done = step + 1
        is_in_update = False
        if is_finite and rank() == 0 and _has_checkpoint(run, step):
            prune(run, last_finite=step + 1)  # this step has shown that checkpoint to be good

    try:
        yield updating
    except (Exception, SystemExit) as error:  # not KeyboardInterrupt: a second Ctrl-C asks not to wait
        has_new_steps = done > run.steps.start
        if has_new_steps and not is_in_update and not isinstance(error, Diverged):
            _save_after_error(run, done, error, partial(save_checkpoint, run, done, params, optimizer, ema, scaler))
        if isinstance(error, torch.OutOfMemoryError) and has_new_steps and not _has_checkpoint(run, done):
            raise NoRetry from error
        raise
    if rank() == 0 and not run.steps:  # a lower limit applies to a finished run too
        prune(run, last_finite_step(run, run.steps.start))


def _has_checkpoint(run: Run, step: int) -> bool:
    return (run.folder / f"checkpoint-{step}").is_dir()


def _save_after_error(run: Run, step: int, error: BaseException, save: Callable[..., None]) -> None:
    # Other ranks may be waiting inside the step, unless they have the same error. Rank 0 alone has all of DDP's state.
    is_together = world_size() == 1 or isinstance(error, SharedError)
    can_save_alone = rank() == 0 and not (run.args.sharded or uses_deepspeed())
    if (is_together or can_save_alone) and not _has_checkpoint(run, step):
        with warn_on_error(f"the state after step {step} could not be saved"):
            save(alone=not is_together)
            say(f"saved the state after step {step}: go on with --resume_from_checkpoint latest")


def finish(run: Run, model: Transformer, params: Tensors, ema: Tensors | None) -> None:
    """Write the exports and the model card, and upload them if the schedule has run to its end.

    A run that took no step writes only what is missing, and describes it as the run that trained it would have.
    """
    is_complete = run.steps.stop >= run.total_steps  # or else --stop_at_step has only paused it
    done = run.progress.done
    has_ended_early = done is not None and done != run.steps.stop  # by a `break`
    if done is not None and has_ended_early:
        run = replace(run, steps=range(run.steps.start, done))
        is_complete = True
    if not run.steps and run.resumed:
        run = replace(run, setup=replace(run.setup, args=as_trained(run.args, run.resumed)))
        ema = ema if run.args.use_ema else None
    if from_rank_zero(lambda: bool(run.steps) or not _is_exported(run)):
        _write_final_export(run, model, params, ema, is_complete)
        if rank() == 0:
            with warn_on_error("the model card could not be written"):
                write_model_card(card_facts(run))
    _name_the_best(run)
    say(f"weights after step {run.steps.stop} are in {run.folder}")
    if (repository := run.hub_repository) and is_complete:
        samples = [path for path in sorted(run.folder.glob("samples/step-*")) if SAMPLE_NAME.fullmatch(path.name)]
        wait_for_rank_zero(lambda: push_results(run.args, repository, card_facts(run), samples))
    if has_ended_early:
        say(f"the script has ended the run after step {done} of {run.total_steps}")
    elif not run.steps and run.checkpoint:
        say(
            f"this run did not train, since {run.checkpoint} is already at step {run.steps.stop}. To train on, raise "
            "--max_train_steps or --stop_at_step. For other data or settings, pass another --output_dir"
        )


def _name_the_best(run: Run) -> None:
    """Say which checkpoint is best, if the eval was on held-out clips."""
    by = best_by(vars(run.args))
    if rank() == 0 and run.footage.is_held_out and (best := best_checkpoint(run.folder, by)):
        path, value = best
        say(f"{path.name} is the best checkpoint, with an {by.column} of {value:.5g}: see {run.folder / REPORT}")


def _write_final_export(run: Run, model: Transformer, params: Tensors, ema: Tensors | None, is_complete: bool) -> None:
    origin = {"step": str(run.steps.stop), "run_id": run.record.run_id}
    if not is_complete:
        origin["paused"] = "true"
    refresh_report(run, Pace(run.total_steps, is_running=True))
    from_rank_zero(lambda: _keep_finished_export(run))
    try:
        export(run, run.folder, model, params, ema, origin)
    finally:
        refresh_report(run, Pace(run.total_steps, is_running=False))


def _keep_finished_export(run: Run) -> None:
    """Move aside what an earlier, shorter schedule exported. A longer run may well turn out worse."""
    was_finished = "paused" not in export_header(run.folder)
    if run.steps and was_finished and exported_step(run.folder) != run.steps.stop:
        move_aside(run.folder, exports_in(run.folder))


def _is_exported(run: Run) -> bool:
    """Whether the folder has every export of the run's last step, in the type that is asked for."""
    names = [CARD]
    if has_lora_file(run.folder):
        names += [checkpointing.LORA_FILES[lora_format] for lora_format in run.args.lora_formats]
    if run.args.use_ema:
        names.append("ema")
    has_every_file = exported_step(run.folder) == run.steps.stop and all((run.folder / name).exists() for name in names)
    has_the_type = run.args.save_dtype in (None, run.record.settings.get("save_dtype"))
    would_leak = run.args.push_to_hub and header_names_a_path(export_header(run.folder))
    return has_every_file and has_the_type and not would_leak


def export(
    run: Run,
    folder: Path,
    model: Transformer,
    params: Tensors,
    ema: Tensors | None,
    origin: dict[str, str] | None = None,
) -> None:
    """Write loadable weights into `folder`, and their average into its `ema/`. Every rank calls it.

    `origin` goes into the header.
    """
    layout = describe_model(model, run.base, may_be_whole=run.args.sharded)
    frozen = model.state_dict()
    written = []
    if ema:
        written += _write(run, folder / "ema", ema, layout, run.args.lora_formats, frozen)
        written.append(folder / "ema")
    written += _write(run, folder, params, layout, run.args.lora_formats, frozen, origin)  # last: it names the step

    # What an earlier part of the run exported, and this one does not, would pass for current.
    present = exports_in(folder)
    if ema:
        present += exports_in(folder / "ema")
    stale = [path for path in present if path not in written]
    from_rank_zero(lambda: move_aside(run.folder, stale))


def _write(
    run: Run,
    folder: Path,
    weights: Tensors,
    layout: ExportLayout,
    formats: list[str],
    frozen: Tensors | None = None,
    origin: dict[str, str] | None = None,
) -> list[Path]:
    dtype = DTYPES.get(run.args.save_dtype)
    header = run.record.export_notes | (origin or {})
    return write_exports(folder, weights, layout, run.base, formats, dtype, header, frozen)


def prune(run: Run, last_finite: int) -> None:
    """Remove checkpoints beyond --checkpoints_total_limit. `last_finite` is the last step with a finite loss.

    The best checkpoint stays, and so does the last one of each earlier, shorter schedule. An update can ruin the
    weights, and only the next step's loss shows it. So the newest checkpoint from before `last_finite` stays too.
    """
    with warn_on_error("old checkpoints could not be removed"):
        checkpoints = checkpointing.list_checkpoints(run.folder)
        limit = run.args.checkpoints_total_limit
        keep = []
        if limit and len(checkpoints) > limit:
            intact = [path for path in checkpoints if _counts_towards_limit(run, path)]
            known_good = [path for path in intact if checkpointing.checkpoint_step(path) < last_finite]
            keep = [*intact[-limit:], *known_good[-1:]]
            keep += [path for path in intact if _ended_a_run(run, path)]
            keep += [path for path in checkpoints if path not in intact]  # damaged, or someone's copy
            if best := best_checkpoint(run.folder, best_by(vars(run.args))):
                keep.append(best[0])
        checkpointing.prune_checkpoints(run.folder, limit, keep)


def _ended_a_run(run: Run, path: Path) -> bool:
    """Whether a checkpoint is the last of its schedule, or is where a script's loop ended the run and exported it."""
    try:
        checkpoint = read_checkpoint(path)
    except ValueError:  # another script's
        return False
    if checkpoint.step == checkpoint.record.total_steps:
        return True
    for folder in [run.folder, *run.folder.glob("replaced-*")]:
        header = export_header(folder)
        is_of_checkpoint = (header.get("run_id"), header.get("step")) == (run.record.run_id, str(checkpoint.step))
        if is_of_checkpoint and "paused" not in header:
            return True
    return False


def last_finite_step(run: Run, step: int) -> int:
    """Find the last step, up to `step`, whose update was not skipped."""
    skipped = set()
    with suppress(OSError):
        skipped = {int(row["step"]) for row in read_metrics(run.folder / METRICS) if row.get("skipped") == "1"}
    while step in skipped:
        step -= 1
    return step


def _counts_towards_limit(run: Run, checkpoint: Path) -> bool:
    """Whether a checkpoint counts towards the limit: this process wrote or loaded it, or it passes its checksums."""
    if run.steps.start < checkpointing.checkpoint_step(checkpoint) <= run.steps.stop or checkpoint == run.checkpoint:
        return True
    return _is_intact(checkpoint, (checkpoint / "checkpoint.json").stat().st_ctime_ns)


@cache
def _is_intact(checkpoint: Path, written_at: int) -> bool:
    """Verify a checkpoint, once for each time that it was written."""
    try:
        return checkpointing.verify_checkpoint(checkpoint)["step"] == checkpointing.checkpoint_step(checkpoint)
    except ValueError as error:
        warn(f"{error}, so it does not count towards --checkpoints_total_limit: delete it")
        return False
