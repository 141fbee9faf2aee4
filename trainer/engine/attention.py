"""Choose the fastest attention kernel of those that run on this device and agree with the plain formula."""

import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..console import warn
from ..toolbox import devices

# Each fused kernel, with the function that says whether the user has left it on.
_FUSED = {
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
}
_MOST_ERROR = {torch.bfloat16: 0.03, torch.float16: 0.005}  # several times what rounding gives; else 1e-3


@contextmanager
def fastest_attention(
    device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int, smaller: Collection[int] = ()
) -> Iterator[str]:
    """Prefer the fastest kernel for the length of the block, and yield its name.

    It is timed on `tokens`, and must also be right for the `smaller` counts of tokens that will come up.
    """
    usable = list(race_kernels(device, dtype, head_dim, tokens))
    if any(map(devices.is_cudnn_attention_faulty, smaller)):
        usable = [entrant for entrant in usable if entrant[0] != SDPBackend.CUDNN_ATTENTION]
    if not usable:
        warn(
            f"torch has no fused attention for {dtype} on {device}: memory will grow with the square of the "
            f"{tokens:,} tokens, which the memory plan does not allow for"
        )
    kernels = list(dict.fromkeys(kernel for kernel, _ in usable))
    if SDPBackend.MATH not in kernels and (torch.backends.cuda.math_sdp_enabled() or not kernels):
        kernels.append(SDPBackend.MATH)
    version = usable[0][1] if usable else None
    with _flash_version(version), sdpa_kernel(kernels, set_priority=True):
        yield version or kernels[0].name.lower().removesuffix("_attention")


def race_kernels(
    device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int, times_a_lone_one: bool = False
) -> dict[tuple[SDPBackend, str | None], float]:
    """Time each usable kernel and FlashAttention version. Returns their seconds, the fastest first."""
    kernels = [kernel for kernel, is_enabled in _FUSED.items() if is_enabled() and device.type != "mps"]
    if SDPBackend.CUDNN_ATTENTION in kernels and devices.is_cudnn_attention_faulty(tokens):
        kernels.remove(SDPBackend.CUDNN_ATTENTION)
    entrants: list[tuple[SDPBackend, str | None]] = [(kernel, None) for kernel in kernels]
    if SDPBackend.FLASH_ATTENTION in kernels:
        # FlashAttention 3 and 4 take the place of torch's own flash kernel, where their packages are installed.
        entrants += [(SDPBackend.FLASH_ATTENTION, version) for version in _flash_versions(device)]
    times = {entrant: 0.0 for entrant in entrants if _is_usable(*entrant, device, dtype, head_dim)}
    for kernel, version in times if len(times) > 1 or times_a_lone_one else ():
        with _flash_version(version):
            times[kernel, version] = _seconds(kernel, device, dtype, head_dim, tokens) or float("inf")
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _flash_versions(device: torch.device) -> list[str]:
    """List the installed FlashAttention versions, unless the script has activated one by itself."""
    is_open = device.type == "cuda" and attention.current_flash_attention_impl() is None
    return attention.list_flash_attention_impls() if is_open else []


@contextmanager
def _flash_version(version: str | None) -> Iterator[None]:
    if version:
        attention.activate_flash_attention_impl(version)
    try:
        yield
    finally:
        if version:
            attention.restore_flash_attention_impl()


def _is_usable(
    kernel: SDPBackend, version: str | None, device: torch.device, dtype: torch.dtype, head_dim: int
) -> bool:
    """Whether a kernel runs here and gives the right result."""
    with suppress(Exception), _flash_version(version):  # another package's kernel may be missing, or raise anything
        if not _seconds(kernel, device, dtype, head_dim, 64):
            return False
        error = _error(kernel, device, dtype, head_dim)
        if error < _MOST_ERROR.get(dtype, 1e-3):
            return True
        warn(
            f"the attention kernel {version or kernel.name.lower()} is {error:.1%} off the reference, so it is not used"
        )
    return False


def _error(kernel: SDPBackend, device: torch.device, dtype: torch.dtype, head_dim: int) -> float:
    """Measure the worst relative error of the output and the three gradients. 301 tokens fill no kernel's tiles."""
    given = torch.randn(4, 1, 301, 2, head_dim, generator=torch.Generator().manual_seed(0)).to(dtype).transpose(2, 3)
    found, exact = _both_ways(kernel, *given.to(device)), _both_ways(SDPBackend.MATH, *given.float())
    return torch.stack([(ours.cpu() - right).norm() / right.norm() for ours, right in zip(found, exact)]).max().item()


def _seconds(kernel: SDPBackend, device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int) -> float | None:
    """The best of a few forward and backward passes, or None if the kernel does not run here."""
    x = torch.ones(1, tokens, 8, head_dim, device=device, dtype=dtype).transpose(1, 2)
    try:
        return best_seconds(partial(_both_ways, kernel, x, x, x, x), device)
    except RuntimeError:
        return None


def _both_ways(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> list[Tensor]:
    """Run attention forward and backward."""
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    with sdpa_kernel(kernel), warnings.catch_warnings(action="ignore"), torch.enable_grad():
        out = F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2])
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def best_seconds(work: Callable[[], object], device: torch.device, tries: int = 4) -> float:
    """Time `work` a few times, and return the best."""
    times = []
    for _ in range(tries):
        devices.synchronize(device)
        started = time.perf_counter()
        work()
        devices.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
