"""Released names that today's code has no use for, written on top of what it has."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from ..model.cogvideox import Base
from ..settings.checks import conflicts_in_flags, conflicts_with_machine, conflicts_with_model, raise_conflicts
from ..video import Region, read_frames


def keep_old_paths(package: str) -> None:
    """Importing `common` does this."""


def refuse(conflicts: dict[str, object]) -> None:
    raise_conflicts(reason for reason, applies in conflicts.items() if applies)


def flag_conflicts(args: Namespace) -> dict[str, object]:
    return dict.fromkeys(conflicts_in_flags(args), True)


def model_conflicts(args: Namespace, base: Base) -> dict[str, object]:
    return dict.fromkeys(conflicts_with_model(args, base), True)


def platform_conflicts(args: Namespace) -> dict[str, object]:
    return dict.fromkeys(conflicts_with_machine(args), True)


def read_moments(
    path: Path,
    indices: Sequence[int],
    stamps: Sequence[float] | None,
    size: tuple[int, int],
    region: Region | None = None,
    smooth: bool = True,
) -> Tensor:
    return read_frames(path, indices, size, smooth, region, stamps)
