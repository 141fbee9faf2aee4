"""A step's numbers: from the script's loss on each micro-batch, to their means over the global batch."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..model.batch import Batch
from ..model.plain_step import plain_loss
from ..startup.run import Run
from ..startup.script import script_losses
from ..system.parallel import gather


def batch_losses(run: Run, model: Any, batch: Batch) -> dict[str, Tensor]:
    """The script's `step_loss` as a dict, with the loss under `loss`. The plain one, if the run has no script."""
    if run.script:
        return script_losses(run.script, run.setup, model, batch)
    return {"loss": plain_loss(run.base, model, batch, run.device, run.dtype, run.args.image_latent_scale)}


def mean_losses(found: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Each number's mean over the micro-batches of all ranks that have it. Every rank calls it."""
    mine = [{name: value.item() for name, value in numbers.items()} for numbers in found]
    values = defaultdict(list)
    for numbers in itertools.chain.from_iterable(gather(mine)):
        for name, value in numbers.items():
            values[name].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}
