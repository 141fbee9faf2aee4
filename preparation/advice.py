"""The lengths that suit a model, and the training command that suits a prepared folder."""

import os
from pathlib import Path
from typing import Any

import yaml

from trainer.console import HOME, as_installed, command_line
from trainer.data.clips import MASK_ENDING, is_mask_label, locate
from trainer.data.frames import SHORTEST
from trainer.data.prepared import read_entries
from trainer.model.cogvideox import Base
from trainer.settings.warnings import COMFYUI_SCALE, comfyui_scale_advice

from .record import Rules, Target
from .table import Row, name_of

RECOMMENDED = HOME / "examples/lora-fast.yaml"


def rules_for(base: Base | None, keep_whole: bool) -> Rules:
    """Choose what is too short for a model, and whether it learns from stills."""
    if not base:
        return Rules(keep_whole)
    shortest = SHORTEST
    if base.has_one_shape:
        shortest = (base.native_shape.frames - 1) / base.native_fps
    return Rules(keep_whole, shortest, takes_stills=not base.takes_image)


def target_for(base: Base | None) -> Target:
    """Return the shape and the frame rate that a model trains at, or else those of 5b."""
    return Target(base.native_shape, base.native_fps) if base else Target()


def training_command(root: Path, rows: list[Row], model: str | None = None, base: Base | None = None) -> str:
    """Write the recommended settings as a command, with what suits this table and this model, or else 5b."""
    recommended = yaml.load(RECOMMENDED.read_text(encoding="utf-8"), yaml.BaseLoader)
    named_root = root.resolve() if root.name in ("", "..") else root
    flags: dict[str, Any] = {
        "pretrained_model_name_or_path": model or recommended["pretrained_model_name_or_path"],
        "data_root": root,
        "output_dir": f"{named_root}-lora",  # beside the data, so that each set has its own
        "id_token": "zxq",
    }
    flags |= _mask_flags(root, rows)
    if base and base.takes_image and comfyui_scale_advice(base.image_latent_scale):
        flags["image_latent_scale"] = COMFYUI_SCALE  # the guide ends in ComfyUI, and sample.py follows the weights
    flags |= {name: value for name, value in recommended.items() if name not in flags}
    steps = 250 * round(len(rows) * 22 / 250)  # each row about 22 times, as a round number
    flags["max_train_steps"] = min(3000, max(750, steps))

    words: list[Any] = as_installed("python train_cogvideox_lora.py").split()
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{name}", *values]
    return command_line(*words)


def _mask_flags(root: Path, rows: list[Row]) -> dict[str, Any]:
    """Return the flags that use the masks which lie beside the rows' files, if there are any."""
    masks = [name for name in read_entries(root) if is_mask_label(name) and locate(root, name).exists()]
    masked_stems = {os.path.splitext(name)[0].removesuffix(MASK_ENDING) for name in masks}
    has_mask = [os.path.splitext(name_of(root, row))[0] in masked_stems for row in rows]
    if not any(has_mask):
        return {}
    if all(has_mask):
        return {"masks": "."}
    return {"masks": ".", "allow_missing_masks": []}  # a flag that takes no values
