"""Find a run's best checkpoint, and describe it for report.html."""

from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from ..files.checkpoints import read_checkpoint
from ..files.metrics import column_points, on_latest_clips, read_metrics
from ..files.run_files import METRICS
from ..model.cogvideox import Base
from ..settings.derived import BestBy, best_by
from ..toolbox import checkpointing
from .commands import how_to_sample
from .curves import Rows

_NO_EVAL = '<span class="soft">With --eval_share, this page would show which checkpoint is best.</span>'


def best_checkpoint(folder: Path, by: BestBy, rows: Rows | None = None) -> tuple[Path, float] | None:
    """Return the checkpoint with the best value in a column of metrics.csv, and that value.

    Only values on the latest eval clips count. Of two equal checkpoints, the later one wins. A caller that has read
    the file gives its `rows`.
    """
    if rows is None:
        rows = read_metrics(folder / METRICS)
    value_at_step = dict(column_points(on_latest_clips(rows), by.column))
    candidates = []
    for path in reversed(checkpointing.list_checkpoints(folder)):
        step = checkpointing.checkpoint_step(path)
        if step in value_at_step:
            candidates.append((path, value_at_step[step]))
    return min(candidates, key=lambda candidate: by.badness(candidate[1]), default=None)


def best_section(folder: Path, settings: Mapping[str, Any], rows: Rows, base: Base | None) -> Iterator[str]:
    """Yield the HTML that names the best checkpoint, or else the latest, with the commands that sample it."""
    by = best_by(settings)
    has_eval = bool(settings.get("eval_steps") or column_points(rows, by.column))
    checkpoints = checkpointing.list_checkpoints(folder)
    if not checkpoints:
        hint = "" if has_eval else f" {_NO_EVAL}"
        yield f"<p>There is no checkpoint yet.{hint}</p>"
        return
    best = best_checkpoint(folder, by, rows)
    path = best[0] if best else checkpoints[-1]
    try:
        checkpoint = read_checkpoint(path)
    except (ValueError, OSError) as error:  # the rest of the page is still worth having
        yield f'<p class="flag">{path.name} cannot be read: {escape(str(error))}</p>'
        return

    if best:
        _, value = best
        # With an EMA, each loss has a second column for the averaged weights. A score is only ever of those.
        ema_value = dict(column_points(rows, f"{by.column}_ema")).get(checkpoint.step)
        is_averaged = checkpoint.has_ema and ema_value is None
        sentences = [f"<b>The best checkpoint is {path.name}</b>, {_how_good(value, by, rows, settings)}"]
        is_held_out = bool(settings.get("eval_data_root") or checkpoint.record.held_out)
        sentences += _caveats(by, is_averaged=is_averaged, ema_value=ema_value, is_held_out=is_held_out)
    else:
        is_averaged = checkpoint.has_ema  # as the run's samples are
        no_best = f"No checkpoint can be called the best until one has an {escape(_number_name(by.column))}."
        sentences = [f"<b>The latest checkpoint is {path.name}.</b>", no_best if has_eval else _NO_EVAL]
    yield f"<p>{' '.join(sentences)}</p>"
    if base:
        yield how_to_sample(checkpoint, base, is_averaged)


def _number_name(column: str) -> str:
    """Return what a sentence calls a column of the eval. Each such name begins with "eval", and so takes "an"."""
    return "eval loss" if column == "eval_loss" else column


def _how_good(value: float, by: BestBy, all_rows: Rows, settings: Mapping[str, Any]) -> str:
    """Return the words that follow the best checkpoint's name: its value, and how that compares with the start."""
    value_at_step = dict(column_points(on_latest_clips(all_rows), by.column))
    baseline = value_at_step.get(0)
    comparison = "" if baseline is None else f" against {baseline:.4g} before training"
    sentences = [f"with an {escape(_number_name(by.column))} of {value:.4g}{comparison}."]
    sentences.append("Higher is better." if by.suffix == ":max" else "Lower is better.")
    if baseline is not None and by.badness(value) > by.badness(baseline):
        start = "the weights of --init_lora" if settings.get("init_lora") else "the base model"
        sentences.append(f'<span class="flag">It is worse than {start}. Try a lower --learning_rate.</span>')
    best_step = min(value_at_step, key=lambda step: by.badness(value_at_step[step]))
    if best_step > 0 and by.badness(value_at_step[best_step]) < by.badness(value):
        sentences.append(f"Step {best_step:,} did better, with {value_at_step[best_step]:.4g}, but has no checkpoint.")
    if len(value_at_step) < len(column_points(all_rows, by.column)):
        sentences.append("The eval clips changed in this run, and only the results on the latest ones are compared.")
    return " ".join(sentences)


def _caveats(by: BestBy, *, is_averaged: bool, ema_value: float | None, is_held_out: bool) -> Iterator[str]:
    """Yield the sentences that say which weights and which clips the best value is of."""
    if is_averaged:
        yield "The value is that of its averaged weights (EMA)."
    elif ema_value is not None:
        yield f"The samples are of the averaged weights (EMA), which have {ema_value:.4g} there."
        yield f"--best_by {escape(by.column)}_ema{by.suffix} would choose by those."
    if not is_held_out:
        yield '<span class="soft">The eval uses training clips, so it cannot show overfitting.</span>'
