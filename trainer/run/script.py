"""What a script hands over, so that the planner, the eval loss, samples and exports all follow its own code."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import say, warn, warn_once
from ..data.cache import make_key
from ..data.clips import Clip
from ..data.encoding import example_extra
from ..data.extras import Extra, paired_mask, paired_video
from ..data.fingerprint import fingerprint, names_used
from ..data.frames import frames_at, pick_frames
from ..data.scan import ScannedClip
from ..engine.trace import TraceableStep, remember_count
from ..errors import UserError, user_input
from ..model.cogvideox import (
    CONTROL,
    LAST_IMAGE,
    MASK,
    Base,
    Batch,
    Sample,
    Shape,
    TrackedDict,
    added_modules,
    is_trainable,
    join_batches,
    make_inputs,
    random_batch,
)
from ..model.lora import Adapter
from ..model.subsets import KEPT_FRAMES
from ..settings.derived import (
    compute_dtype,
    frame_stages,
    per_prompt,
    sample_shape,
    settings_info,
    stored_settings,
    was_given,
)
from ..toolbox import keyed_generator
from ..video import MUCH_CROPPED, cover_size, crop, cropped_share, read_frames, read_picture, scan_video

_LOGGED_BY_THE_LOOP = ("step", "grad_norm", "lr", "effective_lr", "step_time", "peak_memory_gib", "skipped", "videos")
FLAG_OF = {CONTROL: "controls", MASK: "masks", LAST_IMAGE: "last_frame", KEPT_FRAMES: "frame_schedule"}
_CPU = torch.device("cpu")  # in a trace, it stands for the GPU
# A change to a flag that begins so leaves the counts of a step as they are.
_NOT_OF_THE_STEP = (
    *("output_dir", "memory_budget", "host_memory_budget", "dry_run", "recompute", "instance_data_root", "seed"),
    *("learning_rate", "lr_scheduler", "lr_warmup_steps", "adam_", "max_grad_norm", "ema_decay", "checkpoint"),
    *("eval_steps", "eval_data_root", "validation_", "num_inference_steps", "random_flip", "caption_dropout_p"),
)
_LONG_RUN = 10_000  # steps, for a run whose length is given in epochs
_ADAPTER_FLAGS = ("rank", "lora_alpha", "target_modules", "lora_formats", "init_lora")


@dataclass(frozen=True)
class Setup:
    """What a script's functions get. The planner calls them first, with a `base` that loads dummy weights."""

    args: Namespace
    base: Base
    device: torch.device
    dtype: torch.dtype  # of frozen weights and activations
    init_lora: Adapter | None = None
    has_controls: bool = False  # each batch has a control video, so the model needs wider inputs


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

    @property
    def has_own_sampling(self) -> bool:
        return bool(self.predict or self.sample)


def extras_of(script: Script, args: Namespace) -> dict[str, Extra]:
    """Collect what the flags and the script load with each clip."""
    own = dict(script.clip_extras(args)) if script.clip_extras else {}
    extras = {}
    if args.controls and not _is_taken_over(args, "controls", own):
        extras[CONTROL] = paired_video(args.controls)
    if args.masks and not _is_taken_over(args, "masks", own):
        extras[MASK] = replace(paired_mask(args.masks), optional=args.allow_missing_masks)
    if args.last_frame:
        extras[LAST_IMAGE] = Extra("last frame", None, sample=True)
    return extras | own


def _is_taken_over(args: Namespace, flag: str, own: Mapping[str, Extra]) -> bool:
    """Whether the script declares --controls or --masks and loads those files itself, as a ControlNet does."""
    return flag in settings_info(args).own and any(extra.source == getattr(args, flag) for extra in own.values())


def script_model(make_model: Callable[[Setup], Any], setup: Setup) -> Any:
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
            raise UserError(f"{name} keeps running statistics, which are neither saved nor shared: use a GroupNorm")
    return model


def script_losses(script: Script, setup: Setup, model: Any, batch: Batch) -> dict[str, Tensor]:
    """Call `step_loss`, and check its result. Returns the loss under "loss", with any other numbers detached."""
    if batch.samples:  # dropout, and draws that name no generator, then also repeat in a resumed run
        seed_torch(batch.samples[0].generator.initial_seed() ^ 1, setup.device)
    read: set[str] = set()
    found = script.step_loss(setup, model, batch.replace(extras=TrackedDict(batch.extras, read)))
    for name, flag in FLAG_OF.items():
        if name in batch.extras and name not in read:
            raise UserError(
                f"--{flag} would have no effect: this script's step_loss does not use the batch's {name}. "
                "Turn the flag off, or follow the step_loss of train_cogvideox_lora.py"
            )
    numbers = dict(found) if isinstance(found, Mapping) else {"loss": found}
    if not isinstance(numbers.get("loss"), Tensor):
        raise UserError('step_loss must return the loss, or a dict of numbers with the loss under "loss"')
    for name, value in numbers.items():
        numbers[name] = value = torch.as_tensor(value)
        if value.numel() != 1:
            raise UserError(f"step_loss returns {name} with the shape {list(value.shape)}: take its mean")
        if name in _LOGGED_BY_THE_LOOP or name.startswith("eval_"):
            raise UserError(f"step_loss returns a number named {name}, which the loop logs itself: rename it")
    return {name: value if name == "loss" else value.detach() for name, value in numbers.items()}


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def validation_pair(args: Namespace, index: int, shape: Shape | None = None) -> tuple[Tensor | None, Tensor | None]:
    """Read the frames of a validation prompt's control video and last image, where it has them."""
    shape = shape or sample_shape(args)
    control = per_prompt(args, args.validation_controls, index)
    last_image = per_prompt(args, args.validation_last_images, index)
    return read_pair(control, last_image, shape, args.fps, ("--validation_controls", "--validation_last_images"))


def read_pair(
    control: Path | None, last_image: Path | None, shape: Shape, fps: float, flags: tuple[str, str]
) -> tuple[Any, Any]:
    """Read a control video and a last image as uint8 frames, cropped as in training. Errors name the two `flags`."""
    with user_input(f"{flags[0]}: {control} "):
        frames = _read_control(control, shape, fps) if control else None
    with user_input(f"{flags[1]}: {last_image} "):
        picture = read_picture(last_image, shape.height, shape.width) if last_image else None
    return frames, picture


def say_what_is_cropped(files: Mapping[str, Path | None], shape: Shape) -> None:
    """Say which of a sample's input files lose much to its shape. They are given by their flags."""
    for flag, path in files.items():
        size = scan_video(path, seconds=0)[1:3] if path else shape[1:]
        if (share := cropped_share(size, *shape[1:])) > MUCH_CROPPED:
            sides = f"{shape.width}x{shape.height}"
            say(f"{flag} {path} is {size[1]}x{size[0]}, so {share:.0%} of it is cropped away to make {sides}")


def _read_control(path: Path, shape: Shape, fps: float) -> Tensor:
    scan = scan_video(path, shape.frames / fps, shape.frames)
    if len(scan.times) < shape.frames:  # enough only if its frame rate is low
        with user_input(f"has {len(scan.times)} frames, too few for a sample of {shape.frames} at {fps:g} fps: it "):
            indices, slowdown = frames_at(scan.times, [k / fps for k in range(shape.frames)]), 1.0
    else:
        indices, slowdown = pick_frames(scan.times, shape.frames, fps)
    if slowdown > 1.1:
        warn_once(f"{path} is too short for {shape.frames} frames at {fps:g} fps, so it is slowed down to fill them")
    frames = read_frames(path, indices, cover_size((scan.height, scan.width), shape.height, shape.width))
    return crop(frames, shape.height, shape.width)


def traceable_step(
    script: Script, args: Namespace, base: Base, sources: Sequence[ScannedClip], device: torch.device, read: set[str]
) -> TraceableStep:
    """Wrap the script's step with dummy weights and data, for the planner to trace.

    The dummy batch takes its columns and its tensors' sizes from `sources`. Columns that the script reads are added to
    `read`.
    """
    extras, key = extras_of(script, args), _step_key(script, args, sources)
    setup = Setup(args, replace(base, weightless=True), _CPU, compute_dtype(args), has_controls=CONTROL in extras)
    make_model = cache(lambda: script_model(script.make_model, setup))

    def look_at_model() -> tuple[int, bool]:
        say("planning memory: the first time, that takes seconds, or minutes if a step has many passes")
        model = make_model()
        return len(model.transformer_blocks), any(hasattr(module, "lora_A") for module in model.modules())

    blocks, has_adapter = remember_count(Path(args.latent_cache_dir), [base.transformer, key], look_at_model)
    if is_cached := not make_model.cache_info().currsize:
        say("planning memory with cached counts, from an earlier start of the same code and flags")
    if not has_adapter and (flags := [f"--{name}" for name in _ADAPTER_FLAGS if args.rank and was_given(args, name)]):
        warn(f"the script's model has no adapter, so it does not use {', '.join(flags)}")

    @cache
    def example_extras(shape: Shape, source: ScannedClip | None) -> dict[str, Tensor]:
        partners, folder = dict(source.partners if source else ()), Path(args.latent_cache_dir)
        return {n: example_extra(base, extra, shape, partners.get(n), folder, device) for n, extra in extras.items()}

    def make_batch(shape: Shape, size: int) -> Batch:
        source = next((s for s in sources if s.shape == shape), sources[0] if sources else None)
        clip = source.clip if source else Clip("clip.mp4", Path("clip.mp4"), "a caption")
        sample = Sample(
            clip=clip.name,
            path=clip.path,
            caption=clip.caption,
            columns=TrackedDict(clip.columns, read),
            frames=tuple(range(shape.frames)),
            crop=(0, 0, shape.height, shape.width),
            flip=False,
            generator=keyed_generator("rehearsal"),
        )
        one = random_batch(base, shape).replace(samples=[sample], extras=example_extras(shape, source))
        if frame_stages(args):  # it keeps them all, since a subset is traced as a shorter clip
            one = one.replace(extras={**one.extras, KEPT_FRAMES: torch.arange(one.noise.shape[1])[None]})
        unpadded = one.latents[:, : shape.latent_frames]
        return join_batches([one.replace(latents=unpadded)] * size)

    def denoise(model: Any, batch: Batch) -> object:
        if script.sample:  # a whole sampler would take too long to trace, so the loss without gradients stands for it
            return script_losses(script, setup, model, batch)
        inputs, _ = make_inputs(base, batch, _CPU, setup.dtype)
        return script.predict(setup, model, inputs, batch) if script.predict else model(**inputs)

    return TraceableStep(
        blocks=blocks,
        make_model=make_model,
        make_batch=make_batch,
        loss=lambda model, batch: script_losses(script, setup, model, batch)["loss"],
        denoise=denoise,
        columns=read,
        key=key,
        is_cached=is_cached,
        total_steps=(args.max_train_steps or _LONG_RUN) if "step" in names_used(script.step_loss) else 0,
    )


def _step_key(script: Script, args: Namespace, sources: Sequence[ScannedClip]) -> str:
    """Hash all that could change the trace: the script's functions, the flags and the dummy batch."""
    functions = list(vars(script).values())
    read = {*settings_info(args).own, *names_used([script.step_loss, script.predict])}
    flags = {k: v for k, v in stored_settings(args).items() if k in read or not k.startswith(_NOT_OF_THE_STEP)}
    examples = {source.shape: source for source in reversed(sources)}.values()
    borrowed = [(source.clip.columns, [partner.size for _, partner in source.partners]) for source in examples]
    extras = {name: extra.key for name, extra in extras_of(script, args).items()}
    return make_key(fingerprint(functions), flags, borrowed, extras)
