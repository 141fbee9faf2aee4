"""Check the GPU: whether torch can use it, whether it has bf16, and whether its int8 and fp8 matmuls are faster."""

import os
import re
import subprocess
import warnings
from argparse import Namespace
from functools import partial

import torch
from torch import Tensor, nn

from ..console import say, warn
from ..distributed import gather, world_size
from ..engine.attention import best_seconds
from ..engine.precision import PackedLinear
from ..errors import UserError, first_line
from ..files.checkpoints import RunRecord
from ..model.cogvideox import Base, count_tokens
from ..model.loading import release_memory
from ..toolbox import devices
from .derived import compute_dtype, main_shape, training_shapes

_INSTALL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{}"
_CUDA_13_DRIVER, _CUDA_13_CAPABILITY = 580, (7, 5)
_CUDA_12_6_CAPABILITY = (9, 0)  # the newest that it has kernels for
_MOST_ERROR = 0.1  # on normal values, int8 gives about 0.02 and fp8 0.06 through two layers
_LEAST_GAIN = 1.03
_MOST_ROWS = 8192  # enough to fill a GPU


def announce_device(gpu_problem: str | None) -> None:
    device = devices.best_device()
    say(
        f"{'device':11}{devices.describe_device(device)}"
        + (f", one of {world_size()} processes" if world_size() > 1 else "")
    )
    if gpu_problem:
        warn(gpu_problem)


def find_gpu_problem() -> str | None:
    """Say why torch will not use an NVIDIA GPU that is there, and the fix. Call it before anything touches CUDA."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    complaint = next((str(warning.message) for warning in caught if "CUDA" in str(warning.message)), "")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    name, driver, capability = ("", 0, _CUDA_13_CAPABILITY) if is_hidden else _ask_the_driver()
    if not (complaint or name):
        return None
    gpu, is_cuda_13 = name or "an NVIDIA GPU", (torch.version.cuda or "").startswith("13")
    is_driver_old = "too old" in complaint or 0 < driver < _CUDA_13_DRIVER
    if is_driver_old and capability > _CUDA_12_6_CAPABILITY:  # no build for the older drivers has kernels for it
        then = "" if is_cuda_13 else f", and then install: {_INSTALL.format('cu130')}"
        return f"{gpu} is there, but its driver is too old. Update the driver to {_CUDA_13_DRIVER} or later{then}"
    if "too old" in complaint or (is_cuda_13 and 0 < driver < _CUDA_13_DRIVER):
        return (
            f"{gpu} is there, but its driver is too old for this build of torch (CUDA {torch.version.cuda}). Update "
            f"the driver to {_CUDA_13_DRIVER} or later, or install an older build: {_INSTALL.format('cu126')}"
        )
    if torch.version.cuda is None:
        build = "cu130" if driver >= _CUDA_13_DRIVER and capability >= _CUDA_13_CAPABILITY else "cu126"
        return f"{gpu} is there, but this build of torch is for the CPU only. Install another: {_INSTALL.format(build)}"
    reason = complaint.partition("(Triggered")[0].strip() or "it finds no device; is CUDA_VISIBLE_DEVICES right?"
    return f"{gpu} is there, but torch cannot use it: {reason}"


def refuse_old_gpu() -> None:
    """Raise if this build of torch has no kernels for the GPU."""
    if (
        devices.best_device().type != "cuda"
        or torch.version.hip
        or devices.best_device().index >= torch.cuda.device_count()
    ):
        return
    major, minor = torch.cuda.get_device_capability(devices.best_device())
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.fullmatch(r"sm_(\d+)\w?", name))]
    if built and 10 * major + minor < min(built):
        gpu = devices.describe_device(devices.best_device())
        raise UserError(
            f"{gpu} is sm_{major}{minor}, and this torch starts at sm_{min(built)}. "
            f"Install an older build: {_INSTALL.format('cu126')}"
        )


def refuse_the_cpu_by_accident(problem: str | None, base: Base) -> None:
    """Raise if a GPU problem would put a published model on the CPU, where it would take days. A tiny one may go on."""
    config = base.transformer
    if problem and config["num_layers"] * config["num_attention_heads"] * config["attention_head_dim"] > 30_000:
        raise UserError(
            f"{base.kind} is too large to fall back on the CPU. Fix the above, or set CUDA_VISIBLE_DEVICES=-1"
        )


def default_precision(base: Base, is_dry_run: bool, may_be_fp16: bool = True) -> str:
    """Return the --mixed_precision that suits this model on this device. A dry run plans for a GPU."""
    if devices.best_device().type == "cpu" and not is_dry_run:
        return "no"
    prefers_fp16 = base.native_dtype == torch.float16 or lacks_bf16()
    return "fp16" if prefers_fp16 and may_be_fp16 else "bf16"


def lacks_bf16() -> bool:
    """Whether the GPU has no bf16, like Colab's T4. torch would emulate it, slowly and with no fused attention."""
    return devices.best_device().type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def _ask_the_driver() -> tuple[str, int, tuple[int, ...]]:
    """Ask nvidia-smi for the first GPU's name, driver version and compute capability. Without one the name is empty."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        line = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "", 0, _CUDA_13_CAPABILITY
    name, driver, capability, *_ = [*line.split(","), "", ""]
    numbers = [tuple(map(int, re.findall("[0-9]+", text))) for text in (driver, capability)]
    return name.strip(), numbers[0][0] if numbers[0] else 0, numbers[1] or _CUDA_13_CAPABILITY


def choose_matmul(args: Namespace, base: Base, device: torch.device, resumed: RunRecord | None) -> str:
    """Use --matmul_precision only if it runs here, is accurate, and is faster than the plain matmul.

    All ranks choose alike. A resumed run chooses as it did before, so that timing cannot change its result.
    """
    asked = args.matmul_precision
    if asked == "native":
        return asked
    earlier = None
    if resumed and resumed.settings.get("matmul_precision") == asked:
        earlier = resumed.matmul
    try:
        error, gain = _compare(args, base, device)
        problem = None if error < _MOST_ERROR else f"is {error:.0%} off the plain matmul"
    except (RuntimeError, NotImplementedError) as failure:  # no such kernel on this GPU
        error, gain, problem = 0, 0, f"does not run here ({first_line(failure)[:200]})"
    release_memory()  # or the plan would find that much less of the GPU free
    if not problem and earlier == "native":
        problem = "was not used before this checkpoint"
    elif not problem and not earlier and gain < _LEAST_GAIN:
        problem = f"runs at {gain:.2f}x the speed of the plain matmul here"
        problem += "" if args.compile else " (--compile may change that)"
    if problem := next(filter(None, gather(problem)), None):
        warn(f"--matmul_precision {asked} {problem}: using the plain one")
        return "native"
    say(f"{'matmuls':11}{asked}: {gain:.2f}x as fast as the plain ones (timed), and {error:.1%} off")
    return asked


def _compare(args: Namespace, base: Base, device: torch.device) -> tuple[float, float]:
    """Measure the error and the speed-up, forward and backward, of two layers like a block's feed-forward ones."""
    width = base.transformer["num_attention_heads"] * base.transformer["attention_head_dim"]
    rows = min(_MOST_ROWS, args.train_batch_size * count_tokens(base, main_shape(training_shapes(args))))
    dtype = compute_dtype(args)
    with torch.random.fork_rng(devices=[]):
        linears = [nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)]
        x, grad = torch.randn(2, rows, width).to(device, dtype)

    def both_ways(layers: nn.Module) -> Tensor:
        given = x.detach().requires_grad_()
        out = layers(given)
        return torch.cat([out.detach(), *torch.autograd.grad(out, given, grad)]).float()

    results, seconds = [], []
    for matmul in ("native", args.matmul_precision):
        layers = nn.Sequential(
            *(PackedLinear(linear, args.base_precision, device, dtype=dtype, matmul=matmul) for linear in linears)
        )
        if args.compile:
            layers.compile()
        results.append(both_ways(layers))
        seconds.append(best_seconds(partial(both_ways, layers), device))
    return ((results[1] - results[0]).norm() / results[0].norm()).item(), seconds[0] / seconds[1]
