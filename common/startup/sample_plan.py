"""Fit sampling into a budget: beside a training run's state, or by itself."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..engine.memory_trace import Job, Trace, count_blocks, trace_step, trace_vae, vae_size
from ..formats.lora_files import Adapter
from ..model.cogvideox import Base, Shape
from .budget import vae_tile

_SMALLER_TILES = ((144, 200), (96, 120))  # their overlaps are whole latents, as the VAE's blending needs
Tile = tuple[int, int] | None


@dataclass(frozen=True)
class SamplePlan:
    blocks_to_swap: int
    split_guidance: bool  # its two halves run one after the other
    decode_tile: Tile
    peak: int  # bytes on the device, and on the host
    host: int


def choose_tile(base: Base, job: Job, tiling: bool, room: float) -> tuple[Tile, int]:
    """The largest tile with which decoding fits in `room` bytes, or else the smallest; and its peak."""
    for tile in (vae_tile(base, tiling), *_SMALLER_TILES):
        peak = trace_vae(base, job.shape, job.dtype, tile, decode=True, cache=job.cache)
        if peak <= room:
            break
    return tile, peak


def choose_guidance(base: Base, job: Job, is_guided: bool, room: float) -> tuple[bool, Trace, int]:
    """Whether guidance must be split for a denoising step to fit in `room` bytes; that step's trace, and its peak."""
    vae = vae_size(base, job.dtype) if base.takes_image else 0  # otherwise it waits on the host
    for size in (2, 1) if is_guided else (1,):
        trace = trace_step(base, replace(job, batch_size=size), ["none"] * count_blocks(base, job), training=False)
        if trace.peak + vae <= room:
            break
    return is_guided and size == 1, trace, trace.peak + vae


def plan_sampling(base: Base, job: Job, is_guided: bool, room: float, may_swap: bool) -> SamplePlan:
    """For sample.py, whose transformer is gone before it decodes. It swaps as few blocks as it must, if it may."""
    blocks = count_blocks(base, job)
    split, trace, peak = choose_guidance(base, job, is_guided, room)
    if may_swap and peak > room:
        least = choose_guidance(base, replace(job, blocks_to_swap=blocks), is_guided=False, room=0)[2]
        swaps = min(blocks, math.ceil(blocks * (peak - room) / max(peak - least, 1)))
        while peak > room and swaps <= blocks:
            job = replace(job, blocks_to_swap=swaps)
            _, trace, peak = choose_guidance(base, job, is_guided=False, room=room)
            swaps += 1
    tile, decoding = choose_tile(base, job, tiling=True, room=room)
    return SamplePlan(job.blocks_to_swap, split, tile, max(peak, decoding), trace.host)


def sampling_job(base: Base, shape: Shape, dtype: torch.dtype, adapter: Adapter | None, **options: Any) -> Job:
    """The frozen transformer with this adapter, and no optimizer."""
    rank = max(len(down) for down, _ in adapter.values()) if adapter else 0
    return Job(shape, dtype, rank=rank, targets=tuple(adapter or ()), optimizer="none", **options)
