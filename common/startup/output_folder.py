"""Whose output folder this is: keep other runs out, and move aside whatever this one would write over."""

import itertools
import re
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..checkpointing import list_checkpoints, move, read_checkpoint_info
from ..formats.metrics_file import BASELINE_FILE, read_metrics, write_metrics
from ..model.exports import export_header, exported_step, exports_in
from ..system.console import never_fatal, say, warn
from ..system.errors import UserError, first_few
from ..system.parallel import from_leader
from .config_files import is_written_by_a_run, write_config
from .derived import config_entries

_RECORDS = ("metrics.csv", BASELINE_FILE, "report.html")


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


def prepare_folder(args: Namespace, checkpoint: Path | None) -> None:
    """Move aside what this run would replace, and write its config."""
    folder = Path(args.output_dir)
    continues = _continues(folder, checkpoint)
    step = read_checkpoint_info(checkpoint)["step"] if checkpoint else 0
    rows = read_metrics(folder / "metrics.csv") if continues else []
    # What comes after the checkpoint belongs to a future that is being left: `latest` and pruning must not see it.
    old = [path for path in _numbered(folder) if not continues or _is_left_behind(path, checkpoint, step)]
    old = [path for path in old if not (checkpoint and path.samefile(checkpoint))]
    is_rewound = any(path.name.startswith("checkpoint") for path in old) or _exported_step(folder) > step
    if is_rewound or not continues:
        old += exports_in(folder)
        old += [
            folder / name for name in _RECORDS if (folder / name).exists() and (name != BASELINE_FILE or not continues)
        ]
    if args.overwrite_output_dir and not continues and is_written_by_a_run(folder / "config.yaml"):
        old.append(folder / "config.yaml")
    move_aside(folder, old)
    _write_config(args, folder)
    args._has_prepared_folder = True
    if checkpoint:
        with never_fatal("the earlier rows of metrics.csv could not be restored"):
            _restore_metrics(folder, checkpoint, step, rows)


def move_aside(folder: Path, paths: Sequence[Path]) -> None:
    """Move these, which are inside `folder`, into a new `replaced-N/` there. Nothing is deleted."""
    if not paths:
        return
    aside = next(path for n in itertools.count(1) if not (path := folder / f"replaced-{n}").exists())
    for path in paths:
        target = aside / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        move(path, target)
    say(f"moved {first_few([path.relative_to(folder).as_posix() for path in paths], 6)} to {aside}")


def _numbered(folder: Path) -> list[Path]:
    """The checkpoints, interim exports and samples, the latest first: cut short, the move still leaves a sound run."""
    found = [*folder.glob("checkpoint-*"), *folder.glob("export-*"), *folder.glob("samples/step-*.mp4")]
    ours = [path for path in found if re.fullmatch(r"(checkpoint|export)-[0-9]+|step-[0-9]+-.*", path.name)]
    return sorted(ours, key=_number, reverse=True)


def _is_left_behind(path: Path, checkpoint: Path | None, step: int) -> bool:
    if path.name != f"checkpoint-{step}" or checkpoint is None:
        return _number(path) > step
    try:  # the same step of another branch of the run
        return read_checkpoint_info(path).get("files") != read_checkpoint_info(checkpoint).get("files")
    except ValueError:
        return True


def _exported_step(folder: Path) -> int:
    """As far as can be told: the first release's exports do not say, but the metrics show how far their run came."""
    steps = [exported_step(folder) or 0]
    if exports_in(folder) and not steps[0]:
        steps += [int(row["step"]) for row in read_metrics(folder / "metrics.csv")]
    return max(steps)


def _number(path: Path) -> int:
    return int(path.name.split("-")[1])


def _continues(folder: Path, checkpoint: Path | None) -> bool:
    """Whether the checkpoint is one of the run in this folder, or a copy of one."""
    if checkpoint is None:
        return False
    run_ids = set()
    for path in list_checkpoints(folder):
        with suppress(ValueError):
            run_ids.add(str(read_checkpoint_info(path).get("run_id")))
    run_id = read_checkpoint_info(checkpoint)["run_id"]
    return run_id in run_ids or run_id == export_header(folder).get("run_id")


def _write_config(args: Namespace, folder: Path) -> None:
    names = (f"config.{n}.yaml" if n > 1 else "config.yaml" for n in itertools.count(1))
    path = next(path for name in names if not (path := folder / name).exists() or is_written_by_a_run(path))
    if path.name != "config.yaml":
        say(f"{folder / 'config.yaml'} was written or edited by hand, and stays; the run's settings go to {path.name}")
    write_config(path, config_entries(args))


def _restore_metrics(folder: Path, checkpoint: Path, step: int, own_rows: list[dict[str, str]]) -> None:
    """The rows up to the checkpoint, from its own copy and from the run's file, either of which may be missing."""
    rows: dict[int, dict[str, str]] = {}
    for row in [*read_metrics(checkpoint / "metrics.csv"), *own_rows]:
        known = rows.setdefault(int(row["step"]), dict.fromkeys(row, ""))
        known |= {name: value for name, value in row.items() if not known.get(name)}
    write_metrics(folder / "metrics.csv", [rows[number] for number in sorted(rows) if number <= step])
    if (checkpoint / BASELINE_FILE).is_file():
        shutil.copyfile(checkpoint / BASELINE_FILE, folder / BASELINE_FILE)


def check_folder_is_free(args: Namespace, checkpoint: Path | None) -> None:
    """Refuse a folder that holds the results of a run which this one does not continue."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    if folder.resolve() == Path(args.pretrained_model_name_or_path).expanduser().resolve():
        raise UserError(f"{folder} is the base model's folder: pass another --output_dir")
    is_data = args.instance_data_root and folder.resolve() == Path(args.instance_data_root).resolve()
    if is_data and not (folder / "config.yaml").exists() and (clashes := exports_in(folder)):
        raise UserError(f"{clashes[0]} is in the data folder, and has an export's name: pass another --output_dir")
    if args.overwrite_output_dir or _continues(folder, checkpoint):
        return
    other_ways = "another --output_dir, or --overwrite_output_dir to move it aside"
    if list_checkpoints(folder):
        mend = (
            f"Pass {other_ways}" if wanted else f"Pass --resume_from_checkpoint latest to go on with it, {other_ways}"
        )
        raise UserError(f"{folder} holds the output of another run. {mend}")
    # A run that died before its first checkpoint has left no final exports, and `latest` may start it again.
    if exports_in(folder) or (not wanted and [*folder.glob("metrics.csv"), *folder.glob("export-*")]):
        raise UserError(
            f"{folder} holds the output of another run, with no checkpoint to go on from. Pass {other_ways}"
        )
