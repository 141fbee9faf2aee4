"""The output folder: lock it, find the checkpoint to resume from, and move aside what a run would overwrite."""

import itertools
import os
import re
import shutil
import time
import uuid
from argparse import Namespace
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
_RECORDS = (METRICS, BASELINE_FILE, REPORT)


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
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    if folder.resolve() == Path(args.pretrained_model_name_or_path).expanduser().resolve():
        raise UserError(f"{folder} is the base model's folder: pass another --output_dir")
    is_data = args.instance_data_root and folder.resolve() == Path(args.instance_data_root).resolve()
    if is_data and not (folder / CONFIG).exists() and (clashes := exports_in(folder)):
        raise UserError(f"{clashes[0]} is in the data folder, and has an export's name: pass another --output_dir")
    if args.overwrite_output_dir or _continues(folder, checkpoint):
        return
    other_ways = "another --output_dir, or --overwrite_output_dir to move it aside"
    if checkpointing.list_checkpoints(folder):
        advice = (
            f"Pass {other_ways}" if wanted else f"Pass --resume_from_checkpoint latest to go on with it, {other_ways}"
        )
        raise UserError(f"{folder} holds the output of another run. {advice}")
    # A run that died before its first checkpoint has left no final exports, and `latest` may start it again.
    if exports_in(folder) or (not wanted and [*folder.glob(METRICS), *folder.glob("export-*")]):
        raise UserError(
            f"{folder} holds the output of another run, with no checkpoint to go on from. Pass {other_ways}"
        )


def prepare_folder(args: Namespace, resumed: Checkpoint | None, trains: bool = True) -> None:
    """Move aside what this run would replace, and write its config. Unless it `trains`, that is the checkpoint's."""
    folder = Path(args.output_dir)
    checkpoint = resumed.path if resumed else None
    step = resumed.step if resumed else 0
    continues = _continues(folder, checkpoint)
    rows = read_metrics(folder / METRICS) if continues else []
    # Move later checkpoints aside, so that `latest` and pruning ignore them.
    old = [path for path in _numbered(folder) if not continues or _is_after_checkpoint(path, checkpoint, step)]
    old = [path for path in old if not (checkpoint and path.samefile(checkpoint))]
    is_rewound = any(path.name.startswith("checkpoint") for path in old) or _exported_step(folder) > step
    if is_rewound or not continues:
        old += exports_in(folder)
        old += [
            folder / name for name in _RECORDS if (folder / name).exists() and (name != BASELINE_FILE or not continues)
        ]
    if args.overwrite_output_dir and not continues and is_written_by_a_run(folder / CONFIG):
        old.append(folder / CONFIG)
    move_aside(folder, old)
    if trains or resumed is None:
        _write_config(folder, config_entries(args))
    elif is_rewound or not continues or not (folder / CONFIG).exists():
        _write_config(folder, config_entries(as_trained(args, resumed), lists_derived=False))
    if checkpoint:
        with warn_on_error("the earlier rows of metrics.csv could not be restored"):
            _restore_metrics(folder, checkpoint, step, rows)


def keep_script_copy(folder: Path, texts: Mapping[str, str]) -> None:
    """Write the script's files into the run's folder. An earlier copy that differs moves aside."""
    paths = {folder / SCRIPT_COPY / name: text.encode() for name, text in texts.items()}
    move_aside(folder, [path for path, text in paths.items() if path.exists() and path.read_bytes() != text])
    for path, text in paths.items():
        with checkpointing.atomic_file(path) as partial:
            partial.write_bytes(text)


def _numbered(folder: Path) -> list[Path]:
    """List the checkpoints, interim exports and samples, latest first, so an interrupted move leaves a valid run."""
    found = [*folder.glob("checkpoint-*"), *folder.glob("export-*"), *folder.glob("samples/step-*.mp4")]
    ours = [path for path in found if re.fullmatch(r"(checkpoint|export)-[0-9]+|step-[0-9]+-.*", path.name)]
    return sorted(ours, key=_number, reverse=True)


def _is_after_checkpoint(path: Path, checkpoint: Path | None, step: int) -> bool:
    if path.name != f"checkpoint-{step}" or checkpoint is None:
        return _number(path) > step
    try:  # the same step of another branch of the run
        return checkpointing.read_checkpoint_info(path).get("files") != checkpointing.read_checkpoint_info(
            checkpoint
        ).get("files")
    except ValueError:
        return True


def _exported_step(folder: Path) -> int:
    """Find the step of the folder's export. If its header does not say, that is the last step of the metrics."""
    steps = [exported_step(folder) or 0]
    if exports_in(folder) and not steps[0]:
        steps += [int(row["step"]) for row in read_metrics(folder / METRICS)]
    return max(steps)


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
    names = (f"config.{n}.yaml" if n > 1 else CONFIG for n in itertools.count(1))
    path = next(path for name in names if not (path := folder / name).exists() or is_written_by_a_run(path))
    if path.name != CONFIG:
        say(f"{folder / CONFIG} was written or edited by hand, and stays; the run's settings go to {path.name}")
    write_config(path, entries)


def _restore_metrics(folder: Path, checkpoint: Path, step: int, own_rows: list[dict[str, str]]) -> None:
    """Rewrite metrics.csv up to the checkpoint's step, from its copy and the run's own file. Either may be missing."""
    rows: dict[int, dict[str, str]] = {}
    for row in [*read_metrics(checkpoint / METRICS), *own_rows]:
        known = rows.setdefault(int(row["step"]), dict.fromkeys(row, ""))
        known |= {name: value for name, value in row.items() if not known.get(name)}
    write_metrics(folder / METRICS, [rows[number] for number in sorted(rows) if number <= step])
    if (checkpoint / BASELINE_FILE).is_file():
        shutil.copyfile(checkpoint / BASELINE_FILE, folder / BASELINE_FILE)
