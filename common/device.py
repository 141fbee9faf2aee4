"""Choose a device, measure its memory, and clip gradients. Imports no sibling, so it can be copied alone."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

GIB = 2**30


class ParameterCount(NamedTuple):
    trainable: int
    total: int
    share: float
    dtypes: tuple[str, ...]  # of the trainable ones


def best_device() -> torch.device:
    """Choose CUDA (this rank's GPU under a launcher), then Apple's MPS, then the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{device} ({gpu.name}, {gpu.total_memory / GIB:.1f} GiB)"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


@torch.enable_grad()
def check_device(device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    """Run a small forward and backward pass, so that a bad driver or type shows before anything is loaded."""
    try:
        x = torch.ones(8, 8, device=device, dtype=dtype, requires_grad=True)
        total = (nn.functional.layer_norm(x, [8]) + x @ x).float().sum()
        total.backward()
        total.item()
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"{device} cannot compute in {dtype}: {str(error).splitlines()[0]}. Check that this build of torch "
            "suits the GPU and its driver and that there is a GPU for each process, or choose another precision"
        ) from error


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Like `torch.autocast`, but it does nothing for fp32."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def is_cudnn_attention_faulty(tokens: int) -> bool:
    """Whether cuDNN's attention may give NaN gradients for this many tokens, as it does on an H100 before 9.26."""
    return tokens % 128 == 64 and (torch.backends.cudnn.version() or 0) < 92600


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but through pinned memory, so that the CPU does not wait for the GPU."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Allow or forbid TF32 matmuls inside the block."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = enabled
        yield
    finally:
        for backend, value in zip(backends, before):
            backend.allow_tf32 = value


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode without gradients inside the block. Each module's mode is restored afterwards."""
    before = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        for module, training in before.items():
            module.training = training


def free_memory_gib(device: torch.device) -> float:
    """Return a GPU's free memory, or for any other device the free CPU RAM."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] / GIB
    return min(psutil.virtual_memory().available, _left_in_container()) / GIB


def _left_in_container(group: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the bytes left under the cgroup's limit. Under Docker or Slurm, psutil reports the whole machine's."""
    left, own = math.inf, Path()
    with suppress(OSError):  # Slurm's limit is on a group further down, and Docker's on the root
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
    for folder in (group / part for part in (own, *own.parents)):
        with suppress(OSError, ValueError, KeyError):  # no container, or no limit
            use = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            left = min(left, int((folder / "memory.max").read_text()) - int(use["anon"]) - int(use["shmem"]))
    return left


def peak_memory_gib(device: torch.device) -> float:
    """Return the most memory in use since `reset_peak_memory`. On MPS, and on a CPU off Linux, it is the use now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / GIB
    try:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / GIB
    except (OSError, StopIteration):
        return psutil.Process().memory_info().rss / GIB


def describe_memory(device: torch.device) -> str:
    """Give a line of allocated, peak and reserved memory. Off CUDA, the first and last are the process's own."""
    allocated = reserved = psutil.Process().memory_info().rss / GIB
    if device.type == "cuda":
        allocated, reserved = torch.cuda.memory_allocated(device) / GIB, torch.cuda.memory_reserved(device) / GIB
    return f"{allocated:.2f} GiB allocated, {peak_memory_gib(device):.2f} at the peak, {reserved:.2f} reserved"


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif os.access("/proc/self/clear_refs", os.W_OK):
        Path("/proc/self/clear_refs").write_text("5")  # Linux: restart the resident high-water mark


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def count_parameters(model: nn.Module) -> ParameterCount:
    trainable = [p for p in model.parameters() if p.requires_grad]
    count, total = sum(p.numel() for p in trainable), sum(p.numel() for p in model.parameters())
    dtypes = tuple(sorted({str(p.dtype).removeprefix("torch.") for p in trainable}))
    return ParameterCount(count, total, count / max(total, 1), dtypes)


def gradient_norm(params: Iterable[Tensor] | Mapping[str, Tensor]) -> Tensor:
    """The norm of all gradients together. Under FSDP2 it covers every shard, so every rank must call it."""
    params = params.values() if isinstance(params, Mapping) else params
    norm = nn.utils.get_total_norm([p.grad for p in params if p.grad is not None])
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


def clip_gradients(params: Iterable[Tensor] | Mapping[str, Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down to `max_norm` (0 is off), and return their norm before that."""
    params = list(params.values() if isinstance(params, Mapping) else params)
    norm = gradient_norm(params)
    if max_norm > 0:
        nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm
