"""A sampling loop for a script's own functions. Unlike a pipeline's, it takes any inputs, and gradients can pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..console import each
from ..errors import UserError
from ..library_types import Scheduler, Transformer
from ..model.cogvideox import Batch, transformer_inputs
from ..model.solvers import guided_steps, make_scheduler
from ..toolbox import devices
from .script import Setup

Predict = Callable[[Setup, Any, dict[str, Any], Batch], Tensor]  # as a script's `predict`


def denoise(
    setup: Setup,
    model: Transformer,
    batch: Batch,
    predict: Predict | None = None,
    *,
    negative: Tensor | None = None,
    gradient_steps: int = 0,
    steps: int | None = None,
    guidance_scale: float | None = None,
    guidance_share: float | None = None,
    solver: str | None = None,
    part: slice = slice(None),
) -> Tensor:
    """Sample from `batch.noise` with the batch's text and conditions, and return the transformer's latents in fp32.

    A script's `sample` may return them as they are. For `decode_pixels`, they go through `vae_latents`.

    `predict(setup, model, inputs, batch)` returns v. By default it calls the model.
    `negative` is T5's output for what guidance steers away from. Guidance needs it.
    `gradient_steps` is how many of the last steps keep their gradients. A guided one keeps two forward passes.
    `steps`, `guidance_scale`, `guidance_share` and `solver` default to the run's flags.
    `part` takes only that slice of the steps. `batch.noise` is then the noisy video at which the slice begins.
    """
    args = setup.args
    steps = steps or args.num_inference_steps
    is_dynamic = args.use_dynamic_cfg and guidance_scale is None
    guidance_scale = args.guidance_scale if guidance_scale is None else guidance_scale
    guidance_share = args.guidance_share if guidance_share is None else guidance_share
    guided_count = guided_steps(steps, guidance_share) if guidance_scale > 1 else 0
    if guided_count and negative is None:
        raise UserError(
            f"denoise needs `negative` for a guidance of {guidance_scale:g}. Pass --guidance_scale 1, or give it the "
            'empty caption, which is the extra rewritten_caption(lambda text: "")'
        )

    scheduler = make_scheduler(setup.base, solver or args.solver)
    scheduler.set_timesteps(steps)
    take_step = _stepper(scheduler, batch)
    indices = range(steps)[part]
    latents = devices.to_device(batch.noise, setup.device).to(setup.dtype)
    for index in each("sampling", indices, is_quick=True):
        timestep = scheduler.timesteps[index]
        at_step = batch.replace(timesteps=timestep.expand(len(latents)))
        keeps_gradients = torch.is_grad_enabled() and index >= indices.stop - gradient_steps
        with torch.set_grad_enabled(keeps_gradients):
            v = _predict_v(setup, model, predict, at_step, latents)
            if index < guided_count:
                assert negative is not None
                uncaptioned = at_step.replace(text=negative.expand_as(batch.text))
                v_away = _predict_v(setup, model, predict, uncaptioned, latents)
                scale = _dynamic_scale(guidance_scale, steps, int(timestep)) if is_dynamic else guidance_scale
                v = v_away + scale * (v - v_away)
            latents = take_step(v, index, latents).to(setup.dtype)  # the pipeline rounds after each step too
    return latents.float()


def _predict_v(setup: Setup, model: Transformer, predict: Predict | None, batch: Batch, noisy: Tensor) -> Tensor:
    inputs = transformer_inputs(setup.base, batch, noisy.float(), setup.dtype)
    v = predict(setup, model, inputs, batch) if predict else model(**inputs).sample
    return v.float()


def _dynamic_scale(scale: float, steps: int, timestep: int) -> float:
    """Return the guidance of the stock pipeline's `use_dynamic_cfg`."""
    angle = math.pi * ((steps - timestep) / steps) ** 5.0
    return 1 + scale * ((1 - math.cos(angle)) / 2)


def _stepper(scheduler: Scheduler, batch: Batch) -> Callable[[Tensor, int, Tensor], Tensor]:
    """Return a function from v, a step's index and the latents to the next latents, for any of the schedulers."""
    from diffusers import CogVideoXDPMScheduler

    last_clean = None

    def step(v: Tensor, index: int, latents: Tensor) -> Tensor:
        nonlocal last_clean
        timestep = scheduler.timesteps[index]
        if not isinstance(scheduler, CogVideoXDPMScheduler):
            return scheduler.step(v, timestep, latents, return_dict=False)[0]
        # This one adds fresh noise, and leaves it to its caller to remember the step before.
        timestep_before = scheduler.timesteps[index - 1] if index else None
        generators = [sample.generator for sample in batch.samples] or None
        latents, last_clean = scheduler.step(v, last_clean, timestep, timestep_before, latents, generator=generators)
        return latents

    return step
