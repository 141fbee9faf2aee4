"""Refuse combinations of flags that cannot work. Each function yields a message for every conflict that it finds."""

import importlib.util
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping

import torch

from ..data.extras import Extra
from ..distributed import world_size
from ..engine.ddp import uses_deepspeed
from ..errors import UserError, plural
from ..model.cogvideox import Base, count_tokens
from ..model.lora import DEFAULT_TARGETS
from ..model.subsets import takes_subsets
from ..toolbox import devices
from .asked import flags_with, was_given
from .derived import frame_stages, has_data, rank_count, split_list, training_shapes, with_fewer_frames
from .hardware import lacks_bf16


def raise_conflicts(conflicts: Iterable[str]) -> None:
    """Raise one error that lists all the conflicts, if there are any."""
    messages = list(conflicts)
    if messages:
        raise UserError("\n".join(messages))


def conflicts_in_flags(args: Namespace) -> Iterator[str]:
    """Yield the conflicts that can be refused before the model is known."""
    if not args.pretrained_model_name_or_path:
        yield "--pretrained_model_name_or_path is required"
    if sum([args.dry_run, args.check_data, args.cache_only, args.sample_only]) > 1:
        yield "--dry_run, --check_data, --cache_only and --sample_only each stop early: pass one"
    only_evaluates = args.max_train_steps == 0
    if (args.sample_only or only_evaluates) and args.resume_from_checkpoint:
        yield "--sample_only and --max_train_steps 0 take their weights from --init_lora: drop --resume_from_checkpoint"
    if args.scores_file and (args.sample_only or not only_evaluates):
        yield "--scores_file needs --max_train_steps 0. A run that trains logs its scores in metrics.csv"
    yield from _missing_flags(args)
    if not args.validation_prompt_separator:
        yield "--validation_prompt_separator cannot be empty"
    missing_trackers = [name for name in ("tensorboard", "wandb") if not importlib.util.find_spec(name)]
    if args.report_to in missing_trackers:
        yield f"--report_to {args.report_to} needs a package: pip install {args.report_to}"
    if args.report_to == "all" and len(missing_trackers) == 2:
        yield "--report_to all needs a package: pip install tensorboard wandb"
    if args.gradient_checkpointing and args.recompute not in (None, "full"):
        yield "--gradient_checkpointing means --recompute full: pass one of them"
    if not args.fast_paths and (args.compile or args.context_parallel > 1):
        yield "--compile and --context_parallel work through the fast block: drop them, or --no-fast_paths"
    if args.offload_activations and args.recompute == "none":
        yield "--offload_activations moves what recomputed blocks keep: use --recompute auto, selective or full"
    describes_adapter = (
        args.lora_alpha or args.lora_formats != ["diffusers"] or args.target_modules != list(DEFAULT_TARGETS)
    )
    if describes_adapter and not _has_adapter(args):
        yield "--lora_alpha, --target_modules and --lora_formats need --rank; without it there is no adapter"
    yield from _optimizer_conflicts(args)
    yield from _sharding_conflicts(args)


def _has_adapter(args: Namespace) -> bool:
    return bool(args.rank or args.init_lora)


def _missing_flags(args: Namespace) -> Iterator[str]:
    """Yield a conflict for each flag that is set without the flag that it `needs`."""
    for name in flags_with(args, "needs"):
        needed = args.asked.flags[name].needs
        value = getattr(args, name)
        is_set = was_given(args, name) and value is not False and value != ""
        if is_set and not getattr(args, needed):
            yield f"--{name} needs --{needed}"


def _optimizer_conflicts(args: Namespace) -> Iterator[str]:
    offload = args.use_cpu_offload_optimizer
    is_torch_adam = args.optimizer in ("adam", "adamw")
    if "lr" in args.optimizer_args:
        yield "--optimizer_args cannot set lr, which the schedule drives: use --learning_rate"
    if args.offload_gradients and args.gradient_accumulation_steps > 1:
        yield "--offload_gradients would keep only the last micro-batch: drop it or --gradient_accumulation_steps"
    if offload and (args.sharded or rank_count(args) > 1):
        yield "--use_cpu_offload_optimizer takes gradients before the processes average them: use FSDP's --cpu_offload"
    if offload and not is_torch_adam:
        yield "--use_cpu_offload_optimizer steps each tensor alone on the CPU: use --optimizer adam or adamw"
    if offload and not (torch.cuda.is_available() or args.dry_run):
        yield "--use_cpu_offload_optimizer needs a CUDA device"
    if uses_deepspeed() and (offload or not is_torch_adam):
        yield "DeepSpeed flattens the parameters, which suits --optimizer adam and adamw only, with no offload flag"
    if args.sharded and args.optimizer == "muon":
        if args.cpu_offload or not _has_adapter(args):
            yield "each process would work on whole matrices, so muon is for adapters on the GPU: use --optimizer adamw"
    elif args.sharded and not (is_torch_adam or "-ao-" in args.optimizer):
        yield f"--optimizer {args.optimizer} is wrong or fails on sharded weights: use adam, adamw or adamw-ao-8bit"


def _sharding_conflicts(args: Namespace) -> Iterator[str]:
    if not args.sharded:
        if args.dp_replicate > 1 or args.context_parallel > 1 or args.cpu_offload or args.export_steps:
            yield "--dp_replicate, --context_parallel, --cpu_offload and --export_steps belong to train_full_fsdp.py"
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            yield "accelerate is configured for FSDP: use train_full_fsdp.py --rank N under torchrun for that"
        return
    if args.base_precision != "native" or args.blocks_to_swap:
        yield "--base_precision and --blocks_to_swap are for train_cogvideox_lora.py: use more GPUs or --cpu_offload"
    if args.matmul_precision != "native":
        yield "--matmul_precision is for train_cogvideox_lora.py, whose frozen layers are whole on each GPU"
    ranks = rank_count(args)
    if ranks % args.dp_replicate:
        yield f"--dp_replicate {args.dp_replicate} must divide the number of processes, {ranks}"
    if ranks % args.context_parallel:
        yield f"--context_parallel {args.context_parallel} must divide the number of processes, {ranks}"


def conflicts_with_model(args: Namespace, base: Base) -> Iterator[str]:
    """Yield the conflicts with this base model. Call this once the defaults are filled in."""
    if args.mixed_precision == "fp16" and (args.sharded or uses_deepspeed() or args.use_cpu_offload_optimizer):
        yield "fp16 has no loss scaler under FSDP, DeepSpeed or an offloaded optimizer: use --mixed_precision bf16"
    if "comfyui" in args.lora_formats and not base.transformer["patch_size_t"]:
        yield not_for_comfyui(base.kind)
    if base.has_one_shape and args.auto_buckets:
        yield f"{base.kind} takes only one shape, so it cannot have --auto_buckets"
    yield from _frame_schedule_conflicts(args, base)
    if args.eval_share and args.eval_data_root:
        yield "--eval_share and --eval_data_root both name the held-out clips: drop one of them"
    if args.keep_whole and args.windows != 1:
        yield "--keep_whole makes one sample of each clip, and --windows makes several: drop one of them"
    if args.keep_whole and args.window_stride:
        yield "--keep_whole makes one sample of each clip, and --window_stride makes several: drop one of them"
    if args.auto_buckets and args.video_resolution_buckets:
        yield "--auto_buckets chooses the buckets: drop it, or the buckets that you named"
    max_ranks = _max_context_parallel(args, base)
    if args.context_parallel > max_ranks:
        yield f"--context_parallel can be at most {max_ranks}: each process needs a head and a video token"
    yield from _image_conflicts(args, base)
    yield from swap_conflicts(args.blocks_to_swap, base)


def _frame_schedule_conflicts(args: Namespace, base: Base) -> Iterator[str]:
    stages = frame_stages(args)
    frame_counts = [count for count, _ in stages]
    ends = [share for _, share in stages]
    if stages and not takes_subsets(base):
        yield f"{base.kind} adds positions from a table, so it cannot leave frames out: pass --frame_schedule none"
    if ends != sorted(set(ends)):
        yield "--frame_schedule's shares say when each stage ends, so they must rise, as in 3:0.5 7:0.8"
    shown = int(base.takes_image) + (1 if args.last_frame else 0)  # frames that the model is given as images
    if any(count <= shown for count in frame_counts):
        yield f"--frame_schedule must keep at least {shown + 1} frames, since the model is given {shown} of them"
    if args.masks and 1 in frame_counts:
        yield "--frame_schedule must keep at least 2 frames with --masks: the first, and one that its mask counts"


def _max_context_parallel(args: Namespace, base: Base) -> int:
    """Return the most ranks that can share one clip, if each needs an attention head and a video token."""
    shapes = with_fewer_frames(args, base, training_shapes(args))
    fewest_video_tokens = min(count_tokens(base, shape) for shape in shapes) - base.text_tokens
    return min(base.transformer["num_attention_heads"], fewest_video_tokens)


def _image_conflicts(args: Namespace, base: Base) -> Iterator[str]:
    prompts = split_list(args, args.validation_prompt)
    images = split_list(args, args.validation_images)
    if not base.takes_image and (images or args.image_latent_scale):
        yield f"{base.kind} takes no image: drop --validation_images and --image_latent_scale"
    if prompts and len(images) not in (0, 1, len(prompts)):
        yield f"{len(images)} validation images for {plural(len(prompts), 'prompt')}: give one image, or one per prompt"


def pipeline_conflicts(args: Namespace, base: Base) -> Iterator[str]:
    """Yield what samples lack in the stock pipeline. A script's own `sample` can take its inputs from a clip."""
    if base.takes_image and split_list(args, args.validation_prompt) and not args.validation_images:
        yield f"{base.kind} samples from an image: pass --validation_images"


def conflicts_with_machine(args: Namespace) -> Iterator[str]:
    """Yield the conflicts with this GPU or this operating system."""
    device = devices.best_device()
    is_distributed = args.sharded or world_size() > 1
    if args.sharded and args.mixed_precision != "no" and lacks_bf16():
        yield "train_full_fsdp.py computes in bf16, which this GPU lacks: use train_cogvideox_lora.py, which has fp16"
    if device.type == "cuda" and is_distributed and not torch.distributed.is_nccl_available():
        yield "FSDP and several GPUs need NCCL, which torch for Windows lacks: use WSL 2, or a LoRA on one GPU"
    if device.type == "mps" and is_distributed:
        yield "FSDP and several processes do not run on Apple's GPU: use train_cogvideox_lora.py in one process"
    lacks_triton = device.type == "cuda" and not importlib.util.find_spec("triton")
    if lacks_triton and args.compile:
        yield "--compile on a GPU needs Triton, which torch for Windows comes without: drop the flag, or use WSL 2"
    if lacks_triton and "-ao-" in args.optimizer:
        yield f"--optimizer {args.optimizer} needs Triton, which torch for Windows comes without: use adamw-bnb-8bit"
    has_fp8 = "fp8" in (args.base_precision, args.matmul_precision)
    if device.type == "cuda" and args.compile and has_fp8 and torch.cuda.get_device_capability(device) < (8, 9):
        yield "--compile cannot use fp8 on a GPU older than the RTX 40 series: use int8, or drop --compile"
    yield from precision_conflicts(args.base_precision)


def precision_conflicts(base_precision: str) -> Iterator[str]:
    """Yield the conflicts of --base_precision, in training and in sample.py."""
    if devices.best_device().type == "mps" and base_precision == "fp8":
        yield "Apple's GPU has no fp8: use --base_precision int8"


def swap_conflicts(blocks_to_swap: int | None, base: Base) -> Iterator[str]:
    """Yield the conflicts of --blocks_to_swap, in training and in sample.py."""
    blocks = base.transformer["num_layers"]
    if (blocks_to_swap or 0) > blocks:
        yield f"--blocks_to_swap can be at most {blocks}"


def data_conflicts(args: Namespace) -> Iterator[str]:
    """Yield a conflict if a script that has no dataset of its own is given no data."""
    if args.dry_run or has_data(args):
        return
    no_data = "no data: pass --data_root, --dataset_file or --dataset_name"
    only_evaluates = args.max_train_steps == 0 and args.eval_data_root
    if args.sample_only:
        if not args.validation_prompt:
            yield f"{no_data}, or --validation_prompt"
    elif not only_evaluates:
        yield no_data


def dataset_conflicts(args: Namespace, extras: Mapping[str, Extra]) -> Iterator[str]:
    """Yield the conflicts with a script's own dataset."""
    clip_flags = []
    for name in flags_with(args, "for_clips"):
        if was_given(args, name) and getattr(args, name) is not False:
            clip_flags.append(f"--{name}")
    file_extras = [name for name, extra in extras.items() if extra.kind != "caption"]
    if clip_flags:
        yield f"this script has a dataset of latents, and {', '.join(clip_flags)} can act only on clips' files"
    elif file_extras:
        yield f"the extra {file_extras[0]} needs a clip's file: make it a tensor in each row of the dataset"
    if args.sample_only and not args.validation_prompt:
        yield "with a script's own dataset, --sample_only needs --validation_prompt"


def pair_conflicts(args: Namespace, base: Base, controls: bool) -> Iterator[str]:
    """Yield the conflicts of --controls, --masks and --last_frame. `controls` is true for the built-in controls."""
    prompts = split_list(args, args.validation_prompt)
    for name in ("controls", "masks"):
        if getattr(args, name) == "":
            yield f"--{name} needs a column, a list file or a folder"
    if controls and base.takes_image:
        yield f"--controls needs a text-to-video or a control model, and {base.kind} takes an image"
    if args.last_frame and not base.takes_image:
        yield f"--last_frame needs an image-to-video model, and {base.kind} takes no image"
    other_formats = args.lora_formats[1:]  # the first is diffusers
    if controls and not base.takes_control and other_formats:
        yield (
            f"--lora_formats {' '.join(other_formats)} cannot carry the wider input projection that --controls trains: "
            "drop them, and afterwards make a whole transformer with export.py --merge"
        )
    if controls and prompts and not args.validation_controls:
        yield "with --controls, samples need a control video too: pass --validation_controls"
    for name in ("validation_controls", "validation_last_images"):
        files = split_list(args, getattr(args, name))
        if prompts and len(files) not in (0, 1, len(prompts)):
            yield f"--{name} has {len(files)} files for {plural(len(prompts), 'prompt')}: give one, or one per prompt"


def not_for_comfyui(kind: str) -> str:
    """Return the message that refuses the comfyui format for this kind of model."""
    return (
        f"ComfyUI's own loader gives {kind} wrong positions, and suits only CogVideoX 1.5: "
        "drop comfyui from --lora_formats, and load the diffusers file with kijai's wrapper"
    )
