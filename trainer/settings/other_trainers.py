"""Accept cogvideox-factory's bucket flags, and translate a command for zai-org/CogVideo's trainer into ours."""

import itertools
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path

from ..console import command_line
from ..errors import UserError, bullets
from ..model.cogvideox import Shape
from ..text import read_lines
from .derived import settings_info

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
}
_COGVIDEO_SIGNS = ("--model_path", "--model_name", "--training_type", "--train_resolution")
_RENAMED = {
    "model_path": "pretrained_model_name_or_path",
    "train_epochs": "num_train_epochs",
    "train_steps": "max_train_steps",
    "batch_size": "train_batch_size",
    "num_workers": "dataloader_num_workers",
    "checkpointing_limit": "checkpoints_total_limit",
}
_THEIR_DEFAULTS = {
    "learning_rate": "2e-5",
    "lora_alpha": "64",
    "lr_scheduler": "constant_with_warmup",
    "lr_warmup_steps": "100",
    "seed": "42",
    "train_epochs": "10",
    "checkpointing_steps": "200",
    "checkpointing_limit": "10",
}
_NOT_NEEDED = ("model_name", "model_type", "pin_memory", "enable_slicing", "gradient_checkpointing", "gen_fps")


def join_factory_buckets(args: Namespace, native: Shape) -> None:
    """Turn cogvideox-factory's three lists into buckets: all their combinations, up to --max_num_frames."""
    if not (args.frame_buckets or args.height_buckets or args.width_buckets):
        return
    if "video_resolution_buckets" in settings_info(args).typed:
        raise UserError("pass --video_resolution_buckets, or --frame_buckets, --height_buckets and --width_buckets")
    frames = args.frame_buckets or [args.max_num_frames or native.frames]
    frames = [count for count in frames if count <= (args.max_num_frames or count)]
    if not frames:
        raise UserError(f"every one of --frame_buckets is above --max_num_frames {args.max_num_frames}")
    sides = (args.height_buckets or [args.height or native.height], args.width_buckets or [args.width or native.width])
    args.video_resolution_buckets = [Shape(*sizes) for sizes in itertools.product(sorted(frames, reverse=True), *sides)]
    args.frame_buckets = args.height_buckets = args.width_buckets = None


def refuse_cogvideo_command(argv: Sequence[str], unknown: Collection[str]) -> None:
    """If these are the flags of zai-org/CogVideo's finetune/train.py, say what they are here."""
    if len(set(unknown) & set(_COGVIDEO_SIGNS)) < 2:  # one alone may be a slip
        return
    flags: dict[str, list[str]] = {}
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags[name] = [value] if equals else []
        elif flags:
            flags[next(reversed(flags))].append(word)
    script, notes = _translate(flags)
    command = command_line(*script, *(word for name, values in flags.items() for word in (f"--{name}", *values)))
    raise UserError(
        "these are the flags of zai-org/CogVideo's finetune/train.py. With its defaults where ours differ, "
        f"the command here is:\n\n{command}\n{bullets(notes)}"
    )


def _translate(flags: dict[str, list[str]]) -> tuple[list[str], list[str]]:
    """Change `flags` into ours. Returns the script to run, and what the command cannot say."""

    def take(name: str, default: str = "") -> str:
        return " ".join(flags.pop(name, [default]))

    notes = ["frames are picked at --fps, the model's own rate, so clips are learned at their true speed"]
    flags.pop("hub_token", None)  # never shown
    for name, value in _THEIR_DEFAULTS.items():
        flags.setdefault(name, [value])
    if "train_steps" in flags:
        del flags["train_epochs"]
    for theirs, ours in _RENAMED.items():
        if theirs in flags:
            flags[ours] = flags.pop(theirs)
    if sizes := take("train_resolution"):
        flags |= {name: [size] for name, size in zip(("max_num_frames", "height", "width"), sizes.split("x"))}
    if dropped := [f"--{name}" for name in _NOT_NEEDED if flags.pop(name, None) is not None]:
        notes.append(f"not needed, since the model's config or the memory plan decides: {', '.join(dropped)}")
    take("enable_tiling")  # on here too, and any value given there means on
    if take("resume_from_checkpoint"):
        notes.append("its checkpoints cannot be resumed: start from one's adapter with --init_lora")
    if (images := take("image_column", "images.txt")) != "images.txt":
        notes.append(f"rename {images} to images.txt, which is found by itself")

    folder, prompts, images = Path(take("validation_dir")), take("validation_prompts"), take("validation_images")
    take("validation_videos")
    if take("do_validation").lower() != "true":
        take("validation_steps")
    else:
        try:
            flags["validation_prompt"] = [":::".join(read_lines(folder / prompts))]
            if images:
                flags["validation_images"] = [":::".join(str(folder / line) for line in read_lines(folder / images))]
        except UserError as error:
            notes.append(f"add the prompts as --validation_prompt 'one:::two', and any --validation_images ({error})")

    if take("training_type") != "sft":
        return ["python", "train_cogvideox_lora.py"], notes
    for name in ("rank", "lora_alpha", "target_modules"):
        take(name)
    return ["torchrun", "--nproc_per_node", "gpu", "train_full_fsdp.py"], notes
