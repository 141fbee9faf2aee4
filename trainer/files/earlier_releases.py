"""Turn what earlier releases stored into what today's would have. No other file of the trainer knows of them.

Everything here takes plain data and returns plain data. CHANGELOG.md names the releases by their commits: the first is
fdba23b, the second afbaf1e, the third 759d366 and the fourth ef6b539.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import UserError, without_url_secrets
from ..toolbox import schedules

# Only a file that a run wrote holds all of these, and every release had them.
_IN_EVERY_STORED_CONFIG = {"nccl_timeout", "prodigy_safeguard_warmup", "plan_ranks", "logging_dir"}
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"

# ---- checkpoint.json ----


def upgrade_checkpoint(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's description with today's fields. One that its release did not record is None."""
    settings = without_url_secrets(info["settings"])  # all four stored those keys
    data_rules = settings.pop("data_rules", 1)  # only the fourth had this flag
    if settings.get("use_ema") and settings.get("ema_power") is None:
        settings["ema_power"] = 0.0  # until the fourth, the decay was constant unless a flag said otherwise

    upgraded = {
        "total_steps": settings.get("max_train_steps"),
        "export_notes": _header_of_first_release(settings),
        # Until the fourth, each bucket got a whole step in every epoch, and frames were chosen without the masks.
        "had_other_order": "data_files" not in info and data_rules == 1,
        **info,
        "settings": settings,
    }
    if not isinstance(info.get("code"), dict):  # a hash of the bytecode, which cannot be compared with a text's
        upgraded["code"] = None
    return upgraded


def _header_of_first_release(settings: Mapping[str, Any]) -> dict[str, str]:
    """Work out the header of the exports, which the first release did not record."""
    shape = "x".join(str(settings.get(name)) for name in ("max_num_frames", "height", "width"))
    buckets = settings.get("video_resolution_buckets")
    if buckets and isinstance(buckets, list):
        videos = [bucket for bucket in buckets if not str(bucket).startswith("1x")]
        shape = (videos or buckets)[0]
    header = {
        "shape": shape,
        "fps": settings.get("fps"),
        "image_latent_scale": settings.get("image_latent_scale"),
        "trigger": settings.get("id_token"),
    }
    return {key: str(value) for key, value in header.items() if value}


def adapter_scales_without_layout(alpha: float, shapes: Mapping[str, Sequence[int]]) -> dict[str, float]:
    """Return each adapted layer's alpha / rank, from a checkpoint's tensors. The first release recorded no layout."""
    layers = [name.removesuffix(_DOWN) for name in shapes if name.endswith(_DOWN)]
    return {layer: alpha / shapes[layer + _DOWN][0] for layer in layers if layer + _UP in shapes}


def formats_that_still_work(formats: Collection[str], model_kind: str) -> list[str]:
    """Drop comfyui from a stored run's formats where ComfyUI would run it wrongly. Three releases wrote it for all."""
    return [name for name in formats if name != "comfyui" or "1.5" in model_kind]


# ---- config.yaml ----


def is_stored_config(entries: Mapping[str, Any]) -> bool:
    """Whether a run of any release wrote these entries, even if a person has edited them since."""
    return _IN_EVERY_STORED_CONFIG.issubset(entries)


def upgrade_config(entries: Mapping[str, Any], file_name: str) -> dict[str, Any]:
    """Return a config's entries without the flags that are gone, and with the defaults that a stored run had."""
    entries = dict(entries)
    entries.pop("data_rules", None)
    if entries.pop("size_schedule", None) not in (None, "none", ["none"]):
        raise UserError(
            f"{file_name}: size_schedule is gone, since it harmed the motion: delete it, or use frame_schedule"
        )
    for name in entries.pop("set_by_script", None) or ():  # what a script had put on `args`
        entries.pop(str(name), None)
    if not is_stored_config(entries):
        return entries

    if entries.get("derived") is None:
        entries["derived"] = _derived_in_first_release(entries)
    if not entries.get("ema_power"):  # it is from before the fourth release, when the next two had other defaults
        if entries.get("use_ema") == "true":
            entries["ema_power"] = "0"
        if entries.get("lr_warmup_steps") == "500" and entries.get("lr_scheduler") not in schedules.WARM_UP_BY_DEFAULT:
            entries["lr_warmup_steps"] = None
    return entries


def _derived_in_first_release(entries: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Work out which values the first release derived, each with what was asked for and what it would have become."""
    optimizer = str(entries.get("optimizer"))
    learning_rate = "0.0001" if entries.get("rank") else "1.0e-05"
    if optimizer == "prodigy":
        learning_rate = "1.0"
    recompute = "full" if entries.get("gradient_checkpointing") == "true" else "auto"
    derived: dict[str, list[Any]] = {
        "lora_alpha": [None, f"{entries.get('rank')}.0"],
        "recompute": [None, recompute],
        "learning_rate": [None, learning_rate],
    }
    is_torchao = "true" in (entries.get("use_torchao"), entries.get("use_4bit"))
    is_bitsandbytes = entries.get("use_8bit_adam") == "true" and "-bnb-" in optimizer
    if is_torchao or is_bitsandbytes:
        derived["optimizer"] = [optimizer.partition("-")[0], optimizer]
    return derived


# ---- Exports ----


def header_names_a_path(header: Mapping[str, str]) -> bool:
    """Whether an export's header has the whole path of its base model's folder, as the fourth release wrote it."""
    return os.path.isabs(header.get("base_model", ""))
