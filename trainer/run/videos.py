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


def write_videos(run: Run, step: int, model: Transformer, jobs: Sequence[VideoJob], prefix: str = "") -> None:
    """Make this rank's share of the jobs, and write them to samples/ in the output folder."""
    assert run.plan.sampling
    args, vae = run.args, load_vae(run.base, torch.device("cpu"), run.dtype, run.args.enable_tiling)
    options = {name: getattr(args, name) for name in SAMPLER_FLAGS}
    sampler = Sampler(run.base, run.device, vae, run.plan.sampling, options, args.image_latent_scale, args.fps)
    for job, counts in even_share(jobs, args.context_parallel):
        video, make = job.video, _by_the_script if run.script.sample else _by_the_pipeline
        results = make(run, step, model, sampler, job)
        for suffix, result in results.items() if counts else ():
            frames = result[0].cpu() if result.dtype == torch.uint8 else decode(sampler, result, video.shape)
            write_sample(sampler, run.folder / SAMPLES / f"{prefix}{video.name}{suffix}.mp4", frames, video)


def _row_batch(run: Run, step: int, job: VideoJob, source: Source) -> Batch:
    batch = fixed_batch(run.feed, source, 0.125).replace(step=step)
    return batch if job.has_clip else batch.replace(latents=torch.zeros_like(batch.latents))


def _by_the_pipeline(run: Run, step: int, model: Transformer, sampler: Sampler, job: VideoJob) -> dict[str, Tensor]:
    row = _row_batch(run, step, job, job.source) if job.source else None

    def predict(inputs: dict[str, Any]) -> Tensor:
        if not (run.script.predict and row):
            return model(**inputs).sample
        batch = join_batches([row] * len(inputs["hidden_states"]))  # both halves of guidance get the same extras
        return run.script.predict(run.setup, model, inputs, batch.replace(timesteps=inputs["timestep"].cpu()))

    texts = read_text_embedding(run.feed.encoding, job.video.prompt), read_text_embedding(run.feed.encoding, "")
    return {"": denoise(sampler, model, job.video, texts, predict, row.extras if row and job.is_row else None)}


def _by_the_script(run: Run, step: int, model: Transformer, sampler: Sampler, job: VideoJob) -> dict[str, Tensor]:
    """Call the script's `sample`, and return its videos by what each adds to the file's name."""
    assert run.script.sample and job.source
    video = job.video
    batch = _row_batch(run, step, job, replace(job.source, clip=replace(job.source.clip, caption=video.prompt)))
    image = read_picture(video.image, *video.shape[1:]) if video.image and not job.is_row else None
    given = encode_inputs(sampler, {CONTROL: video.control, LAST_IMAGE: video.last_image, "image": image})
    extras = {**batch.extras, **{name: latents.float().cpu() for name, latents in given.items()}}
    if not job.is_row and LAST_IMAGE in extras and LAST_IMAGE not in given:
        extras[LAST_IMAGE] = torch.zeros_like(extras[LAST_IMAGE])
    generator = torch.Generator().manual_seed(video.seed)  # so the noise is the stock pipeline's for this seed
    batch = batch.replace(
        image=extras.pop("image") if "image" in given else batch.image,
        extras=extras,
        noise=torch.randn(batch.noise.shape, generator=generator),
        timesteps=torch.tensor([len(run.base.alphas_cumprod) - 1]),
        samples=[replace(batch.samples[0], generator=generator)],
    )
    seed_torch(video.seed, run.device)
    found = run.script.sample(run.setup, model, batch)

    results: dict[str, Tensor] = {}
    for name, result in found.items() if isinstance(found, Mapping) else [("", found)]:
        _check_video(result, latent_shape(run.base, video.shape))
        results[f"-{short_name(str(name)).replace('-', '_') or len(results)}" if results else ""] = result
    if not results:
        raise UserError("the script's sample returns no video")
    return results


def _check_video(video: Any, latents: tuple[int, ...]) -> None:
    is_one = isinstance(video, Tensor) and video.ndim == 5 and len(video) == 1
    if not (is_one and (video.shape[2] == 3 if video.dtype == torch.uint8 else video.shape[2] == latents[1])):
        found = f"{video.dtype} {tuple(video.shape)}" if isinstance(video, Tensor) else f"a {type(video).__name__}"
        raise UserError(
            f"the script's sample returns {found}. It must return latents such as {(1, *latents)}, "
            "uint8 pixels (1, frames, 3, height, width), or a dict of those"
        )
