"""Choose the least recomputation and offloading that fit a GPU, for training and for sampling.

The search walks down a ladder of plans, each a list of one recompute mode for each block. The top rung recomputes
nothing, and is the fastest. Each rung below moves a block or two to a mode that keeps less on the GPU. arithmetic.py
counts each rung's peak, and the first rung that fits is the plan. For four blocks, with spare CPU RAM for one block:

    none                none        none        none
    selective           none        none        none
    selective           selective   none        none
    selective           selective   selective   none
    selective_offload   selective   selective   none
    selective_offload   full        selective   none
    selective_offload   full        full        none
    offload             offload     full        none
    offload             offload     offload     none

The last block never recomputes here, because its backward pass comes right after its forward pass.
"""

import math
import os
import platform
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..console import warn_once
from ..distributed import gather, local_world_size
from ..errors import UserError, format_gib, plural
from ..model.cogvideox import Base, Shape, count_tokens, latent_shape
from ..model.loading import empty_text_encoder, text_weight_dtype
from ..model.sampling import SMALLER_TILES
from ..toolbox import devices
from .arithmetic import Cost, Job, Tile, count_denoising, count_step, count_vae, host_bytes, vae_parameters

USABLE = 0.94  # of the budget; the rest is for fragmentation and the kernels' workspaces
CUDA_MARGIN = 0.8  # GiB, at least: without expandable segments, fragmentation takes about as much on any GPU
DRY_RUN_BUDGET = 22.5  # GiB: a 24 GB GPU, when there is neither a budget nor a GPU to ask
_HOST_RESERVE = 2.0  # GiB for the batches, the libraries and the rest of the system

LatentSize = tuple[int, int, int]  # frames, height and width


@dataclass(frozen=True)
class Budget:
    """The memory that one rank may take."""

    gib: float
    on_cuda: bool = False  # CUDA takes a wider margin
    host_gib: float = math.inf
    spare_host: float = 0  # the bytes of CPU RAM that may be filled just to save work
    is_from_flag: bool = False  # and not from what happens to be free
    is_host_from_flag: bool = False

    @property
    def room(self) -> float:
        """The bytes that a plan may take. A budget under 2 GiB is a test, and gets no CUDA margin."""
        margin = CUDA_MARGIN if self.on_cuda and self.gib >= 2 else 0
        return min(USABLE * self.gib, self.gib - margin) * devices.GIB

    def holds(self, peak: int, host: int = 0) -> bool:
        """Return whether `peak` bytes fit on the device, and `host` bytes in CPU RAM."""
        return peak <= self.room and host <= self.host_gib * devices.GIB


@dataclass(frozen=True)
class SamplePlan:
    """How samples fit the budget."""

    job: Job
    split_guidance: bool  # the two halves of guidance run one after the other, and not as one batch
    decode_tile: Tile
    peak: int
    host: int


@dataclass(frozen=True)
class Plan:
    """Each block's recompute mode, and the memory that a step then takes."""

    job: Job  # for the largest shape
    budget: Budget
    asked: str | None  # the one mode that flags ask for, if they do
    modes: list[str]
    cost: Cost
    by_size: Mapping[LatentSize, list[str]] = field(default_factory=dict)  # smaller shapes' modes, where they differ
    sampling: SamplePlan | None = None

    @property
    def peak(self) -> int:
        if self.sampling:
            return max(self.cost.peak, self.sampling.peak)
        return self.cost.peak

    @property
    def fits(self) -> bool:
        return self.budget.holds(self.peak, self.cost.host)


# ---- The budget ----


def find_budget(device: torch.device, gib: float | None, host_gib: float | None, is_dry_run: bool = False) -> Budget:
    """Fill in the budgets that flags leave open. All ranks take the smallest, so that they make the same plan."""
    device_gib = _device_budget(device, gib, is_dry_run)
    total_host_gib, spare_host_gib = _host_budget(device, host_gib, is_dry_run)
    return Budget(
        gib=device_gib,
        on_cuda=device.type == "cuda" or is_dry_run,
        host_gib=total_host_gib,
        spare_host=spare_host_gib * devices.GIB,
        is_from_flag=bool(gib),
        is_host_from_flag=bool(host_gib),
    )


def _device_budget(device: torch.device, flag_gib: float | None, is_dry_run: bool) -> float:
    """Return the GiB that a rank may take on its device."""
    is_gpu = device.type == "cuda"
    free_gib = devices.free_memory_gib(device)
    if device.type == "cpu":
        free_gib /= local_world_size()  # the ranks on one machine share its RAM
    free_gib = min(gather(free_gib))

    if not flag_gib:
        return DRY_RUN_BUDGET if is_dry_run and not is_gpu else free_gib
    if is_gpu and not is_dry_run and flag_gib > free_gib:
        warn_once(f"--memory_budget {flag_gib:g} is more than the GPU has free: planning for what it has")
        return free_gib
    return flag_gib


def _host_budget(device: torch.device, flag_gib: float | None, is_dry_run: bool) -> tuple[float, float]:
    """Return the GiB of CPU RAM that a rank may take if it must, and the GiB that it may fill just to save work."""
    if flag_gib:
        return flag_gib, flag_gib
    if device.type != "cuda":
        # On a CPU, the device's own budget covers the RAM, and offloading would save nothing. A dry run assumes a GPU.
        spare_gib = math.inf if is_dry_run else 0
        return math.inf, spare_gib

    free_gib = devices.free_memory_gib(torch.device("cpu")) - _HOST_RESERVE
    host_gib = max(0, min(gather(free_gib / local_world_size())))
    # Decoding samples takes a few GiB too. Windows, also under WSL, pins only about half of its memory.
    is_windows = os.name == "nt" or "microsoft" in platform.release().lower()
    spare_share = 0.45 if is_windows else 0.75
    return host_gib, host_gib * spare_share


def _prefetch_choices(budget: Budget) -> tuple[bool, ...]:
    """Return the values of `Job.copies_ahead` to try. Prefetching is faster, but takes a little room of its own."""
    return (True, False) if budget.on_cuda else (False,)


# ---- Training ----


def plan_step(
    job: Job, budget: Budget, asked: str | None = None, smaller: Mapping[LatentSize, int] | None = None
) -> Plan:
    """Plan a training step. The plan may not fit.

    Every block takes the `asked` mode, if there is one. `smaller` gives the tokens of each smaller size of latents,
    which may get modes that recompute less.
    """
    for copies_ahead in _prefetch_choices(budget):
        job = replace(job, copies_ahead=copies_ahead)
        modes = [asked] * len(job.model.blocks) if asked else choose_modes(job, budget)
        cost = count_step(job, modes)
        if budget.holds(cost.peak, cost.host):
            break

    by_size = {}
    recomputes = set(modes) != {"none"}
    if smaller and recomputes and not asked:
        for size, tokens in smaller.items():
            modes_for_size = choose_modes(replace(job, tokens=tokens), budget)
            if modes_for_size != modes:
                by_size[size] = modes_for_size
    return Plan(job=job, budget=budget, asked=asked, modes=modes, cost=cost, by_size=by_size)


def latent_size(base: Base, shape: Shape) -> LatentSize:
    """Return the frames, height and width of a shape's latents."""
    frames, _, height, width = latent_shape(base, shape)
    return frames, height, width


def choose_modes(job: Job, budget: Budget) -> list[str]:
    """Choose the recompute modes with the least work that fit, or else the modes with the least memory.

    Attention's output is offloaded for as many blocks as the spare CPU RAM holds, and inputs only if they must be.
    """
    block_count = len(job.model.blocks)
    recomputable = block_count
    if job.passes == 1 and not job.runs_again:
        recomputable -= 1  # after a lone pass, the last block's activations are needed at once

    taken_anyway = count_step(job, ["none"] * block_count).host
    spare = max(0, budget.spare_host - taken_anyway)
    host_per_block = job.passes * host_bytes(job, "selective_offload")
    on_host = int(min(recomputable, spare / host_per_block))

    modes, cost = _first_rung_that_fits(job, budget, recomputable, on_host)
    if cost.host > budget.spare_host:  # inputs have to be offloaded too, so spend no CPU RAM on saving work
        modes, _ = _first_rung_that_fits(job, budget, recomputable, on_host=0)
    return modes


def _first_rung_that_fits(job: Job, budget: Budget, recomputable: int, on_host: int) -> tuple[list[str], Cost]:
    """Return the ladder's first modes that fit the device, or else its last modes, with their cost."""
    never_recomputed = ["none"] * (len(job.model.blocks) - recomputable)
    for rung in _ladder(recomputable, on_host):
        modes = rung + never_recomputed
        cost = count_step(job, modes)
        if cost.peak <= budget.room:
            break
    return modes, cost


def _ladder(block_count: int, on_host: int) -> Iterator[list[str]]:
    """Yield lists of modes, each of which takes less GPU memory than the list before.

    The spare CPU RAM holds the input and attention's output of `on_host` blocks.
    """
    modes = ["none"] * block_count
    yield modes.copy()

    # Selective recompute frees a dozen tensors for about the work that full recompute then spends on one.
    for block in range(block_count):
        modes[block] = "selective"
        yield modes.copy()

    # Offloading costs no work, so it comes next.
    for block in range(on_host):
        modes[block] = "selective_offload"
        yield modes.copy()

    for block in range(on_host, block_count):
        modes[block] = "full"
        yield modes.copy()

    # With CPU RAM full, one block gives up its attention's output there to make room for another block's input.
    for block in range(min(on_host, block_count - on_host)):
        modes[block] = "offload"
        modes[on_host + block] = "offload"
        yield modes.copy()

    for block in range(block_count):
        if modes[block] != "offload":
            modes[block] = "offload"
            yield modes.copy()


def describe_modes(plan: Plan) -> str:
    """Say how many blocks take each mode, as in "41 selective, 1 none"."""
    text = ", ".join(f"{count} {mode}" for mode, count in Counter(plan.modes).items())
    if plan.by_size:
        text += f", and less for {plural(len(plan.by_size), 'smaller shape')}"
    if plan.cost.host:
        text += f"; needs {format_gib(plan.cost.host)} of CPU RAM"
    return text


# ---- Sampling and encoding ----


def plan_samples(
    base: Base, job: Job, shape: Shape, budget: Budget, is_guided: bool, tiling: bool = True, frees_model: bool = False
) -> SamplePlan:
    """Plan how to make samples of this shape. The model stays on the device for decoding, unless `frees_model`."""
    vae_weights = 0  # during denoising, the VAE waits in CPU RAM unless it has images to encode
    if base.takes_image:
        vae_weights = vae_parameters(base) * job.dtype.itemsize

    # Guidance makes two predictions. One batch of two is faster, and two batches of one take less memory.
    tokens = count_tokens(base, shape)
    cost = count_denoising(replace(job, tokens=tokens, batch_size=2 if is_guided else 1))
    split_guidance = is_guided and cost.peak + vae_weights > budget.room
    if split_guidance:
        cost = count_denoising(replace(job, tokens=tokens, batch_size=1))
    denoising_peak = cost.peak + vae_weights

    model_while_decoding = 0 if frees_model else cost.resident
    for tile in (default_tile(base, tiling), *SMALLER_TILES):
        decoding_peak = count_vae(base, shape, job.dtype, tile, decodes=True) + model_while_decoding
        if decoding_peak <= budget.room:
            break

    return SamplePlan(
        job=job,
        split_guidance=split_guidance,
        decode_tile=tile,
        peak=max(denoising_peak, decoding_peak),
        host=cost.host,
    )


def with_fewest_swaps(plan_for: Callable[[Job], SamplePlan], job: Job, budget: Budget, swaps: int | None) -> SamplePlan:
    """Plan for a model that only samples, with `swaps` blocks in CPU RAM, or with as few as fit if that is None."""
    counts = range(len(job.model.blocks) + 1) if swaps is None else [swaps]
    for copies_ahead in _prefetch_choices(budget):
        for count in counts:
            plan = plan_for(replace(job, blocks_to_swap=count, copies_ahead=copies_ahead))
            if plan.peak <= budget.room:
                return plan
    return plan  # the smallest, which does not fit either


def default_tile(base: Base, tiling: bool) -> Tile:
    """Return the tile that diffusers' VAE takes by itself: half of each native side."""
    if not tiling:
        return None
    return base.vae["sample_height"] // 2, base.vae["sample_width"] // 2


def text_encoder_fits(base: Base, dtype: torch.dtype, budget: Budget) -> bool:
    """Return whether all of T5's weights fit on the device at once."""
    weights = empty_text_encoder(base).named_parameters()
    size = sum(p.numel() * text_weight_dtype(name, dtype).itemsize for name, p in weights)
    return budget.holds(size)


def check_vae_fits(base: Base, shapes: Collection[Shape], dtype: torch.dtype, tiling: bool, budget: Budget) -> None:
    """Raise if encoding the largest clip would exceed the budget."""
    tile = default_tile(base, tiling)
    peak = max(count_vae(base, shape, dtype, tile, decodes=False) for shape in shapes)
    if not budget.holds(peak):
        advice = "run --cache_only with a larger budget" if tiling else "pass --enable_tiling"
        raise UserError(f"encoding needs {format_gib(peak)}, over the budget of {budget.gib:.3g} GiB: {advice}")
