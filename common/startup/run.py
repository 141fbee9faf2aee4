"""What is settled before the first step."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..dataset.batches import Feed
from ..formats.lora_files import Adapter
from ..model.cogvideox import Base
from .planner import Plan
from .prepare_data import Footage
from .script import Script, Setup


@dataclass(frozen=True)
class Run:
    """What is settled before training starts. Nothing here changes during it."""

    args: Namespace
    base: Base
    device: torch.device
    dtype: torch.dtype
    footage: Footage
    feed: Feed
    plan: Plan
    attention: str
    init_lora: Adapter | None
    folder: Path
    checkpoint: Path | None  # to resume from
    notes: dict[str, Any]  # for its checkpoints
    hub_repository: str | None
    steps_per_epoch: int
    total_steps: int  # the schedule's length
    steps: range  # those that this process takes, from 0
    script: Script | None = None
    init_extra: dict[str, Tensor] | None = None  # the extra weights that go with --init_lora

    @property
    def setup(self) -> Setup:
        return Setup(self.args, self.base, self.device, self.dtype, self.init_lora)


def is_due(run: Run, step: int, every: int | None) -> bool:
    """Whether something that happens `every` so many steps, and at the end of the schedule, happens after `step`."""
    return step == run.total_steps or bool(every and step % every == 0)
