"""Whose output folder this is: find the checkpoint to resume, compare its settings, and never write over a run."""

import itertools
import shutil
import uuid
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..checkpointing import atomic_file, list_checkpoints, read_checkpoint_info
from ..formats.lora_files import LORA_FILES
from ..model.exports import EXTRA_FILE
from ..system.console import say, warn
from ..system.errors import UserError, first_few, user_input
from ..system.parallel import from_leader
from .config_files import write_config
from .derived import config_entries, global_batch, stored_settings

_EXPORTS = ("transformer", "ema", EXTRA_FILE, *(name.split("/")[0] for name in LORA_FILES.values()))
_RESULTS = ("checkpoint-*", "export-*", *_EXPORTS)
_RECORDS = ("config.yaml", "metrics.csv", "baseline.json", "report.html", "samples")


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Keep a second run out while this one lives. The lock goes with the process, however that ends."""
    lock = FileLock(folder / ".lock")

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another run is writing to {folder}: wait for it, or pass another --output_dir") from None
        except NotImplementedError:
            warn(f"the file system of {folder} has no locks: do not start two runs there")

    from_leader(acquire)
    try:
        yield
    finally:
        lock.release()


def find_resume(args: Namespace) -> Path | None:
    """The checkpoint to go on from, if any. Refuses to start where another run's output lies."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    own = list_checkpoints(folder)
    if wanted in (None, "latest"):
        checkpoint = own[-1] if own and wanted else None
    else:
        checkpoint = next((path for path in (folder / wanted, Path(wanted).expanduser()) if path.is_dir()), None)
        if checkpoint is None:
            there = ", ".join(path.name for path in own) or "none"
            raise UserError(f"there is no checkpoint {wanted} (in {folder}: {there})")
    # A run that died before its first checkpoint has left only records, and `latest` may start it again.
    taken = _matches(folder, _RESULTS) or (not wanted and (folder / "metrics.csv").exists())
    if taken and not args.overwrite_output_dir and not _continues(folder, checkpoint):
        raise UserError(
            f"{folder} holds the output of another run. Pass --resume_from_checkpoint latest to go on with it, "
            "another --output_dir, or --overwrite_output_dir to move it aside"
        )
    if wanted and not checkpoint:
        say(f"no checkpoint in {folder}: starting afresh")
    return checkpoint


def run_notes(args: Namespace, checkpoint: Path | None, base_digest: str, data_digest: str) -> dict[str, Any]:
    """What each checkpoint records about its run. On a resume, every change is either refused or announced."""
    fixed = {
        "training script": "train_full_fsdp.py" if args.sharded else "train_cogvideox_lora.py",
        "base model (--pretrained_model_name_or_path)": base_digest,
        "--rank": args.rank,
        "--lora_alpha": args.lora_alpha,
        "--target_modules": sorted(args.target_modules),
        "--optimizer": args.optimizer,
        "global batch (--train_batch_size x --gradient_accumulation_steps x processes)": global_batch(args),
    }
    notes = {"run_id": uuid.uuid4().hex[:12], "fixed": fixed, "data": data_digest, "settings": stored_settings(args)}
    if checkpoint is None:
        return notes
    saved = _info(checkpoint)
    if conflicts := _changes(saved["fixed"], fixed):
        raise UserError(
            f"{checkpoint} cannot be resumed with these changes:\n  " + "\n  ".join(conflicts) + "\nRestore them, "
            "or start a new run from its weights (for an adapter, with --init_lora)"
        )
    for change in _changes(saved["settings"], stored_settings(args)):
        say(f"resuming with --{change}")
    if dropped := [name for name in saved["settings"] if name not in stored_settings(args)]:
        warn(f"{checkpoint} comes from a script with other flags ({first_few(dropped)}): is this the right one?")
    if saved["data"] != data_digest:
        say("resuming with other clips, captions or frames than before, so the order of clips changes")
    return notes | {"run_id": saved["run_id"]}


def prepare_folder(args: Namespace, checkpoint: Path | None) -> None:
    """Move aside what this run would replace, and write its config."""
    folder = Path(args.output_dir)
    if checkpoint and _continues(folder, checkpoint):
        # Later checkpoints belong to a future that is being left: `latest` and pruning must not see them.
        old = [path for path in list_checkpoints(folder) if _info(path)["step"] > _info(checkpoint)["step"]]
        old += _matches(folder, _EXPORTS) if old else []
    else:
        old = _matches(folder, _RESULTS + _RECORDS) if args.overwrite_output_dir else []
    if old:
        aside = next(path for n in itertools.count(1) if not (path := folder / f"replaced-{n}").exists())
        aside.mkdir()
        for path in old:
            path.rename(aside / path.name)
        say(f"moved {', '.join(path.name for path in old)} to {aside}")
    write_config(folder / "config.yaml", config_entries(args))
    if checkpoint and (checkpoint / "metrics.csv").is_file():
        with atomic_file(folder / "metrics.csv") as partial:  # drops the rows of steps that will be taken again
            shutil.copyfile(checkpoint / "metrics.csv", partial)
    else:
        (folder / "metrics.csv").unlink(missing_ok=True)
    if checkpoint and (checkpoint / "baseline.json").is_file():
        shutil.copyfile(checkpoint / "baseline.json", folder / "baseline.json")


def _continues(folder: Path, checkpoint: Path | None) -> bool:
    if checkpoint is None:
        return False
    ours = {_info(path)["run_id"] for path in list_checkpoints(folder)}
    return _info(checkpoint)["run_id"] in ours


def _info(checkpoint: Path) -> dict[str, Any]:
    with user_input():
        return read_checkpoint_info(checkpoint)


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [f"{key}: {value} (was {before[key]})" for key, value in after.items() if before.get(key, value) != value]
