"""Released names that today's code has no use for, written on top of what it has."""

from argparse import Namespace

from ..model.cogvideox import Base
from ..settings.checks import conflicts_in_flags, conflicts_with_machine, conflicts_with_model, raise_conflicts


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
