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
            ema_losses = _eval_losses(run, model, must_stop)
        losses |= {f"eval_{name}_ema": value for name, value in ema_losses.items()}
    if must_stop():
        return {}

    figures = ", ".join(f"{name} {value:.5f}" for name, value in losses.items())
    say(f"step {step}: {figures}")
    metric = best_by(vars(run.args))
    if metric not in losses:
        raise UserError(f"--best_by: the eval has no number {metric}, only {', '.join(losses)}")
    return losses


def _eval_losses(run: Run, model: Transformer, must_stop: Callable[[], bool]) -> dict[str, float]:
    """Return the mean of each loss over the eval clips, each at the same few noise levels."""
    jobs = list(itertools.product(run.footage.eval, QUANTILES))
    share = even_share(jobs, run.args.context_parallel)
    counted_losses = []
    with devices.evaluating(model):
        for (source, quantile), is_counted in each("evaluating", share, is_quick=True):
            if must_stop():
                return {}
            batch = read_on_every_rank(partial(fixed_batch, run.feed, source, quantile))
            losses = batch_losses(run, model, batch)  # batch.step is always 0, so that the numbers keep one meaning
            if is_counted:
                counted_losses.append(losses)
    return mean_losses(counted_losses)


def mean_losses(losses: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Average each named loss over the micro-batches of all ranks that have that name. Every rank must call this."""
    local_losses = []
    for micro_batch in losses:
        local_losses.append({name: loss.item() for name, loss in micro_batch.items()})

    values_by_name = defaultdict(list)
    for rank_losses in gather(local_losses):
        for numbers in rank_losses:
            for name, value in numbers.items():
                values_by_name[name].append(value)
    return {name: sum(values) / len(values) for name, values in values_by_name.items()}


def samples_due(run: Run, step: int) -> bool:
    """Return whether to write samples after this step. Step 0 shows the model before any training."""
    if not run.samples:
        return False
    if step == 0 or is_due(run, step, run.args.validation_steps):
        return True
    epochs = run.args.validation_epochs
    return bool(epochs) and is_due(run, step, epochs * run.steps_per_epoch)


def write_samples(
    run: Run, step: int, model: Transformer, params: Mapping[str, Tensor], ema: Mapping[str, Tensor] | None
) -> dict[str, Path]:
    """Write each prompt's videos, with the EMA if there is one. Return the paths by their names in the logs."""
    prefix = f"step-{step:06}-"
    try:
        with ema_tools.ema_weights(ema, params), devices.evaluating(model):
            write_videos(run, step, model, run.samples, prefix)
    except torch.OutOfMemoryError:
        warn(f"the samples after step {step} ran out of memory")
        raise
    release_memory()
    barrier()
    names = [job.video.name for job in run.samples]
    return {f"samples/{name}": run.folder / SAMPLES / f"{prefix}{name}.mp4" for name in names}
