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
    owes_eval: bool = False  # the eval after the last finished step has begun and not ended
    history: dict[str, dict[int, float]] | None = None  # on rank 0: the logged numbers, by name and step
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


def is_due(run: Run, done: int, every: int | None) -> bool:
    """Whether something is due once `done` steps are finished: `every` so many steps, and at the schedule's end.

    If `every` is None or 0, it is never due.
    """
    if not every:
        return False
    return done % every == 0 or done == run.total_steps


def samples_due(run: Run, done: int) -> bool:
    """Whether the flags ask for samples once `done` steps are finished. Step 0 shows the model before any training."""
    args = run.args
    if not run.samples:
        return False
    is_first_or_last = done in (0, run.total_steps)
    epoch_steps = (args.validation_epochs or 0) * run.steps_per_epoch
    return is_first_or_last or is_due(run, done, args.validation_steps) or is_due(run, done, epoch_steps)
