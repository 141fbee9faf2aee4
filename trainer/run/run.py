"""The `Run` that a script's loop gets."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..data.batches import Feed
from ..data.footage import Footage
from ..files.checkpoints import Checkpoint, RunRecord
from ..model.cogvideox import Base, Batch
from ..plan.search import Plan
from ..sampling.sampler import VideoJob
from ..toolbox import checkpointing
from .model_state import ModelState
from .script import Script, Setup

_NO_RECORD = RunRecord(run_id="", settings={}, fixed={}, export_notes={}, data="")  # of a job that takes no step


@dataclass
class Progress:
    """What `monitor` learns once the model is built, and while the loop runs."""

    done: int | None = None  # the steps that are finished, which are fewer than planned after a `break`
    model_state: ModelState | None = None
    for_export: dict[str, Any] = field(default_factory=dict)  # what export.py must know of the model


@dataclass(frozen=True)
class Run:
    """What is settled before training starts. Only `progress` changes during it."""

    setup: Setup
    script: Script
    footage: Footage
    feed: Feed
    plan: Plan
    folder: Path
    draw: Callable[[Feed, int], list[Batch]] | None = None  # this rank's micro-batches of a step
    samples: Sequence[VideoJob] = ()  # of --validation_prompt
    attention: str = ""
    resumed: Checkpoint | None = None
    record: RunRecord = _NO_RECORD  # for its checkpoints
    script_texts: Mapping[str, str] = field(default_factory=dict)
    hub_repository: str | None = None
    steps_per_epoch: int = 0
    total_steps: int = 0  # the schedule's length
    steps: range = range(0)  # those that this process takes, from 0
    progress: Progress = field(default_factory=Progress)

    @property
    def args(self) -> Namespace:
        return self.setup.args

    @property
    def base(self) -> Base:
        return self.setup.base

    @property
    def device(self) -> torch.device:
        return self.setup.device

    @property
    def dtype(self) -> torch.dtype:
        return self.setup.dtype

    @property
    def init_lora(self) -> checkpointing.Adapter | None:
        return self.setup.init_lora

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the checkpoint that this run resumes from."""
        return self.resumed.path if self.resumed else None


def is_due(run: Run, step: int, every: int | None) -> bool:
    """Whether something that happens `every` so many steps, and at the end of the schedule, happens after `step`."""
    return step == run.total_steps or bool(every and step % every == 0)
