"""Build what a run trains: the model, its optimizer and its parallel wrapper. Then print a summary of it."""

import math
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..console import say, warn
from ..engine.block import find_block_edit, find_projection_edit
from ..engine.ddp import LossModule, accelerate_model, uses_deepspeed
from ..engine.fsdp import load_shards, make_mesh, parallelize_context, set_weights_aside, shard_model
from ..engine.precision import PackedLinear
from ..errors import UserError, first_few, format_gib, plural, user_input
from ..library_types import Transformer
from ..model.cogvideox import all_blocks, count_tokens
from ..model.exports import describe_model, load_extra_weights
from ..model.loading import changed_frozen_weights
from ..model.lora import adapter_names, find_adapter_edit, is_of_another_adapter
from ..plan.search import describe_modes
from ..settings.derived import optimizer_for
from ..toolbox import devices
from .losses import batch_losses
from .planning import largest_shape
from .run import Run
from .script import FLAG_OF, script_model


def build_model(run: Run) -> Transformer:
    """Call the script's `make_model`, and load any extra weights of --init_lora. The model is still on the CPU."""
    model = script_model(run.script.make_model, run.setup)
    left = load_extra_weights(model, run.setup.init_extra)
    if others := [name for name in left if is_of_another_adapter(name)]:
        say(f"--init_lora: this script has no use for the export's other adapters ({first_few(others, 1)})")
    if left := [name for name in left if name not in others]:
        hint = ". If it was trained with --controls, pass that again" if "patch_embed.proj.weight" in left else ""
        raise UserError(f"--init_lora: this script's model has no place for the extra weights {first_few(left)}{hint}")
    if len(adapter_names(model)) > 1 and (uses_deepspeed() or run.args.use_cpu_offload_optimizer):
        raise UserError("DeepSpeed and --use_cpu_offload_optimizer cannot leave one of several adapters out of a step")
    changed = changed_frozen_weights(model, run.base)
    if changed and not describe_model(model, run.base, may_be_whole=run.args.sharded).config:
        warn(f"make_model changes frozen weights, which exports leave out: {first_few(changed)}")
    return model


def build_optimizer(run: Run, params: dict[str, Any]) -> torch.optim.Optimizer:
    """Make the optimizer that the flags describe, with the script's parameter groups if it has any."""
    groups = run.script.parameter_groups(run.setup, params) if run.script.parameter_groups else []
    typed = {"adam_beta1", "adam_beta2", "adam_epsilon"}.intersection(run.args.asked.typed)
    if typed and run.args.optimizer == "muon" and all(p.ndim == 2 for p in params.values()):
        warn(f"--{min(typed)}: no effect on matrices, whose momentum is set by --optimizer_args momentum=X")
    with user_input("parameter_groups: "):
        return optimizer_for(run.args, [*params.values(), *groups])


def apply_ddp(run: Run, model: Transformer, optimizer: Optimizer) -> tuple[Any, Any, Any]:
    """Wrap the script's `step_loss` for one device, DDP or DeepSpeed, whichever the launcher set up.

    Returns accelerate's accelerator, a module from a batch to its losses, and the optimizer to step.
    """
    losses_of = LossModule(model, partial(batch_losses, run))
    return accelerate_model(
        losses_of,
        optimizer,
        run.device,
        batch_size=run.args.train_batch_size,
        accumulation=run.args.gradient_accumulation_steps,
        max_grad_norm=run.args.max_grad_norm,
    )


def apply_fsdp(run: Run, model: Transformer) -> None:
    """Shard the model as the flags ask. It is sharded without its weights, and then each rank reads its own rows."""
    args = run.args
    weights = set_weights_aside(model)
    parallelize_context(model, run.device, args.context_parallel, args.nccl_timeout)
    shard_model(model, make_mesh(run.device, args.dp_replicate, args.nccl_timeout), run.dtype, args.cpu_offload)
    load_shards(model, weights, run.device, args.cpu_offload)


def print_summary(run: Run, model: Transformer) -> None:
    """Print the few lines that say what is about to train."""
    count, shape = devices.count_parameters(model), largest_shape(run.base, run.footage.shapes)
    packed = sum(math.prod(module.shape) for module in model.modules() if isinstance(module, PackedLinear))
    if run.plan.job.matmul not in ["native", *(getattr(module, "matmul", None) for module in model.modules())]:
        warn("--matmul_precision: no effect, as this script gives place_model no `matmul`, or has no frozen layers")
    share = count.trainable / (count.total + packed)
    resumed = f", resuming after {run.steps.start}" if run.checkpoint else ""
    _line("model", f"{run.base.kind} from {run.args.pretrained_model_name_or_path}")
    _line("compute", f"{run.dtype}, {run.attention} attention")
    count_of_clips = len(run.footage.rows or run.footage.train)
    clips = plural(count_of_clips, "row" if run.footage.rows else "clip")
    if len(run.feed.sources) > count_of_clips:
        clips += f" ({len(run.feed.sources)} with repeats)"
    if run.footage.regularisation:
        clips += f" and {len(run.footage.regularisation)} for regularisation"
    _line("data", f"{clips}, up to {shape}: {count_tokens(run.base, shape):,} tokens per sample")
    if run.feed.frames:
        span = run.base.frames_per_token
        stages = [f"at most {count * span} latent frames until step {end}" for count, end in run.feed.frames]
        _line("frames", ", ".join([*stages, "then all"] if run.feed.frames[-1][1] < run.total_steps else stages))
    if run.args.auto_buckets:
        counts = Counter(source.shape for source in run.footage.train).most_common()
        _line("buckets", first_few([f"{count} at {bucket}" for bucket, count in counts], 8))
    if names := ", ".join(name for name, _ in run.feed.encoding.extras):
        has_own = any(name not in FLAG_OF for name, _ in run.feed.encoding.extras)
        is_unused = has_own and run.args.validation_prompt and not run.script.has_own_sampling
        note = "; samples are made without the script's, as it has no `predict` or `sample`"
        _line("extras", names + note if is_unused else names)
    _line("trainable", f"{count.trainable:,} parameters ({share:.2%}) in {', '.join(count.dtypes)}")
    _line("fast paths", _fast_paths(model) if run.args.fast_paths else "off")
    _line("steps", f"{run.total_steps} ({run.steps_per_epoch} an epoch), global batch {run.feed.global_batch}{resumed}")

    def at_first_call(*_: object) -> None:
        hook.remove()
        _line("recompute", _recompute(run, model))

    if hasattr(model.transformer_blocks[0], "recompute_mode"):
        _line("recompute", _recompute(run, model))
    else:  # the script may still tune its blocks, or leave them
        hook = model.register_forward_pre_hook(at_first_call)


def _fast_paths(model: Transformer) -> str:
    """Name the modules that run as written, and why."""
    names = defaultdict(list)
    blocks = set(all_blocks(model))
    for name, module in model.named_modules():
        if module in blocks:
            names[find_block_edit(module) or find_projection_edit(module)].append(name)
        elif "find_edit" in vars(module) and "blocks." not in name:
            names[find_adapter_edit(module)].append(name)
    edited = [f"{first_few(found, 2)} ({edit})" for edit, found in names.items() if edit]
    return f"all but these, which run as written: {'; '.join(edited)}" if edited else "all verified"


def _recompute(run: Run, model: Transformer) -> str:
    """Describe what the blocks really do, which is the plan only if the script has followed it."""
    untuned = "full" if model.is_gradient_checkpointing else "none"
    modes = [getattr(block, "recompute_mode", untuned) for block in model.transformer_blocks]
    plan = run.plan
    if modes != plan.modes:
        actual = ", ".join(f"{count} {mode}" for mode, count in Counter(modes).items())
        return f"{actual}; the script does not give tune_blocks the plan's modes, so the plan does not hold"
    return f"{describe_modes(plan)}; {format_gib(plan.peak)} planned of {plan.budget.gib:.3g}"


def _line(name: str, text: str) -> None:
    say(f"{name:11}{text}")
