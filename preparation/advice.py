"""The lengths that suit a model, and the training command that suits a prepared folder."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainer.console import HOME, as_installed, command_line
from trainer.data.clips import MASK_ENDING, is_mask_label, locate
from trainer.data.columns import row_options
from trainer.data.frames import SHORTEST
from trainer.data.prepared import read_entries
from trainer.errors import UserError
from trainer.model.cogvideox import Base
from trainer.model.subsets import takes_subsets, usual_count

from .record import Rules
from .table import Row, name_of

NATIVE_SECONDS = 49 / 8  # of 2b and 5b
RECOMMENDED = HOME / "examples/lora-fast.yaml"


def rules_for(base: Base | None, keep_whole: bool) -> Rules:
    """Choose what is too short for a model, and whether it learns from stills."""
    if not base:
        return Rules(keep_whole)
    shortest = (base.native_shape.frames - 1) / base.native_fps if base.has_one_shape else SHORTEST
    return Rules(keep_whole, shortest, takes_stills=not base.takes_image)


def native_seconds(base: Base | None) -> float:
    return base.native_shape.frames / base.native_fps if base else NATIVE_SECONDS


def training_command(root: Path, rows: list[Row], model: str | None = None, base: Base | None = None) -> str:
    """Write the recommended settings as a command, with what suits this table and this model, or else 5b."""
    recommended = yaml.load(RECOMMENDED.read_text(encoding="utf-8"), yaml.BaseLoader)
    lengths, seconds = _lengths(rows), native_seconds(base)
    output = root.resolve() if root.name in ("", "..") else root  # beside the data, so that each set has its own
    flags: dict[str, Any] = {"pretrained_model_name_or_path": model or recommended["pretrained_model_name_or_path"]}
    flags |= {"data_root": root, "output_dir": f"{output}-lora", "id_token": "zxq"}

    record, names = read_entries(root), {name_of(root, row) for row in rows}
    if any(Rules(*record.get(name, {}).get("rules") or ()).keep_whole for name in names):
        flags["keep_whole"] = []
    elif any(length >= 2 * seconds for length in lengths):
        flags["windows"] = 0
    masks = [name for name in record if is_mask_label(name) and locate(root, name).exists()]
    masked = {os.path.splitext(name)[0].removesuffix(MASK_ENDING) for name in masks}
    has_mask = [os.path.splitext(name)[0] in masked for name in names]
    if any(has_mask):
        flags |= {"masks": "."} if all(has_mask) else {"masks": ".", "allow_missing_masks": []}

    flags |= {name: value for name, value in recommended.items() if name not in flags}
    flags["max_train_steps"] = min(3000, max(750, 250 * round(len(rows) * 22 / 250)))  # each row about 22 times
    if not any(length >= 0.75 * seconds for length in lengths):  # a short clip has no frames to spare
        del flags["frame_schedule"]
    elif base and (count := _frames_to_keep(base)):
        flags["frame_schedule"] = re.sub(r"^\d+", str(count), flags["frame_schedule"][0])
    elif base:
        del flags["frame_schedule"]

    words: list[Any] = as_installed("python train_cogvideox_lora.py").split()
    for name, value in flags.items():
        words += [f"--{name}", *(value if isinstance(value, list) else [value])]
    return command_line(*words)


def _frames_to_keep(base: Base) -> int | None:
    """Choose --frame_schedule's count for a model. None means that it cannot leave frames out."""
    count, fewest = usual_count(base, base.native_shape), 2 if base.takes_image else 1
    return count if takes_subsets(base) and count >= fewest else None


def _lengths(rows: list[Row]) -> list[float]:
    """The seconds of each window. Training will name a row that is wrong."""
    lengths = []
    for row in rows:
        with suppress(UserError):
            options = row_options(row)
            if options["end"]:
                lengths.append(options["end"] - (options["start"] or 0))
    return lengths
