"""See that it learns: the loss at fixed noise, and sample videos. Neither changes anything in training.

Every rank calls both, because a forward pass of a sharded model needs them all.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dataset.batches import fixed_batch, read_text_embedding
from ..dataset.cache import make_key
from ..ema import ema_weights
from ..formats.video import write_video
from ..model.cogvideox import make_inputs
from ..model.loading import load_vae, release_memory
from ..model.pipeline import decode_latents, generate_latents, make_pipeline
from ..startup.derived import training_shapes, validation_inputs
from ..startup.run import Run, is_due
from ..system.console import say
from ..system.parallel import barrier, even_share, rank, total

QUANTILES = (0.125, 0.375, 0.625, 0.875)  # of the timesteps


class _Sample(NamedTuple):
    name: str
    prompt: str
    image: Path | None
    seed: int


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Evaluation mode without gradients. Each module's mode is restored, whatever happens."""
    before = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in before.items():
            module.training = training


def evaluate(
    run: Run, step: int, model: Any, params: Mapping[str, Tensor], ema: Mapping[str, Tensor] | None
) -> dict[str, float]:
    """`eval_loss`, and `eval_loss_ema` if there is an average, when they are due after `step`."""
    if not (run.args.eval_steps and is_due(run, step, run.args.eval_steps)):
        return {}
    losses = {"eval_loss": _eval_loss(run, model)}
    if ema:
        with ema_weights(ema, params):
            losses["eval_loss_ema"] = _eval_loss(run, model)
    say(f"step {step}: " + ", ".join(f"{name} {value:.5f}" for name, value in losses.items()))
    return losses


def samples_due(run: Run, step: int) -> bool:
    args = run.args
    intervals = (args.validation_steps, args.validation_epochs and args.validation_epochs * run.steps_per_epoch)
    return bool(args.validation_prompt) and (step == 0 or any(is_due(run, step, every) for every in intervals))


def write_samples(
    run: Run, step: int, model: Any, params: Mapping[str, Tensor], ema: Mapping[str, Tensor] | None
) -> dict[str, Path]:
    """Write each prompt's videos, with the average if there is one, when they are due after `step`."""
    if not (samples_due(run, step) and _samples(run)):
        return {}
    with ema_weights(ema, params), evaluating(model):
        _generate(run, step, model)
    release_memory()
    barrier()
    return {f"samples/{sample.name}": _path(run, step, sample) for sample in _samples(run)}


def sample_files(run: Run) -> list[tuple[str, dict[int, Path]]]:
    """Each prompt with the videos that it has so far, by step."""
    return [
        (sample.prompt, {int(p.name.split("-")[1]): p for p in run.folder.glob(f"samples/step-*-{sample.name}.mp4")})
        for sample in _samples(run)
    ]


def _eval_loss(run: Run, model: Any) -> float:
    jobs, summed = [(source, quantile) for source in run.footage.eval for quantile in QUANTILES], 0.0
    with evaluating(model):
        for (source, quantile), counts in even_share(jobs, run.args.context_parallel):
            batch = fixed_batch(run.feed, source, quantile)
            inputs, target = make_inputs(run.base, batch, run.device, run.dtype, run.args.image_latent_scale)
            loss = torch.nn.functional.mse_loss(model(**inputs).sample.float(), target).item()
            summed += loss if counts else 0.0
    return total(summed)[0] / len(jobs)


def _generate(run: Run, step: int, model: Any) -> None:
    args, shape = run.args, training_shapes(run.args)[0]
    vae = load_vae(run.base, run.device, run.dtype, args.enable_tiling)
    pipeline = make_pipeline(run.base, model, vae, run.device, args.image_latent_scale)
    pipeline.set_progress_bar_config(desc="sampling", leave=False, delay=2, disable=rank() > 0)
    options = {name: getattr(args, name) for name in ("num_inference_steps", "guidance_scale", "use_dynamic_cfg")}
    finished = []
    for sample, counts in even_share(_samples(run), args.context_parallel):
        text, empty = (read_text_embedding(run.feed.recipe, t).to(run.device, run.dtype) for t in (sample.prompt, ""))
        latents = generate_latents(pipeline, shape, text, empty, sample.image, sample.seed, **options)
        finished += [(sample, latents)] * counts
    if run.plan.decode_tile:
        vae.enable_tiling(*run.plan.decode_tile)
    for sample, latents in finished:
        write_video(_path(run, step, sample), decode_latents(run.base, vae, latents, shape), args.fps)


def _samples(run: Run) -> list[_Sample]:
    samples = []
    for index, (prompt, image) in enumerate(validation_inputs(run.args)):
        words = "-".join(re.findall(r"[a-z0-9]+", prompt.lower()))[:32]
        for seed in range(run.args.seed, run.args.seed + run.args.num_validation_videos):
            name = f"{index}-{words}-{make_key(prompt, image and image.name)[:6]}-seed{seed}"
            samples.append(_Sample(name, prompt, image, seed))
    return samples


def _path(run: Run, step: int, sample: _Sample) -> Path:
    return run.folder / "samples" / f"step-{step:06}-{sample.name}.mp4"
