"""Build what a run trains: the model, its optimizer and its parallel wrapper. Then print a summary of it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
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
    _check_left_over(load_extra_weights(model, run.setup.init_extra))
    if len(adapter_names(model)) > 1 and (uses_deepspeed() or run.args.use_cpu_offload_optimizer):
        raise UserError("DeepSpeed and --use_cpu_offload_optimizer cannot leave one of several adapters out of a step")
    changed = changed_frozen_weights(model, run.base)
    if changed and not describe_model(model, run.base, may_be_whole=run.args.sharded).config:
        warn(f"make_model changes frozen weights, which exports leave out: {first_few(changed)}")
    return model


def _check_left_over(names: list[str]) -> None:
    """Raise if the model has no place for some weights of --init_lora. It may do without another adapter's."""
    of_other_adapters = [name for name in names if is_of_another_adapter(name)]
    if of_other_adapters:
        say(f"--init_lora: this script has no use for the export's other adapters ({first_few(of_other_adapters, 1)})")
    unplaced = [name for name in names if name not in of_other_adapters]
    if not unplaced:
        return
    message = f"--init_lora: this script's model has no place for the extra weights {first_few(unplaced)}"
    if "patch_embed.proj.weight" in unplaced:
        message += ". If it was trained with --controls, pass that again"
    raise UserError(message)


def build_optimizer(run: Run, params: Mapping[str, Tensor]) -> torch.optim.Optimizer:
    """Make the optimizer that the flags describe, with the script's parameter groups if it has any."""
    groups = run.script.parameter_groups(run.setup, dict(params)) if run.script.parameter_groups else []
    adam_flags = {"adam_beta1", "adam_beta2", "adam_epsilon"}.intersection(run.args.asked.typed)
    if adam_flags and run.args.optimizer == "muon" and all(p.ndim == 2 for p in params.values()):
        warn(f"--{min(adam_flags)}: no effect on matrices, whose momentum is set by --optimizer_args momentum=X")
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
    matmuls = {getattr(module, "matmul", "native") for module in model.modules()}
    if run.plan.job.matmul not in {"native", *matmuls}:
        warn("--matmul_precision: no effect, as this script gives place_model no `matmul`, or has no frozen layers")
    _line("model", f"{run.base.kind} from {run.args.pretrained_model_name_or_path}")
    _line("compute", f"{run.dtype}, {run.attention} attention")
    _line("data", _data(run))
    if run.feed.frames:
        _line("frames", _frame_stages(run))
    if run.args.auto_buckets:
        counts = Counter(source.shape for source in run.footage.train).most_common()
        _line("buckets", first_few([f"{count} at {bucket}" for bucket, count in counts], 8))
    if run.feed.encoding.extras:
        _line("extras", _extras(run))
    _line("trainable", _trainable(model))
    _line("fast paths", _fast_paths(model) if run.args.fast_paths else "off")
    _line("steps", _steps(run))

    def at_first_call(*_: object) -> None:
        hook.remove()
        _line("recompute", _recompute(run, model))

    if hasattr(model.transformer_blocks[0], "recompute_mode"):
        _line("recompute", _recompute(run, model))
    else:  # the script may still tune its blocks, or leave them
        hook = model.register_forward_pre_hook(at_first_call)


def _data(run: Run) -> str:
    footage = run.footage
    count = len(footage.rows or footage.train)
    clips = plural(count, "row" if footage.rows else "clip")
    if len(run.feed.sources) > count:
        clips += f" ({len(run.feed.sources)} with repeats)"
    if footage.regularisation:
        clips += f" and {len(footage.regularisation)} for regularisation"
    shape = largest_shape(run.base, footage.shapes)
    return f"{clips}, up to {shape}: {count_tokens(run.base, shape):,} tokens a clip"


def _frame_stages(run: Run) -> str:
    stages = []
    for count, end in run.feed.frames:
        stages.append(f"at most {count * run.base.frames_per_token} latent frames until step {end}")
    _, last_end = run.feed.frames[-1]
    if last_end < run.total_steps:
        stages.append("then all")
    return ", ".join(stages)


def _extras(run: Run) -> str:
    names = [name for name, _ in run.feed.encoding.extras]
    text = ", ".join(names)
    has_scripts_extras = any(name not in FLAG_OF for name in names)
    if has_scripts_extras and run.args.validation_prompt and not run.script.has_own_sampling:
        text += "; samples are made without the script's, as it has no `predict` or `sample`"
    return text


def _trainable(model: Transformer) -> str:
    count = devices.count_parameters(model)
    packed = sum(math.prod(module.shape) for module in model.modules() if isinstance(module, PackedLinear))
    share = count.trainable / (count.total + packed)  # quantised weights are not parameters
    return f"{count.trainable:,} parameters ({share:.2%}) in {', '.join(count.dtypes)}"


def _steps(run: Run) -> str:
    text = f"{run.total_steps} ({run.steps_per_epoch} an epoch), global batch {run.feed.global_batch}"
    if run.checkpoint:
        text += f", resuming after {run.steps.start}"
    return text


def _fast_paths(model: Transformer) -> str:
    """Name the modules that run as written, and why."""
    names_by_edit = defaultdict(list)
    blocks = set(all_blocks(model))
    for name, module in model.named_modules():
        edit = None
        if module in blocks:
            edit = find_block_edit(module) or find_projection_edit(module)
        elif "find_edit" in vars(module) and "blocks." not in name:  # an adapted layer outside the blocks
            edit = find_adapter_edit(module)
        if edit:
            names_by_edit[edit].append(name)
    if not names_by_edit:
        return "all verified"
    edited = [f"{first_few(names, 2)} ({edit})" for edit, names in names_by_edit.items()]
    return f"all but these, which run as written: {'; '.join(edited)}"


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
