"""Plan the memory of a run from its flags and its script's model."""

import math
from argparse import Namespace
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch

from ..console import warn
from ..model.cogvideox import Base, Shape, count_tokens
from ..model.lora import adapter_names
from ..plan.arithmetic import Job, count_decoder_backward, count_vae, vae_parameters
from ..plan.search import Budget, Plan, default_tile, latent_size, plan_samples, plan_step
from ..plan.sizes import size_of
from ..settings.asked import flags_with, was_given
from ..settings.derived import rank_count, training_shapes, with_fewer_frames
from ..toolbox import devices
from .kept import Kept
from .script import Script, Setup, script_model


def make_job(setup: Setup, script: Script, shape: Shape, matmul: str) -> Job:
    """Describe the run for the plan. The script's `make_model` is called once, on dummy weights."""
    args = setup.args
    ranks = rank_count(args)
    weightless_base = replace(setup.base, weightless=True)
    weightless_setup = replace(setup, base=weightless_base, device=torch.device("cpu"), kept=Kept())
    extra_gib = script.extra_gib(setup) if callable(script.extra_gib) else script.extra_gib
    model = script_model(script.make_model, weightless_setup)
    if args.rank and not adapter_names(model):
        unused_flags = [f"--{name}" for name in flags_with(args, "for_adapter") if was_given(args, name)]
        if unused_flags:
            warn(f"the script's model has no adapter, so it does not use {', '.join(unused_flags)}")
    return Job(
        size_of(model),
        count_tokens(setup.base, shape),
        setup.dtype,
        batch_size=args.train_batch_size,
        passes=script.passes,
        runs_again=script.runs_again,
        extra_bytes=int(extra_gib * devices.GIB),
        optimizer=args.optimizer,
        ema=args.use_ema,
        accumulation=args.gradient_accumulation_steps,
        base_precision=args.base_precision,
        blocks_to_swap=args.blocks_to_swap,
        optimizer_on_host=args.use_cpu_offload_optimizer,
        ddp=not args.sharded and ranks > 1,
        shards=ranks // args.dp_replicate if args.sharded else None,
        shards_on_host=args.cpu_offload,
        context_parallel=args.context_parallel,
        matmul=matmul,
    )


def vae_gib(setup: Setup, decodes: bool = False) -> float:
    """Count the GiB that `encode_pixels` takes for a micro-batch of the run's largest clips, without gradients.

    With `decodes`, count `decode_pixels` with its gradient. The VAE's weights are left out, since the plan counts
    whatever is set on the model.
    """
    args = setup.args
    base = setup.base
    shape = largest_shape(base, training_shapes(args))
    tile = default_tile(base, args.enable_tiling)
    size = count_vae(base, shape, setup.dtype, tile, decodes) - vae_parameters(base) * setup.dtype.itemsize
    if decodes:
        size += count_decoder_backward(base, shape, setup.dtype, tile)
    # The VAE takes one clip at a time. All the clips' pixels are held in fp32, with some copies and their gradients.
    size += 6 * args.train_batch_size * 3 * math.prod(shape) * torch.float32.itemsize
    return size / devices.GIB


def plan_run(
    setup: Setup, script: Script, shapes: Collection[Shape], sample: Shape | None, budget: Budget, matmul: str
) -> Plan:
    """Plan for the largest of `shapes`, with less recomputation for the others, and for a `sample` of that shape."""
    args = setup.args
    base = setup.base
    job = make_job(setup, script, largest_shape(base, shapes), matmul)
    all_shapes = with_fewer_frames(args, base, shapes)
    tokens_by_size = {latent_size(base, shape): count_tokens(base, shape) for shape in all_shapes}
    plan = plan_step(job, budget, _forced_mode(args), tokens_by_size)
    if not sample:
        return plan
    is_guided = args.guidance_scale > 1
    sampling = plan_samples(base, plan.job, sample, budget, is_guided=is_guided, tiling=args.enable_tiling)
    return replace(plan, sampling=sampling)


def _forced_mode(args: Namespace) -> str | None:
    """Return the recompute mode that the flags give every block, or None if the plan may choose."""
    if args.offload_activations:
        return "selective_offload" if args.recompute == "selective" else "offload"
    return None if args.recompute == "auto" else args.recompute


def largest_shape(base: Base, shapes: Collection[Shape]) -> Shape:
    """Return the shape with the most tokens. The shapes are sorted first, so a tie always ends the same way."""
    return max(sorted(shapes), key=partial(count_tokens, base))
