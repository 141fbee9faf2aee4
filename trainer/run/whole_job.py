"""Count the work of a whole job by its parts, for --dry_run."""

import math
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..data.encoding import RANDOM_CROPS
from ..errors import UserError
from ..model.cogvideox import Base, Shape, count_tokens, sample_shape
from ..model.subsets import subset_shape
from ..plan.arithmetic import Job, count_denoising, count_step, text_flop, vae_flop
from ..plan.search import Plan, latent_size
from ..settings.derived import (
    frame_stages,
    global_batch,
    has_data,
    main_shape,
    rank_count,
    training_shapes,
    validation_prompts,
)
from .dataset import EVAL_CLIPS, MOST_HELD_OUT, QUANTILES
from .listing import class_clips, held_out_clips, training_clips


def mean_step_flop(args: Namespace, base: Base, plan: Plan, whole: Shape) -> float:
    """Count one rank's step at the largest shape, averaged over a run's --frame_schedule."""
    total, begin = 0.0, 0.0
    for count, end in [*frame_stages(args), (whole.frames, 1)]:
        shape = subset_shape(base, whole, count)
        modes = plan.by_size.get(latent_size(base, shape), plan.modes)
        total += (end - begin) * count_step(replace(plan.job, tokens=count_tokens(base, shape)), modes).flop
        begin = end
    return total * plan.job.accumulation


def job_flop(args: Namespace, base: Base, plan: Plan, shape: Shape, encodes: bool) -> dict[str, float]:
    """Count each part of the job, over all ranks and with an empty cache. A part that needs absent data is left out.

    Clips are only listed, so each counts as one window of the largest shape.
    """
    clips = _count(lambda: training_clips(args, {})[0]) if encodes and has_data(args) and not args.dataset_name else 0
    held_out = _count(lambda: held_out_clips(args, {})) if args.eval_data_root else 0
    regularisation = _count(lambda: class_clips(args, {})) if args.class_data_dir else 0
    epoch, parts = math.ceil(clips / global_batch(args)), {}
    steps = args.max_train_steps or args.num_train_epochs * epoch
    if clips:
        views = (2 if 0 < args.random_flip < 1 else 1) * (1 if args.video_reshape_mode == "center" else RANDOM_CROPS)
        video = vae_flop(base, shape, args.enable_tiling, decodes=False) * (2 if args.controls else 1)
        parts["encoding"] = (clips + held_out + regularisation) * (views * video + text_flop(base))
    if not steps:
        return parts
    parts["steps"] = steps * rank_count(args) * mean_step_flop(args, base, plan, shape)

    one = replace(plan.job, batch_size=1, context_parallel=1)
    if args.eval_share:
        held_out = min(round(args.eval_share * clips) if clips else MOST_HELD_OUT, MOST_HELD_OUT)
    passes = (held_out or min(clips or EVAL_CLIPS, EVAL_CLIPS)) * len(QUANTILES) * one.passes * (1 + args.use_ema)
    parts["eval"] = _times(steps, args.eval_steps) * passes * count_denoising(one).flop if args.eval_steps else 0

    rounds = _times(steps, args.validation_steps, (args.validation_epochs or 0) * epoch)
    videos = rounds * len(validation_prompts(args)) * args.num_validation_videos
    sampled = sample_shape(base, main_shape(training_shapes(args)))
    parts["samples"] = videos and videos * sample_flop(
        base, one, sampled, args.num_inference_steps, args.guidance_scale
    )
    return parts


def sample_flop(base: Base, job: Job, shape: Shape, steps: int, guidance_scale: float) -> float:
    """Count one video: its denoising steps, in two halves if it is guided, and its decoding."""
    step = count_denoising(replace(job, tokens=count_tokens(base, shape), batch_size=2 if guidance_scale > 1 else 1))
    return steps * step.flop + vae_flop(base, shape, tiling=True, decodes=True)


def _count(listing: Callable[[], list]) -> int:
    with suppress(UserError, OSError):  # a dry run needs no data
        return len(listing())
    return 0


def _times(steps: int, *intervals: int | None) -> int:
    """Count how often something happens: before the first step, at the shortest interval, and after the last."""
    return 1 + math.ceil(steps / min(filter(None, intervals), default=steps))
