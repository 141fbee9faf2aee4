"""--sample_only: load a script's export and write videos. A row of the data needs only what sampling reads."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..console import say, warn
from ..data.clips import Clip
from ..data.extras import Extra
from ..data.footage import Footage
from ..data.sources import Source
from ..distributed import barrier, from_rank_zero, world_size
from ..errors import UserError, bullets, first_few, plural
from ..files.run_files import SAMPLES, move_aside
from ..files.video import is_still, write_video
from ..library_types import Transformer
from ..model.cogvideox import CONTROL, Base, Shape, sample_shape
from ..model.exports import export_header
from ..sampling.sampler import VideoJob, VideoRequest, short_name
from ..settings.asked import with_changes
from ..settings.derived import as_the_run_uses_it, has_data, main_shape, training_shapes, validation_prompts
from ..toolbox import devices
from .dataset import examine_clips, open_rows
from .feed import sample_sources
from .listing import training_clips
from .loaded import as_validation_saw_it, loaded_model
from .run import Run
from .script import Script
from .start import check_script, connected, make_setup
from .videos import make_sampler, prompt_jobs, write_videos


def sample_only(args: Namespace, base: Base, script: Script) -> None:
    """Write a video for each validation prompt, or else for each row, to samples/ in the output folder."""
    args = with_changes(args, eval_data_root=None)
    args, trained = as_validation_saw_it(args)
    base = as_the_run_uses_it(base, args)
    extras = check_script(args, base, script)
    say("sampling only: no step is taken, and the flags of training have no effect")
    with connected(args) as device:
        setup = make_setup(args, base, device, extras)
        _warn_if_another_script_is_needed(args.init_lora, script)

        missing_extras: dict[str, str] = {}  # those that the data lacks, each with the reason
        if script.dataset and script.has_own_sampling:  # the script's own rows lend their extras to the prompts
            footage = open_rows(args, base, script, None)
            jobs = prompt_jobs(args, base, trained, sample_sources(args, footage, script))
        elif validation_prompts(args) and not script.has_own_sampling:  # no data is needed
            footage = Footage([], [], [])
            jobs = prompt_jobs(args, base, trained)
        else:
            missing_extras = _find_missing_extras(args, extras)
            extras = {name: extra for name, extra in extras.items() if name not in missing_extras}
            jobs = _jobs_with_rows(args, base, script, extras, trained)
            sources = dict.fromkeys(job.source for job in jobs if job.source)
            footage = Footage(list(sources), [], [])

        shapes = {job.video.shape for job in jobs}
        with loaded_model(setup, script, footage, extras, shapes) as (run, model):
            _sample(run, model, jobs, missing_extras)


def _warn_if_another_script_is_needed(init_lora: str | None, script: Script) -> None:
    if not init_lora:
        return
    needed = export_header(Path(init_lora)).get("needs_script")
    if needed and not script.has_own_sampling:
        warn(f"{init_lora} was trained by {needed}, which has its own way to sample: run that instead")


def _sample(run: Run, model: Transformer, jobs: Sequence[VideoJob], missing_extras: Mapping[str, str]) -> None:
    """Write the jobs' videos, one for each group of ranks at a time, so that a failure costs no finished video."""
    from_rank_zero(lambda: _move_earlier_videos_aside(run.folder, jobs))
    step = run.args.max_train_steps or 0
    at_once = world_size() // run.args.context_parallel
    sampler = make_sampler(run)
    for first in range(0, len(jobs), at_once):
        say(f"video {first + 1} of {len(jobs)}: {jobs[first].video.name}")
        try:
            with devices.evaluating(model):
                write_videos(run, step, model, jobs[first : first + at_once], sampler=sampler)
        except KeyError as error:
            name = error.args[0]
            if name not in missing_extras:
                raise
            raise UserError(f"sampling reads the extra {name}, but {missing_extras[name]}") from error
    barrier()
    say(f"wrote {plural(len(jobs), 'sample')} to {run.folder / SAMPLES}")


def _move_earlier_videos_aside(run_folder: Path, jobs: Sequence[VideoJob]) -> None:
    """Keep the videos that these jobs would replace: NAME.mp4, and NAME-SUFFIX.mp4 from a script's `sample`."""
    prefixes: tuple[str, ...] = ()
    for job in jobs:
        prefixes += (f"{job.video.name}.", f"{job.video.name}-")
    earlier = [path for path in (run_folder / SAMPLES).glob("*.mp4") if path.name.startswith(prefixes)]
    move_aside(run_folder, earlier)


# ---- Extras that the data lacks ----


def _find_missing_extras(args: Namespace, extras: Mapping[str, Extra]) -> dict[str, str]:
    """Return and print the reason for each extra that no row has. Sampling goes on: perhaps only the loss reads it."""
    missing = {}
    for name, extra in extras.items():
        if reason := _why_missing(args, name, extra):
            missing[name] = reason
    if CONTROL in missing and not validation_prompts(args):
        raise UserError(f"--controls: {missing[CONTROL]}")
    for name, reason in missing.items():
        say(f"going on without the extra {name}: {reason}")
    return missing


def _why_missing(args: Namespace, name: str, extra: Extra) -> str | None:
    """Say why no row has an extra, or return None if some row has it."""
    if extra.kind == "caption":
        return None
    if not has_data(args):
        return "no data is given"
    try:
        rows = training_clips(args, {name: extra})[0]
    except UserError as error:
        return str(error)
    for row in rows:
        if row.fault:
            continue
        needs_clip = extra.reads_the_clip or not (extra.source or row.paired_files)
        if _has_clip(row, {name: extra}) or not needs_clip:
            return None
    reason = rows[0].fault or "it has no clip"
    return f"{rows[0].name}: {reason}"


# ---- Rows of the data ----


def _jobs_with_rows(
    args: Namespace, base: Base, script: Script, extras: Mapping[str, Extra], trained: Shape
) -> list[VideoJob]:
    """List each prompt's videos with a row that lends its extras, or without prompts each row's videos."""
    prompts = validation_prompts(args)
    rows = training_clips(args, extras)[0] if has_data(args) else [Clip("prompt", Path(), prompts[0])]
    without_clip = {row.name for row in rows if not _has_clip(row, extras)}
    if without_clip and has_data(args) and script.has_own_sampling:
        say(f"batch.latents is zero for the rows that have no clip: {first_few(sorted(without_clip))}")
    rows = [row if _has_clip(row, extras) else _with_stand_in(args, base, row, extras) for row in rows]
    sources = _usable_sources(args, base, extras, rows)

    if prompts:
        prompt_sources = sample_sources(args, Footage(sources, [], []), script)
        jobs = prompt_jobs(args, base, trained, prompt_sources)
    else:
        seeds = range(args.seed, args.seed + args.num_validation_videos)
        jobs = _row_jobs(base, sources, seeds)

    def has_clip(job: VideoJob) -> bool:
        return job.source is not None and job.source.clip.name not in without_clip

    return [job._replace(has_clip=has_clip(job)) for job in jobs]


def _usable_sources(args: Namespace, base: Base, extras: Mapping[str, Extra], rows: list[Clip]) -> list[Source]:
    """Examine the rows. Refuse those that cannot be used, or with --skip_bad_clips leave them out."""
    sources, faults = examine_clips(args, base, extras, rows)
    listing = bullets([f"{name}: {reason}" for name, reason in faults], 20)
    if not sources or (faults and not args.skip_bad_clips):
        raise UserError(f"{plural(len(faults), 'row')} cannot be used:{listing}\nFix that, or pass --skip_bad_clips")
    if faults:
        warn(f"skipping {plural(len(faults), 'row')}:{listing}")
    return sources


def _row_jobs(base: Base, sources: Sequence[Source], seeds: Sequence[int]) -> list[VideoJob]:
    """List a video for each row and seed, with the row's caption, shape and first frame."""
    jobs = []
    for index, source in enumerate(sources):
        clip = source.clip
        image = None
        if base.takes_image:
            image = clip.image or clip.path
        label = short_name(Path(clip.name).stem)
        for seed in seeds:
            video = VideoRequest(
                number=index, prompt=clip.caption, seed=seed, shape=source.shape, image=image, label=label
            )
            jobs.append(VideoJob(video, source, is_row=True))
    return jobs


def _has_clip(row: Clip, extras: Mapping[str, Extra]) -> bool:
    """Return whether a row's file is a clip. A still is only a first frame, unless extras make it a one-frame clip."""
    if not row.path.is_file():
        return False
    if not is_still(row.path):
        return True
    paired_videos = [path for name, path in row.paired_files if extras[name].kind == "video"]
    has_paired_still = any(path.is_file() and is_still(path) for path in paired_videos)
    return has_paired_still or any(extra.reads_the_clip for extra in extras.values())


def _with_stand_in(args: Namespace, base: Base, row: Clip, extras: Mapping[str, Extra]) -> Clip:
    """Give a row without a clip a file that sets its frames and its crop: a paired video, or else a blank one."""
    image = row.image
    if not image and row.path.is_file():  # then the row's file is a still
        image = row.path
    if base.takes_image and not (image or args.validation_prompt):
        return replace(row, fault=f"is missing, and {base.kind} needs a first frame")
    for name, extra in extras.items():
        if extra.reads_the_clip:
            return replace(row, fault=row.fault or f"has no clip to make its {name} from")
    for name, path in row.paired_files:
        if extras[name].kind != "tensor" and path.is_file() and not is_still(path):
            return replace(row, path=path, image=image)
    return replace(row, path=_blank_video(args, base), image=image, crop=None)


def _blank_video(args: Namespace, base: Base) -> Path:
    """Return a black video in the cache that is just long enough for a sample. Write it if it is not there."""
    frames, height, width = sample_shape(base, main_shape(training_shapes(args)))
    frames += args.skip_frames_start + args.skip_frames_end
    path = Path(args.latent_cache_dir, f"blank-{frames}x{height}x{width}-{args.fps:g}.mp4")
    if not path.is_file():
        write_video(path, torch.zeros(frames, 3, height, width, dtype=torch.uint8), args.fps)
    return path
