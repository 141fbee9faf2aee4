"""Sample videos from the live model: with the stock pipeline, through a script's `predict`, or by its own `sample`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data.batches import fixed_batch
from ..data.encoding import read_text_embedding
from ..data.sources import Source
from ..distributed import even_share
from ..errors import UserError
from ..files.run_files import SAMPLES
from ..files.video import read_picture
from ..library_types import Transformer
from ..model.cogvideox import CONTROL, LAST_IMAGE, Base, Batch, Shape, join_batches, latent_shape
from ..model.loading import load_vae
from ..sampling.sampler import (
    InputFile,
    Sampler,
    VideoJob,
    VideoRequest,
    decode,
    denoise,
    encode_inputs,
    short_name,
    video_shape,
    with_inputs,
    write_sample,
)
from ..settings.derived import SAMPLER_FLAGS, per_prompt, validation_prompts
from .run import Run
from .script import seed_torch


def prompt_jobs(args: Namespace, base: Base, trained: Shape, sources: Sequence[Source] = ()) -> list[VideoJob]:
    """List the videos that --validation_prompt asks for, with their input files read.

    If the script has its own way to sample, `sources` holds a row of the data for each prompt.
    """
    jobs = []
    for index, prompt in enumerate(validation_prompts(args)):
        image = _file_for_prompt(args, "validation_images", index)
        control = _file_for_prompt(args, "validation_controls", index)
        last_image = _file_for_prompt(args, "validation_last_images", index)
        source = sources[index] if sources else None
        shape = source.shape if source else video_shape(base, trained, image.path)
        video = VideoRequest(number=index, prompt=prompt, seed=args.seed, shape=shape)
        video = with_inputs(video, args.fps, image=image, control=control, last_image=last_image)
        for seed in range(args.seed, args.seed + args.num_validation_videos):
            jobs.append(VideoJob(video._replace(seed=seed), source))
    return jobs


def _file_for_prompt(args: Namespace, flag: str, index: int) -> InputFile:
    return InputFile(f"--{flag}", per_prompt(args, getattr(args, flag), index))


def make_sampler(run: Run) -> Sampler:
    """Return a sampler with the run's flags. It loads the VAE, which waits in CPU RAM."""
    assert run.plan.sampling
    args = run.args
    return Sampler(
        base=run.base,
        device=run.device,
        vae=load_vae(run.base, torch.device("cpu"), run.dtype, args.enable_tiling),
        plan=run.plan.sampling,
        options={name: getattr(args, name) for name in SAMPLER_FLAGS},
        image_scale=args.image_latent_scale,
        fps=args.fps,
    )


def write_videos(
    run: Run, step: int, model: Transformer, jobs: Sequence[VideoJob], prefix: str = "", sampler: Sampler | None = None
) -> None:
    """Make this rank's share of the jobs, and write them to samples/. Several calls can share one `sampler`."""
    sampler = sampler or make_sampler(run)
    for job, is_counted in even_share(jobs, run.args.context_parallel):
        if run.script.sample:
            results = _sample_with_script(run, step, model, sampler, job)
        else:
            results = {"": _sample_with_pipeline(run, step, model, sampler, job)}
        if not is_counted:  # another rank writes this video
            continue
        for suffix, result in results.items():
            is_pixels = result.dtype == torch.uint8
            frames = result[0].cpu() if is_pixels else decode(sampler, result, job.video.shape)
            path = run.folder / SAMPLES / f"{prefix}{job.video.name}{suffix}.mp4"
            write_sample(sampler, path, frames, job.video)


def _sample_with_pipeline(run: Run, step: int, model: Transformer, sampler: Sampler, job: VideoJob) -> Tensor:
    """Return the stock pipeline's latents. The pipeline calls the script's `predict`, if there is one."""
    row = _row_batch(run, step, job.source, job.has_clip) if job.source else None

    def predict(inputs: dict[str, Any]) -> Tensor:
        if not (run.script.predict and row):
            return model(**inputs).sample
        batch = join_batches([row] * len(inputs["hidden_states"]))  # both halves of guidance get the same extras
        batch = batch.replace(timesteps=inputs["timestep"].cpu())
        return run.script.predict(run.setup, model, inputs, batch)

    text = read_text_embedding(run.feed.encoding, job.video.prompt)
    negative = read_text_embedding(run.feed.encoding, "")
    conditions = row.extras if row and job.is_row else None
    return denoise(sampler, model, job.video, (text, negative), predict, conditions)


def _sample_with_script(run: Run, step: int, model: Transformer, sampler: Sampler, job: VideoJob) -> dict[str, Tensor]:
    """Call the script's `sample`, and return its videos by the suffix that each adds to the file's name."""
    assert run.script.sample
    batch = _starting_batch(run, step, sampler, job)
    seed_torch(job.video.seed, run.device)
    returned = run.script.sample(run.setup, model, batch)
    videos = returned if isinstance(returned, Mapping) else {"": returned}
    if not videos:
        raise UserError("the script's sample returns no video")

    results: dict[str, Tensor] = {}
    for name, video in videos.items():
        _check_video(video, latent_shape(run.base, job.video.shape))
        if results:
            label = short_name(str(name)).replace("-", "_") or len(results)
            results[f"-{label}"] = video
        else:  # the first video has the job's plain name
            results[""] = video
    return results


def _starting_batch(run: Run, step: int, sampler: Sampler, job: VideoJob) -> Batch:
    """Make the batch for a script's `sample`: the job's row, with the video's prompt and inputs, at pure noise."""
    assert job.source
    video = job.video
    clip = replace(job.source.clip, caption=video.prompt)
    batch = _row_batch(run, step, replace(job.source, clip=clip), job.has_clip)

    # Files that flags name take the place of the row's.
    picture = None
    if video.image and not job.is_row:
        picture = read_picture(video.image, video.shape.height, video.shape.width)
    encoded = encode_inputs(sampler, {CONTROL: video.control, LAST_IMAGE: video.last_image, "image": picture})
    encoded = {name: latents.float().cpu() for name, latents in encoded.items()}
    extras = {**batch.extras, **encoded}
    image = extras.pop("image") if "image" in encoded else batch.image
    if not job.is_row and LAST_IMAGE in extras and LAST_IMAGE not in encoded:
        extras[LAST_IMAGE] = torch.zeros_like(extras[LAST_IMAGE])  # a prompt's video need not end as the row does

    generator = torch.Generator().manual_seed(video.seed)  # so the noise is the stock pipeline's for this seed
    last_timestep = len(run.base.alphas_cumprod) - 1
    return batch.replace(
        image=image,
        extras=extras,
        noise=torch.randn(batch.noise.shape, generator=generator),
        timesteps=torch.tensor([last_timestep]),
        samples=[replace(batch.samples[0], generator=generator)],
    )


def _row_batch(run: Run, step: int, source: Source, has_clip: bool) -> Batch:
    """Return a batch of one row of the data. Its latents are zero if the row's file is only a stand-in."""
    batch = fixed_batch(run.feed, source, quantile=0.125).replace(step=step)
    if has_clip:
        return batch
    return batch.replace(latents=torch.zeros_like(batch.latents))


def _check_video(video: object, latent_size: tuple[int, ...]) -> None:
    """Refuse a result of the script's `sample` that is not one video, as latents or as pixels."""
    if isinstance(video, Tensor):
        channels = 3 if video.dtype == torch.uint8 else latent_size[1]
        if video.ndim == 5 and len(video) == 1 and video.shape[2] == channels:
            return
        description = f"{video.dtype} {tuple(video.shape)}"
    else:
        description = f"a {type(video).__name__}"
    raise UserError(
        f"the script's sample returns {description}. It must return latents such as {(1, *latent_size)}, "
        "uint8 pixels (1, frames, 3, height, width), or a dict of those"
    )
