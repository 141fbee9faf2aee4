"""Choose the least recomputation and offloading that fit a GPU, for training and for sampling."""

import itertools
import math
import os
import platform
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..console import warn_once
from ..distributed import gather, local_world_size
from ..errors import UserError, format_gib
from ..model.cogvideox import Base, Shape, count_tokens, latent_shape
from ..model.loading import empty_text_encoder, text_weight_dtype
from ..model.sampling import SMALLER_TILES
from ..toolbox import devices
from .arithmetic import Cost, Job, count_denoising, count_step, count_vae, host_bytes, vae_parameters

USABLE = 0.94  # of the budget; the rest is for fragmentation and the kernels' workspaces
CUDA_MARGIN = 0.8  # GiB, at least: without expandable segments, fragmentation takes about as much on any GPU
DRY_RUN_BUDGET = 22.5  # GiB: a 24 GB GPU, when there is neither a budget nor a GPU to ask
_HOST_RESERVE = 2.0  # GiB for the batches, the libraries and the rest of the system
Tile = tuple[int, int] | None  # None decodes whole frames
LatentSize = tuple[int, int, int]  # frames, height and width


@dataclass(frozen=True)
class Budget:
    """The memory that one rank may take."""

    gib: float
    on_cuda: bool = False  # which takes a wider margin
    host_gib: float = math.inf
    spare_host: float = 0  # bytes of that which may be filled just to save work
    is_given: bool = False  # by a flag, and not by what happens to be free
    is_host_given: bool = False

    @property
    def room(self) -> float:
        """The bytes that a plan may take. A budget under 2 GiB is a test, and gets no CUDA margin."""
        margin = CUDA_MARGIN if self.on_cuda and self.gib >= 2 else 0
        return min(USABLE * self.gib, self.gib - margin) * devices.GIB

    def holds(self, peak: int, host: int = 0) -> bool:
        return peak <= self.room and host <= self.host_gib * devices.GIB


@dataclass(frozen=True)
class SamplePlan:
    """How samples fit the budget."""

    job: Job
    split_guidance: bool  # its two halves run one after the other
    decode_tile: Tile
    peak: int
    host: int


@dataclass(frozen=True)
class Plan:
    """Each block's recompute mode, and the memory that they take."""

    job: Job  # for the largest shape
    budget: Budget
    asked: str | None  # the one mode that flags ask for, if they do
    modes: list[str]
    cost: Cost
    by_size: Mapping[LatentSize, list[str]] = field(default_factory=dict)  # those of smaller shapes, if they differ
    sampling: SamplePlan | None = None

    @property
    def peak(self) -> int:
        return max(self.cost.peak, self.sampling.peak if self.sampling else 0)

    @property
    def fits(self) -> bool:
        return self.budget.holds(self.peak, self.cost.host)


def find_budget(device: torch.device, gib: float | None, host_gib: float | None, is_dry_run: bool = False) -> Budget:
    """Fill in the budgets that flags leave open. All ranks take the smallest, so that they make the same plan."""
    given, is_gpu = {"is_given": bool(gib), "is_host_given": bool(host_gib)}, device.type == "cuda"
    free = min(gather(devices.free_memory_gib(device) / (local_world_size() if device.type == "cpu" else 1)))
    if is_dry_run:
        gib = gib or (free if is_gpu else DRY_RUN_BUDGET)
    elif gib and is_gpu and gib > free:
        warn_once(f"--memory_budget {gib:g} is more than the GPU has free: planning for what it has")
        gib = free

    if host_gib:
        spare = host_gib
    elif is_gpu:
        host_gib = max(
            0, min(gather((devices.free_memory_gib(torch.device("cpu")) - _HOST_RESERVE) / local_world_size()))
        )
        # Decoding samples takes a few GiB too. Windows, also under WSL, pins only about half of its memory.
        is_windows = os.name == "nt" or "microsoft" in platform.release().lower()
        spare = host_gib * (0.45 if is_windows else 0.75)
    else:  # on a CPU, the device's own budget covers it, and offloading would save nothing
        host_gib, spare = math.inf, math.inf if is_dry_run else 0
    return Budget(gib or free, is_gpu or is_dry_run, host_gib, spare * devices.GIB, **given)


def plan_step(
    job: Job, budget: Budget, asked: str | None = None, smaller: Mapping[LatentSize, int] | None = None
) -> Plan:
    """Plan a step, with modes of their own for the `smaller` sizes, given with their tokens. It may not fit."""
    for prefetch in (True, False) if budget.on_cuda else (False,):  # it takes a little room of its own
        job = replace(job, copies_ahead=prefetch)
        modes = [asked] * len(job.model.blocks) if asked else choose_modes(job, budget)
        cost = count_step(job, modes)
        if budget.holds(cost.peak, cost.host):
            break
    sizes = (smaller or {}).items() if not asked and set(modes) != {"none"} else ()
    by_size = {size: choose_modes(replace(job, tokens=tokens), budget) for size, tokens in sizes}
    return Plan(job, budget, asked, modes, cost, {size: own for size, own in by_size.items() if own != modes})


def latent_size(base: Base, shape: Shape) -> LatentSize:
    frames, _, height, width = latent_shape(base, shape)
    return frames, height, width


def choose_modes(job: Job, budget: Budget) -> list[str]:
    """Choose the recompute modes with the least work that fit, or else those with the least memory.

    Attention's output is offloaded for as many blocks as the spare CPU RAM holds, and inputs only if they must be.
    """
    # After a lone pass, the last block's activations are needed at once, so it keeps them.
    span = len(job.model.blocks) - (job.passes == 1 and not job.runs_again)
    spare = budget.spare_host - count_step(job, ["none"] * len(job.model.blocks)).host
    on_host = int(min(span, max(0, spare) / (job.passes * host_bytes(job, "selective_offload"))))
    for count in (on_host, 0):
        for modes in _ladder(span, count):
            modes = [*modes, "none"][: len(job.model.blocks)]
            if (cost := count_step(job, modes)).peak <= budget.room:
                break
        if cost.host <= budget.spare_host:
            break
    return modes


def _ladder(span: int, on_host: int) -> Iterator[list[str]]:
    """Yield modes for `span` blocks that each take less GPU memory than the one before.

    Selective recompute frees a dozen tensors for about the work that full recompute then spends on one, so every block
    takes that step first. Offloading costs no work, so it comes next.
    """
    traded = min(on_host, span - on_host)
    moves = [{block: "selective"} for block in range(span)]
    moves += [{block: "selective_offload"} for block in range(on_host)]
    moves += [{block: "full"} for block in range(on_host, span)]
    # With CPU RAM full, one block gives up its attention's output there to make room for another's input.
    moves += [{block: "offload", on_host + block: "offload"} for block in range(traded)]
    moves += [{block: "offload"} for block in [*range(traded, on_host), *range(on_host + traded, span)]]
    modes = ["none"] * span
    for move in [{}, *moves]:
        modes = [move.get(block, mode) for block, mode in enumerate(modes)]
        yield modes


def describe_modes(plan: Plan) -> str:
    text = ", ".join(f"{count} {mode}" for mode, count in Counter(plan.modes).items())
    if plan.by_size:
        text += f", and less for {len(plan.by_size)} smaller shapes"
    return text + (f"; needs {format_gib(plan.cost.host)} of CPU RAM" if plan.cost.host else "")


def plan_samples(
    base: Base, job: Job, shape: Shape, budget: Budget, is_guided: bool, tiling: bool = True, frees_model: bool = False
) -> SamplePlan:
    """Plan how to make samples of this shape. The model stays on the device for decoding, unless `frees_model`."""
    vae = vae_parameters(base) * job.dtype.itemsize if base.takes_image else 0  # otherwise it waits in CPU RAM
    for halves in (2, 1) if is_guided else (1,):
        cost = count_denoising(replace(job, tokens=count_tokens(base, shape), batch_size=halves))
        if cost.peak + vae <= budget.room:
            break
    for tile in (usual_tile(base, tiling), *SMALLER_TILES):
        decoding = count_vae(base, shape, job.dtype, tile, decodes=True) + (0 if frees_model else cost.resident)
        if decoding <= budget.room:
            break
    return SamplePlan(job, is_guided and halves == 1, tile, max(cost.peak + vae, decoding), cost.host)


def with_fewest_swaps(plan_for: Callable[[Job], SamplePlan], job: Job, budget: Budget, asked: int | None) -> SamplePlan:
    """Plan for a model that only samples. Unless a count is `asked`, as few blocks stay in CPU RAM as must."""
    counts = range(len(job.model.blocks) + 1) if asked is None else [asked]
    for prefetch, count in itertools.product((True, False) if budget.on_cuda else (False,), counts):
        plan = plan_for(replace(job, blocks_to_swap=count, copies_ahead=prefetch))
        if plan.peak <= budget.room:
            break
    return plan


def usual_tile(base: Base, tiling: bool) -> Tile:
    return (base.vae["sample_height"] // 2, base.vae["sample_width"] // 2) if tiling else None


def text_encoder_fits(base: Base, dtype: torch.dtype, budget: Budget) -> bool:
    weights = empty_text_encoder(base).named_parameters()
    return budget.holds(sum(p.numel() * text_weight_dtype(name, dtype).itemsize for name, p in weights))


def check_vae_fits(base: Base, shapes: Collection[Shape], dtype: torch.dtype, tiling: bool, budget: Budget) -> None:
    """Raise if encoding the largest clip would exceed the budget."""
    peak = max(count_vae(base, shape, dtype, usual_tile(base, tiling), decodes=False) for shape in shapes)
    if not budget.holds(peak):
        advice = "run --cache_only with a larger budget" if tiling else "pass --enable_tiling"
        raise UserError(f"encoding needs {format_gib(peak)}, over the budget of {budget.gib:.3g} GiB: {advice}")
