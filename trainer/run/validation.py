"""Measure the eval loss at fixed noise, and write sample videos. Neither changes anything in training.

Every rank calls both, because a forward pass of a sharded model needs them all.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..console import each, say, warn
from ..data.batches import fixed_batch
from ..distributed import barrier, even_share, gather, read_on_every_rank
from ..errors import UserError
from ..files.run_files import SAMPLES
from ..library_types import Transformer
from ..model.loading import release_memory
from ..settings.derived import best_by
from ..toolbox import devices, ema_tools
from .dataset import QUANTILES
from .losses import batch_losses
from .run import Run, is_due
from .videos import write_videos


def mean_losses(found: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Average each number over the micro-batches of all ranks that have it. Every rank calls it."""
    mine = [{name: value.item() for name, value in numbers.items()} for numbers in found]
    values = defaultdict(list)
    for numbers in itertools.chain.from_iterable(gather(mine)):
        for name, value in numbers.items():
            values[name].append(value)
    return {name: sum(own) / len(own) for name, own in values.items()}


def evaluate(
    run: Run,
    step: int,
    model: Transformer,
    params: Mapping[str, Tensor],
    ema: Mapping[str, Tensor] | None,
    must_stop: Callable[[], bool],
) -> dict[str, float]:
    """Measure `eval_loss`, and `eval_loss_ema` if there is an EMA.

    Any other number that the script's loss returns comes too, named likewise. If the run `must_stop`, there are none.
    """
    losses = {f"eval_{name}": value for name, value in _eval_losses(run, model, must_stop).items()}
    if ema:
        with ema_tools.ema_weights(ema, params):
            losses |= {f"eval_{name}_ema": value for name, value in _eval_losses(run, model, must_stop).items()}
    if must_stop():
        return {}
    say(f"step {step}: " + ", ".join(f"{name} {value:.5f}" for name, value in losses.items()))
    if (wanted := best_by(vars(run.args))) not in losses:
        raise UserError(f"--best_by: the eval has no number {wanted}, only {', '.join(losses)}")
    return losses


def samples_due(run: Run, step: int) -> bool:
    args = run.args
    intervals = (args.validation_steps, args.validation_epochs and args.validation_epochs * run.steps_per_epoch)
    return bool(run.samples) and (step == 0 or any(is_due(run, step, every) for every in intervals))


def write_samples(
    run: Run, step: int, model: Transformer, params: Mapping[str, Tensor], ema: Mapping[str, Tensor] | None
) -> dict[str, Path]:
    """Write each prompt's videos, with the average if there is one. Returns their paths."""
    prefix = f"step-{step:06}-"
    try:
        with ema_tools.ema_weights(ema, params), devices.evaluating(model):
            write_videos(run, step, model, run.samples, prefix)
    except torch.OutOfMemoryError:
        warn(f"the samples after step {step} ran out of memory")
        raise
    release_memory()
    barrier()
    return {f"samples/{job.video.name}": run.folder / SAMPLES / f"{prefix}{job.video.name}.mp4" for job in run.samples}


def _eval_losses(run: Run, model: Transformer, must_stop: Callable[[], bool]) -> dict[str, float]:
    jobs, found = [(source, quantile) for source in run.footage.eval for quantile in QUANTILES], []
    mine = even_share(jobs, run.args.context_parallel)
    with devices.evaluating(model):
        for (source, quantile), counts in each("evaluating", mine, is_quick=True):
            if must_stop():
                return {}
            batch = read_on_every_rank(partial(fixed_batch, run.feed, source, quantile))
            losses = batch_losses(run, model, batch)  # its step is always 0, so that the numbers keep one meaning
            if counts:
                found.append(losses)
    return mean_losses(found)
