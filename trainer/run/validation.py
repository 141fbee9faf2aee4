"""Run the eval, which is the loss at fixed noise and the script's scores, and write sample videos.

Every rank calls both, because a forward pass of a sharded model needs them all.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..console import each, say, warn, warn_once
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
from .run import Run
from .scores import column_means, score_clips, summarize
from .videos import write_videos


class Evaluation(NamedTuple):
    """What one eval gives."""

    numbers: dict[str, float]  # of all the clips, each named eval_NAME
    by_clip: list[dict[str, Any]]  # each clip's own losses and scores
    videos: dict[str, Path]  # from the script's `score`, by their names in the logs


def run_eval(
    run: Run,
    model: Transformer,
    params: Mapping[str, Tensor],
    ema: Mapping[str, Tensor] | None,
    *,
    step: int,
    video_name: str,
    must_stop: Callable[[], bool],
) -> Evaluation | None:
    """Measure each number of the script's loss, and its scores. Return None if the run `must_stop` before that ends.

    With an EMA, each loss is measured again as NAME_ema, and the scores are of the averaged weights, as samples are.
    """
    by_clip = _losses_by_clip(run, model, must_stop)
    with ema_tools.ema_weights(ema, params):
        if ema:
            for losses, ema_losses in zip(by_clip, _losses_by_clip(run, model, must_stop)):
                losses.update({f"{name}_ema": value for name, value in ema_losses.items()})
        scored = score_clips(run, model, video_name, must_stop) if run.script.score else []
    if scored is None or must_stop():
        return None

    numbers = column_means(by_clip)
    videos = {}
    if scored:
        scores = summarize(run, [result.row for result in scored])
        _check_names(numbers, scores, [result.row for result in scored])
        numbers |= scores
    for row, result in zip(by_clip, scored):
        row.update(result.row)
        videos.update(result.videos)

    numbers = {f"eval_{name}": value for name, value in numbers.items()}
    figures = ", ".join(f"{name} {value:.5f}" for name, value in numbers.items())
    say(f"step {step}: {figures}")
    _check_best_by(run, numbers)
    return Evaluation(numbers, by_clip, videos)


def _losses_by_clip(run: Run, model: Transformer, must_stop: Callable[[], bool]) -> list[dict[str, float]]:
    """Return each eval clip's losses, as their means over the same few noise levels. All ranks get all clips'."""
    sources = run.footage.eval
    jobs = list(itertools.product(range(len(sources)), QUANTILES))
    share = even_share(jobs, run.args.context_parallel)
    by_job = {}
    with devices.evaluating(model):
        for (index, quantile), is_counted in each("evaluating", share, is_quick=True):
            if must_stop():
                return []
            batch = read_on_every_rank(partial(fixed_batch, run.feed, sources[index], quantile))
            losses = batch_losses(run, model, batch)  # batch.step is always 0, so that the numbers keep one meaning
            if is_counted:
                by_job[index, quantile] = {name: loss.item() for name, loss in losses.items()}
    for of_rank in gather(by_job):
        by_job |= of_rank
    return [column_means([by_job[index, quantile] for quantile in QUANTILES]) for index in range(len(sources))]


def _check_names(losses: Mapping[str, float], scores: Mapping[str, float], rows: list[dict[str, Any]]) -> None:
    """Raise if a score would take the column of a loss, or of the eval clips' number."""
    taken = {*losses, "clips"}
    for name in itertools.chain(scores, *rows):
        if name in taken:
            raise UserError(f"the script has a score named {name}, and eval_{name} is logged already: rename it")


def _check_best_by(run: Run, numbers: Mapping[str, float]) -> None:
    """Raise if --best_by names no number of the eval. If its direction may be a mistake, say which one holds."""
    by = best_by(vars(run.args))
    if by.column not in numbers:
        raise UserError(f"--best_by: the eval has no number {by.column}, only {', '.join(numbers)}")
    if not by.suffix and "loss" not in by.column and run.steps:
        name = by.column.removeprefix("eval_")
        warn_once(
            f"--best_by {name} keeps the checkpoint where that is lowest. Say {name}:max for the highest, or {name}:min"
        )


def mean_losses(losses: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Average each named loss over the micro-batches of all ranks that have that name. Every rank must call this."""
    local_losses = []
    for micro_batch in losses:
        local_losses.append({name: loss.item() for name, loss in micro_batch.items()})
    return column_means([numbers for of_rank in gather(local_losses) for numbers in of_rank])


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
