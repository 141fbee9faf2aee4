"""What a script hands over, so that the plan, the eval loss, samples and exports all follow its own code."""

import inspect
import linecache
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..console import say_once, warn_once
from ..data.extras import Extra, paired_mask, paired_video
from ..errors import UserError
from ..library_types import Transformer
from ..model.cogvideox import (
    CONTROL,
    KEPT_FRAMES,
    LAST_IMAGE,
    MASK,
    Base,
    Batch,
    added_modules,
    extras_in_use,
    is_trainable,
)
from ..settings.asked import flags_with, was_given, with_changes
from ..settings.checks import raise_conflicts
from ..settings.derived import frame_stages, has_auto_frames
from ..toolbox import checkpointing
from .kept import Kept, can_be_kept

_LOGGED_BY_THE_LOOP = ("step", "grad_norm", "lr", "effective_lr", "step_time", "peak_memory_gib", "skipped", "videos")
# The flag that puts each of our own extras into a batch.
FLAG_OF = {CONTROL: "controls", MASK: "masks", LAST_IMAGE: "last_frame", KEPT_FRAMES: "frame_schedule"}

Thing = TypeVar("Thing")


@dataclass(frozen=True)
class Setup:
    """What a script's functions get. For the plan, `make_model` is first called with a `base` of dummy weights."""

    args: Namespace
    base: Base
    device: torch.device
    dtype: torch.dtype  # of frozen weights and activations
    init_lora: checkpointing.Adapter | None = None
    has_controls: bool = False  # each batch has a control video, so the model needs wider inputs
    init_extra: Mapping[str, Tensor] = field(default_factory=dict)  # the other weights of --init_lora
    kept: Kept = field(default_factory=Kept)  # what `keep` was given, by name

    def keep(self, name: str, thing: Thing) -> Thing:
        """Put a thing into every checkpoint, restore it in place at a resume, and return it.

        It is a tensor, anything with `state_dict` and `load_state_dict`, or a dict of those and of numbers. It stays on
        its device and in its type, and is not exported.
        """
        if not can_be_kept(thing):
            raise UserError(f"setup.keep cannot restore a {type(thing).__name__} in place: put {name} in a dict")
        self.kept.add(name, thing)
        return thing


@dataclass(frozen=True)
class Script:
    """A script's functions. docs/hacking.md has an example of each."""

    make_model: Callable[[Setup], Any]
    step_loss: Callable[[Setup, Any, Batch], Tensor | Mapping[str, Any]]
    add_flags: Callable[[Callable[..., None]], None] | None = None
    clip_extras: Callable[[Namespace], Mapping[str, Extra]] | None = None
    parameter_groups: Callable[[Setup, dict[str, Tensor]], list[dict[str, Any]]] | None = None
    predict: Callable[[Setup, Any, dict[str, Any], Batch], Tensor] | None = None  # the model's call, for samples
    sample: Callable[[Setup, Any, Batch], Tensor | Mapping[str, Tensor]] | None = None  # or a whole sampler
    passes: int = 1  # the forward passes that `step_loss` keeps for its backward pass
    dataset: Callable[[Namespace], Sequence[Mapping[str, Any]]] | None = None  # rows of latents, in place of clips
    refuses: Collection[str] = ()  # flags that `step_loss` cannot honour, such as "masks" and "frame_schedule"
    runs_again: bool = False  # `step_loss` calls the model without gradients while its passes are kept
    after_update: Callable[[Setup, Any, int], None] | None = None  # gets the step, from 0
    score: Callable[[Setup, Any, Batch], Mapping[str, Any]] | None = None  # of one eval clip
    summarize: Callable[[list[dict[str, Any]]], Mapping[str, Any]] | None = None  # all the eval clips' scores
    eval_dataset: Callable[[Namespace], Sequence[Mapping[str, Any]]] | None = None  # held-out rows, beside `dataset`
    extra_gib: float | Callable[[Setup], float] = 0.0  # the GPU memory that the loss takes outside the transformer

    @property
    def has_own_sampling(self) -> bool:
        return bool(self.predict or self.sample)


def settings_for(script: Script, args: Namespace) -> Namespace:
    """Return the settings as this script takes them. Raises if a flag is on that it `refuses`.

    A frame schedule that is `auto` or `none` is turned off for such a script, and is not refused.
    A script that has scores or held-out rows is evaluated at each checkpoint, unless --eval_steps says otherwise.
    """
    if "frame_schedule" in script.refuses and (has_auto_frames(args) or not frame_stages(args)):
        args = with_changes(args, frame_schedule=None)
    if script.eval_dataset and "eval_share" not in args.asked.typed:  # a config's, which is meant for other scripts
        args = with_changes(args, eval_share=None)
    if (script.score or script.eval_dataset) and not args.eval_steps:
        args = with_changes(args, eval_steps=args.checkpointing_steps)
    _warn_of_idle_flags(script, args)
    raise_conflicts(_script_conflicts(script, args))
    return args


def _warn_of_idle_flags(script: Script, args: Namespace) -> None:
    """Warn of the flags that have no effect in this run, but would have in a script with other functions."""
    if was_given(args, "best_by") and not args.eval_steps and args.max_train_steps != 0:
        warn_once("--best_by: no effect without --eval_steps")
    samples_by_itself = script.score or any("denoise(" in text for text in script_texts(script).values())
    given = [f"--{name}" for name in flags_with(args, "for_sampling") if was_given(args, name)]
    if given and not (args.validation_prompt or args.sample_only or samples_by_itself):
        warn_once(f"{', '.join(given)}: no effect without --validation_prompt")


def _script_conflicts(script: Script, args: Namespace) -> Iterator[str]:
    """Yield what cannot work among a script's functions and the flags."""
    for name in script.refuses:
        if getattr(args, name):
            yield f"this script's loss cannot honour --{name}: turn that flag off"
    if script.summarize and not script.score:
        yield "the script has a summarize, and no score whose results it would get"
    if script.eval_dataset and not script.dataset:
        yield "the script has an eval_dataset and no dataset. For held-out clips, use --eval_data_root"
    if script.eval_dataset and args.eval_share:
        yield "the script's eval_dataset has the held-out rows: drop --eval_share"


def extras_of(script: Script, args: Namespace) -> dict[str, Extra]:
    """Collect what the flags and the script load with each clip."""
    scripts_extras = dict(script.clip_extras(args)) if script.clip_extras else {}
    extras = {}
    if args.controls and not _is_taken_over(args, "controls", scripts_extras):
        extras[CONTROL] = paired_video(args.controls)
    if args.masks and not _is_taken_over(args, "masks", scripts_extras):
        extras[MASK] = replace(paired_mask(args.masks), optional=args.allow_missing_masks)
    if args.last_frame:
        extras[LAST_IMAGE] = Extra("last frame", None, sample=True)
    return extras | scripts_extras


def _is_taken_over(args: Namespace, flag: str, scripts_extras: Mapping[str, Extra]) -> bool:
    """Whether the script declares --controls or --masks and loads those files itself, as a ControlNet does."""
    sources = [extra.source for extra in scripts_extras.values()]
    return args.asked.flags[flag].by_script and getattr(args, flag) in sources


def script_model(make_model: Callable[[Setup], Any], setup: Setup) -> Transformer:
    """Call `make_model`, check its result, and put it in training mode. New layers start alike on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(setup.args.seed)
        model = make_model(setup)
    if not hasattr(model, "transformer_blocks"):
        raise UserError("make_model must return the transformer. Set other modules on it, as in `model.head = ...`")
    if not is_trainable(model):
        raise UserError("nothing in the model from make_model requires a gradient, so there is nothing to train")
    if setup.has_controls and model.config.in_channels == setup.base.vae["latent_channels"]:
        raise UserError("--controls needs a wider model: call accept_control(model) in this script's make_model")
    model.train()
    for module in added_modules(model).values():
        if not is_trainable(module):
            module.eval()
    for name, module in model.named_modules():
        if module.training and getattr(module, "track_running_stats", False):
            raise UserError(
                f"{name} keeps running statistics, which processes do not share and exports leave out: use a GroupNorm"
            )
    return model


def script_losses(script: Script, setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    """Call `step_loss`, and check its result. Returns the loss under "loss", with any other numbers detached."""
    if batch.samples:
        seed_by_sample(batch, setup.device)
    with extras_in_use() as used:
        result = script.step_loss(setup, model, batch)
    _check_extras_are_used(setup.args, batch, used)
    return _as_numbers(result)


def _check_extras_are_used(args: Namespace, batch: Batch, used: Collection[str]) -> None:
    """Raise if a flag has put something into the batch that `step_loss` has ignored."""
    for name, flag in FLAG_OF.items():
        if name not in batch.extras or name in used:
            continue
        if name == KEPT_FRAMES and has_auto_frames(args):
            say_once(f"{'frames':11}all, as this script's step_loss does not call keep_frames")
            continue
        raise UserError(
            f"--{flag} would have no effect: this script's step_loss does not use the batch's {name}. "
            "Turn the flag off, or follow the step_loss of train_cogvideox_lora.py"
        )


def _as_numbers(result: Tensor | Mapping[str, Any]) -> dict[str, Tensor]:
    """Return what `step_loss` has returned as single numbers by their names. Only the loss keeps its gradient."""
    if not isinstance(result, Mapping):
        result = {"loss": result}
    if not isinstance(result.get("loss"), Tensor):
        raise UserError('step_loss must return the loss, or a dict of numbers with the loss under "loss"')
    numbers = {}
    for name, value in result.items():
        number = torch.as_tensor(value)
        if number.numel() != 1:
            raise UserError(f"step_loss returns {name} with the shape {list(number.shape)}: take its mean")
        if name in _LOGGED_BY_THE_LOOP or name.startswith("eval_"):
            raise UserError(f"step_loss returns a number named {name}, which the loop logs itself: rename it")
        numbers[name] = number if name == "loss" else number.detach()
    return numbers


def seed_by_sample(batch: Batch, device: torch.device) -> None:
    """Seed torch by a batch's first sample, so that dropout, and draws that name no generator, can be repeated."""
    sample_seed = batch.samples[0].generator.initial_seed()
    seed_torch(sample_seed ^ 1, device)  # `^ 1` keeps these draws apart from those of the sample's own generator


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def script_name(script: Script) -> str:
    """Name the file that has a script's own way to sample, or the command that runs it if it lies in a package."""
    function = _without_partial(script.sample or script.predict)
    module_globals = getattr(function, "__globals__", {})
    if module_globals.get("__package__") and module_globals.get("__spec__"):
        return f"python -m {module_globals['__spec__'].name}"
    return Path(module_globals.get("__file__", sys.argv[0])).name


def script_texts(script: Script, train: Callable[..., None] | None = None) -> dict[str, str]:
    """Read the files that define the script's functions and its loop. Returns each text by its file's name."""
    linecache.checkcache()
    texts = {}
    for value in [*vars(script).values(), train]:
        function = _without_partial(value)
        if not inspect.isfunction(function) or str(function.__module__).startswith(__package__):  # such as `vae_gib`
            continue
        file = inspect.getfile(function)
        if lines := linecache.getlines(file):
            texts[Path(file).name] = "".join(lines)
    return texts


def _without_partial(function: object) -> object:
    """Return the function inside a `functools.partial`, and anything else as it is."""
    return getattr(function, "func", function)
