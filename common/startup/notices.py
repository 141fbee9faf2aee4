"""Settings that run, but do not do what they seem to. Each gets a warning, and the command keeps working."""

import inspect
import math
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..dataset.buckets import scaled_shape
from ..dataset.doubts import token_doubts
from ..device import best_device
from ..model.cogvideox import Base
from ..model.loading import load_tokenizer
from ..optimizers import optimizer_class
from ..system.console import say, warn
from .derived import size_stages, split_list, stock_flag, training_shapes, was_given

_COMFYUI_SCALE = 0.7
_WITHOUT_WARM_UP = ("constant", "piecewise_constant", "inverse", "exponential")
_SAMPLE_FLAGS = "validation_images validation_steps validation_epochs num_validation_videos num_inference_steps"
_SAMPLE_FLAGS += " guidance_scale use_dynamic_cfg validation_controls validation_last_images"


def warn_of_settings(args: Namespace, base: Base) -> None:
    for message in getattr(args, "_repeats", ()):
        say(message)
    for names, reason in _idle_flags(args, base):
        if flags := [f"--{name}" for name in names.split() if was_given(args, name) and name not in args._own]:
            warn(f"{', '.join(flags)}: no effect {reason}")
    for name in ("validation_prompt", "id_token"):
        warn_if_file(f"--{name}", split_list(args, getattr(args, name)))
    if (
        "comfyui" in args.lora_formats
        and base.takes_image
        and not math.isclose(args.image_latent_scale, _COMFYUI_SCALE)
    ):
        warn(
            f"ComfyUI multiplies the encoded image by {_COMFYUI_SCALE}, and this run by {args.image_latent_scale:.3g}: "
            f"to sample there, train with --image_latent_scale {_COMFYUI_SCALE}"
        )
    for scale, share in size_stages(args):
        if scale < 1 and share == 1:
            warn("--size_schedule never reaches full size, at which the eval loss and samples are made")
        if scale < 1 and all(scaled_shape(shape, scale) == shape for shape in training_shapes(args)):
            warn(f"--size_schedule: no effect from a scale of {scale:g}, since sides round to multiples of 16")
    if stock_flag(args, "last_frame") == 1 and args.validation_prompt and not args.validation_last_images:
        warn("every training sample gets its last frame, and no validation sample does: pass --validation_last_images")
    if args.optimizer == "prodigy" and args.learning_rate < 0.1:
        warn(f"Prodigy finds its own step size, and --learning_rate {args.learning_rate:g} scales it down: try 1.0")
    if "rank" in args._typed and was_given(args, "lora_alpha") and "lora_alpha" not in args._typed:
        warn(f"lora_alpha stays {args.lora_alpha:g}, as in {args.config}: the scale is {args.lora_alpha / args.rank:g}")
    if args.mixed_precision == "no" and "mixed_precision" not in args._typed and best_device().type == "cuda":
        warn(f"{args.config} sets mixed_precision: no, which is slow on a GPU and takes twice the memory")


def warn_of_length(args: Namespace, total_steps: int) -> None:
    """What only shows once the run's length is known."""
    if args.lr_scheduler not in _WITHOUT_WARM_UP and args.lr_warmup_steps > total_steps / 2:
        reached = min(1, (total_steps - 1) / args.lr_warmup_steps)
        warn(
            f"the warm-up takes {args.lr_warmup_steps} steps of a run of {total_steps}, in which the rate reaches "
            f"{reached:.0%} of its value: lower --lr_warmup_steps"
        )
    if args.use_ema and not args.ema_power and args.ema_decay**total_steps > 0.5:
        warn(
            f"after {total_steps} steps the average, which samples use, is still {args.ema_decay**total_steps:.0%} the "
            "starting weights: lower --ema_decay, or warm it up with --ema_power 0.75"
        )


def warn_of_prompts(base: Base, flag: str, prompts: Sequence[str]) -> None:
    limit = base.transformer["max_text_seq_length"]
    for prompt, doubt in token_doubts(load_tokenizer(base), limit, dict(zip(prompts, prompts))) if prompts else ():
        warn(f"{flag} {prompt[:30]!r} is a text{doubt.removeprefix('have a caption')}")


def warn_if_file(flag: str, texts: Sequence[str]) -> None:
    for text in texts:
        if os.path.isfile(os.path.expanduser(text)):
            warn(f"{flag} takes the words themselves: {text!r} is used as it stands, and that file is not read")


def _idle_flags(args: Namespace, base: Base) -> Iterator[tuple[str, str]]:
    """Flags that have no effect in this run, and why."""
    schedule = f"with --lr_scheduler {args.lr_scheduler}"
    if args.lr_scheduler in _WITHOUT_WARM_UP and args.lr_warmup_steps:
        yield "lr_warmup_steps", f"{schedule}; constant_with_warmup, linear and cosine warm up"
    if args.lr_scheduler != "cosine_with_restarts" and args.lr_num_cycles != 1:
        yield "lr_num_cycles", schedule
    if args.lr_scheduler not in ("polynomial", "inverse") and args.lr_power != 1:
        yield "lr_power", schedule
    for option in args.lr_scheduler_args.keys() & {"power", "num_cycles"}:
        yield f"lr_{option}", f"beside --lr_scheduler_args {option}"
    if args.dataset_layout == "beside" and not args.dataset_file:
        yield "video_column caption_column", "with --dataset_layout beside"
    if args.max_train_steps:
        yield "num_train_epochs", "beside --max_train_steps"
    if not args.use_ema:
        yield "ema_decay ema_power ema_inv_gamma", "without --use_ema"
    if not args.validation_prompt:
        yield _SAMPLE_FLAGS, "without --validation_prompt"
    if not stock_flag(args, "masks"):
        yield "unmasked_weight", "without --masks"
    if not args.class_data_dir:
        yield "class_share", "without --class_data_dir"
    if not args.init_lora:
        yield "init_lora_scale", "without --init_lora"
    if not args.push_to_hub:
        yield "hub_model_id", "without --push_to_hub"
    if args.report_to == "none":
        yield "tracker_name logging_dir", "without --report_to"
    if not base.takes_image:
        yield "noised_image_dropout", f"on {base.kind}, which takes no image"
    if Path(args.pretrained_model_name_or_path).is_dir():
        yield "revision", "on a model in a folder"
    for name, sizes in zip(("max_num_frames", "height", "width"), zip(*training_shapes(args))):
        if name in args._typed and getattr(args, name) not in sizes:
            yield name, "beside buckets, which set the sizes"

    optimizer, accepted = (
        f"with --optimizer {args.optimizer}",
        inspect.signature(optimizer_class(args.optimizer)).parameters,
    )
    if args.optimizer != "prodigy":
        yield "prodigy_decouple prodigy_use_bias_correction prodigy_safeguard_warmup", optimizer
    if "beta3" not in accepted and args.optimizer != "came":
        yield "prodigy_beta3", optimizer
    for option, names in (
        ("betas", "adam_beta1 adam_beta2"),
        ("weight_decay", "adam_weight_decay"),
        ("eps", "adam_epsilon"),
    ):
        if option in args.optimizer_args:
            yield names, f"beside --optimizer_args {option}"
        elif option not in accepted or (option == "eps" and isinstance(accepted[option].default, tuple)):
            yield names, optimizer
