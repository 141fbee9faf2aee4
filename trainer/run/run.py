"""The `Run` that a script's loop gets."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..data.batches import Feed
from ..data.footage import Footage
from ..model.cogvideox import Base, Batch
from ..plan.search import Plan
from ..sampling.prompts import VideoJob
from ..toolbox import checkpointing
from .model_state import ModelState
from .script import Script, Setup


@dataclass
class Progress:
    """What `monitor` learns while the loop runs."""

    done: int | None = None  # the steps that are finished, which are fewer than planned after a `break`
    model_state: ModelState | None = None


@dataclass(frozen=True)
class Run:
    """What is settled before training starts. Only `progress` changes during it."""

    args: Namespace
    base: Base
    device: torch.device
    dtype: torch.dtype
    footage: Footage
    feed: Feed
    plan: Plan
    script: Script
    setup: Setup
    init_lora: checkpointing.Adapter | None
    folder: Path
    draw: Callable[[Feed, int], list[Batch]] | None = None  # this rank's micro-batches of a step
    samples: Sequence[VideoJob] = ()  # of --validation_prompt
    attention: str = ""
    checkpoint: Path | None = None  # to resume from
    notes: Mapping[str, Any] = field(default_factory=dict)  # for its checkpoints
    script_texts: Mapping[str, str] = field(default_factory=dict)
    hub_repository: str | None = None
    steps_per_epoch: int = 0
    total_steps: int = 0  # the schedule's length
    steps: range = range(0)  # those that this process takes, from 0
    progress: Progress = field(default_factory=Progress)


def is_due(run: Run, step: int, every: int | None) -> bool:
    """Whether something that happens `every` so many steps, and at the end of the schedule, happens after `step`."""
    return step == run.total_steps or bool(every and step % every == 0)
