"""Measure the eval loss at fixed noise, and write sample videos. Neither changes anything in training.

Every rank calls both, because a forward pass of a sharded model needs them all.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..console import say, warn
from ..data.batches import fixed_batch, read_text_embedding
from ..data.cache import make_key
from ..distributed import barrier, even_share, gather, rank, read_on_every_rank
from ..errors import UserError
from ..model.cogvideox import Batch, Shape, join_batches
from ..model.loading import load_vae, release_memory
from ..model.sampling import (
    SampleConditions,
    TransformerProxy,
    decode_within_memory,
    encode_conditions,
    generate_latents,
    make_pipeline,
)
from ..settings.derived import best_by, sample_shape, validation_inputs
from ..toolbox import ema_weights
from ..video import write_video
from .dataset import sample_sources
from .script import script_losses, validation_pair
from .start import Run, is_due

QUANTILES = (0.125, 0.375, 0.625, 0.875)  # of the timesteps


def batch_losses(run: Run, model: Any, batch: Batch) -> dict[str, Tensor]:
    """Call the script's `step_loss`. The result is a dict of single numbers, with the loss under "loss"."""
    return script_losses(run.script, run.setup, model, batch)


def mean_losses(found: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Average each number over the micro-batches of all ranks that have it. Every rank calls it."""
    mine = [{name: value.item() for name, value in numbers.items()} for numbers in found]
    values = defaultdict(list)
    for numbers in itertools.chain.from_iterable(gather(mine)):
        for name, value in numbers.items():
            values[name].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


class _Sample(NamedTuple):
    name: str
    prompt: str
    image: Path | None
    seed: int
    prompt_index: int


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Put the model in eval mode without gradients inside the block. Each module's mode is restored afterwards."""
    before = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        for module, training in before.items():
            module.training = training


def evaluate(
    run: Run, step: int, model: Any, params: Mapping[str, Tensor], ema: Mapping[str, Tensor] | None
) -> dict[str, float]:
    """Measure `eval_loss`, and `eval_loss_ema` if there is an EMA, when they are due after `step`.

    Any other number that the script's loss returns comes too, named likewise.
    """
    if not (run.args.eval_steps and is_due(run, step, run.args.eval_steps)):
        return {}
    losses = {f"eval_{name}": value for name, value in _eval_losses(run, model).items()}
    if ema:
        with ema_weights(ema, params):
            losses |= {f"eval_{name}_ema": value for name, value in _eval_losses(run, model).items()}
    say(f"step {step}: " + ", ".join(f"{name} {value:.5f}" for name, value in losses.items()))
    if (wanted := best_by(vars(run.args))) not in losses:
        raise UserError(f"--best_by: the eval has no number {wanted}, only {', '.join(losses)}")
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
    try:
        with ema_weights(ema, params), evaluating(model):
            _generate(run, step, model)
    except torch.OutOfMemoryError:
        warn(f"the samples after step {step} ran out of memory")
        raise
    release_memory()
    barrier()
    return {f"samples/{sample.name}": _path(run, step, sample) for sample in _samples(run)}


def sample_files(run: Run) -> list[tuple[str, dict[int, Path]]]:
    """Each prompt with the videos that it has so far, by step."""
    return [
        (sample.prompt, {int(p.name.split("-")[1]): p for p in run.folder.glob(f"samples/step-*-{sample.name}.mp4")})
        for sample in _samples(run)
    ]


def _generate(run: Run, step: int, model: Any) -> None:
    """Make this rank's share of the samples with the stock pipeline, and write them."""
    args = run.args
    # Unless an image must be encoded first, the VAE waits in CPU RAM until the latents are made.
    vae = load_vae(run.base, run.device if run.base.takes_image else torch.device("cpu"), run.dtype, args.enable_tiling)
    options = {name: getattr(args, name) for name in ("num_inference_steps", "guidance_scale", "use_dynamic_cfg")}
    finished = []
    for sample, counts in even_share(_samples(run), args.context_parallel):
        transformer, shape = _sampling_model(run, step, model, sample)
        transformer.conditions = _conditions(run, vae, sample, shape)
        pipeline = make_pipeline(run.base, transformer, vae, run.device, args.image_latent_scale)
        pipeline.set_progress_bar_config(desc="sampling", leave=False, delay=2, disable=rank() > 0)
        text, empty = (read_text_embedding(run.feed.recipe, t).to(run.device, run.dtype) for t in (sample.prompt, ""))
        latents = generate_latents(pipeline, shape, text, empty, sample.image, sample.seed, **options)
        if counts:
            finished.append((sample, latents, shape))
    vae.to(run.device)
    if run.plan.decode_tile:
        vae.enable_tiling(*run.plan.decode_tile)
    for sample, latents, shape in finished:
        write_video(_path(run, step, sample), decode_within_memory(run.base, vae, latents, shape), args.fps)


def _conditions(run: Run, vae: Any, sample: _Sample, shape: Shape) -> SampleConditions:
    control, last_image = validation_pair(run.args, sample.prompt_index, shape)
    if control is None and last_image is None:
        return SampleConditions()
    waits_on = vae.device
    conditions = encode_conditions(run.base, vae.to(run.device), control, last_image, run.args.image_latent_scale)
    vae.to(waits_on)
    return conditions


def _sampling_model(run: Run, step: int, model: Any, sample: _Sample) -> tuple[Any, Shape]:
    """Return what the pipeline calls, and the sample's shape.

    A script's `predict` gets the batch of the prompt's clip.
    """
    if not run.script.predict:
        plain = TransformerProxy(lambda inputs: model(**inputs).sample, model, run.base, run.plan.split_guidance)
        return plain, sample_shape(run.args)
    predict, source = run.script.predict, sample_sources(run.args, run.footage)[sample.prompt_index]
    one = fixed_batch(run.feed, source, QUANTILES[0]).replace(step=step)

    def call(inputs: dict[str, Any]) -> Tensor:
        batch = join_batches([one] * len(inputs["hidden_states"]))  # both halves of guidance get the same extras
        return predict(run.setup, model, inputs, batch.replace(timesteps=inputs["timestep"].cpu()))

    return TransformerProxy(call, model, run.base, run.plan.split_guidance), source.shape


def _eval_losses(run: Run, model: Any) -> dict[str, float]:
    jobs, found = [(source, quantile) for source in run.footage.eval for quantile in QUANTILES], []
    with evaluating(model):
        for (source, quantile), counts in even_share(jobs, run.args.context_parallel):
            batch = read_on_every_rank(partial(fixed_batch, run.feed, source, quantile))
            losses = batch_losses(run, model, batch)  # its step is always 0, so that the numbers keep one meaning
            if counts:
                found.append(losses)
    return mean_losses(found)


def _samples(run: Run) -> list[_Sample]:
    samples = []
    for index, (prompt, image) in enumerate(validation_inputs(run.args)):
        words = "-".join(re.findall(r"[a-z0-9]+", prompt.lower()))[:32]
        for seed in range(run.args.seed, run.args.seed + run.args.num_validation_videos):
            name = f"{index}-{words}-{make_key(prompt, image and image.name)[:6]}-seed{seed}"
            samples.append(_Sample(name, prompt, image, seed, index))
    return samples


def _path(run: Run, step: int, sample: _Sample) -> Path:
    return run.folder / "samples" / f"step-{step:06}-{sample.name}.mp4"
