"""One adapter's run in the race: its price at 5b's size, its training, and its held-out loss."""

import inspect
import json
import math
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmark import lora_job
from common.checkpointing import atomic_file, named_trainable
from common.ema import ema_decay, init_ema, update_ema
from common.optimizers import optimizer_class, set_lr
from common.samplers import draw_uniforms, keyed_generator, timesteps_from_uniforms
from tools.race import pretrained
from tools.race.base import BLOCKS, CPU, DTYPE, SHAPE, make_batch, make_clip, open_base, sample
from tools.race.clips import PANS, decode, encode, motion_shown, read_footage
from tools.tiny import published_configs
from train_cogvideox_lora import make_model, step_loss
from trainer import Batch, Setup, UserError, place_model, schedule_for, tune_blocks
from trainer.data.cache import make_key
from trainer.library_types import Transformer
from trainer.model.cogvideox import KEPT_FRAMES
from trainer.model.finding import base_from_configs
from trainer.model.lora import BLOCK_TARGETS
from trainer.model.subsets import draw_frames, subset_shape
from trainer.plan.arithmetic import count_step
from trainer.settings.derived import frame_stages, optimizer_for
from trainer.settings.flags import make_parser

# The flags that the loop below uses, by their beginnings. An entry with any other is refused.
_HEEDED = (
    "lora_alpha",
    "target_modules",
    "seed",
    "optimizer",
    "learning_rate",
    "lr_",
    "adam_",
    "max_grad_norm",
    "use_ema",
    "ema_",
    "timestep_sampler",
    "frame_schedule",
)
TUNING_SEED = 0  # its runs are measured on the clips for tuning, and no other seed's are


class Course(NamedTuple):
    """What all runs of one race share."""

    folder: Path
    footage: Path | None = None
    steps: int = 400  # of the strongest peer's run
    clips: int = 15  # to train on
    held_out: int = 20  # for tuning, and as many again for the final figure
    rank: int = 8
    pretrained_steps: int = 160  # of the peer's run on the published image model


def parse(course: Course, flags: str) -> Namespace:
    """Parse an entry's flags as the LoRA script would, and refuse any flag that the race would ignore."""
    words = flags.split()
    args = make_parser(sharded=False).parse_args([*words, "--rank", str(course.rank)])
    for word in words:
        if word.startswith("--") and not word.removeprefix("--").startswith(_HEEDED):
            raise UserError(f"the race's loop does not use {word}: add that to tools/race/runs.py")
    args.lora_alpha = args.lora_alpha or args.rank
    return args


def _frames_at(args: Namespace, share: float) -> int:
    """Return how many latent frames a step trains on, once this share of the run is done."""
    for frames, end in frame_stages(args):
        if share < end:
            return int(frames)
    return SHAPE.latent_frames


@cache
def _flop(folder: Path, targets: tuple[str, ...], frames: int) -> int:
    """Count the operations of one step of the published 5b, at rank 64, on so many latent frames."""
    configs = published_configs("5b")
    base = base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"], folder)
    shape = subset_shape(base, base.native_shape, frames)
    job = lora_job(base, shape, torch.bfloat16, 64, targets)
    return count_step(job, ["selective"] * base.transformer["num_layers"]).flop


def price_at(course: Course, args: Namespace, share: float) -> float:
    """Return the work of the step that comes once this share of a run is done. A step of the strongest peer is 1."""
    flop = _flop(course.folder, tuple(args.target_modules), _frames_at(args, share))
    peers_flop = _flop(course.folder, BLOCK_TARGETS, SHAPE.latent_frames)
    return flop / peers_flop


@cache
def load_footage(folder: Path | None) -> list[Tensor]:
    return read_footage(folder) if folder else []


def _indices(course: Course, part: str) -> range:
    """Return the numbers of the clips for "training", for "tuning" or for the "final" figure."""
    indices = {
        "training": range(course.clips),
        "tuning": range(course.held_out),
        "final": range(course.held_out, 2 * course.held_out),
    }
    return indices[part]


def _held_out_part(args: Namespace) -> str:
    return "tuning" if args.seed == TUNING_SEED else "final"


@cache
def _clips(course: Course, concept: str, part: str) -> list[tuple[Tensor, str]]:
    """Return the latents and the caption of each clip of a part."""
    encoder = torch.load(course.folder / "encoder.pt")
    footage = load_footage(course.footage)
    clips = []
    for index in _indices(course, part):
        video, caption = make_clip(footage, concept, index, is_held_out=part != "training")
        clips.append((encode(video, encoder), caption))
    return clips


@torch.no_grad()
def held_out_loss(course: Course, concept: str, setup: Setup, model: Transformer) -> float:
    """Measure the loss at full length and size. Every run gets the same noise, and four timesteps for each clip."""
    latents, captions = zip(*_clips(course, concept, _held_out_part(setup.args)))
    generator = keyed_generator("held out")
    losses = []
    for uniforms in draw_uniforms(4 * len(latents), generator).view(4, -1):
        batch = make_batch(torch.stack(latents), captions, uniforms, generator)
        losses.append(step_loss(setup, model, batch)["loss"].item())
    return fmean(losses)


def sampled_motion(course: Course, concept: str, setup: Setup, model: Transformer) -> float:
    """Measure how much of their captions' motion 16 whole samples show."""
    if concept == "motion":
        motions = ["swing"] * 16
        captions = motions
    else:  # a new look should keep the four pans that the base knows
        motions = [pan for pan in PANS if pan != "still"] * 4
        captions = [f"{motion} zxq" for motion in motions]
    samples = sample(setup.base, model, captions)
    encoder = torch.load(course.folder / "encoder.pt")
    return fmean(motion_shown(decode(latents, encoder), motion) for latents, motion in zip(samples, motions))


def _batch_at(course: Course, concept: str, setup: Setup, step: int, share: float) -> Batch:
    """Draw a step's batch of one clip. `share` is how much of the run is done."""
    args = setup.args
    epoch, place = divmod(step, course.clips)
    order = torch.randperm(course.clips, generator=keyed_generator(args.seed, "order", epoch))
    latents, caption = _clips(course, concept, "training")[order[place]]

    generator = keyed_generator(args.seed, step)
    uniforms = draw_uniforms(1, generator)
    batch = make_batch(latents[None], [caption], uniforms, generator)
    timesteps = timesteps_from_uniforms(
        uniforms, setup.base.alphas_cumprod, args.timestep_sampler, args.timestep_sampler_args
    )
    kept = draw_frames(setup.base, SHAPE, _frames_at(args, share), generator)
    return batch.replace(timesteps=timesteps, extras={KEPT_FRAMES: kept[None]})


def steps_for(course: Course, concept: str, args: Namespace, work: float) -> int:
    """Return how many steps this share of the peer's work pays for."""
    if concept == "pretrained":  # pictures have no frames to leave out, so every step costs the same
        return round(work * course.pretrained_steps)
    mean_price = fmean(price_at(course, args, index / 200) for index in range(200))
    return int(work * course.steps / mean_price)


def fine_tune(course: Course, concept: str, flags: str, work: float) -> dict[str, float]:
    """Return the measurements of an adapter that has trained for `work` times the peer's work.

    The result is kept on disk, and is used again until the settings, the model, the loss or the optimizer change.
    """
    args = parse(course, flags)
    steps = steps_for(course, concept, args, work)
    sources: list[Any] = [make_model, step_loss]
    if concept == "pretrained":
        sources = [pretrained.Adapted, pretrained.training_loss, pretrained.noise_loss]
    sources.append(inspect.getmodule(optimizer_class(args.optimizer)))
    code = [inspect.getsource(source) for source in sources]
    key = make_key(code, course.clips, course.held_out, course.rank, concept, flags, steps)
    path = course.folder / "runs" / f"{key}.json"
    if path.exists():
        return json.loads(path.read_text())

    if concept == "pretrained":
        result = _run_on_pictures(course, args, steps)
    else:
        result = _run_on_clips(course, concept, args, steps)
    path.parent.mkdir(exist_ok=True)
    with atomic_file(path) as unfinished:
        unfinished.write_text(json.dumps(result | {"concept": concept, "flags": flags, "work": work}))
    return result


def _run_on_clips(course: Course, concept: str, args: Namespace, steps: int) -> dict[str, float]:
    """Return the held-out loss and the samples' motion of an adapter with the LoRA script's model and loss."""
    setup = Setup(args, open_base(course.folder), CPU, DTYPE)
    model = make_model(setup)
    place_model(model, CPU, DTYPE)
    tune_blocks(model, ["none"] * BLOCKS)

    def loss_at(step: int) -> Tensor:
        batch = _batch_at(course, concept, setup, step, share=step / steps)
        return step_loss(setup, model, batch)["loss"]

    _train(model, args, steps, loss_at)
    result = {"steps": steps, "loss": held_out_loss(course, concept, setup, model)}
    if args.seed != TUNING_SEED:  # tuning goes by the loss alone
        result["motion"] = sampled_motion(course, concept, setup, model)
    return result


def _run_on_pictures(course: Course, args: Namespace, steps: int) -> dict[str, float]:
    """Return the held-out loss of an adapter for the published image model."""
    footage = load_footage(course.footage)
    training = pretrained.make_videos(footage, _indices(course, "training"), is_held_out=False)
    held_out = pretrained.make_videos(footage, _indices(course, _held_out_part(args)), is_held_out=True)
    model = pretrained.make_model(args.rank, args.seed)
    _train(model, args, steps, partial(pretrained.training_loss, model, training, args))
    return {"steps": steps, "loss": pretrained.held_out_loss(model, held_out)}


def _train(model: nn.Module, args: Namespace, steps: int, loss_at: Callable[[int], Tensor]) -> None:
    """Train the model's adapter as the flags say. With --use_ema, the model ends with the averaged weights."""
    params = named_trainable(model)
    optimizer = optimizer_for(args, params.values())
    lr_at = schedule_for(args, max(steps, 1))
    ema = init_ema(params) if args.use_ema else None

    for step in range(steps):
        loss_at(step).backward()
        torch.nn.utils.clip_grad_norm_(params.values(), args.max_grad_norm or math.inf)
        set_lr(optimizer, lr_at(step))
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            update_ema(ema, params, ema_decay(step, args.ema_decay, args.ema_power, args.ema_inv_gamma or 1))
    if ema:
        model.load_state_dict(ema, strict=False)
