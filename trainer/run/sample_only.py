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
from .videos import prompt_jobs, write_videos


def sample_only(args: Namespace, base: Base, script: Script) -> None:
    """Write a video for each validation prompt, or else for each row, to samples/ in the output folder."""
    args, trained = as_validation_saw_it(with_changes(args, eval_data_root=None))
    base = as_the_run_uses_it(base, args)
    extras = check_script(args, base, script)
    say("sampling only: no step is taken, and the flags of training have no effect")
    with connected(args) as device:
        setup = make_setup(args, base, device, extras)
        needed = export_header(Path(args.init_lora)).get("needs_script") if args.init_lora else None
        if needed and not script.has_own_sampling:
            warn(f"{args.init_lora} was trained by {needed}, which has its own way to sample: run that instead")
        if script.dataset and script.has_own_sampling:
            footage, left_out = open_rows(args, base, script.dataset, None), dict[str, str]()
            jobs = prompt_jobs(args, base, trained, sample_sources(args, footage, script))
        else:
            jobs, left_out = _jobs(args, base, script, extras, trained)
            footage = Footage(list(dict.fromkeys(job.source for job in jobs if job.source)), [], [])
        extras = {name: extra for name, extra in extras.items() if name not in left_out}
        with loaded_model(setup, script, footage, extras, {job.video.shape for job in jobs}) as (run, model):
            _sample(run, model, jobs, left_out)


def _sample(run: Run, model: Transformer, jobs: Sequence[VideoJob], left_out: Mapping[str, str]) -> None:
    folder, at_once = run.folder / SAMPLES, world_size() // run.args.context_parallel
    names = tuple(job.video.name + ending for job in jobs for ending in ".-")
    from_rank_zero(lambda: move_aside(run.folder, [p for p in folder.glob("*.mp4") if p.name.startswith(names)]))
    for first in range(0, len(jobs), at_once):  # so that each is written before the next can fail
        say(f"video {first + 1} of {len(jobs)}: {jobs[first].video.name}")
        try:
            with devices.evaluating(model):
                write_videos(run, run.args.max_train_steps or 0, model, jobs[first : first + at_once])
        except KeyError as error:
            if error.args[0] not in left_out:
                raise
            raise UserError(f"sampling reads the extra {error.args[0]}, but {left_out[error.args[0]]}") from error
    barrier()
    say(f"wrote {plural(len(jobs), 'sample')} to {folder}")


def _jobs(
    args: Namespace, base: Base, script: Script, extras: Mapping[str, Extra], trained: Shape
) -> tuple[list[VideoJob], dict[str, str]]:
    """List the videos to make. Also returns the extras that the data lacks, each with the reason."""
    prompts = validation_prompts(args)
    if prompts and not script.has_own_sampling:
        return prompt_jobs(args, base, trained), {}
    left_out = {name: reason for name, extra in extras.items() if (reason := _why_missing(args, name, extra))}
    if CONTROL in left_out and not prompts:
        raise UserError(f"--controls: {left_out[CONTROL]}")
    for name, reason in left_out.items():
        say(f"going on without the extra {name}: {reason}")
    extras = {name: extra for name, extra in extras.items() if name not in left_out}
    rows = training_clips(args, extras)[0] if has_data(args) else [Clip("prompt", Path(), prompts[0])]
    without_clip = {row.name for row in rows if not _has_clip(row, extras)}
    if without_clip and has_data(args) and script.has_own_sampling:
        say(f"batch.latents is zero for the rows that have no clip: {first_few(sorted(without_clip))}")

    rows = [row if _has_clip(row, extras) else _with_stand_in(args, base, row, extras) for row in rows]
    sources, faults = examine_clips(args, base, extras, rows)
    listing = bullets([f"{name}: {reason}" for name, reason in faults], 20)
    if not sources or (faults and not args.skip_bad_clips):
        raise UserError(f"{plural(len(faults), 'row')} cannot be used:{listing}\nFix them, or pass --skip_bad_clips")
    if faults:
        warn(f"skipping {plural(len(faults), 'row')}:{listing}")

    jobs = prompt_jobs(args, base, trained, sample_sources(args, Footage(sources, [], []), script))
    for index, source in enumerate([] if prompts else sources):
        image = source.clip.image or source.clip.path if base.takes_image else None
        for seed in range(args.seed, args.seed + args.num_validation_videos):
            video = VideoRequest(
                index, source.clip.caption, seed, source.shape, image, label=short_name(Path(source.clip.name).stem)
            )
            jobs.append(VideoJob(video, source, is_row=True))
    return [
        job._replace(has_clip=bool(job.source and job.source.clip.name not in without_clip)) for job in jobs
    ], left_out


def _has_clip(row: Clip, extras: Mapping[str, Extra]) -> bool:
    """Whether a row's own file is its clip. A still is only a first frame, unless its extras make it a clip of one."""
    if not row.path.is_file():
        return False
    if not is_still(row.path):
        return True
    paired_videos = [path for name, path in row.paired_files if extras[name].kind == "video"]
    has_paired_still = any(path.is_file() and is_still(path) for path in paired_videos)
    return has_paired_still or any(extra.reads_the_clip for extra in extras.values())


def _why_missing(args: Namespace, name: str, extra: Extra) -> str | None:
    """Say why no row has an extra. It may be one that only the loss reads."""
    if extra.kind == "caption":
        return None
    if not has_data(args):
        return "no data is given"
    try:
        rows = training_clips(args, {name: extra})[0]
    except UserError as error:
        return str(error)
    needs_clip = [extra.reads_the_clip or not (extra.source or row.paired_files) for row in rows]
    if any(not row.fault and (_has_clip(row, {name: extra}) or not needs) for row, needs in zip(rows, needs_clip)):
        return None
    return f"{rows[0].name}: {rows[0].fault or 'it has no clip'}"


def _with_stand_in(args: Namespace, base: Base, row: Clip, extras: Mapping[str, Extra]) -> Clip:
    """Give a row without a clip a file that sets its frames and its crop: a paired video, or else a blank one."""
    image = row.image or (row.path if row.path.is_file() else None)
    if base.takes_image and not (image or args.validation_prompt):
        return replace(row, fault=f"is missing, and {base.kind} needs a first frame")
    if names := [name for name, extra in extras.items() if extra.reads_the_clip]:
        return replace(row, fault=row.fault or f"has no clip to make its {names[0]} from")
    paired = [path for name, path in row.paired_files if extras[name].kind != "tensor" and path.is_file()]
    if videos := [path for path in paired if not is_still(path)]:
        return replace(row, path=videos[0], image=image)
    frames, height, width = sample_shape(base, main_shape(training_shapes(args)))
    frames += args.skip_frames_start + args.skip_frames_end
    blank = Path(args.latent_cache_dir, f"blank-{frames}x{height}x{width}-{args.fps:g}.mp4")
    if not blank.is_file():
        write_video(blank, torch.zeros(frames, 3, height, width, dtype=torch.uint8), args.fps)
    return replace(row, path=blank, image=image, crop=None)
