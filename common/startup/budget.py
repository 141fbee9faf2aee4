"""How much device memory a run may use, and whether the encoders fit in it."""

from argparse import Namespace
from collections.abc import Collection

import torch

from ..device import GIB, free_memory_gib
from ..engine.memory_trace import trace_vae
from ..model.cogvideox import Base, Shape
from ..system.errors import UserError
from ..system.parallel import gather, local_world_size

USABLE = 0.94  # of the budget; the rest is for fragmentation and the kernels' workspaces


def memory_budget(args: Namespace, device: torch.device) -> float:
    """GiB for each rank. They all take the smallest, so that they make the same plan."""
    free = free_memory_gib(device) / (local_world_size() if device.type == "cpu" else 1)
    return args.memory_budget or min(gather(free))


def fits(size: int, budget: float) -> bool:
    return size <= USABLE * budget * GIB


def vae_tile(base: Base, tiling: bool) -> tuple[int, int] | None:
    return (base.vae["sample_height"] // 2, base.vae["sample_width"] // 2) if tiling else None


def text_encoder_fits(base: Base, dtype: torch.dtype, budget: float) -> bool:
    from transformers import T5Config, T5EncoderModel

    with torch.device("meta"):
        encoder = T5EncoderModel(T5Config.from_pretrained(base.folder / "text_encoder"))
    # In fp16, transformers keeps T5's output projections in fp32.
    sizes = (
        p.numel() * (4 if dtype == torch.float16 and ".wo." in n else dtype.itemsize)
        for n, p in encoder.named_parameters()
    )
    return fits(sum(sizes), budget)


def check_vae_fits(base: Base, shapes: Collection[Shape], dtype: torch.dtype, tiling: bool, budget: float) -> None:
    peak = max(trace_vae(base, shape, dtype, vae_tile(base, tiling), decode=False) for shape in shapes)
    if not fits(peak, budget):
        mend = "run --cache_only with a larger budget" if tiling else "pass --enable_tiling"
        raise UserError(f"encoding needs {peak / GIB:.3g} GiB, which is over the budget of {budget:.3g} GiB: {mend}")
