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

# A kernel, and the FlashAttention version that takes its place (None for torch's own).
Candidate = tuple[SDPBackend, str | None]

# Each fused kernel, with the function that says whether the user has left the kernel on.
_FUSED_KERNELS = {
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
}
# The largest relative errors that pass: several times what rounding gives.
_MAX_ERROR = {torch.bfloat16: 0.03, torch.float16: 0.005}
_MAX_ERROR_IN_FP32 = 1e-3


@contextmanager
def fastest_attention(
    device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int, smaller: Collection[int] = ()
) -> Iterator[str]:
    """Prefer the fastest kernel inside the `with` block, and yield the kernel's name.

    Kernels are timed on `tokens`, and must also be right for the `smaller` token counts that will come up.
    """
    ranking = list(race_kernels(device, dtype, head_dim, tokens))
    if any(devices.is_cudnn_attention_faulty(count) for count in smaller):
        ranking = [(kernel, version) for kernel, version in ranking if kernel != SDPBackend.CUDNN_ATTENTION]

    best_version = None
    if ranking:
        _, best_version = ranking[0]
    else:
        warn(
            f"torch has no fused attention for {dtype} on {device}: memory will grow with the square of the "
            f"{tokens:,} tokens, which the memory plan does not allow for"
        )

    kernels = list(dict.fromkeys(kernel for kernel, _ in ranking))  # each once, the fastest first
    may_use_math = torch.backends.cuda.math_sdp_enabled() or not kernels
    if may_use_math and SDPBackend.MATH not in kernels:
        kernels.append(SDPBackend.MATH)  # the last resort

    with _flash_version(best_version), sdpa_kernel(kernels, set_priority=True):
        yield best_version or kernels[0].name.lower().removesuffix("_attention")


def race_kernels(
    device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int, always_time: bool = False
) -> dict[Candidate, float]:
    """Return the seconds that each usable kernel and FlashAttention version takes, the fastest first.

    A lone candidate wins anyway, so it gets 0 seconds without being timed, unless `always_time`.
    """
    seconds: dict[Candidate, float] = {}
    for kernel, version in _candidates(device, tokens):
        if _is_usable(kernel, version, device, dtype, head_dim):
            seconds[kernel, version] = 0.0

    if len(seconds) > 1 or always_time:
        for kernel, version in seconds:
            with _flash_version(version):
                measured = _time_kernel(kernel, device, dtype, head_dim, tokens)
            seconds[kernel, version] = measured or float("inf")
    return dict(sorted(seconds.items(), key=lambda item: item[1]))


def _candidates(device: torch.device, tokens: int) -> list[Candidate]:
    """List the fused kernels that are switched on and have no known fault at this size."""
    if device.type == "mps":
        return []
    kernels = [kernel for kernel, is_enabled in _FUSED_KERNELS.items() if is_enabled()]
    if SDPBackend.CUDNN_ATTENTION in kernels and devices.is_cudnn_attention_faulty(tokens):
        kernels.remove(SDPBackend.CUDNN_ATTENTION)

    candidates: list[Candidate] = [(kernel, None) for kernel in kernels]
    if SDPBackend.FLASH_ATTENTION in kernels:
        # FlashAttention 3 and 4 take the place of torch's own flash kernel, where their packages are installed.
        candidates += [(SDPBackend.FLASH_ATTENTION, version) for version in _flash_versions(device)]
    return candidates


def _flash_versions(device: torch.device) -> list[str]:
    """List the installed FlashAttention versions, unless the script has activated one by itself."""
    if device.type != "cuda" or attention.current_flash_attention_impl() is not None:
        return []
    return attention.list_flash_attention_impls()


@contextmanager
def _flash_version(version: str | None) -> Iterator[None]:
    """Activate a FlashAttention version inside the `with` block. None changes nothing."""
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
    """Return whether a kernel runs on this device and gives the right result."""
    # Another package's kernel may be missing, or raise anything.
    with suppress(Exception), _flash_version(version):
        few_tokens = 64
        if not _time_kernel(kernel, device, dtype, head_dim, few_tokens):
            return False
        error = _relative_error(kernel, device, dtype, head_dim)
        if error < _MAX_ERROR.get(dtype, _MAX_ERROR_IN_FP32):
            return True
        name = version or kernel.name.lower()
        warn(f"the attention kernel {name} is {error:.1%} off the reference, so it is not used")
    return False


def _relative_error(kernel: SDPBackend, device: torch.device, dtype: torch.dtype, head_dim: int) -> float:
    """Return the worst relative error of the output and the three gradients, against the plain formula in fp32."""
    tokens = 301  # fills no kernel's tiles, so the ragged edge is tested too
    heads = 2
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4, 1, tokens, heads, head_dim, generator=generator)  # q, k, v and the output's gradient
    inputs = inputs.to(dtype).transpose(2, 3)

    results = _forward_and_backward(kernel, *inputs.to(device))
    references = _forward_and_backward(SDPBackend.MATH, *inputs.float())
    errors = [(result.cpu() - exact).norm() / exact.norm() for result, exact in zip(results, references)]
    return torch.stack(errors).max().item()


def _time_kernel(
    kernel: SDPBackend, device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int
) -> float | None:
    """Return the seconds of a forward and a backward pass, or None if the kernel does not run on this device."""
    heads = 8
    x = torch.ones(1, tokens, heads, head_dim, device=device, dtype=dtype).transpose(1, 2)
    try:
        return best_seconds(partial(_forward_and_backward, kernel, x, x, x, x), device)
    except RuntimeError:
        return None


def _forward_and_backward(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> list[Tensor]:
    """Return attention's output, and the gradients of the queries, keys and values."""
    q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    with sdpa_kernel(kernel), warnings.catch_warnings(action="ignore"), torch.enable_grad():
        out = F.scaled_dot_product_attention(q, k, v)
        gradients = torch.autograd.grad(out, [q, k, v], grad)
        return [out.detach(), *gradients]


def best_seconds(work: Callable[[], object], device: torch.device, tries: int = 4) -> float:
    """Time `work` a few times, and return the shortest time."""
    times = []
    for _ in range(tries):
        devices.synchronize(device)
        started = time.perf_counter()
        work()
        devices.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
