"""What follows from the settings: types, counts, shapes, the optimizer and the schedule."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ..model.cogvideox import Shape
from ..optimizers import make_optimizer
from ..schedules import make_schedule
from ..system.parallel import world_size

DTYPES = {"no": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# These say how one invocation starts and stops, not what the run is.
_ONE_TIME = {"stop_at_step": None, "resume_from_checkpoint": None, "overwrite_output_dir": False}


def stored_settings(args: Namespace) -> dict[str, Any]:
    """The settings as plain data, without the token."""
    settings = {key: value for key, value in vars(args).items() if key not in ("hub_token", "config", "sharded")}
    if args.video_resolution_buckets:
        settings["video_resolution_buckets"] = [str(shape) for shape in args.video_resolution_buckets]
    return json.loads(json.dumps(settings | _ONE_TIME, default=str))


def export_notes(args: Namespace) -> dict[str, str]:
    """What sampling needs to know, for the header of each exported file."""
    notes = {"shape": training_shapes(args)[0], "fps": args.fps, "image_latent_scale": args.image_latent_scale}
    return {key: str(value) for key, value in notes.items() if value}


def compute_dtype(args: Namespace) -> torch.dtype:
    return DTYPES[args.mixed_precision]


def rank_count(args: Namespace) -> int:
    return args.plan_ranks or world_size()


def global_batch(args: Namespace) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps * rank_count(args) // args.context_parallel


def training_shapes(args: Namespace) -> tuple[Shape, ...]:
    return tuple(args.video_resolution_buckets or [Shape(args.max_num_frames, args.height, args.width)])


def validation_inputs(args: Namespace) -> list[tuple[str, Path | None]]:
    """Each prompt to sample, with its image."""
    prompts, images = split_list(args, args.validation_prompt), split_list(args, args.validation_images)
    return [(text, Path(images[i % len(images)]).expanduser() if images else None) for i, text in enumerate(prompts)]


def optimizer_for(args: Namespace, params: Iterable[torch.Tensor], offload: bool = True) -> torch.optim.Optimizer:
    switches = ("decouple", "use_bias_correction", "safeguard_warmup") if args.optimizer == "prodigy" else ()
    return make_optimizer(
        args.optimizer,
        params,
        lr=_peak_lr(args),
        betas=(args.adam_beta1, args.adam_beta2),
        beta3=args.prodigy_beta3,
        weight_decay=args.adam_weight_decay,
        eps=args.adam_epsilon,
        options={name: getattr(args, f"prodigy_{name}") for name in switches} | args.optimizer_args,
        cpu_offload=offload and args.use_cpu_offload_optimizer,
        offload_gradients=args.offload_gradients,
    )


def schedule_for(args: Namespace, total_steps: int) -> Callable[[int], float]:
    shape = (args.lr_warmup_steps, args.lr_num_cycles, args.lr_power, args.lr_scheduler_args)
    return make_schedule(args.lr_scheduler, _peak_lr(args), total_steps, *shape)


def _peak_lr(args: Namespace) -> float:
    return args.learning_rate * (global_batch(args) if args.scale_lr else 1)


def split_list(args: Namespace, text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(args.validation_prompt_separator) if part.strip()]
