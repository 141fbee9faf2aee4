"""The lengths that suit a model, and the training command that suits a prepared folder."""

import math
import os
from contextlib import suppress
from pathlib import Path

from trainer.console import command_line
from trainer.data.clips import MASK_ENDING, is_mask_label, locate, row_options
from trainer.data.frames import SHORTEST
from trainer.errors import UserError
from trainer.model.cogvideox import Base
from trainer.model.lora import BLOCK_TARGETS
from trainer.model.subsets import takes_subsets, usual_count
from trainer.video import scan_video

from .record import Rules, read_entries
from .table import Row, name_of

NATIVE_SECONDS = 49 / 8  # of 2b and 5b
# The winner of `make quality`, as in examples/lora-fast.yaml.
_RECIPE = f"--rank 64 --target_modules {' '.join(BLOCK_TARGETS)} --learning_rate 2e-4 --lr_scheduler linear"
_RECIPE += " --lr_warmup_steps 100 --max_grad_norm 0.01 --adam_beta1 0.5"


def rules_for(base: Base | None, keep_whole: bool) -> Rules:
    """Choose what is too short for a model, and whether it learns from stills."""
    if not base:
        return Rules(keep_whole)
    shortest = (base.native_shape.frames - 1) / base.native_fps if base.has_one_shape else SHORTEST
    return Rules(keep_whole, shortest, takes_stills=not base.takes_image)


def native_seconds(base: Base | None) -> float:
    return base.native_shape.frames / base.native_fps if base else NATIVE_SECONDS


def training_command(root: Path, rows: list[Row], model: str | None = None, base: Base | None = None) -> str:
    """Write the command that trains this model, or 5b, on the table."""
    (lengths, ratios), seconds = _lengths_and_ratios(root, rows), native_seconds(base)
    ratio = base.native_shape.width / base.native_shape.height if base else 1.5
    output = root.resolve() if root.name in ("", "..") else root  # beside the data, so that each set has its own
    flags = [command_line("--pretrained_model_name_or_path", model or "zai-org/CogVideoX-5b", "--data_root", root)]
    flags += [command_line("--output_dir", f"{output}-lora"), "--id_token zxq"]
    is_other_shape = any(length < seconds - 0.1 for length in lengths)
    is_other_shape = is_other_shape or any(abs(math.log(own / ratio)) > 0.2 for own in ratios)
    if is_other_shape and not (base and base.has_one_shape):
        flags.append("--auto_buckets")
    record, names = read_entries(root), {name_of(root, row) for row in rows}
    if any(Rules(*record.get(name, {}).get("rules") or ()).keep_whole for name in names):
        flags.append("--keep_whole")
    elif any(length >= 2 * seconds for length in lengths):
        flags.append("--windows 0")
    masks = [name for name in record if is_mask_label(name) and locate(root, name).exists()]
    masked = {os.path.splitext(name)[0].removesuffix(MASK_ENDING) for name in masks}
    has_mask = [os.path.splitext(name)[0] in masked for name in names]
    if any(has_mask):
        flags.append("--masks ." if all(has_mask) else "--masks . --allow_missing_masks")
    steps = min(3000, max(750, 250 * round(len(rows) * 22 / 250)))  # each row comes up about 22 times
    flags.append(_RECIPE)
    has_long_clip = any(length >= 0.75 * seconds for length in lengths)  # a short one has no frames to spare
    if has_long_clip and (count := _frames_to_keep(base)):
        flags.append(f"--frame_schedule {count}:0.7")
    flags += [f"--max_train_steps {steps}", "--checkpointing_steps 250", "--eval_share 0.1"]
    return " ".join(["python train_cogvideox_lora.py", *flags, "--resume_from_checkpoint latest"])


def _frames_to_keep(base: Base | None) -> int | None:
    """Choose --frame_schedule's count for a model, or for 5b. None means that it cannot leave frames out."""
    if not base:
        return 7
    count, fewest = usual_count(base, base.native_shape), 2 if base.takes_image else 1
    return count if takes_subsets(base) and count >= fewest else None


def _lengths_and_ratios(root: Path, rows: list[Row]) -> tuple[list[float], list[float]]:
    """The seconds of each window, and the proportions of some of the rows. Training will name a row that is wrong."""
    lengths, ratios = [], []
    for index, row in enumerate(rows):
        with suppress(UserError, OSError):
            options = row_options(row)
            if options["end"]:
                lengths.append(options["end"] - (options["start"] or 0))
            if options["crop"]:
                ratios.append(options["crop"][0] / options["crop"][1])
            elif index % (1 + len(rows) // 50) == 0:
                scan = scan_video(locate(root, row["file_name"]), seconds=0)
                ratios.append(scan.width / scan.height)
    return lengths, ratios
