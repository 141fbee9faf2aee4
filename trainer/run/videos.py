"""Sample videos from the live model: with the stock pipeline, through a script's `predict`, or by its own `sample`."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.batches import fixed_batch, read_text_embedding
from ..data.cache import make_key
from ..data.scan import ScannedClip
from ..distributed import even_share, rank
from ..errors import UserError
from ..model.cogvideox import CONTROL, LAST_IMAGE, Batch, Shape, join_batches, latent_shape
from ..model.loading import load_vae
from ..model.sampling import (
    TransformerProxy,
    decode_within_memory,
    generate_latents,
    latent_mode,
    make_pipeline,
    scaled_conditions,
)
from ..settings.derived import sample_shape, validation_inputs
from ..video import read_picture, write_video
from .dataset import ScannedDataset, sample_sources
from .script import Script, seed_torch, validation_pair
from .start import Run


class VideoJob(NamedTuple):
    """One sample to make."""

    name: str
    prompt: str
    image: Path | None
    seed: int
    prompt_index: int | None  # None for a row of the data
    source: ScannedClip | None  # the row that lends its shape and its extras
    has_clip: bool = True  # or the row's file is a stand-in


def prompt_jobs(args: Namespace, script: Script, footage: ScannedDataset) -> list[VideoJob]:
    """List the samples of the validation prompts. They borrow a row only if the script has its own way to sample."""
    jobs = []
    for index, (prompt, image) in enumerate(validation_inputs(args)):
        source = sample_sources(args, footage)[index] if script.has_own_sampling else None
        for seed in range(args.seed, args.seed + args.num_validation_videos):
            name = f"{index}-{short_name(prompt)}-{make_key(prompt, image and image.name)[:6]}-seed{seed}"
            jobs.append(VideoJob(name, prompt, image, seed, index, source))
    return jobs


def short_name(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:32]


def write_videos(run: Run, step: int, model: Any, jobs: Sequence[VideoJob], prefix: str = "") -> None:
    """Make this rank's share of the jobs, and write them to samples/ in the output folder."""
    # Unless an image must be encoded first, the VAE waits in CPU RAM until the latents are made.
    waits_on = run.device if run.base.takes_image else torch.device("cpu")
    vae, finished = load_vae(run.base, waits_on, run.dtype, run.args.enable_tiling), []
    for job, counts in even_share(jobs, run.args.context_parallel):
        shape = job.source.shape if job.source else sample_shape(run.args)
        given = _given_latents(run, vae, job, shape)
        vae.to(waits_on)
        if run.script.sample:
            videos = _by_the_script(run, step, model, job, shape, given)
        else:
            videos = {"": _by_the_pipeline(run, step, model, job, shape, given, vae)}
        if counts:
            finished += [(f"{prefix}{job.name}{suffix}.mp4", video, shape) for suffix, video in videos.items()]
    vae.to(run.device)
    if run.plan.decode_tile:
        vae.enable_tiling(*run.plan.decode_tile)
    for name, video, shape in finished:
        is_pixels = video.dtype == torch.uint8
        frames = video[0].cpu() if is_pixels else decode_within_memory(run.base, vae, video.to(run.device), shape)
        write_video(run.folder / "samples" / name, frames, run.args.fps)


def _given_latents(run: Run, vae: Any, job: VideoJob, shape: Shape) -> dict[str, Tensor]:
    """Encode the files that flags give for a prompt. The stock pipeline encodes the first frame by itself."""
    if job.prompt_index is None:
        return {}
    pixels = dict(zip((CONTROL, LAST_IMAGE), validation_pair(run.args, job.prompt_index, shape)))
    if job.image and run.script.sample:
        pixels["image"] = read_picture(job.image, shape.height, shape.width)
    return {name: latent_mode(vae.to(run.device), frames) for name, frames in pixels.items() if frames is not None}


def _row_batch(run: Run, step: int, job: VideoJob, source: ScannedClip) -> Batch:
    batch = fixed_batch(run.feed, source, 0.125).replace(step=step)
    return batch if job.has_clip else batch.replace(latents=torch.zeros_like(batch.latents))


def _by_the_pipeline(
    run: Run, step: int, model: Any, job: VideoJob, shape: Shape, given: Mapping[str, Tensor], vae: Any
) -> Tensor:
    args, row = run.args, _row_batch(run, step, job, job.source) if job.source else None

    def call(inputs: dict[str, Any]) -> Tensor:
        if not (run.script.predict and row):
            return model(**inputs).sample
        batch = join_batches([row] * len(inputs["hidden_states"]))  # both halves of guidance get the same extras
        return run.script.predict(run.setup, model, inputs, batch.replace(timesteps=inputs["timestep"].cpu()))

    if row and job.prompt_index is None:
        given = row.extras
    conditions = scaled_conditions(run.base, given.get(CONTROL), given.get(LAST_IMAGE), args.image_latent_scale)
    transformer = TransformerProxy(call, model, run.base, run.plan.split_guidance, conditions)
    pipeline = make_pipeline(run.base, transformer, vae, run.device, args.image_latent_scale)
    pipeline.set_progress_bar_config(desc="sampling", leave=False, delay=2, disable=rank() > 0)
    text, empty = (read_text_embedding(run.feed.recipe, t).to(run.device, run.dtype) for t in (job.prompt, ""))
    options = {name: getattr(args, name) for name in ("num_inference_steps", "guidance_scale", "use_dynamic_cfg")}
    return generate_latents(pipeline, shape, text, empty, job.image, job.seed, **options)


def _by_the_script(
    run: Run, step: int, model: Any, job: VideoJob, shape: Shape, given: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Call the script's `sample`, and return its videos by what each adds to the file's name."""
    assert run.script.sample and job.source
    batch = _row_batch(run, step, job, replace(job.source, clip=replace(job.source.clip, caption=job.prompt)))
    extras = {**batch.extras, **{name: latents.float().cpu() for name, latents in given.items()}}
    if job.prompt_index is not None and LAST_IMAGE in extras and LAST_IMAGE not in given:
        extras[LAST_IMAGE] = torch.zeros_like(extras[LAST_IMAGE])
    generator = torch.Generator().manual_seed(job.seed)  # so the noise is the stock pipeline's for this seed
    batch = batch.replace(
        image=extras.pop("image") if "image" in given else batch.image,
        extras=extras,
        noise=torch.randn(batch.noise.shape, generator=generator),
        timesteps=torch.tensor([len(run.base.alphas_cumprod) - 1]),
        samples=[replace(batch.samples[0], generator=generator)],
    )
    seed_torch(job.seed, run.device)
    found = run.script.sample(run.setup, model, batch)
    videos: dict[str, Tensor] = {}
    for name, video in found.items() if isinstance(found, Mapping) else [("", found)]:
        _check_video(video, latent_shape(run.base, shape))
        videos[f"-{short_name(str(name)).replace('-', '_') or len(videos)}" if videos else ""] = video
    if not videos:
        raise UserError("the script's sample returns no video")
    return videos


def _check_video(video: Any, latents: tuple[int, ...]) -> None:
    is_one = isinstance(video, Tensor) and video.ndim == 5 and len(video) == 1
    if not (is_one and (video.shape[2] == 3 if video.dtype == torch.uint8 else video.shape[2] == latents[1])):
        found = f"{video.dtype} {tuple(video.shape)}" if isinstance(video, Tensor) else f"a {type(video).__name__}"
        raise UserError(
            f"the script's sample returns {found}. It must return latents such as {(1, *latents)}, "
            "uint8 pixels (1, frames, 3, height, width), or a dict of those"
        )
