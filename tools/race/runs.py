"""One adapter's run in the race: its price at 5b's size, its training, and its held-out loss."""

import inspect
import json
import math
from argparse import Namespace
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from benchmark import lora_job
from common import optimizers
from common.checkpointing import atomic_file, named_trainable
from common.ema import ema_decay, ema_weights, init_ema, update_ema
from common.optimizers import set_lr
from common.samplers import draw_uniforms, keyed_generator, timesteps_from_uniforms
from tools.race.base import BLOCKS, CPU, DTYPE, SHAPE, make_batch, make_clip, open_base, sample
from tools.race.clips import PANS, decode, encode, motion_shown, read_footage
from tools.tiny import published_configs
from train_cogvideox_lora import make_model, step_loss
from trainer import Batch, Setup, UserError, place_model, schedule_for, tune_blocks
from trainer.data.cache import make_key
from trainer.library_types import Transformer
from trainer.model.cogvideox import KEPT_FRAMES
from trainer.model.loading import base_from_configs
from trainer.model.lora import BLOCK_TARGETS
from trainer.model.subsets import draw_frames, subset_shape
from trainer.plan.arithmetic import count_step
from trainer.settings.derived import frame_stages, optimizer_for
from trainer.settings.flags import make_parser

# The flags that the loop below uses, by their beginnings. An entry with any other is refused.
_HEEDED = (
    *("lora_alpha", "target_modules", "seed", "optimizer", "learning_rate", "lr_", "adam_", "max_grad_norm"),
    *("use_ema", "ema_", "timestep_sampler", "frame_schedule"),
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


def parse(course: Course, flags: str) -> Namespace:
    args = make_parser(False).parse_args([*flags.split(), "--rank", str(course.rank)])
    if unused := [word for word in flags.split() if word.startswith("--") and not word[2:].startswith(_HEEDED)]:
        raise UserError(f"the race's loop does not use {unused[0]}: add that to tools/race/runs.py")
    args.lora_alpha = args.lora_alpha or args.rank
    return args


def _stage_at(stages: Sequence[tuple[float, float]], share: float, last: float) -> float:
    return next((value for value, end in stages if share < end), last)


@cache
def _flop(folder: Path, targets: tuple[str, ...], frames: int) -> int:
    configs = published_configs("5b")
    base = base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"], folder)
    shape = subset_shape(base, base.native_shape, frames)
    job = lora_job(base, shape, torch.bfloat16, 64, targets)
    return count_step(job, ["selective"] * base.transformer["num_layers"]).flop


def price_at(course: Course, args: Namespace, share: float) -> float:
    """The counted work of the step that comes when this share of a run is done, in the strongest peer's steps on 5b."""
    frames = int(_stage_at(frame_stages(args), share, 13))
    flop = _flop(course.folder, tuple(args.target_modules), frames)
    return flop / _flop(course.folder, BLOCK_TARGETS, 13)


@cache
def load_footage(folder: Path | None) -> list[Tensor]:
    return read_footage(folder) if folder else []


@cache
def _clips(course: Course, concept: str, part: str) -> list[tuple[Tensor, str]]:
    """Encode the clips for "training", for "tuning" or for the "final" figure."""
    encoder, count = torch.load(course.folder / "encoder.pt"), course.held_out
    indices = {"training": range(course.clips), "tuning": range(count), "final": range(count, 2 * count)}[part]
    clips = (make_clip(load_footage(course.footage), concept, index, part != "training") for index in indices)
    return [(encode(video, encoder), caption) for video, caption in clips]


@torch.no_grad()
def held_out_loss(course: Course, concept: str, setup: Setup, model: Transformer) -> float:
    """The loss at full length and size. Every run gets the same noise, and four timesteps for each clip."""
    latents, captions = zip(*_clips(course, concept, "tuning" if setup.args.seed == TUNING_SEED else "final"))
    generator, losses = keyed_generator("held out"), []
    for u in draw_uniforms(4 * len(latents), generator).view(4, -1):
        losses.append(step_loss(setup, model, make_batch(torch.stack(latents), captions, u, generator))["loss"].item())
    return fmean(losses)


def sampled_motion(course: Course, concept: str, setup: Setup, model: Transformer) -> float:
    """How much of the caption's motion eight whole samples show. For the look, these are the base's four pans."""
    moves = ["swing"] * 8 if concept == "motion" else list(PANS)[1:] * 2
    videos = sample(setup.base, model, moves if concept == "motion" else [f"{move} zxq" for move in moves])
    encoder = torch.load(course.folder / "encoder.pt")
    return fmean(motion_shown(decode(latents, encoder), move) for latents, move in zip(videos, moves))


def _batch_at(course: Course, concept: str, setup: Setup, step: int, share: float) -> Batch:
    args, (epoch, place) = setup.args, divmod(step, course.clips)
    index = torch.randperm(course.clips, generator=keyed_generator(args.seed, "order", epoch))[place]
    latents, caption = _clips(course, concept, "training")[index]
    generator = keyed_generator(args.seed, step)
    u = draw_uniforms(1, generator)
    batch = make_batch(latents[None], [caption], u, generator)
    sampler = (args.timestep_sampler, args.timestep_sampler_args)
    batch = batch.replace(timesteps=timesteps_from_uniforms(u, setup.base.alphas_cumprod, *sampler))
    kept = draw_frames(setup.base, SHAPE, int(_stage_at(frame_stages(args), share, 13)), generator)
    return batch.replace(extras={KEPT_FRAMES: kept[None]})


def fine_tune(course: Course, concept: str, flags: str, work: float) -> dict[str, float]:
    """Train for `work` times the strongest peer's work, and measure the result. It is kept, and not made twice."""
    code = inspect.getsource(make_model), inspect.getsource(step_loss), inspect.getsource(optimizers)
    key = make_key(code, course[2:], concept, flags, work)
    path = course.folder / "runs" / f"{key}.json"
    if path.exists():
        return json.loads(path.read_text())
    args = parse(course, flags)
    steps = int(work * course.steps / fmean(price_at(course, args, index / 200) for index in range(200)))
    setup = Setup(args, open_base(course.folder), CPU, DTYPE)
    model = make_model(setup)
    place_model(model, CPU, DTYPE)
    tune_blocks(model, ["none"] * BLOCKS)
    params = named_trainable(model)
    optimizer, lr_at = optimizer_for(args, params.values()), schedule_for(args, max(steps, 1))
    ema = init_ema(params) if args.use_ema else None
    for step in range(steps):
        batch = _batch_at(course, concept, setup, step, step / steps)
        step_loss(setup, model, batch)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(params.values(), args.max_grad_norm or math.inf)
        set_lr(optimizer, lr_at(step))
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            update_ema(ema, params, ema_decay(step, args.ema_decay, args.ema_power, args.ema_inv_gamma or 1))
    with ema_weights(ema, params):
        result = {"steps": steps, "loss": held_out_loss(course, concept, setup, model)}
        if args.seed != TUNING_SEED:
            result["motion"] = sampled_motion(course, concept, setup, model)
    path.parent.mkdir(exist_ok=True)
    with atomic_file(path) as unfinished:
        unfinished.write_text(json.dumps(result | {"concept": concept, "flags": flags, "work": work}))
    return result
