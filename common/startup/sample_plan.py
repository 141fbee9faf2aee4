"""Fit sampling into a budget: beside a training run's state, or by itself."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..device import GIB
from ..engine.memory_trace import Job, Trace, count_blocks, trace_step, trace_vae, vae_size
from ..formats.lora_files import Adapter
from ..model.cogvideox import Base, Shape
from ..model.pipeline import SMALLER_TILES
from ..system.console import say, warn
from ..system.errors import UserError
from .budget import host_memory_budget, memory_budget, usable, vae_tile

Tile = tuple[int, int] | None


@dataclass(frozen=True)
class SamplePlan:
    blocks_to_swap: int
    split_guidance: bool  # its two halves run one after the other
    decode_tile: Tile
    peak: int  # bytes on the device, and on the host
    host: int
    copies_ahead: bool = False


def choose_tile(base: Base, job: Job, tiling: bool, room: float) -> tuple[Tile, int]:
    """The largest tile with which decoding fits in `room` bytes, or else the smallest; and its peak."""
    for tile in (vae_tile(base, tiling), *SMALLER_TILES):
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


def _plan_sampling(base: Base, job: Job, is_guided: bool, room: float, may_swap: bool) -> SamplePlan:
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
    return SamplePlan(job.blocks_to_swap, split, tile, max(peak, decoding), trace.host, job.copies_ahead)


def _sampling_job(base: Base, shape: Shape, dtype: torch.dtype, adapter: Adapter | None, **options: Any) -> Job:
    """The frozen transformer with this adapter, and no optimizer."""
    rank = max(len(down) for down, _ in adapter.values()) if adapter else 0
    return Job(shape, dtype, rank=rank, targets=tuple(adapter or ()), optimizer="none", **options)


def plan_for_flags(
    args: Namespace,
    base: Base,
    shape: Shape,
    dtype: torch.dtype,
    adapter: Adapter | None,
    device: torch.device,
    cache_dir: Path,
) -> tuple[SamplePlan, float]:
    """sample.py's plan, and the device's budget in GiB. A CPU with no budget is not planned for."""
    on_cuda = args.dry_run or device.type == "cuda"
    if args.dry_run and (args.memory_budget or device.type != "cuda"):
        budget = args.memory_budget or 22.5  # a 24 GB card
    else:
        budget = memory_budget(args, device)
    if (args.blocks_to_swap or 0) > base.transformer["num_layers"]:
        raise UserError(f"--blocks_to_swap can be at most {base.transformer['num_layers']}")
    if not (on_cuda or args.memory_budget):
        return SamplePlan(args.blocks_to_swap or 0, False, None, 0, 0), budget
    room, host_room = usable(budget, on_cuda), host_memory_budget(args, device) * GIB

    def plan_for(precision: str, blocks_to_swap: int | None) -> SamplePlan:
        options = {"base_precision": precision, "blocks_to_swap": blocks_to_swap or 0, "cache": cache_dir}
        for ahead in dict.fromkeys([on_cuda, False]):  # copies run ahead, unless only their room is lacking
            job = _sampling_job(base, shape, dtype, adapter, copies_ahead=ahead, **options)
            plan = _plan_sampling(base, job, args.guidance_scale > 1, room, may_swap=blocks_to_swap is None)
            if plan.peak <= room:
                break
        return plan

    try:
        plan = plan_for(args.base_precision, args.blocks_to_swap)
    except Exception as error:  # a new torch may break the tracer
        warn(f"memory cannot be counted ({type(error).__name__}: {error}): if it runs out, pass --blocks_to_swap")
        return SamplePlan(args.blocks_to_swap or 0, True, None, 0, 0), budget
    needs = f"{plan.peak / GIB:.3g} GiB of {budget:.3g}, with {plan.blocks_to_swap} blocks ({plan.host / GIB:.3g} GiB)"
    say(f"{'plan':11}{dtype}: {needs} on the host")
    if plan.peak <= room and plan.host <= host_room:
        return plan, budget
    others = {name: plan_for(name, None) for name in ("native", "int8", "nf4")}
    fitting = [name for name, other in others.items() if other.peak <= room and other.host <= host_room]
    mend = "lower --height, --width or --num_frames"
    if fitting:
        mend = f"--base_precision {fitting[0]} would fit, without --blocks_to_swap"
    raise UserError(f"with the safety margin, that is over the device's budget or the host's: {mend}")
