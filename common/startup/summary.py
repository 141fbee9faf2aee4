"""The few lines that tell a person what is about to train."""

from typing import Any

from ..device import count_parameters, describe_device
from ..model.cogvideox import count_tokens
from ..system.console import say
from ..system.parallel import world_size
from .planner import describe_modes
from .run import Run


def print_summary(run: Run, model: Any) -> None:
    count, shape = count_parameters(model), run.plan.job.shape
    resumed = f", resuming after {run.steps.start}" if run.checkpoint else ""
    lines = {
        "model": f"{run.base.kind} from {run.args.pretrained_model_name_or_path}",
        "device": f"{world_size()} x {describe_device(run.device)}, {run.dtype}, {run.attention} attention",
        "data": f"{len(run.feed.sources)} clips, up to {shape}: {count_tokens(run.base, shape):,} tokens per sample",
        "trainable": f"{count.trainable:,} parameters ({count.share:.2%}) in {', '.join(count.dtypes)}",
        "recompute": f"{describe_modes(run.plan)}; {run.plan.peak / 2**30:.3g} GiB planned of {run.plan.budget:.3g}",
        "steps": f"{run.total_steps} ({run.steps_per_epoch} an epoch), global batch {run.feed.global_batch}{resumed}",
    }
    say("\n".join(f"{name:11}{line}" for name, line in lines.items()))
