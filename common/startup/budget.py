"""How much device memory a run may use, and whether the encoders fit in it."""

import math
import os
import platform
from argparse import Namespace
from collections.abc import Collection

import torch

from ..device import GIB, free_memory_gib
from ..engine.memory_trace import trace_vae
from ..model.cogvideox import Base, Shape
from ..model.text_encoder import empty_text_encoder, text_weight_dtype
from ..system.console import warn, warn_once
from ..system.errors import UserError
from ..system.parallel import gather, local_world_size

USABLE = 0.94  # of the budget; the rest is for fragmentation and the kernels' workspaces
CUDA_MARGIN = 0.8  # GiB, at least: without expandable segments, fragmentation takes about as much on any card
_HOST_RESERVE = 2.0  # GiB for the batches, the libraries and the rest of the system


def memory_budget(args: Namespace, device: torch.device) -> float:
    """GiB for each rank. They all take the smallest, so that they make the same plan."""
    free = min(gather(free_memory_gib(device) / (local_world_size() if device.type == "cpu" else 1)))
    if args.memory_budget and device.type == "cuda" and args.memory_budget > free:
        warn_once(f"--memory_budget {args.memory_budget:g} is more than the card has free: planning for what it has")
        return free
    return args.memory_budget or free


def host_memory_budget(args: Namespace, device: torch.device) -> float:
    """GiB that each rank's plan may keep on the host. Where the host is the device, its own budget covers that."""
    if args.host_memory_budget or device.type != "cuda":
        return args.host_memory_budget or math.inf
    free = free_memory_gib(torch.device("cpu")) - _HOST_RESERVE
    return max(0, min(gather(free / local_world_size())))


def spare_host_room(args: Namespace, budget: float, on_cuda: bool) -> float:
    """The bytes of the host's budget that a plan may fill when it need not, to save work."""
    if args.host_memory_budget:
        return budget * GIB
    if not on_cuda:  # the host is the device, so that would save no memory
        return 0
    # Decoding samples takes a few GiB too. Windows, also under WSL, pins only about half of its memory.
    is_windows = os.name == "nt" or "microsoft" in platform.release().lower()
    return budget * GIB * (0.45 if is_windows else 0.75)


def usable(budget: float, on_cuda: bool = False) -> float:
    """The bytes that a plan may take of a budget in GiB. One under 2 GiB is an experiment, and no card's."""
    margin = max((1 - USABLE) * budget, CUDA_MARGIN if on_cuda and budget >= 2 else 0)
    return (budget - margin) * GIB


def fits(size: int, budget: float, on_cuda: bool = False) -> bool:
    return size <= usable(budget, on_cuda)


def vae_tile(base: Base, tiling: bool) -> tuple[int, int] | None:
    return (base.vae["sample_height"] // 2, base.vae["sample_width"] // 2) if tiling else None


def text_encoder_fits(base: Base, dtype: torch.dtype, budget: float) -> bool:
    weights = empty_text_encoder(base).named_parameters()
    return fits(sum(p.numel() * text_weight_dtype(name, dtype).itemsize for name, p in weights), budget, on_cuda=True)


def check_vae_fits(base: Base, shapes: Collection[Shape], dtype: torch.dtype, tiling: bool, budget: float) -> None:
    try:
        peak = max(trace_vae(base, shape, dtype, vae_tile(base, tiling), decode=False) for shape in shapes)
    except Exception as error:  # a new torch may break the tracer, and encoding does not need it
        return warn(f"the VAE's memory cannot be counted ({type(error).__name__}), so encoding goes ahead unchecked")
    if not fits(peak, budget, on_cuda=torch.cuda.is_available()):
        mend = "run --cache_only with a larger budget" if tiling else "pass --enable_tiling"
        raise UserError(f"encoding needs {peak / GIB:.3g} GiB, which is over the budget of {budget:.3g} GiB: {mend}")
