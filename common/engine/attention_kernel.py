"""Choose torch's fastest attention kernel for this device by timing the ones that run on it."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..device import synchronize
from ..system.console import warn

_FUSED = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


@contextmanager
def fastest_attention(device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int) -> Iterator[str]:
    """Prefer the fastest kernel for the length of the block, and yield its name."""
    usable = [kernel for kernel in _FUSED if device.type != "mps" and _seconds(kernel, device, dtype, head_dim, 64)]
    if len(usable) > 1:
        usable.sort(key=lambda kernel: _seconds(kernel, device, dtype, head_dim, tokens) or float("inf"))
    if not usable:
        warn(
            f"torch has no fused attention for {dtype} on {device}: memory will grow with the square of the "
            f"{tokens:,} tokens, which the memory plan does not allow for"
        )
    order = [*usable, SDPBackend.MATH]
    with sdpa_kernel(order, set_priority=True):
        yield order[0].name.lower().removesuffix("_attention")


def _seconds(kernel: SDPBackend, device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int) -> float | None:
    """The best of a few forward and backward passes, or None if the kernel does not run here."""
    x = torch.ones(1, tokens, 8, head_dim, device=device, dtype=dtype, requires_grad=True).transpose(1, 2)
    times = []
    try:
        with sdpa_kernel(kernel), warnings.catch_warnings(action="ignore"):
            for _ in range(4):
                started = time.perf_counter()
                out = torch.nn.functional.scaled_dot_product_attention(x, x, x)
                torch.autograd.grad(out, x, torch.ones_like(out))
                synchronize(device)
                times.append(time.perf_counter() - started)
    except RuntimeError:
        return None
    return min(times)
