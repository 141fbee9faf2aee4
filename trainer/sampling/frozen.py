"""Plan, place and run a transformer that takes no step: for sample.py, --sample_only and an eval without training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from ..engine.attention import fastest_attention
from ..engine.offload import check_pinning, copies_ahead
from ..engine.precision import place_model
from ..engine.recompute import tune_blocks
from ..library_types import Transformer
from ..model.cogvideox import Base, Shape
from ..plan.advice import plan_sampling_only
from ..plan.arithmetic import Job, pinned_for_step
from ..plan.search import Budget, SamplePlan, plan_samples


def plan_frozen_model(
    base: Base,
    job: Job,
    shape: Shape,
    budget: Budget,
    *,
    is_guided: bool,
    blocks_to_swap: int | None,
    tiling: bool = True,
    frees_model: bool = False,
) -> SamplePlan:
    """Plan the memory for videos of this shape, and print the plan. Raise if the plan does not fit.

    Each rank has a whole model and no optimizer, whatever `job` says of training. If `blocks_to_swap` is None, as few
    blocks as possible stay in CPU RAM. `frees_model` says that the caller can drop the transformer before decoding.
    """
    job = replace(job, optimizer="none", ema=False, ddp=False, shards=None, shards_on_host=False, context_parallel=1)
    plan_for = partial(
        plan_samples, base, shape=shape, budget=budget, is_guided=is_guided, tiling=tiling, frees_model=frees_model
    )
    return plan_sampling_only(plan_for, job, budget, blocks_to_swap)


def check_frozen_pinning(device: torch.device, job: Job) -> None:
    """Check that this machine can pin the CPU RAM of the swapped blocks. No activations are offloaded."""
    check_pinning(device, pinned_for_step(job, modes=()))


def place_frozen_model(model: Transformer, device: torch.device, job: Job, compiles: bool) -> None:
    """Move the model to the device as the planned job says, and give its blocks their fast paths."""
    place_model(model, device, job.dtype, job.base_precision, job.blocks_to_swap, job.matmul)
    no_recompute = ["none"] * len(model.transformer_blocks)
    tune_blocks(model, no_recompute, compiles)


@contextmanager
def running_as_planned(base: Base, device: torch.device, job: Job) -> Iterator[None]:
    """Inside the block, use the fastest attention kernel, and prefetch swapped blocks if the plan has room to."""
    head_dim = base.transformer["attention_head_dim"]
    with fastest_attention(device, job.dtype, head_dim, job.tokens), copies_ahead(job.copies_ahead):
        yield
