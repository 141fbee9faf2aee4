"""Count the work of a whole job by its parts, for --dry_run."""

import dis
import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import NamedTuple

from ..data.encoding import RANDOM_CROPS
from ..errors import UserError
from ..model.cogvideox import Base, Shape, count_tokens, sample_shape
from ..model.solvers import guided_steps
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
from .script import Script


class JobSize(NamedTuple):
    """How many clips and steps a job has. A count is 0 if the data that it needs is not here."""

    clips: int
    held_out: int  # of --eval_data_root
    regularisation: int
    steps: int
    steps_per_epoch: int

    @property
    def encoded_clips(self) -> int:
        return self.clips + self.held_out + self.regularisation


def job_size(args: Namespace, encodes: bool) -> JobSize:
    """Count a job's clips and steps. Clips are only listed, so each counts as one window of the largest shape."""
    clips = 0
    if encodes and has_data(args) and not args.dataset_name:  # a dry run downloads no dataset
        clips = _count_clips(lambda: training_clips(args, {})[0])
    steps_per_epoch = math.ceil(clips / global_batch(args))
    return JobSize(
        clips=clips,
        held_out=_count_clips(lambda: held_out_clips(args, {})) if args.eval_data_root else 0,
        regularisation=_count_clips(lambda: class_clips(args, {})) if args.class_data_dir else 0,
        steps=args.max_train_steps or args.num_train_epochs * steps_per_epoch,
        steps_per_epoch=steps_per_epoch,
    )


def job_flop(args: Namespace, base: Base, plan: Plan, shape: Shape, size: JobSize) -> dict[str, float]:
    """Count each part of the job, over all ranks and with an empty cache. A part that needs absent data is left out."""
    parts = {}
    if size.clips:
        parts["encoding"] = size.encoded_clips * _clip_encoding_flop(args, base, shape)
    if size.steps:
        one_clip_job = replace(plan.job, batch_size=1, context_parallel=1)
        eval_clips = _count_eval_clips(args, size.clips, size.held_out)
        parts["steps"] = size.steps * rank_count(args) * mean_step_flop(args, base, plan, shape)
        parts["eval"] = _eval_flop(args, one_clip_job, size.steps, eval_clips)
        parts["samples"] = _validation_flop(args, base, one_clip_job, size.steps, size.steps_per_epoch)
    return parts


def uncounted_work(script: Script) -> list[str]:
    """Name what a script does that no count can know without running it."""
    parts = []
    if _names_reached_from(script.step_loss) & {"denoise", "generate_latents"}:
        parts.append("the sampling in its loss")
    elif script.runs_again:
        parts.append("the passes that its loss makes without gradients")
    if script.score:
        parts.append("its score")
    return parts


def _names_reached_from(function: Callable[..., object]) -> set[str]:
    """Collect the names that a function's code uses, and those of the functions in its file that it leads to."""
    function = getattr(function, "func", function)  # the function inside a `functools.partial`
    if not inspect.isfunction(function):
        return set()
    names: set[str] = set()
    not_reached = {name: value for name, value in function.__globals__.items() if inspect.isfunction(value)}
    unread = [function.__code__]
    while unread:
        code = unread.pop()
        unread += filter(inspect.iscode, code.co_consts)  # its inner functions
        names.update(code.co_names)
        global_names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
        for name in global_names & not_reached.keys():
            helper = inspect.unwrap(not_reached.pop(name))  # as torch.no_grad wraps one
            if inspect.isfunction(helper) and helper.__globals__ is function.__globals__:
                unread.append(helper.__code__)
    return names


def count_views(args: Namespace) -> int:
    """Count the crops and flips of a clip, each of which is encoded."""
    flips = 2 if 0 < args.random_flip < 1 else 1
    crops = 1 if args.video_reshape_mode == "center" else RANDOM_CROPS
    return flips * crops


def mean_step_flop(args: Namespace, base: Base, plan: Plan, whole: Shape) -> float:
    """Count one rank's step at the largest shape, averaged over a run's --frame_schedule."""
    mean = 0.0
    stage_start = 0.0  # a stage starts and ends at a share of the run's steps
    for frames, stage_end in [*frame_stages(args), (whole.frames, 1)]:
        shape = subset_shape(base, whole, frames)
        job = replace(plan.job, tokens=count_tokens(base, shape))
        modes = plan.by_size.get(latent_size(base, shape), plan.modes)
        mean += (stage_end - stage_start) * count_step(job, modes).flop
        stage_start = stage_end
    return mean * plan.job.accumulation


def sample_flop(
    base: Base, job: Job, shape: Shape, steps: int, guidance_scale: float, guidance_share: float = 1.0
) -> float:
    """Count one video: a pass for each denoising step, a second one for each guided step, and its decoding."""
    guided = guided_steps(steps, guidance_share) if guidance_scale > 1 else 0
    one_pass = count_denoising(replace(job, tokens=count_tokens(base, shape), batch_size=1))
    return (steps + guided) * one_pass.flop + vae_flop(base, shape, tiling=True, decodes=True)


def _clip_encoding_flop(args: Namespace, base: Base, shape: Shape) -> float:
    """Count the encoding of one clip: its caption, and each flip and crop of its video and its control video."""
    videos = 2 if args.controls else 1
    flop_per_view = videos * vae_flop(base, shape, tiling=args.enable_tiling, decodes=False)
    return count_views(args) * flop_per_view + text_flop(base)


def _count_eval_clips(args: Namespace, clips: int, held_out: int) -> int:
    """Count the clips of each evaluation. If there are no clips to count, assume the most that there could be."""
    if args.eval_share and clips:
        held_out = min(round(args.eval_share * clips), MOST_HELD_OUT)
    elif args.eval_share:
        held_out = MOST_HELD_OUT
    if held_out:
        return held_out
    return min(clips, EVAL_CLIPS) if clips else EVAL_CLIPS  # some training clips serve instead


def _eval_flop(args: Namespace, job: Job, steps: int, eval_clips: int) -> float:
    """Count all of a run's evaluations."""
    if not args.eval_steps:
        return 0
    sets_of_weights = 2 if args.use_ema else 1
    passes = eval_clips * len(QUANTILES) * job.passes * sets_of_weights
    return _count_rounds(steps, args.eval_steps) * passes * count_denoising(job).flop


def _validation_flop(args: Namespace, base: Base, job: Job, steps: int, steps_per_epoch: int) -> float:
    """Count all of a run's samples."""
    epoch_interval = (args.validation_epochs or 0) * steps_per_epoch
    rounds = _count_rounds(steps, args.validation_steps, epoch_interval)
    videos = rounds * len(validation_prompts(args)) * args.num_validation_videos
    shape = sample_shape(base, main_shape(training_shapes(args)))
    if not videos:
        return 0
    return videos * sample_flop(base, job, shape, args.num_inference_steps, args.guidance_scale, args.guidance_share)


def _count_clips(list_clips: Callable[[], Sized]) -> int:
    try:
        return len(list_clips())
    except (UserError, OSError):  # a dry run needs no data
        return 0


def _count_rounds(steps: int, *intervals: int | None) -> int:
    """Count how often something happens: before the first step, at the shortest interval, and after the last."""
    shortest = min((interval for interval in intervals if interval), default=steps)
    return 1 + math.ceil(steps / shortest)
