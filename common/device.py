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
    share: float  # trainable / total
    dtypes: tuple[str, ...]  # of the trainable parameters


def best_device() -> torch.device:
    """Choose CUDA (this rank's GPU under a launcher), then Apple's MPS, then the CPU."""
    if torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return torch.device("cuda", local_rank)
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    """Name a device for a message, with a GPU's model and memory or the CPU's number of threads."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{device} ({gpu.name}, {gpu.total_memory / GIB:.1f} GiB)"
    if device.type == "cpu":
        return f"cpu ({torch.get_num_threads()} threads)"
    return str(device)


@torch.enable_grad()
def check_device(device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    """Run a small forward and backward pass, so that a bad driver or type shows before anything is loaded."""
    try:
        x = torch.ones(8, 8, device=device, dtype=dtype, requires_grad=True)
        total = (nn.functional.layer_norm(x, [8]) + x @ x).float().sum()
        total.backward()
        total.item()  # a GPU reports its errors only once the result is asked for
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(
            f"{device} cannot compute in {dtype}: {reason}. Check that this build of torch "
            "suits the GPU and its driver and that there is a GPU for each process, or choose another precision"
        ) from error


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return `torch.autocast` for this type, or for fp32 a context that does nothing."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def is_cudnn_attention_faulty(tokens: int) -> bool:
    """Return whether cuDNN's attention may give NaN gradients for this many tokens, as on an H100 before 9.26."""
    return tokens % 128 == 64 and (torch.backends.cudnn.version() or 0) < 92600


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Do `tensor.to(device)` through pinned memory, so that the CPU does not wait for the GPU."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        # An expanded tensor, whose entries share memory, cannot be pinned as it is.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Allow or forbid TF32 matmuls inside the block."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    was_allowed = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = enabled
        yield
    finally:
        for backend, allowed in zip(backends, was_allowed):
            backend.allow_tf32 = allowed


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode without gradients inside the block. Each module's mode is restored afterwards."""
    was_training = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        for module, training in was_training.items():
            module.training = training


def free_memory_gib(device: torch.device) -> float:
    """Return a GPU's free memory, or for any other device the free CPU RAM."""
    if device.type == "cuda":
        free, _total = torch.cuda.mem_get_info(device)
        return free / GIB
    return min(psutil.virtual_memory().available, _left_in_container()) / GIB


def _left_in_container(root: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the bytes left under the cgroup's limit. Under Docker or Slurm, psutil reports the whole machine's."""
    cgroup = Path()
    with suppress(OSError):
        membership = Path("/proc/self/cgroup").read_text()  # such as "0::/slurm/job_1"
        cgroup = Path(membership.rpartition("::/")[2].strip())

    # Slurm's limit is on a group further down, and Docker's on the root. The tightest limit counts.
    bytes_left = math.inf
    for group in (cgroup, *cgroup.parents):
        folder = root / group
        with suppress(OSError, ValueError, KeyError):  # no container, or no limit
            lines = (folder / "memory.stat").read_text().splitlines()
            stats = dict(line.split() for line in lines)
            limit = int((folder / "memory.max").read_text())
            used = int(stats["anon"]) + int(stats["shmem"])  # not cached files, which the kernel can drop
            bytes_left = min(bytes_left, limit - used)
    return bytes_left


def peak_memory_gib(device: torch.device) -> float:
    """Return the most memory in use since `reset_peak_memory`. On MPS, and on a CPU off Linux, return the use now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / GIB
    with suppress(OSError), open("/proc/self/status") as status:
        for line in status:
            if line.startswith("VmHWM"):  # the high-water mark of resident memory
                kibibytes = int(line.split()[1])
                return kibibytes * 1024 / GIB
    return psutil.Process().memory_info().rss / GIB


def describe_memory(device: torch.device) -> str:
    """Return a line of allocated, peak and reserved memory. Off CUDA, allocated and reserved are the process's RAM."""
    if device.type == "cuda":
        allocated = torch.cuda.memory_allocated(device) / GIB
        reserved = torch.cuda.memory_reserved(device) / GIB
    else:
        allocated = reserved = psutil.Process().memory_info().rss / GIB
    peak = peak_memory_gib(device)
    return f"{allocated:.2f} GiB allocated, {peak:.2f} at the peak, {reserved:.2f} reserved"


def reset_peak_memory(device: torch.device) -> None:
    """Start the measurement of `peak_memory_gib` again."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif os.access("/proc/self/clear_refs", os.W_OK):
        Path("/proc/self/clear_refs").write_text("5")  # Linux: restart the resident high-water mark


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished the work that is queued on it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def count_parameters(model: nn.Module) -> ParameterCount:
    """Count a model's trainable parameters, and all of its parameters."""
    trainable_params = [p for p in model.parameters() if p.requires_grad]
    trainable = sum(p.numel() for p in trainable_params)
    total = sum(p.numel() for p in model.parameters())
    dtypes = {str(p.dtype).removeprefix("torch.") for p in trainable_params}
    share = trainable / max(total, 1)
    return ParameterCount(trainable=trainable, total=total, share=share, dtypes=tuple(sorted(dtypes)))


def gradient_norm(params: Iterable[Tensor] | Mapping[str, Tensor]) -> Tensor:
    """Return the norm of all gradients together. Under FSDP2 it covers every shard, so every rank must call this."""
    if isinstance(params, Mapping):
        params = params.values()
    grads = [p.grad for p in params if p.grad is not None]
    norm = nn.utils.get_total_norm(grads)
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


def clip_gradients(params: Iterable[Tensor] | Mapping[str, Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down to `max_norm` (0 is off), and return their norm before the scaling."""
    if isinstance(params, Mapping):
        params = params.values()
    params = list(params)  # they are gone through twice
    norm = gradient_norm(params)
    if max_norm > 0:
        nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm
