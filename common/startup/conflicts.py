"""Combinations of flags that cannot work. docs/flags.md has the table."""

import importlib
import os
from argparse import Namespace

import torch

from ..device import best_device
from ..engine.deepspeed_zero import uses_deepspeed
from ..model.cogvideox import Base, count_tokens
from ..model.lora import DEFAULT_TARGETS
from ..system.errors import UserError
from ..system.parallel import world_size
from .derived import rank_count, size_stages, split_list, training_shapes, with_smaller_shapes
from .hardware import lacks_bf16


def refuse(conflicts: dict[str, object]) -> None:
    if found := [reason for reason, applies in conflicts.items() if applies]:
        raise UserError("\n".join(found))


def flag_conflicts(args: Namespace) -> dict[str, object]:
    """Each reason for a refusal, and whether it applies. docs/flags.md has the table."""
    sharded, offload, ranks = args.sharded, args.use_cpu_offload_optimizer, rank_count(args)
    torch_adam = args.optimizer in ("adam", "adamw")
    adapter_flags = args.lora_alpha or args.lora_formats != ["diffusers"]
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
        "--class_prompt needs --class_data_dir; recipes/preserve.py works without such clips": (
            args.class_prompt and not args.class_data_dir
        ),
        "--validation_prompt_separator cannot be empty": not args.validation_prompt_separator,
        "--optimizer_args cannot set lr, which the schedule drives: use --learning_rate": "lr" in args.optimizer_args,
        f"--report_to {args.report_to} needs a package: pip install {' '.join(missing)}": (
            args.report_to in missing or (args.report_to == "all" and len(missing) == 2)
        ),
        "--gradient_checkpointing means --recompute full: pass one of them": (
            args.gradient_checkpointing and args.recompute not in (None, "full")
        ),
        "--offload_activations moves what recomputed blocks keep: use --recompute auto, selective or full": (
            args.offload_activations and args.recompute == "none"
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
        "--matmul_precision is for train_cogvideox_lora.py, whose frozen layers are whole on each card": (
            sharded and args.matmul_precision != "native"
        ),
        "--lora_alpha, --target_modules and --lora_formats need --rank; without it there is no adapter": (
            not args.rank and (adapter_flags or args.target_modules != list(DEFAULT_TARGETS))
        ),
        f"--dp_replicate {args.dp_replicate} must divide the {ranks} ranks": sharded and ranks % args.dp_replicate,
        f"--context_parallel {args.context_parallel} must divide the {ranks} ranks": (
            sharded and ranks % args.context_parallel
        ),
    }


def model_conflicts(args: Namespace, base: Base) -> dict[str, object]:
    config, half = base.transformer, args.mixed_precision == "fp16"
    prompts, images = split_list(args, args.validation_prompt), split_list(args, args.validation_images)
    shapes, shares = with_smaller_shapes(args, training_shapes(args)), [share for _, share in size_stages(args)]
    fewest = min(count_tokens(base, shape) for shape in shapes) - config["max_text_seq_length"]
    widest = min(config["num_attention_heads"], fewest)
    return {
        "fp16 needs a loss scaler, which is not set up for FSDP, DeepSpeed or an offloaded optimizer: "
        "use --mixed_precision bf16": half and (args.sharded or uses_deepspeed() or args.use_cpu_offload_optimizer),
        f"{base.kind} takes only one shape, so it cannot have --auto_buckets or --size_schedule": (
            base.has_one_shape and (args.auto_buckets or shares)
        ),
        "--size_schedule's shares say when each size ends, so they must rise, as in 0.5:0.5 0.75:0.8": (
            shares != sorted(set(shares))
        ),
        "--auto_buckets chooses the buckets: drop it, or the buckets that you named": (
            args.auto_buckets and args.video_resolution_buckets
        ),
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


def platform_conflicts(args: Namespace) -> dict[str, object]:
    """What this card or this operating system cannot do."""
    device = best_device().type
    return {
        "train_full_fsdp.py computes in bf16, which this card lacks (it came with the RTX 30 series and the A100). "
        "Train an adapter with train_cogvideox_lora.py, which uses fp16 here": (
            args.sharded and args.mixed_precision != "no" and lacks_bf16()
        ),
        "FSDP and several cards need NCCL, which this build of torch lacks, as all for Windows do: "
        "use WSL 2, or train_cogvideox_lora.py on one card": (
            device == "cuda" and (args.sharded or world_size() > 1) and not torch.distributed.is_nccl_available()
        ),
        "FSDP and several processes do not run on Apple's GPU: use train_cogvideox_lora.py in one process": (
            device == "mps" and (args.sharded or world_size() > 1)
        ),
        "Apple's GPU has no fp8: use --base_precision int8": device == "mps" and args.base_precision == "fp8",
        "--compile on a card needs Triton, which torch for Windows comes without: drop the flag, or use WSL 2": (
            device == "cuda" and args.compile and not importlib.util.find_spec("triton")
        ),
    }
