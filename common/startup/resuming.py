"""Find the checkpoint to resume from, verify it, and compare its settings with the run's."""

import uuid
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpointing import (
    DamagedCheckpoint,
    checkpoint_folders,
    checkpoint_step,
    list_checkpoints,
    read_checkpoint_info,
    recover_checkpoints,
    verify_checkpoint,
)
from ..system.console import say, warn
from ..system.errors import UserError, bullets, first_few, user_input
from .config_files import entry_tokens
from .derived import export_notes, global_batch, stock_flag, stored_settings
from .flags import make_parser
from .output_folder import check_folder_is_free

_FOR_EXPORTS = (
    "pretrained_model_name_or_path",
    "revision",
    "variant",
    "cache_dir",
    "rank",
    "lora_alpha",
    "lora_formats",
    "save_dtype",
    "video_resolution_buckets",
    "max_num_frames",
    "height",
    "width",
    "fps",
    "image_latent_scale",
    "id_token",
)


def find_resume(args: Namespace) -> Path | None:
    """The checkpoint to go on from, if any. Refuses to start where another run's output lies."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    recover_checkpoints(folder)
    checkpoint = None
    if wanted == "latest":
        checkpoint = _newest_sound(folder, may_start_afresh=args.overwrite_output_dir)
    elif wanted:
        checkpoint = next((path for path in (folder / wanted, Path(wanted).expanduser()) if path.is_dir()), None)
        if checkpoint is None:
            there = first_few([path.name for path in reversed(list_checkpoints(folder))]) or "none"
            raise UserError(f"there is no checkpoint {wanted} (in {folder}: {there})")
        with user_input():
            verified_info(checkpoint)
        _warn_of_later_damage(folder, checkpoint)
    check_folder_is_free(args, checkpoint)
    if args.overwrite_output_dir and wanted == "latest" and checkpoint:
        warn("--overwrite_output_dir: no effect, since --resume_from_checkpoint latest has found a checkpoint")
    if wanted and not checkpoint:
        say(f"no checkpoint in {folder}: starting afresh")
    return checkpoint


def _newest_sound(folder: Path, may_start_afresh: bool) -> Path | None:
    faults = []
    for path in reversed(checkpoint_folders(folder)):
        try:
            step = verified_info(path)["step"]
        except DamagedCheckpoint as error:
            faults.append(str(error))
            continue
        except ValueError as error:  # a later release's, which is not ours to pass over
            raise UserError(str(error)) from error
        if step != checkpoint_step(path):
            faults.append(f"{path} holds step {step}, and is someone's copy")
            continue
        for fault in faults:
            warn(f"skipping a checkpoint: {fault}")
        return path
    if faults and not may_start_afresh:
        raise UserError(
            f"no checkpoint in {folder} is sound:{bullets(faults)}\n"
            "Restore one from a copy, or pass --overwrite_output_dir to move them aside and start afresh"
        )
    return None


def _warn_of_later_damage(folder: Path, checkpoint: Path) -> None:
    for path in checkpoint_folders(folder):
        if checkpoint_step(path) > read_checkpoint_info(checkpoint)["step"]:
            try:
                verify_checkpoint(path)
            except ValueError as error:
                warn(f"skipping a checkpoint: {error}")


def verified_info(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / "checkpoint.json").exists() and (inside := list_checkpoints(checkpoint)):
        raise DamagedCheckpoint(f"{checkpoint} is a run's folder: name one of its checkpoints, such as {inside[-1]}")
    if not checkpoint.is_dir():
        raise DamagedCheckpoint(f"there is no folder {checkpoint}")
    info = verify_checkpoint(checkpoint)
    expected = {"run_id": str, "fixed": dict, "data": str, "settings": dict}
    if not all(isinstance(info.get(key), kind) for key, kind in expected.items()):
        raise DamagedCheckpoint(f"{checkpoint} does not describe a run of these scripts")
    return info


def export_settings(settings: Mapping[str, Any], checkpoint: Path) -> Namespace:
    """The stored settings that an export needs, checked as flags are."""
    parser = make_parser(sharded=True)
    with user_input(f"the settings in {checkpoint} are damaged: "):
        tokens = entry_tokens({name: settings.get(name) for name in _FOR_EXPORTS}, parser, "checkpoint.json")
        args = parser.parse_known_args(tokens)[0]
        needed = [args.pretrained_model_name_or_path, args.max_num_frames, args.height, args.width]
        if not all(needed) or (args.rank and not args.lora_alpha):
            raise ValueError("they lack the base model, the size or the adapter's alpha")
    return args


def run_notes(
    args: Namespace, checkpoint: Path | None, base_digest: str, data_digest: str, code_digest: str | None = None
) -> dict[str, Any]:
    """What each checkpoint records about its run. On a resume, every change is either refused or announced."""
    fixed = {
        "training script": "train_full_fsdp.py" if args.sharded else "train_cogvideox_lora.py",
        "base model (--pretrained_model_name_or_path)": base_digest,
        "--rank": args.rank,
        "--lora_alpha": args.lora_alpha,
        "--target_modules": sorted(args.target_modules),
        "--optimizer": args.optimizer,
        "--controls": "given" if stock_flag(args, "controls") else "not given",
        "global batch (--train_batch_size x --gradient_accumulation_steps x processes)": global_batch(args),
    }
    notes: dict[str, Any] = {
        "run_id": uuid.uuid4().hex[:12],
        "fixed": fixed,
        "data": data_digest,
        "settings": stored_settings(args),
    }
    notes |= {"code": code_digest, "export_notes": export_notes(args), "matmul": getattr(args, "_matmul", "native")}
    if checkpoint is None:
        return notes
    saved = read_checkpoint_info(checkpoint)
    if conflicts := _changes(saved["fixed"], fixed):
        raise UserError(
            f"{checkpoint} cannot be resumed with these changes:\n  " + "\n  ".join(conflicts) + "\nRestore them, "
            "or start a new run from its weights (for an adapter, with --init_lora)"
        )
    for change in _changes(saved["settings"], stored_settings(args)):
        unused = ", which a resumed run does not read" if change.startswith("init_lora") else ""
        say(f"resuming with --{change}{unused}")
    if dropped := [name for name in saved["settings"] if name not in stored_settings(args)]:
        warn(f"{checkpoint} comes from a script with other flags ({first_few(dropped)}): is this the right one?")
    if code_digest and saved.get("code") not in (None, code_digest):
        say("resuming with a script whose make_model or step_loss has changed")
    if saved["data"] != data_digest:
        say("resuming with other clips, captions or frames than before, so the order of clips changes")
    return notes | {"run_id": saved["run_id"]}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [f"{key}: {value} (was {before[key]})" for key, value in after.items() if before.get(key, value) != value]
