"""Keep to --checkpoints_total_limit without ever removing the last checkpoint that can be trusted."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from torch import Tensor

from ..checkpointing import checkpoint_step, list_checkpoints, prune_checkpoints, verify_checkpoint
from ..formats.metrics_file import read_metrics
from ..startup.run import Run
from ..system.console import never_fatal, warn


def prune(run: Run, last_sound: float) -> None:
    """Keep to --checkpoints_total_limit, but spare the best checkpoint and the last ones that may be healthy.

    An update can ruin the weights, and only the next step shows it. So the newest checkpoint from before the last
    sound step stays, and so does that step's own.
    """
    with never_fatal("old checkpoints could not be removed"):
        found, limit = list_checkpoints(run.folder), run.args.checkpoints_total_limit
        proven = [path for path in found if checkpoint_step(path) < last_sound]
        spare = [*proven[-1:], *(path for path in found if checkpoint_step(path) == last_sound)]
        if best := best_checkpoint(run.folder):
            spare.append(best[0])
        # Nor do those count that an earlier process left and that have been damaged since, or given another name.
        if limit and len(found) > limit:
            spare += [path for path in found if not _counts(run, path)]
            counted_ones = [path for path in found if _counts(run, path)]
            spare += counted_ones[-limit:]
        prune_checkpoints(run.folder, limit, spare)


def best_checkpoint(folder: Path) -> tuple[Path, float] | None:
    """The one with the lowest eval loss, and that loss. Of equals it is the later."""
    losses = {}
    for row in read_metrics(folder / "metrics.csv"):
        with suppress(KeyError, ValueError):
            if math.isfinite(float(row["eval_loss"])):
                losses[int(row["step"])] = float(row["eval_loss"])
    found = [
        (path, losses[checkpoint_step(path)]) for path in list_checkpoints(folder) if checkpoint_step(path) in losses
    ]
    return min(reversed(found), key=lambda pair: pair[1], default=None)


def looks_healthy(params: Mapping[str, Tensor]) -> bool:
    """For the last checkpoint, which no step will try: no weight of this rank is beyond what half precision holds."""
    return all(p.abs().max() < 2**16 for p in own_parts(params) if p.numel())


def last_sound_step(run: Run, step: int) -> int:
    skipped = set()
    with suppress(OSError):
        skipped = {int(row["step"]) for row in read_metrics(run.folder / "metrics.csv") if row.get("skipped") == "1"}
    while step in skipped:
        step -= 1
    return step


def _counts(run: Run, checkpoint: Path) -> bool:
    if run.steps.start < checkpoint_step(checkpoint) <= run.steps.stop or checkpoint == run.checkpoint:
        return True
    return _is_sound(checkpoint, (checkpoint / "checkpoint.json").stat().st_ctime_ns)


@cache
def _is_sound(checkpoint: Path, written: int) -> bool:
    try:
        return verify_checkpoint(checkpoint)["step"] == checkpoint_step(checkpoint)
    except ValueError as error:
        warn(f"{error}, so it does not count towards --checkpoints_total_limit: delete it")
        return False


def own_parts(params: Mapping[str, Tensor]) -> list[Tensor]:
    return [(p.to_local() if hasattr(p, "to_local") else p).detach() for p in params.values()]
