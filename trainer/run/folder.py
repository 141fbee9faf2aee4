"""The output folder: lock it, find the checkpoint to resume from, and move aside what a run would overwrite."""

import os
import re
import shutil
import time
import uuid
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..console import say, warn, warn_on_error
from ..distributed import any_rank, from_rank_zero, world_size
from ..errors import UserError, bullets, first_few, user_input
from ..files.checkpoints import Checkpoint, verified_checkpoint
from ..files.metrics import read_metrics, write_metrics
from ..files.run_files import BASELINE_FILE, CONFIG, METRICS, REPORT, SCRIPT_COPY, exclusive, exports_in, move_aside
from ..model.exports import export_header, exported_step
from ..settings.config_file import is_written_by_a_run, write_config
from ..settings.stored import config_entries
from ..toolbox import checkpointing
from .record import as_trained

_SHARING_SECONDS = 10  # for which a node waits to see a file that another has written


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Lock the output folder against a second run."""
    lock = exclusive(folder / ".lock", f"another run is writing to {folder}: wait for it, or pass another --output_dir")
    with ExitStack() as held:
        from_rank_zero(lambda: _check_folder(folder))
        from_rank_zero(lambda: held.enter_context(lock))
        _check_all_ranks_see(folder)
        yield


def _check_folder(folder: Path) -> None:
    with user_input():
        checkpointing.check_output_folder(folder)


def _check_all_ranks_see(folder: Path) -> None:
    """Refuse an output folder that is another one on another node. Each would hold a part of every checkpoint."""
    if world_size() == 1:
        return
    mark = folder / from_rank_zero(lambda: f".shared-{uuid.uuid4().hex}")
    from_rank_zero(mark.touch)
    deadline = time.monotonic() + _SHARING_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(OSError):
            os.listdir(folder)  # or NFS would remember that the file is missing
    is_apart = any_rank(not mark.exists())
    from_rank_zero(mark.unlink)
    if is_apart:
        raise UserError(f"the nodes do not see the same {folder}: put --output_dir on a file system that they share")


def find_resume(args: Namespace) -> Checkpoint | None:
    """Find and verify the checkpoint to resume from, if any. Refuses to start where another run's output lies."""
    folder = Path(args.output_dir)
    name = args.resume_from_checkpoint
    checkpointing.recover_checkpoints(folder)
    checkpoint = None
    if name == "latest":
        checkpoint = _newest_intact(folder, may_start_afresh=args.overwrite_output_dir)
    elif name:
        checkpoint = _named_checkpoint(folder, name)
    check_folder_is_free(args, checkpoint.path if checkpoint else None)
    if args.overwrite_output_dir and name == "latest" and checkpoint:
        warn("--overwrite_output_dir: no effect, since --resume_from_checkpoint latest has found a checkpoint")
    if name and not checkpoint:
        say(f"no checkpoint in {folder}: starting afresh")
    return checkpoint


def _named_checkpoint(folder: Path, name: str) -> Checkpoint:
    """Verify the checkpoint that has this name in the output folder, or else this path."""
    for path in (folder / name, Path(name).expanduser()):
        if path.is_dir():
            with user_input():
                return verified_checkpoint(path)
    names = [path.name for path in reversed(checkpointing.list_checkpoints(folder))]
    raise UserError(f"there is no checkpoint {name} (in {folder}: {first_few(names) or 'none'})")


def _newest_intact(folder: Path, may_start_afresh: bool) -> Checkpoint | None:
    """Find the newest checkpoint that passes its checksums, and warn of any later one that does not."""
    faults = []
    for path in reversed(checkpointing.checkpoint_folders(folder)):
        try:
            checkpoint = verified_checkpoint(path)
        except checkpointing.DamagedCheckpoint as error:
            faults.append(str(error))
            continue
        except ValueError as error:  # a later release's or another script's, which must not be skipped in silence
            raise UserError(str(error)) from error
        if checkpoint.step != checkpointing.checkpoint_step(path):
            faults.append(f"{path} holds step {checkpoint.step}, and is someone's copy")
            continue
        for fault in faults:
            warn(f"skipping a checkpoint: {fault}")
        return checkpoint
    if faults and not may_start_afresh:
        raise UserError(
            f"no checkpoint in {folder} is intact:{bullets(faults)}\n"
            "Restore one from a copy, or pass --overwrite_output_dir to move them aside and start afresh"
        )
    return None


def check_folder_is_free(args: Namespace, checkpoint: Path | None) -> None:
    """Refuse a folder that holds the results of a run which this one does not continue."""
    folder = Path(args.output_dir)
    if folder.resolve() == Path(args.pretrained_model_name_or_path).expanduser().resolve():
        raise UserError(f"{folder} is the base model's folder: pass another --output_dir")
    exports = exports_in(folder)
    is_data_folder = args.instance_data_root and folder.resolve() == Path(args.instance_data_root).resolve()
    if is_data_folder and exports and not (folder / CONFIG).exists():
        raise UserError(f"{exports[0]} is in the data folder, and has an export's name: pass another --output_dir")
    if args.overwrite_output_dir or _continues(folder, checkpoint):
        return

    ways_out = "another --output_dir, or --overwrite_output_dir to move it aside"
    if checkpointing.list_checkpoints(folder):
        if not args.resume_from_checkpoint:
            ways_out = f"--resume_from_checkpoint latest to go on with it, {ways_out}"
        raise UserError(f"{folder} holds the output of another run. Pass {ways_out}")
    # A run that died before its first checkpoint has left no final exports, and `latest` may start it again.
    has_begun = (folder / METRICS).exists() or any(folder.glob("export-*"))
    if exports or (has_begun and not args.resume_from_checkpoint):
        raise UserError(f"{folder} holds the output of another run, with no checkpoint to go on from. Pass {ways_out}")


def prepare_folder(args: Namespace, resumed: Checkpoint | None, trains: bool = True) -> None:
    """Move aside what this run would replace, and write its config. Unless it `trains`, that is the checkpoint's."""
    folder = Path(args.output_dir)
    rows = []
    if resumed and _continues(folder, resumed.path):
        rows = read_metrics(folder / METRICS)
        replaced = _outputs_after(folder, resumed)  # so that `latest` and pruning do not find later checkpoints
        is_new_history = _is_rewound(folder, resumed)
        if is_new_history:
            replaced += [*exports_in(folder), *_existing(folder, METRICS, REPORT)]
    else:
        replaced = _all_outputs(folder, resumed, with_config=args.overwrite_output_dir)
        is_new_history = True
    move_aside(folder, replaced)

    if trains or resumed is None:
        _write_config(folder, config_entries(args))
    elif is_new_history or not (folder / CONFIG).exists():
        _write_config(folder, config_entries(as_trained(args, resumed), lists_derived=False))
    if resumed:
        with warn_on_error("the earlier rows of metrics.csv could not be restored"):
            _restore_metrics(folder, resumed, rows)


def _all_outputs(folder: Path, resumed: Checkpoint | None, with_config: bool) -> list[Path]:
    """List what another run has written into the folder, except for the checkpoint that this one starts from."""
    paths = [path for path in _numbered(folder) if not (resumed and path.samefile(resumed.path))]
    paths += exports_in(folder)
    paths += _existing(folder, METRICS, BASELINE_FILE, REPORT)
    if with_config and is_written_by_a_run(folder / CONFIG):
        paths.append(folder / CONFIG)
    return paths


def _outputs_after(folder: Path, resumed: Checkpoint) -> list[Path]:
    """List the checkpoints, interim exports and samples that the run wrote after this checkpoint."""
    return [path for path in _numbered(folder) if _is_after(path, resumed)]


def _is_rewound(folder: Path, resumed: Checkpoint) -> bool:
    """Whether the run had gone on from this checkpoint to a later one, or to an export."""
    has_later_checkpoint = any(path.name.startswith("checkpoint") for path in _outputs_after(folder, resumed))
    return has_later_checkpoint or _exported_step(folder) > resumed.step


def _existing(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def keep_script_copy(folder: Path, texts: Mapping[str, str]) -> None:
    """Write the script's files into the run's folder. An earlier copy that differs moves aside."""
    paths = {folder / SCRIPT_COPY / name: text.encode() for name, text in texts.items()}
    move_aside(folder, [path for path, text in paths.items() if path.exists() and path.read_bytes() != text])
    for path, text in paths.items():
        with checkpointing.atomic_file(path) as partial:
            partial.write_bytes(text)


def _numbered(folder: Path) -> list[Path]:
    """List the checkpoints, interim exports and samples, latest first, so an interrupted move leaves a valid run."""
    paths = [*folder.glob("checkpoint-*"), *folder.glob("export-*"), *folder.glob("samples/step-*.mp4")]
    ours = [path for path in paths if re.fullmatch(r"(checkpoint|export)-[0-9]+|step-[0-9]+-.*", path.name)]
    return sorted(ours, key=_number, reverse=True)


def _is_after(path: Path, resumed: Checkpoint) -> bool:
    """Whether an output is of a later step than the checkpoint, or is the same step of another branch of the run."""
    if path.name != f"checkpoint-{resumed.step}":
        return _number(path) > resumed.step
    if path.samefile(resumed.path):
        return False
    try:
        checksums = checkpointing.read_checkpoint_info(path).get("files")
        return checksums != checkpointing.read_checkpoint_info(resumed.path).get("files")
    except ValueError:
        return True


def _exported_step(folder: Path) -> int:
    """Find the step of the folder's export. If its header does not say, that is the last step of the metrics."""
    step = exported_step(folder)
    if step or not exports_in(folder):
        return step or 0
    return max((int(row["step"]) for row in read_metrics(folder / METRICS)), default=0)


def _number(path: Path) -> int:
    return int(path.name.split("-")[1])


def _continues(folder: Path, checkpoint: Path | None) -> bool:
    """Whether the checkpoint is one of the run in this folder, or a copy of one."""
    if checkpoint is None:
        return False
    run_ids = set()
    for path in checkpointing.list_checkpoints(folder):
        with suppress(ValueError):
            run_ids.add(str(checkpointing.read_checkpoint_info(path).get("run_id")))
    run_id = checkpointing.read_checkpoint_info(checkpoint)["run_id"]
    return run_id in run_ids or run_id == export_header(folder).get("run_id")


def _write_config(folder: Path, entries: Mapping[str, Any]) -> None:
    """Write config.yaml, or under the first free name if a person has written or edited that file."""
    path = folder / CONFIG
    number = 1
    while path.exists() and not is_written_by_a_run(path):
        number += 1
        path = folder / f"config.{number}.yaml"
    if path.name != CONFIG:
        say(f"{folder / CONFIG} was written or edited by hand, and stays; the run's settings go to {path.name}")
    write_config(path, entries)


def _restore_metrics(folder: Path, resumed: Checkpoint, folder_rows: list[dict[str, str]]) -> None:
    """Rewrite metrics.csv up to the checkpoint's step, from its copy and the folder's rows. Either may be missing."""
    by_step: dict[int, dict[str, str]] = defaultdict(dict)
    for row in [*read_metrics(resumed.path / METRICS), *folder_rows]:
        merged = by_step[int(row["step"])]
        for name, value in row.items():
            merged[name] = merged.get(name) or value
    write_metrics(folder / METRICS, [by_step[step] for step in sorted(by_step) if step <= resumed.step])
    if (resumed.path / BASELINE_FILE).is_file():
        shutil.copyfile(resumed.path / BASELINE_FILE, folder / BASELINE_FILE)
