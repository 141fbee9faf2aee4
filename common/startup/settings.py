"""From parsed flags to the settings of a run: fill in what depends on the model, and refuse what cannot work."""

import importlib.util
import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ..device import best_device
from ..engine.deepspeed_zero import read_zero_config, uses_deepspeed
from ..model.cogvideox import Base, Shape, check_shape, count_tokens
from ..model.loading import open_base
from ..model.lora import DEFAULT_TARGETS
from ..optimizers import make_optimizer, optimizer_name
from ..samplers import timesteps_from_uniforms
from ..schedules import make_schedule
from ..system.errors import UserError, user_input
from ..system.parallel import warn, world_size
from .flags import parse_flags

DTYPES = {"no": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PATHS = ("instance_data_root", "dataset_file", "eval_data_root", "latent_cache_dir", "output_dir", "cache_dir")
# These say how one invocation starts and stops, not what the run is.
_ONE_TIME = {"stop_at_step": None, "resume_from_checkpoint": None, "overwrite_output_dir": False}


def read_settings(argv: list[str] | None, sharded: bool) -> tuple[Namespace, Base]:
    """The resolved flags, and the base checkpoint's configs. No weights or data are read."""
    args = parse_flags(argv, sharded)
    args.sharded = sharded
    for name in _PATHS:
        setattr(args, name, getattr(args, name) and os.path.expanduser(getattr(args, name)))
    with user_input("--optimizer: "):
        args.optimizer = optimizer_name(args.optimizer, args.use_8bit_adam, args.use_4bit, args.use_torchao)
    _refuse(_flag_conflicts(args))
    if uses_deepspeed():
        read_zero_config()
    hub = {"cache_dir": args.cache_dir, "token": args.hub_token}
    base = open_base(args.pretrained_model_name_or_path, args.revision, args.variant, **hub)
    _fill_defaults(args, base)
    for shape in training_shapes(args):
        check_shape(base, shape)
    _refuse(_model_conflicts(args, base))

    # Build each part once on stand-ins, so that a bad option fails now and not after the encoding.
    with user_input("--optimizer_args: "):
        optimizer_for(args, [torch.zeros(1, requires_grad=True)], offload=False)
    with user_input("--lr_scheduler: "):
        schedule_for(args, args.max_train_steps or 1)
    with user_input("--timestep_sampler: "):
        timesteps_from_uniforms(torch.zeros(1), base.alphas_cumprod, args.timestep_sampler, args.timestep_sampler_args)
    if args.optimizer == "prodigy" and args.learning_rate < 0.1:
        warn(f"Prodigy finds its own step size, and --learning_rate {args.learning_rate:g} scales it down: try 1.0")
    return args, base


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
    prompts, images = _split(args, args.validation_prompt), _split(args, args.validation_images)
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


def _split(args: Namespace, text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(args.validation_prompt_separator) if part.strip()]


def _fill_defaults(args: Namespace, base: Base) -> None:
    def default(name: str, value: Any) -> None:
        if getattr(args, name) is None:
            setattr(args, name, value)

    for name, value in zip(("max_num_frames", "height", "width"), base.native_shape):
        default(name, value)
    default("fps", float(base.native_fps))
    default("recompute", "full" if args.gradient_checkpointing else "auto")
    default("learning_rate", 1.0 if args.optimizer == "prodigy" else 1e-4 if args.rank else 1e-5)
    default("lora_alpha", args.rank and float(args.rank))
    default("image_latent_scale", base.image_latent_scale if base.takes_image else None)
    default("eval_steps", args.eval_data_root and args.checkpointing_steps)
    default("ema_power", args.ema_inv_gamma and 1.0)
    default("ema_inv_gamma", args.ema_power and 1.0)
    args.lora_formats = list(dict.fromkeys(["diffusers", *args.lora_formats]))

    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("fp16", "bf16"):
        default("mixed_precision", launched)
    device = best_device()
    if device.type == "cpu" and not args.dry_run:
        default("mixed_precision", "no")
    old_card = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    half = (base.native_dtype == torch.float16 or old_card) and not args.sharded and not uses_deepspeed()
    default("mixed_precision", "fp16" if half else "bf16")


def _refuse(conflicts: dict[str, object]) -> None:
    if found := [reason for reason, applies in conflicts.items() if applies]:
        raise UserError("\n".join(found))


def _flag_conflicts(args: Namespace) -> dict[str, object]:
    """Each reason for a refusal, and whether it applies. docs/flags.md has the table."""
    sharded, offload, ranks = args.sharded, args.use_cpu_offload_optimizer, rank_count(args)
    torch_adam = args.optimizer in ("adam", "adamw")
    adapter_flags = args.lora_alpha or args.init_lora or args.lora_formats != ["diffusers"]
    missing = [name for name in ("tensorboard", "wandb") if not importlib.util.find_spec(name)]
    return {
        "--pretrained_model_name_or_path is required": not args.pretrained_model_name_or_path,
        "no data: pass --data_root, --dataset_file or --dataset_name": not (
            args.dry_run or args.instance_data_root or args.dataset_file or args.dataset_name
        ),
        "--dry_run, --check_data and --cache_only each stop early: pass one": (
            args.dry_run + args.check_data + args.cache_only > 1
        ),
        "--plan_ranks is for --dry_run; a real run has as many ranks as its launcher starts": (
            args.plan_ranks and not args.dry_run
        ),
        "--dataset_config_name needs --dataset_name": args.dataset_config_name and not args.dataset_name,
        "--validation_prompt_separator cannot be empty": not args.validation_prompt_separator,
        "--optimizer_args cannot set lr, which the schedule drives: use --learning_rate": "lr" in args.optimizer_args,
        f"--report_to {args.report_to} needs a package: pip install {' '.join(missing)}": (
            args.report_to in missing or (args.report_to == "all" and len(missing) == 2)
        ),
        "--gradient_checkpointing means --recompute full: pass one of them": (
            args.gradient_checkpointing and args.recompute not in (None, "full")
        ),
        "--offload_activations moves the inputs of fully recomputed blocks: use --recompute auto or full": (
            args.offload_activations and args.recompute in ("none", "selective")
        ),
        # The offloaded optimizer takes each gradient the moment that it appears.
        "--offload_gradients needs --use_cpu_offload_optimizer": args.offload_gradients and not offload,
        "--offload_gradients would keep only the last micro-batch: drop it or --gradient_accumulation_steps": (
            args.offload_gradients and args.gradient_accumulation_steps > 1
        ),
        "--use_cpu_offload_optimizer takes gradients before ranks average them: use train_full_fsdp.py --cpu_offload": (
            offload and (sharded or ranks > 1)
        ),
        "--use_cpu_offload_optimizer steps each tensor alone on the host: use --optimizer adam or adamw": (
            offload and not torch_adam
        ),
        "--use_cpu_offload_optimizer needs a CUDA device": offload and not (torch.cuda.is_available() or args.dry_run),
        "--dp_replicate, --context_parallel, --cpu_offload and --export_steps belong to train_full_fsdp.py; "
        "here every checkpoint holds a loadable adapter": (
            not sharded
            and (args.dp_replicate > 1 or args.context_parallel > 1 or args.cpu_offload or args.export_steps)
        ),
        "accelerate is configured for FSDP: use torchrun train_full_fsdp.py --rank N for that": (
            not sharded and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        ),
        "DeepSpeed flattens the parameters, which suits --optimizer adam and adamw only, with no offload flag": (
            uses_deepspeed() and (offload or not torch_adam)
        ),
        f"--optimizer {args.optimizer} is wrong or fails on sharded weights: use adam, adamw or a torchao one "
        "such as adamw-ao-8bit": sharded and not (torch_adam or "-ao-" in args.optimizer),
        "--base_precision and --blocks_to_swap are for train_cogvideox_lora.py; here use more ranks or --cpu_offload": (
            sharded and (args.base_precision != "native" or args.blocks_to_swap)
        ),
        "--lora_alpha, --init_lora, --target_modules and --lora_formats need --rank; without it all weights train": (
            not args.rank and (adapter_flags or args.target_modules != list(DEFAULT_TARGETS))
        ),
        f"--dp_replicate {args.dp_replicate} must divide the {ranks} ranks": sharded and ranks % args.dp_replicate,
        f"--context_parallel {args.context_parallel} must divide the {ranks} ranks": (
            sharded and ranks % args.context_parallel
        ),
    }


def _model_conflicts(args: Namespace, base: Base) -> dict[str, object]:
    config, half = base.transformer, args.mixed_precision == "fp16"
    prompts, images = _split(args, args.validation_prompt), _split(args, args.validation_images)
    fewest = min(count_tokens(base, shape) for shape in training_shapes(args)) - config["max_text_seq_length"]
    widest = min(config["num_attention_heads"], fewest)
    return {
        "fp16 needs a loss scaler, which is not set up for FSDP, DeepSpeed or an offloaded optimizer: "
        "use --mixed_precision bf16": half and (args.sharded or uses_deepspeed() or args.use_cpu_offload_optimizer),
        f"--blocks_to_swap can be at most {config['num_layers']}": args.blocks_to_swap > config["num_layers"],
        f"--context_parallel can be at most {widest}: each rank needs a head and a video token": (
            args.context_parallel > widest
        ),
        f"{base.kind} samples from an image: pass --validation_images": base.takes_image and prompts and not images,
        f"{base.kind} takes no image: drop --validation_images and --image_latent_scale": (
            not base.takes_image and (images or args.image_latent_scale)
        ),
        f"{len(images)} validation images for {len(prompts)} prompts: give one image, or one per prompt": (
            prompts and len(images) not in (0, 1, len(prompts))
        ),
    }
