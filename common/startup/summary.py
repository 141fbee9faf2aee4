"""The few lines that tell a person what is about to train."""

import math
from collections import Counter
from typing import Any

from ..dataset.buckets import scaled_shape
from ..device import GIB, count_parameters
from ..engine.frozen_weights import PackedLinear
from ..model.cogvideox import count_tokens
from ..system.console import say, warn
from ..system.errors import first_few
from .pairs import FLAG_OF
from .planner import describe_modes
from .run import Run


def print_summary(run: Run, model: Any) -> None:
    count, shape = count_parameters(model), run.plan.job.shape
    packed = sum(math.prod(module.shape) for module in model.modules() if isinstance(module, PackedLinear))
    if run.plan.job.matmul not in ["native", *(getattr(module, "matmul", None) for module in model.modules())]:
        warn("--matmul_precision: no effect, as this script gives place_model no `matmul`, or has no frozen layers")
    share = count.trainable / (count.total + packed)
    resumed = f", resuming after {run.steps.start}" if run.checkpoint else ""
    _line("model", f"{run.base.kind} from {run.args.pretrained_model_name_or_path}")
    _line("compute", f"{run.dtype}, {run.attention} attention")
    clips = f"{len(run.footage.train)} clips"
    if len(run.feed.sources) > len(run.footage.train):
        clips += f" ({len(run.feed.sources)} with repeats)"
    if run.footage.regular:
        clips += f" and {len(run.footage.regular)} for regularisation"
    _line("data", f"{clips}, up to {shape}: {count_tokens(run.base, shape):,} tokens per sample")
    if run.feed.sizes:
        stages = [f"{scaled_shape(shape, scale)} until step {end}" for scale, end in run.feed.sizes]
        _line("sizes", ", ".join([*stages, f"then {shape}"] if run.feed.sizes[-1][1] < run.total_steps else stages))
    if run.args.auto_buckets:
        counts = Counter(source.shape for source in run.footage.train).most_common()
        _line("buckets", first_few([f"{count} at {bucket}" for bucket, count in counts], 8))
    if names := ", ".join(name for name, _ in run.feed.recipe.extras):
        has_own = any(name not in FLAG_OF for name, _ in run.feed.recipe.extras)
        is_unused = has_own and run.args.validation_prompt and not (run.script and run.script.predict)
        _line(
            "extras", f"{names}; samples are made without the script's, as it has no `predict`" if is_unused else names
        )
    _line("trainable", f"{count.trainable:,} parameters ({share:.2%}) in {', '.join(count.dtypes)}")
    _line("steps", f"{run.total_steps} ({run.steps_per_epoch} an epoch), global batch {run.feed.global_batch}{resumed}")

    def at_first_call(*_: object) -> None:
        hook.remove()
        _line("recompute", _recompute(run, model))

    if hasattr(model.transformer_blocks[0], "recompute_mode"):
        _line("recompute", _recompute(run, model))
    else:  # the script may still tune its blocks, or leave them
        hook = model.register_forward_pre_hook(at_first_call)


def _recompute(run: Run, model: Any) -> str:
    """What the blocks really do, which is the plan only if the script has followed it."""
    untuned = "full" if model.is_gradient_checkpointing else "none"
    modes = [getattr(block, "recompute_mode", untuned) for block in model.transformer_blocks]
    plan = run.plan
    if modes != plan.modes:
        actual = ", ".join(f"{count} {mode}" for mode, count in Counter(modes).items())
        return f"{actual}; the script does not give tune_blocks the plan's modes, so the plan does not hold"
    if not plan.peak:
        return f"{describe_modes(plan)}; memory is not planned"
    return f"{describe_modes(plan)}; {plan.peak / GIB:.3g} GiB planned of {plan.budget:.3g}"


def _line(name: str, text: str) -> None:
    say(f"{name:11}{text}")
