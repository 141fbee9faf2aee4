"""Warn of settings that run, but do not do what they seem to."""

import inspect
import math
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..console import say, warn, warn_once
from ..data.checks import token_warnings
from ..errors import plural
from ..model.cogvideox import Base, Shape
from ..model.subsets import subset_shape
from ..toolbox import devices, optimizers, schedules
from .asked import flags_with, was_given
from .derived import frame_stages, has_auto_frames, split_list, training_shapes

COMFYUI_SCALE = 0.7  # by which ComfyUI multiplies an encoded image


class _Idle(NamedTuple):
    """Flags that have no effect in this run, whether or not they were given."""

    names: list[str]
    reason: str  # completes "no effect ..."


def warn_of_settings(args: Namespace, base: Base) -> None:
    """Warn of settings that run, but do not do what they seem to."""
    typed = args.asked.typed
    for message in args.asked.repeats:
        say(message)
    for idle in [*_flags_without_their_feature(args), *_idle_flags(args, base)]:
        flags = [f"--{name}" for name in idle.names if was_given(args, name)]
        if flags:
            warn(f"{', '.join(flags)}: no effect {idle.reason}")
    for name in ("validation_prompt", "id_token"):
        warn_if_file(f"--{name}", split_list(args, getattr(args, name)))
    if advice := comfyui_scale_advice(args.image_latent_scale):
        if "comfyui" in args.lora_formats or "kohya" in args.lora_formats:
            warn(advice)
        else:
            say(advice)
    if args.max_train_steps:
        warn_of_long_warmup(args, args.max_train_steps)
    if _is_fun_2b(base):
        warn(
            "CogVideoX-Fun's own code stretches this model's 480x720 position table, where diffusers and this trainer "
            "make a new one, and its noise schedule may lack snr_shift_scale. To sample there, train at 480x720 with "
            "the scheduler config that it uses"
        )
    if args.last_frame == 1 and args.validation_prompt and not args.validation_last_images:
        warn("every training sample gets its last frame, and no validation sample does: pass --validation_last_images")
    if args.optimizer == "prodigy" and args.learning_rate < 0.1:
        warn(f"Prodigy finds its own step size, and --learning_rate {args.learning_rate:g} scales it down: try 1.0")
    is_alpha_from_config = was_given(args, "lora_alpha") and "lora_alpha" not in typed
    if "rank" in typed and is_alpha_from_config:
        warn(f"lora_alpha stays {args.lora_alpha:g}, as in {args.config}: the scale is {args.lora_alpha / args.rank:g}")
    if args.mixed_precision == "no" and "mixed_precision" not in typed and devices.best_device().type == "cuda":
        warn(f"{args.config} sets mixed_precision: no, which is slow on a GPU and takes twice the memory")


def _flags_without_their_feature(args: Namespace) -> Iterator[_Idle]:
    """Yield the flags that are `idle_without` another which is off, and why they have no effect."""
    is_on = {name: value not in (None, False, "", "none") for name, value in vars(args).items()}
    is_on["validation_prompt"] |= args.sample_only  # which also samples without prompts
    is_on["eval_steps"] |= args.max_train_steps == 0  # which only evaluates
    by_feature = defaultdict(list)
    for name in flags_with(args, "idle_without"):
        by_feature[args.asked.flags[name].idle_without].append(name)
    for feature, names in by_feature.items():
        if not is_on[feature]:
            yield _Idle(names, f"without --{feature}")


def _idle_flags(args: Namespace, base: Base) -> Iterator[_Idle]:
    """Yield the flags that another setting makes idle, and why."""
    yield from _idle_schedule_flags(args)
    if args.dataset_layout == "beside" and not args.dataset_file:
        yield _Idle(["video_column", "caption_column"], "with --dataset_layout beside")
    if args.max_train_steps:
        yield _Idle(["num_train_epochs"], "beside --max_train_steps")
    if not base.takes_image:
        yield _Idle(["noised_image_dropout"], f"on {base.kind}, which takes no image")
    if Path(args.pretrained_model_name_or_path).is_dir():
        yield _Idle(["revision"], "on a model in a folder")
    frame_counts, heights, widths = zip(*training_shapes(args))
    for name, sizes in (("max_num_frames", frame_counts), ("height", heights), ("width", widths)):
        if name in args.asked.typed and getattr(args, name) not in sizes:
            yield _Idle([name], "beside buckets, which set the sizes")
    if not args.check_data:  # which should not wait for the optimizer's library
        yield from _idle_optimizer_flags(args)


def _idle_schedule_flags(args: Namespace) -> Iterator[_Idle]:
    with_schedule = f"with --lr_scheduler {args.lr_scheduler}"
    if args.lr_scheduler not in schedules.WARM_UP_BY_DEFAULT and args.lr_warmup_steps:
        yield _Idle(["lr_warmup_steps"], f"{with_schedule}; constant_with_warmup, linear and cosine warm up")
    if args.lr_scheduler != "cosine_with_restarts" and args.lr_num_cycles != 1:
        yield _Idle(["lr_num_cycles"], with_schedule)
    if args.lr_scheduler not in ("polynomial", "inverse") and args.lr_power != 1:
        yield _Idle(["lr_power"], with_schedule)
    for option in args.lr_scheduler_args.keys() & {"power", "num_cycles"}:
        yield _Idle([f"lr_{option}"], f"beside --lr_scheduler_args {option}")


def _idle_optimizer_flags(args: Namespace) -> Iterator[_Idle]:
    with_optimizer = f"with --optimizer {args.optimizer}"
    parameters = inspect.signature(optimizers.optimizer_class(args.optimizer)).parameters
    if args.optimizer != "prodigy":
        yield _Idle(["prodigy_decouple", "prodigy_use_bias_correction", "prodigy_safeguard_warmup"], with_optimizer)
    if "beta3" not in parameters and args.optimizer != "came":
        yield _Idle(["prodigy_beta3"], with_optimizer)
    flags_by_option = {
        "betas": ["adam_beta1", "adam_beta2"],
        "weight_decay": ["adam_weight_decay"],
        "eps": ["adam_epsilon"],
    }
    for option, names in flags_by_option.items():
        takes_option = option in parameters
        if takes_option and option == "eps":
            takes_option = not isinstance(parameters["eps"].default, tuple)  # a pair is not Adam's epsilon
        if option in args.optimizer_args:
            yield _Idle(names, f"beside --optimizer_args {option}")
        elif not takes_option:
            yield _Idle(names, with_optimizer)


def warn_of_long_warmup(args: Namespace, total_steps: int) -> None:
    """Warn if the run ends while its learning rate is still warming up."""
    exponential_warmup = args.lr_scheduler_args.get("warmup", 0)  # the gap to the full rate shrinks by this factor
    if args.lr_scheduler in schedules.WARM_UP_BY_DEFAULT and (args.lr_warmup_steps or 0) >= total_steps:
        flag = f"--lr_warmup_steps {args.lr_warmup_steps}"
        reached = (total_steps - 1) / args.lr_warmup_steps
    elif exponential_warmup**total_steps > 0.1:
        flag = f"--lr_scheduler_args warmup={exponential_warmup}"
        reached = 1 - exponential_warmup**total_steps
    else:
        return
    warn_once(
        f"{flag} warms up for longer than the run's {plural(total_steps, 'step')}, so the learning rate reaches only "
        f"{reached:.0%} of --learning_rate: lower it, or leave it out"
    )


def warn_of_idle_stages(args: Namespace, base: Base, shapes: Collection[Shape]) -> None:
    """Warn where --frame_schedule leaves out no frame of these shapes, or never trains on whole clips."""
    for count, share in frame_stages(args):
        is_idle = all(subset_shape(base, shape, count) == shape for shape in shapes)
        was_typed = "frame_schedule" in args.asked.typed and not has_auto_frames(args)
        if is_idle and was_typed:  # a config file may serve other clips too
            warn(f"--frame_schedule: no effect from {count}:{share:g}, which is all of every clip. Pass fewer, or none")
        elif share == 1:
            warn("--frame_schedule never reaches whole clips, on which samples are made: end it earlier, as in 5:0.8")


def warn_of_prompts(base: Base, flag: str, prompts: Sequence[str]) -> None:
    """Warn of prompts that T5 will not see whole."""
    texts_by_name = {prompt: prompt for prompt in prompts}
    for prompt, warning in token_warnings(base, texts_by_name, "is a text"):
        warn(f"{flag} {prompt[:30]!r} {warning}")


def warn_if_file(flag: str, texts: Sequence[str]) -> None:
    """Warn if a flag that takes text was given a file's name."""
    for text in texts:
        if os.path.isfile(os.path.expanduser(text)):
            warn(f"{flag} takes the words themselves: {text!r} is used as it stands, and that file is not read")


def comfyui_scale_advice(scale: float | None) -> str | None:
    """Say what to do if ComfyUI would scale the encoded image otherwise than training does."""
    if not scale or math.isclose(scale, COMFYUI_SCALE):
        return None
    return (
        f"ComfyUI multiplies the encoded image by {COMFYUI_SCALE}, in kijai's wrapper too, and these weights by "
        f"{scale:.3g}: to sample there, train with --image_latent_scale {COMFYUI_SCALE}"
    )


def _is_fun_2b(base: Base) -> bool:
    """Whether the base is a 2b model of CogVideoX-Fun. No other 2b is published with more input channels."""
    config = base.transformer
    return not config["use_rotary_positional_embeddings"] and config["in_channels"] > base.vae["latent_channels"]
