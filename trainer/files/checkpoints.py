"""What a checkpoint records about its run, as one typed record, and the reading of it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ..console import command_line
from ..toolbox import checkpointing
from .earlier_releases import upgrade_checkpoint

BASE_MODEL = "base model (--pretrained_model_name_or_path)"  # a key of `RunRecord.fixed`
_OF_OTHER_TRAINERS = ("*.bin", "random_states*", "trainer_state.json", "optimizer*", "zero_to_fp32.py")


@dataclass(frozen=True)
class RunRecord:
    """What every checkpoint of a run says about it. The names are those in checkpoint.json.

    In a record that was read, a field is None if the checkpoint does not have it.
    """

    run_id: str
    settings: dict[str, Any]  # every flag
    fixed: dict[str, Any]  # what a resume may not change, beside the flags that say so themselves
    export_notes: dict[str, str]  # the header of its exports
    data: str  # a digest of the clips with their captions and frames
    total_steps: int | None = None  # the schedule's length
    code: dict[str, str] | None = None  # a digest of each of the script's files
    versions: dict[str, str] | None = None  # of cogtune and its libraries
    matmul: str | None = None  # what came of --matmul_precision
    findings: list[str] | None = None  # a digest of each warning about the data
    data_files: list[str] | None = None  # digests of the files that it trains on
    trained_files: list[str] | None = None  # those, and the ones that it has trained on before
    held_out: list[str] | None = None  # digests of the files that --eval_share holds out
    eval_digest: str | None = None  # of the eval clips
    eval_clips: int | None = None  # the number that stands for those in metrics.csv

    @property
    def model_kind(self) -> str:
        """The base model's name, as in CogVideoX-5b."""
        return str(self.fixed.get(BASE_MODEL)).partition(" ")[0]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint of the two full scripts, as its checkpoint.json describes it."""

    path: Path
    step: int
    is_sharded: bool
    has_ema: bool
    record: RunRecord
    layout: dict[str, Any] | None  # the fields of an ExportLayout
    changed_frozen: list[str]  # the frozen weights that make_model changed
    had_other_order: bool  # its steps drew their clips by other rules than today's
    owes_eval: bool  # a signal or an error cut its step's eval short


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint's description. Raises ValueError if it is damaged, or is another script's."""
    return _described(path, checkpointing.read_checkpoint_info(path))


def verified_checkpoint(path: Path) -> Checkpoint:
    """As `read_checkpoint`, after checking all of its state against the checksums."""
    if not path.is_dir():
        raise checkpointing.DamagedCheckpoint(f"there is no folder {path}")
    if not (path / "checkpoint.json").exists():
        _explain_other_folder(path)
    return _described(path, checkpointing.verify_checkpoint(path))


def _explain_other_folder(path: Path) -> None:
    """Raise if a folder that has no checkpoint.json is something that people take for a checkpoint."""
    if inside := checkpointing.list_checkpoints(path):
        message = f"{path} is a run's folder: name one of its checkpoints, such as {inside[-1]}"
        raise checkpointing.DamagedCheckpoint(message)
    if any(any(path.glob(pattern)) for pattern in _OF_OTHER_TRAINERS):
        raise ValueError(
            f"{path} is another trainer's, whose optimizer state is not read. To go on from its adapter, start a "
            f"run in another --output_dir with {command_line('--init_lora', path)}, and do not resume from it"
        )


def _described(path: Path, info: Mapping[str, Any]) -> Checkpoint:
    if "minimal_flags" in info:
        raise ValueError(f"{path} is train_minimal.py's: resume it there, or give it as --init_lora or --lora")
    expected_types = {"run_id": str, "fixed": dict, "data": str, "settings": dict}
    if not all(isinstance(info.get(name), kind) for name, kind in expected_types.items()):
        raise checkpointing.DamagedCheckpoint(f"{path} does not describe a run of these scripts")
    info = upgrade_checkpoint(info)
    recorded: dict[str, Any] = {field.name: info.get(field.name) for field in fields(RunRecord)}
    return Checkpoint(
        path=path,
        step=info["step"],
        is_sharded=info["sharded"],
        has_ema=info["ema"],
        record=RunRecord(**recorded),
        layout=info.get("layout"),
        changed_frozen=info.get("changed_frozen", []),
        had_other_order=info["had_other_order"],
        owes_eval=info.get("owes_eval", False),
    )
