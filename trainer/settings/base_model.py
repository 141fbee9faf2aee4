"""Name the base model in an export's header, and find it again from exported weights."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..console import say
from ..errors import UserError, first_few
from ..files.run_files import CONFIG
from ..model.downloads import is_hub_name
from ..model.exports import export_header
from ..toolbox import checkpointing
from .config_file import read_config


class ModelSource(NamedTuple):
    """Where a base model comes from. The fields are named as the flags are."""

    pretrained_model_name_or_path: str
    revision: str | None = None
    variant: str | None = None
    cache_dir: str | None = None

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "ModelSource":
        name = flags.get("pretrained_model_name_or_path") or ""
        return cls(name, flags.get("revision"), flags.get("variant"), flags.get("cache_dir"))

    def filled_from(self, other: "ModelSource") -> "ModelSource":
        """Return a copy that has the other's values wherever this one has none."""
        return self._replace(**{name: getattr(other, name) for name in self._fields if not getattr(self, name)})


def base_header(source: ModelSource) -> dict[str, str]:
    """Name the base model for an export's header. A folder gets a key, since its path is nobody else's business."""
    name = source.pretrained_model_name_or_path
    folder = Path(name).expanduser()
    header = {"base_revision": source.revision, "base_variant": source.variant}
    if is_hub_name(name) and not folder.is_dir():
        header["base_model"] = name
    else:
        header["base_folder"] = checkpointing.remember_folder(folder)
    return {key: value for key, value in header.items() if value}


def base_in_header(header: Mapping[str, str]) -> ModelSource:
    """Return the base model that `base_header` named. Its name is empty if this machine does not know it."""
    name = header.get("base_model") or checkpointing.recall_folder(header.get("base_folder", ""))
    return ModelSource(name or "", header.get("base_revision"), header.get("base_variant"))


def find_base_model(asked: ModelSource, weights: Sequence[str | Path]) -> ModelSource:
    """Return the base model that the flags name, or else the one that the first of these exports or runs names."""
    if asked.pretrained_model_name_or_path:
        return asked
    for path in (Path(source).expanduser() for source in weights):
        of_run = _base_of_run(path)
        of_header = base_in_header(export_header(path))._replace(cache_dir=of_run.cache_dir)
        # A run that was copied to this machine may name a folder that was not.
        named = [source for source in (of_header, of_run) if source.pretrained_model_name_or_path]
        for source in named:
            name = source.pretrained_model_name_or_path
            if Path(name).expanduser().is_dir() or is_hub_name(name):
                say(f"{'model':11}{name}, as in {path}")
                return asked.filled_from(source)
        if named:
            gone = named[0].pretrained_model_name_or_path
            raise UserError(f"{path} was trained on {gone}, which is not here: pass --pretrained_model_name_or_path")
    for location in map(str, weights):
        if "://" not in location:
            _refuse_if_missing(Path(location).expanduser())
    raise UserError(
        "these weights do not name their base model, or name a folder on another machine: "
        "pass --pretrained_model_name_or_path"
    )


def _refuse_if_missing(path: Path) -> None:
    """Raise if there is nothing at a path, and name the checkpoints that its folder does have."""
    if path.exists():
        return
    names = [checkpoint.name for checkpoint in reversed(checkpointing.list_checkpoints(path.parent))]
    hint = f". {path.parent} has {first_few(names, 6)}" if names else ""
    raise UserError(f"{path} does not exist{hint}")


def _base_of_run(path: Path) -> ModelSource:
    """Read the base model of the run that a path is or lies in, from a checkpoint or from its config."""
    folders = [path.absolute().parent if path.is_file() else path.absolute()]
    while re.fullmatch(r"ema|peft|transformer|(export|replaced)-\d+", folders[-1].name):
        folders.append(folders[-1].parent)
    for folder in folders:
        for checkpoint in [folder, *reversed(checkpointing.list_checkpoints(folder))]:
            with suppress(ValueError, KeyError, OSError):
                info = checkpointing.read_checkpoint_info(checkpoint)
                return ModelSource.from_flags(info.get("minimal_flags") or info["settings"])
        if (folder / CONFIG).is_file():
            entries = read_config(folder / CONFIG)
            return ModelSource.from_flags({name: value for name, value in entries.items() if isinstance(value, str)})
    return ModelSource("")
