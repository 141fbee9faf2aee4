"""Accept cogvideox-factory's flags for buckets and optimizers, and say what other trainers' flags are here."""

import itertools
from argparse import Namespace

from ..errors import UserError
from ..model.cogvideox import Shape
from ..toolbox import optimizers

# What to say of a flag that another trainer has, and this one does not.
REASONS = {
    "--load_tensors": "tensors that another trainer encoded are not read. Drop the flag and give the videos and their "
    "captions: they are encoded once, and cached",
    "--base_height": "positions follow the model's config, as in the pipeline: drop it",
    "--base_width": "positions follow the model's config, as in the pipeline: drop it",
    # The flags of kohya's tools and of ai-toolkit, and one of CogVideo's that is also a natural guess.
    "--lr": "here it is --learning_rate",
    "--network_dim": "here it is --rank",
    "--network_alpha": "here it is --lora_alpha",
    "--trigger_word": "here it is --id_token",
    "--model_name": "here it is --pretrained_model_name_or_path",
    "--model_path": "here it is --pretrained_model_name_or_path",
    "--training_type": "docs/training.md has a table of zai-org/CogVideo's flags",
}


def join_factory_buckets(args: Namespace, native: Shape) -> None:
    """Turn cogvideox-factory's three lists into buckets: all their combinations, up to --max_num_frames."""
    if not (args.frame_buckets or args.height_buckets or args.width_buckets):
        return
    if "video_resolution_buckets" in args.asked.typed:
        raise UserError("pass --video_resolution_buckets, or --frame_buckets, --height_buckets and --width_buckets")
    frame_counts = args.frame_buckets or [args.max_num_frames or native.frames]
    if args.max_num_frames:
        frame_counts = [count for count in frame_counts if count <= args.max_num_frames]
    if not frame_counts:
        raise UserError(f"every one of --frame_buckets is above --max_num_frames {args.max_num_frames}")
    heights = args.height_buckets or [args.height or native.height]
    widths = args.width_buckets or [args.width or native.width]
    combinations = itertools.product(sorted(frame_counts, reverse=True), heights, widths)
    args.video_resolution_buckets = [Shape(*sizes) for sizes in combinations]
    args.frame_buckets = args.height_buckets = args.width_buckets = None


def optimizer_name(name: str, use_8bit: bool = False, use_4bit: bool = False, use_torchao: bool = False) -> str:
    """Turn a name and the low-bit switches into a name in OPTIMIZERS, or an import path."""
    is_import_path = "." in name
    if not is_import_path:
        name = name.lower()
        if name not in optimizers.OPTIMIZERS:
            optimizers.optimizer_class(name)  # which raises, and says what there is
    if use_8bit and use_4bit:
        raise ValueError("use_8bit and use_4bit exclude each other")
    if not (use_8bit or use_4bit):
        if use_torchao and "-ao-" not in name:
            raise ValueError("use_torchao picks a low-bit optimizer: add use_8bit or use_4bit")
        return name

    if use_4bit:
        suffix = "-ao-4bit"
    elif use_torchao or "-ao-" in name:
        suffix = "-ao-8bit"
    else:
        suffix = "-bnb-8bit"
    family = name.partition("-")[0]
    low_bit_name = family + suffix
    if family not in ("adam", "adamw") or not low_bit_name.startswith(name):  # the name may have another suffix
        raise ValueError(f"{name} has no {suffix[1:]} form: use_8bit and use_4bit go with adam or adamw")
    return low_bit_name
