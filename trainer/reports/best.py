"""Find a run's best checkpoint, and describe it for report.html."""

from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

from ..files.metrics import column_points, on_latest_clips, read_metrics
from ..files.run_files import EXTRA_FILE, METRICS
from ..model.adapter_files import has_lora_file
from ..settings.derived import BestBy, best_by
from ..toolbox import checkpointing
from .commands import export_command
from .curves import Rows


def best_checkpoint(folder: Path, by: BestBy) -> tuple[Path, float] | None:
    """Return the checkpoint with the best value in a column of metrics.csv, and that value.

    Only values on the latest eval clips count. Of two equal checkpoints, the later one wins.
    """
    rows = on_latest_clips(read_metrics(folder / METRICS))
    value_at_step = dict(column_points(rows, by.column))
    candidates = []
    for path in reversed(checkpointing.list_checkpoints(folder)):
        step = checkpointing.checkpoint_step(path)
        if step in value_at_step:
            candidates.append((path, value_at_step[step]))
    return min(candidates, key=lambda candidate: by.badness(candidate[1]), default=None)


def best_section(folder: Path, settings: Mapping[str, Any], all_rows: Rows) -> str:
    """Name the best checkpoint, where its weights are, and what its eval loss does not show."""
    by = best_by(settings)
    column = by.column
    rows = on_latest_clips(all_rows)
    loss_at_step = dict(column_points(rows, column))
    if not loss_at_step:
        return '<p class="soft">With --eval_share, this page shows whether it learns, and the best checkpoint.</p>'
    best = best_checkpoint(folder, by)
    if not best:
        return '<p class="soft">No checkpoint has an eval loss yet: --eval_steps must divide its step.</p>'
    checkpoint, loss = best

    loss_name = "eval loss" if column == "eval_loss" else escape(column)
    baseline = loss_at_step.get(0)
    comparison = "" if baseline is None else f" against {baseline:.4g} before training"
    sentences = [f"<b>The best checkpoint is {checkpoint.name}</b>, with an {loss_name} of {loss:.4g}{comparison}."]
    if baseline is not None and by.badness(loss) > by.badness(baseline):
        sentences.append('<span class="flag">That is worse than the base model. Try a lower --learning_rate.</span>')
    if len(loss_at_step) < len(column_points(all_rows, column)):
        sentences.append("The eval clips changed in this run, and only losses on the latest ones are compared.")

    # With an EMA, each loss has a second column for the averaged weights. A score is only ever of those.
    ema_loss_at_step = dict(column_points(rows, f"{column}_ema"))
    ema_loss = ema_loss_at_step.get(checkpointing.checkpoint_step(checkpoint))
    info = checkpointing.read_checkpoint_info(checkpoint)
    sentences.append(_where_the_weights_are(checkpoint, is_ema=info["ema"] and ema_loss is None))
    if ema_loss is not None:
        sentences.append(
            f"The samples are of the averaged weights (EMA), which have {ema_loss:.4g} there. "
            f"--best_by {escape(column)}_ema{by.suffix} would choose by those."
        )
    is_held_out = settings.get("eval_data_root") or info.get("held_out")
    if not is_held_out:
        sentences.append('<span class="soft">That loss is on training clips, so it cannot show overfitting.</span>')
    return f"<p>{' '.join(sentences)}</p>"


def _where_the_weights_are(checkpoint: Path, is_ema: bool) -> str:
    if is_ema:
        return f"For its averaged weights, run {export_command(checkpoint, 'best')}, and take those in ema/."
    if not has_lora_file(checkpoint):
        return f"For its weights, run {export_command(checkpoint, 'best')}."
    paths = [checkpoint / checkpointing.LORA_FILES["diffusers"], checkpoint / EXTRA_FILE]
    files = [f"<code>{escape(str(path))}</code>" for path in paths if path.is_file()]
    return f"Its weights are in {' together with '.join(files)}."
