"""--sample_only: load a script's export and write videos. A row of the data needs only what sampling reads."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..console import say, warn
from ..data.clips import Clip
from ..data.extras import Extra
from ..distributed import barrier, from_rank_zero, world_size
from ..engine.precision import place_model
from ..engine.recompute import tune_blocks
from ..errors import UserError, bullets, first_few, plural
from ..model.cogvideox import CONTROL, Base, stock_name
from ..model.exports import export_header
from ..settings.derived import compute_dtype, has_data, sample_shape, validation_inputs
from ..settings.hardware import choose_matmul
from ..toolbox import named_trainable
from ..video import is_still, write_video
from .build import build_model
from .dataset import ScannedDataset, encode_once, examine_clips
from .folder import move_aside
from .listing import training_clips
from .planner import blank_plan, memory_budget
from .script import Script
from .start import (
    Run,
    check_adapter_flags,
    check_script,
    check_validation_files,
    connected,
    fetch_base,
    starting_weights,
)
from .validation import evaluating
from .videos import VideoJob, prompt_jobs, short_name, write_videos

_ONLY_FOR_TRAINING: dict[str, Any] = dict.fromkeys(["eval_data_root", "eval_share", "frame_schedule"])
_ONLY_FOR_TRAINING |= {"random_flip": 0.0, "video_reshape_mode": "center"}


def sample_only(args: Namespace, base: Base, script: Script) -> None:
    """Write a video for each validation prompt, or else for each row, to samples/ in the output folder."""
    args = Namespace(**vars(args) | _ONLY_FOR_TRAINING)
    extras, folder = check_script(args, base, script), Path(args.output_dir)
    say("sampling only: no step is taken, and the flags of training have no effect")
    with connected(args) as device:
        check_adapter_flags(args, base, CONTROL in extras)
        init_lora, init_extra = starting_weights(args, base)
        needed = export_header(Path(args.init_lora)).get("needs_script") if args.init_lora else None
        if needed and not script.has_own_sampling:
            warn(f"{args.init_lora} was trained by {needed}, which has its own way to sample: run that instead")
        check_validation_files(args)
        jobs, left_out = _jobs(args, base, script, extras)
        fetch_base(args, base)
        footage = ScannedDataset(list(dict.fromkeys(job.source for job in jobs if job.source)), [], [])
        extras = {name: extra for name, extra in extras.items() if name not in left_out}
        matmul = choose_matmul(args, base, device, None)
        plan = blank_plan(args, base, [sample_shape(args)], memory_budget(args, device), None, matmul)
        run = Run(
            args=args,
            base=base,
            device=device,
            dtype=compute_dtype(args),
            footage=footage,
            feed=encode_once(args, base, footage, device, extras, script.has_own_sampling, bool(script.sample)),
            plan=replace(plan, split_guidance=True),  # nothing is counted, so it takes the way with less memory
            attention="",
            init_lora=init_lora,
            folder=folder,
            checkpoint=None,
            notes={},
            hub_repository=None,
            steps_per_epoch=0,
            total_steps=0,
            steps=range(0),
            script=script,
            init_extra=init_extra,
        )
        _sample(run, _load_model(run), jobs, left_out)


def _load_model(run: Run) -> Any:
    args, model = run.args, build_model(run)
    loaded = run.init_extra or {}
    untrained = [name for name in named_trainable(model) if ".lora_" not in name and stock_name(name) not in loaded]
    if not args.init_lora:
        warn("without --init_lora, these are samples of the untrained model")
    elif untrained:
        warn(f"{args.init_lora} lacks {first_few(untrained)}: give a run's folder, or export.py's copy of a checkpoint")
    place_model(model, run.device, run.dtype, args.base_precision, args.blocks_to_swap, run.plan.job.matmul)
    tune_blocks(model, ["none"] * len(model.transformer_blocks))
    return model


def _sample(run: Run, model: Any, jobs: Sequence[VideoJob], left_out: Mapping[str, str]) -> None:
    folder, at_once = run.folder / "samples", world_size() // run.args.context_parallel
    names = tuple(job.name + ending for job in jobs for ending in ".-")
    from_rank_zero(lambda: move_aside(run.folder, [p for p in folder.glob("*.mp4") if p.name.startswith(names)]))
    for first in range(0, len(jobs), at_once):  # so that each is written before the next can fail
        say(f"video {first + 1} of {len(jobs)}: {jobs[first].name}")
        try:
            with evaluating(model):
                write_videos(run, run.args.max_train_steps or 0, model, jobs[first : first + at_once])
        except KeyError as error:
            if error.args[0] not in left_out:
                raise
            raise UserError(f"sampling reads the extra {error.args[0]}, but {left_out[error.args[0]]}") from error
    barrier()
    say(f"wrote {plural(len(jobs), 'sample')} to {folder}")


def _jobs(
    args: Namespace, base: Base, script: Script, extras: Mapping[str, Extra]
) -> tuple[list[VideoJob], dict[str, str]]:
    """List the videos to make. Also returns the extras that the data lacks, each with the reason."""
    prompts = [prompt for prompt, _ in validation_inputs(args)]
    if prompts and not script.has_own_sampling:
        return prompt_jobs(args, script, ScannedDataset([], [], [])), {}
    left_out = {name: reason for name, extra in extras.items() if (reason := _why_missing(args, name, extra))}
    if CONTROL in left_out and not prompts:
        raise UserError(f"--controls: {left_out[CONTROL]}")
    for name, reason in left_out.items():
        say(f"going on without the extra {name}: {reason}")
    extras = {name: extra for name, extra in extras.items() if name not in left_out}
    rows = training_clips(args, extras)[0] if has_data(args) else [Clip("prompt", Path(), prompts[0])]
    without_clip = {row.name for row in rows if not _has_clip(row)}
    if without_clip and has_data(args) and script.has_own_sampling:
        say(f"batch.latents is zero for the rows that have no clip: {first_few(sorted(without_clip))}")

    rows = [row if _has_clip(row) else _with_stand_in(args, base, row, extras) for row in rows]
    sources, faults = examine_clips(args, base, extras, rows)
    listing = bullets([f"{name}: {reason}" for name, reason in faults], 20)
    if not sources or (faults and not args.skip_bad_clips):
        raise UserError(f"{plural(len(faults), 'row')} cannot be used:{listing}\nFix them, or pass --skip_bad_clips")
    if faults:
        warn(f"skipping {plural(len(faults), 'row')}:{listing}")

    jobs = prompt_jobs(args, script, ScannedDataset(sources, [], []))
    for index, source in enumerate([] if prompts else sources):
        image = source.clip.image or source.clip.path if base.takes_image else None
        for seed in range(args.seed, args.seed + args.num_validation_videos):
            name = f"{index}-{short_name(Path(source.clip.name).stem)}-seed{seed}"
            jobs.append(VideoJob(name, source.clip.caption, image, seed, None, source))
    return [
        job._replace(has_clip=bool(job.source and job.source.clip.name not in without_clip)) for job in jobs
    ], left_out


def _has_clip(row: Clip) -> bool:
    return row.path.is_file() and not is_still(row.path)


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
    needs_clip = [extra.reads_the_clip or not (extra.source or row.partners) for row in rows]
    if any(not row.fault and (_has_clip(row) or not needs) for row, needs in zip(rows, needs_clip)):
        return None
    return f"{rows[0].name}: {rows[0].fault or 'it has no clip'}"


def _with_stand_in(args: Namespace, base: Base, row: Clip, extras: Mapping[str, Extra]) -> Clip:
    """Give a row without a clip a file that sets its frames and its crop: a paired video, or else a blank one."""
    image = row.image or (row.path if row.path.is_file() else None)
    if base.takes_image and not (image or args.validation_prompt):
        return replace(row, fault=f"is missing, and {base.kind} needs a first frame")
    if names := [name for name, extra in extras.items() if extra.reads_the_clip]:
        return replace(row, fault=row.fault or f"has no clip to make its {names[0]} from")
    paired = [path for name, path in row.partners if extras[name].kind != "tensor" and path.is_file()]
    if videos := [path for path in paired if not is_still(path)]:
        return replace(row, path=videos[0], image=image)
    frames, height, width = sample_shape(args)
    frames += args.skip_frames_start + args.skip_frames_end
    blank = Path(args.latent_cache_dir, f"blank-{frames}x{height}x{width}-{args.fps:g}.mp4")
    if not blank.is_file():
        write_video(blank, torch.zeros(frames, 3, height, width, dtype=torch.uint8), args.fps)
    return replace(row, path=blank, image=image, crop=None)
