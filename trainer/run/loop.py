"""What surrounds a script's training loop: retries, signals, the check for NaNs, and what follows each step."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..console import say, warn, warn_on_error
from ..data.batches import Feed, sources_at
from ..distributed import any_rank, rank, read_on_every_rank, world_size
from ..engine.ddp import uses_deepspeed
from ..engine.offload import release_pinned_memory
from ..errors import Diverged, NoRetry, RunError, Stalled, first_few, format_gib
from ..library_types import Transformer
from ..model.cogvideox import Base, Batch
from ..model.exports import export_record
from ..model.loading import release_memory
from ..plan.advice import advice_for
from ..plan.search import Budget, Plan, plan_step
from ..settings.asked import with_changes
from ..signals import is_stop_requested, stop_requests
from ..toolbox import checkpointing, samplers
from .eval_only import eval_only
from .folder import keep_script_copy
from .kept import drop_gradients, ready_gradients
from .logs import history, open_log
from .model_state import ModelState
from .run import Run, is_due, samples_due
from .sample_only import sample_only
from .saving import Tensors, export, save_checkpoint, save_on_error
from .script import Script, script_texts, seed_torch, settings_for
from .start import start_run
from .validation import run_eval, write_samples

MAX_BAD_STEPS = 5  # in a row
MAX_ATTEMPTS = 4
_IDLE_STEPS = 20  # after which every trainable weight should have had a gradient


def run_training(train: Callable[[Run], None], args: Namespace, base: Base, script: Script) -> None:
    """Check the data, plan the memory and encode the clips, all in `start_run`, and then call `train(run)`.

    If the GPU runs out of memory, the finished steps are saved and `train` is called again with a leaner plan.
    With --sample_only it writes videos instead, and with --max_train_steps 0 it only evaluates.
    """
    args = settings_for(script, args)
    if args.sample_only:
        return sample_only(args, base, script)
    if args.max_train_steps == 0:
        return eval_only(args, base, script)
    texts = script_texts(script, train)
    leaner = None
    for attempt in range(1, MAX_ATTEMPTS + 1):
        with start_run(args, base, script, texts, leaner) as run:
            checkpoints_before = _checkpoints_with_times(run.folder)
            try:
                return train(run)
            except Stalled as error:  # the finished steps are saved by now
                return say(f"stopped, as {error}")
            except torch.OutOfMemoryError as error:
                leaner = _leaner_budget(run.plan)
                if attempt == MAX_ATTEMPTS or isinstance(error, NoRetry) or not _can_retry(run.plan, leaner):
                    raise RunError(_out_of_memory_advice(run.plan, leaner)) from error
        # A run that has saved nothing new goes back to the checkpoint that it began at, which may not be the latest.
        has_saved = _checkpoints_with_times(run.folder) - checkpoints_before
        if has_saved or not run.checkpoint:
            args = with_changes(args, resume_from_checkpoint="latest")
        warn(f"out of memory: going on with a leaner plan, within {leaner.gib:.3g} GiB")
        del run  # it holds the model, as the error's traceback did
        release_memory()
        release_pinned_memory()  # or the next plan would find it taken


def _can_retry(plan: Plan, leaner: Budget) -> bool:
    """Whether the run can start again by itself within this budget. It cannot if --recompute has fixed the modes."""
    is_alone = world_size() == 1 and not uses_deepspeed()  # or other ranks are waiting
    return is_alone and not plan.asked and plan_step(plan.job, leaner).fits


def _out_of_memory_advice(plan: Plan, leaner: Budget) -> str:
    return (
        f"out of memory, though {format_gib(plan.peak)} was planned (is another program using the GPU?). "
        f"Aim for --memory_budget {leaner.gib:.3g}. {advice_for(replace(plan, budget=leaner))} "
        "Checkpoints are intact: go on with --resume_from_checkpoint latest"
    )


def _leaner_budget(plan: Plan) -> Budget:
    """Find the budget whose plan takes 15% less than this one."""
    used_share = plan.peak / plan.budget.room
    return replace(plan.budget, gib=0.85 * used_share * plan.budget.gib)


def _checkpoints_with_times(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in checkpointing.list_checkpoints(folder)}


def step_batches(run: Run, step: int) -> list[Batch]:
    """Return this rank's micro-batches for a step, counted from 0. Those of the next step are then drawn in a thread.

    The ranks of a context-parallel group get the same ones.
    """
    assert run.draw
    return read_on_every_rank(partial(run.draw, run.feed, step))


@contextmanager
def monitor(
    run: Run,
    model: Transformer,
    params: Tensors,
    optimizer: Optimizer,
    ema: Tensors | None,
    scaler: GradScaler | None = None,
) -> Iterator[tuple[Callable[..., None], Callable[..., AbstractContextManager[bool]], Callable[..., bool]]]:
    """Watch over a training loop: if an error ends it, the finished steps are saved first. Yields three functions.

    `log(done, name=value)` records numbers in metrics.csv, the report and the trackers.
    `guard_update(step, loss, norm)` is a context for the lines that change the weights. It yields whether they may run.
    `after_step(done, evaluate=, save=, sample=)` does those that are true, and says whether a signal asks to stop.
    An argument that is left out follows the flags. All ranks must pass the same.
    """
    args = run.args
    check_finite_step = update_guard(run.feed, scaler)
    idle = set(params)  # those that have had no gradient so far
    last_idle_step = min(run.steps.start + _IDLE_STEPS, run.steps.stop)
    run.progress.for_export = export_record(model, run.base, may_be_whole=args.sharded)
    state = ModelState(model)
    if run.checkpoint:
        state.load(run.checkpoint, run.device)
    kept = run.setup.kept
    kept.settle()
    run.progress.model_state = state
    run.progress.done = run.steps.start
    if run.resumed and run.resumed.owes_eval:
        run.progress.owes_eval = run.steps.start not in history(run, "eval_loss")
    last_saved = run.steps.start

    @contextmanager
    def guard_update(step: int, loss: float, norm: float) -> Iterator[bool]:
        norm_of_kept = ready_gradients(kept, model, scaler)
        is_finite = check_finite_step(step, loss, math.hypot(norm, norm_of_kept))
        idle.difference_update([name for name in idle if params[name].grad is not None])
        # If all seem idle, then DeepSpeed or an offloaded optimizer has taken the gradients away.
        if step + 1 == last_idle_step and 0 < len(idle) < len(params):
            warn(f"these require a gradient, but so far the loss does not depend on them: {first_few(sorted(idle))}")
        with updating(step, is_finite):  # tells save_on_error that the weights are in mid-change
            yield is_finite
            if not is_finite:
                drop_gradients(kept, model)
            elif run.script.after_update:
                run.script.after_update(run.setup, model, step)
            finish_step(step + 1)

    def finish_step(done: int) -> None:
        run.progress.done = done
        state.settle()
        kept.settle()

    def save_once(done: int) -> None:
        nonlocal last_saved
        if done != last_saved:
            save_checkpoint(run, done, params, optimizer, ema, scaler)
            last_saved = done

    def must_stop() -> bool:  # a signal may come with a deadline, so this is asked before each slow thing
        return any_rank(is_stop_requested())

    def log_eval(done: int) -> None:
        run.progress.owes_eval = True  # if the run ends before this eval does, a resume makes up for it
        with state.left_unchanged(), kept.left_unchanged():
            result = run_eval(run, model, params, ema, step=done, video_name=f"step-{done:06}", must_stop=must_stop)
        if result:
            log(done, **result.numbers, videos=result.videos)
            run.progress.owes_eval = False

    def log_samples(done: int) -> None:
        if run.samples and not must_stop():
            with state.left_unchanged(), kept.left_unchanged():
                videos = write_samples(run, done, model, params, ema)
            log(done, videos=videos)

    def after_step(
        done: int, *, evaluate: bool | None = None, save: bool | None = None, sample: bool | None = None
    ) -> bool:
        if evaluate is None:
            evaluate = is_due(run, done, args.eval_steps)
        if sample is None:
            sample = samples_due(run, done)
        if save is None:
            save = sample or is_due(run, done, args.checkpointing_steps)

        # The eval comes first, so that the checkpoint has its numbers. Samples come last, since they may fail.
        finish_step(done)
        if evaluate:
            log_eval(done)
        if save or done == run.steps.stop:
            save_once(done)
        if args.export_steps and done % args.export_steps == 0 and not must_stop():
            export(run, run.folder / f"export-{done}", model, params, ema)
        if sample:
            log_samples(done)
        if not must_stop():
            _seed_next_step(run, done)
            return False
        save_once(done)
        say(f"stopped after step {done}; go on with --resume_from_checkpoint latest")
        return True

    with open_log(run) as log, stop_requests(), save_on_error(run, params, optimizer, ema, scaler) as updating:
        if run.steps and rank() == 0:
            with warn_on_error("the run keeps no copy of its script"):
                keep_script_copy(run.folder, run.script_texts)
        if not run.resumed:  # how the base model does, for comparison
            log(0)
            if args.eval_steps:
                log_eval(0)
            if run.progress.owes_eval:  # no later step could make up for this one
                raise Stalled("a signal came before the first step")
            log_samples(0)
        elif run.progress.owes_eval:
            log_eval(run.steps.start)
        _seed_next_step(run, run.steps.start)
        yield log, guard_update, after_step
        finish_step(run.progress.done)
        save_once(run.progress.done)  # the loop may have ended with a `break`


def _seed_next_step(run: Run, step: int) -> None:
    """Seed torch's own generator, so that a script's own loader differs between ranks, and resumes exactly."""
    data_rank = rank() // run.args.context_parallel
    seed_torch(samplers.keyed_generator(run.args.seed, step, "rank", data_rank).initial_seed(), run.device)


def update_guard(feed: Feed, scaler: torch.amp.GradScaler | None = None) -> Callable[[int, float, float], bool]:
    """Make a function of (step, loss, gradient norm) that says whether the update may be applied.

    Give it values that are the same on all ranks, and they all decide alike.
    """
    in_a_row = 0

    def check_finite_step(step: int, loss: float, norm: float) -> bool:
        nonlocal in_a_row
        if math.isfinite(loss) and math.isfinite(norm):
            in_a_row = 0
            return True
        if math.isfinite(loss) and scaler and scaler.get_scale() > 1:
            return False  # fp16's loss scale was too high, which is how the scaler finds its level
        in_a_row += 1
        names = dict.fromkeys(source.clip.name for source in sources_at(feed, step))
        clips = first_few(list(names), 16)
        warn(f"step {step + 1} is skipped: loss {loss:.4g}, gradient norm {norm:.4g}. Its clips: {clips}")
        if in_a_row == MAX_BAD_STEPS:
            raise Diverged(
                f"{in_a_row} steps in a row had a non-finite loss or gradient (the last on {clips}). Check those "
                f"clips, or resume from a checkpoint before step {step + 1 - in_a_row} with a lower --learning_rate "
                "or --mixed_precision bf16 (or no, on a GPU without it)"
            )
        return False

    return check_finite_step
