"""What follows from the settings: types, counts, shapes, the optimizer and the schedule."""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..distributed import world_size
from ..model.cogvideox import Base, Shape
from ..model.subsets import subset_shape
from ..toolbox import optimizers, schedules

DTYPES = {"no": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DISTILLED_FLAGS = ("num_inference_steps", "guidance_scale")  # those that an export's header may state
SAMPLER_FLAGS = (*DISTILLED_FLAGS, "use_dynamic_cfg", "solver", "guidance_share")


def compute_dtype(args: Namespace) -> torch.dtype:
    return DTYPES[args.mixed_precision]


def has_data(args: Namespace) -> bool:
    return bool(args.instance_data_root or args.dataset_file or args.dataset_name)


def rank_count(args: Namespace) -> int:
    """Count the ranks of this run, or those that a dry run plans for."""
    return args.plan_ranks or world_size()


def global_batch(args: Namespace) -> int:
    """Count the samples of one optimizer step, over all ranks and micro-batches."""
    return args.train_batch_size * args.gradient_accumulation_steps * rank_count(args) // args.context_parallel


def training_shapes(args: Namespace) -> tuple[Shape, ...]:
    """Return the buckets, or else the one shape that the flags name."""
    if args.video_resolution_buckets:
        return tuple(args.video_resolution_buckets)
    return (Shape(args.max_num_frames, args.height, args.width),)


def main_shape(shapes: Sequence[Shape]) -> Shape:
    """Choose the shape that stands for a run: the first that is a video, if any is."""
    for shape in shapes:
        if shape.frames > 1:
            return shape
    return shapes[0]


def frame_stages(args: Namespace) -> list[tuple[int, float]]:
    """Return --frame_schedule's counts of latent frames, each with the share of the steps until which it holds."""
    stages = []
    for stage in args.frame_schedule or ():
        if stage != "none":
            count, share = stage.split(":")
            stages.append((int(count), float(share)))
    return stages


def has_auto_frames(args: Namespace) -> bool:
    """Whether the frame schedule may be dropped, since it comes from `--frame_schedule auto` or from a resumed run."""
    return args.asked.value_of("frame_schedule") in (["auto"], None)


def as_the_run_uses_it(base: Base, args: Namespace) -> Base:
    """Give the base the run's image scale and sampling flags, so that the helpers' defaults are the run's."""
    options = {name: getattr(args, name) for name in SAMPLER_FLAGS}
    return replace(base, chosen_image_scale=args.image_latent_scale, sampler_options=options)


def with_fewer_frames(args: Namespace, base: Base, shapes: Collection[Shape]) -> set[Shape]:
    """Return these shapes, and for each stage of --frame_schedule the shapes whose steps cost as much as its steps."""
    all_shapes = {*shapes}
    for shape in shapes:
        for count, _ in frame_stages(args):
            all_shapes.add(subset_shape(base, shape, count))
    return all_shapes


def validation_prompts(args: Namespace) -> list[str]:
    return split_list(args, args.validation_prompt)


def per_prompt(args: Namespace, files: str | None, index: int) -> Path | None:
    """Pick a prompt's file from a flag that names one file for all prompts, or one for each."""
    names = split_list(args, files)
    return Path(names[index % len(names)]).expanduser() if names else None


class BestBy(NamedTuple):
    """What picks the best checkpoint."""

    column: str  # of metrics.csv
    suffix: str  # ":max" if the highest value is best, and otherwise ":min" or nothing

    def badness(self, value: float) -> float:
        """Return a number that is lower for a better value."""
        return -value if self.suffix == ":max" else value


def best_by(settings: Mapping[str, Any]) -> BestBy:
    """Read --best_by, whose name may leave out the `eval_`."""
    text = str(settings.get("best_by") or "loss")
    name = text.removesuffix(":max").removesuffix(":min")
    column = name if name.startswith("eval_") else f"eval_{name}"
    return BestBy(column, suffix=text.removeprefix(name))


def optimizer_for(args: Namespace, params: Iterable[Any], offload: bool = True) -> torch.optim.Optimizer:
    """Make the optimizer that the flags describe."""
    options = {}
    if args.optimizer == "prodigy":
        options["decouple"] = args.prodigy_decouple
        options["use_bias_correction"] = args.prodigy_use_bias_correction
        options["safeguard_warmup"] = args.prodigy_safeguard_warmup
    return optimizers.make_optimizer(
        args.optimizer,
        params,
        lr=_peak_lr(args),
        betas=(args.adam_beta1, args.adam_beta2),
        beta3=args.prodigy_beta3,
        weight_decay=args.adam_weight_decay,
        eps=args.adam_epsilon,
        options=options | args.optimizer_args,
        cpu_offload=offload and args.use_cpu_offload_optimizer,
        offload_gradients=args.offload_gradients,
    )


def schedule_for(args: Namespace, total_steps: int) -> Callable[[int], float]:
    """Make the function from a step to its learning rate that the flags describe."""
    name = args.lr_scheduler
    # As in diffusers' trainers, each of these flags belongs to only some of the schedules.
    warmup = warmup_steps(args, total_steps) if name in schedules.WARM_UP_BY_DEFAULT else 0
    cycles = args.lr_num_cycles if name == "cosine_with_restarts" else None
    power = args.lr_power if name in ("polynomial", "inverse") else None
    return schedules.make_schedule(
        name,
        lr=_peak_lr(args),
        total_steps=total_steps,
        warmup_steps=warmup,
        num_cycles=cycles,
        power=power,
        options=args.lr_scheduler_args,
    )


def warmup_steps(args: Namespace, total_steps: int) -> int:
    if args.lr_warmup_steps is None:
        return schedules.default_warmup(total_steps)
    return args.lr_warmup_steps


def _peak_lr(args: Namespace) -> float:
    return args.learning_rate * (global_batch(args) if args.scale_lr else 1)


def split_list(args: Namespace, text: str | None) -> list[str]:
    """Split a flag's text at --validation_prompt_separator."""
    parts = (text or "").split(args.validation_prompt_separator)
    return [part.strip() for part in parts if part.strip()]
