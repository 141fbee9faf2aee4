"""The training command that suits a prepared folder."""

import math
import shlex
from contextlib import suppress
from pathlib import Path

from trainer.data.clips import locate, row_options
from trainer.errors import UserError
from trainer.video import scan_video

from .table import Row

NATIVE_SECONDS = 49 / 8  # of 2b and 5b


def training_command(root: Path, rows: list[Row]) -> str:
    lengths, ratios = _lengths_and_ratios(root, rows)
    flags = ["--pretrained_model_name_or_path zai-org/CogVideoX-5b", f"--data_root {shlex.quote(str(root))}"]
    flags += ["--output_dir my-lora", "--id_token zxq"]
    is_short = any(length < NATIVE_SECONDS - 0.1 for length in lengths)
    if is_short or any(abs(math.log(ratio / 1.5)) > 0.2 for ratio in ratios):
        flags.append("--auto_buckets")
    if any(length >= 2 * NATIVE_SECONDS for length in lengths):
        flags.append("--windows 0")
    steps = min(4000, max(1000, 250 * round(len(rows) * 30 / 250)))  # each row comes up about 30 times
    flags += ["--rank 64", f"--max_train_steps {steps}", "--checkpointing_steps 250", "--eval_steps 250"]
    return " ".join(["python train_cogvideox_lora.py", *flags, "--resume_from_checkpoint latest"])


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
