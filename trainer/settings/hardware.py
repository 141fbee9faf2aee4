"""Check the GPU: whether torch can use it, whether it has bf16, and whether its int8 and fp8 matmuls are faster."""

import os
import re
import subprocess
import warnings
from argparse import Namespace
from functools import partial
from typing import NamedTuple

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
_CUDA_13_DRIVER = 580  # the oldest that it runs on
_CUDA_13_CAPABILITY = (7, 5)  # the oldest that it has kernels for
_CUDA_12_6_CAPABILITY = (9, 0)  # the newest that it has kernels for
_MAX_CPU_SIZE = 30_000  # blocks times width. Every published model is larger
_MAX_ERROR = 0.1  # on normal values, int8 gives about 0.02 and fp8 0.06 through two layers
_MIN_SPEEDUP = 1.03
_MAX_ROWS = 8192  # enough to fill a GPU


class _Gpu(NamedTuple):
    """What nvidia-smi says of a GPU. The defaults stand for what it does not say."""

    name: str = ""
    driver: int = 0  # the major version
    capability: tuple[int, ...] = _CUDA_13_CAPABILITY


# ---- Whether torch can use the GPU ----


def announce_device(gpu_problem: str | None) -> None:
    """Print the device that is used, and warn of the problem that `find_gpu_problem` found."""
    description = devices.describe_device(devices.best_device())
    if world_size() > 1:
        description += f", one of {world_size()} processes"
    say(f"{'device':11}{description}")
    if gpu_problem:
        warn(gpu_problem)


def find_gpu_problem() -> str | None:
    """Say why torch will not use an NVIDIA GPU that is there, and the fix. Call it before anything touches CUDA."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    cuda_warnings = [str(warning.message) for warning in caught if "CUDA" in str(warning.message)]
    complaint = cuda_warnings[0] if cuda_warnings else ""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    name, driver, capability = _Gpu() if is_hidden else _ask_the_driver()
    if not (complaint or name):
        return None
    return f"{name or 'an NVIDIA GPU'} is there, but {_diagnose(complaint, driver, capability)}"


def _diagnose(complaint: str, driver: int, capability: tuple[int, ...]) -> str:
    """Return why torch cannot use a GPU and what to do, from torch's warning and from what nvidia-smi says."""
    is_cuda_13 = (torch.version.cuda or "").startswith("13")
    torch_says_too_old = "too old" in complaint
    driver_lacks_cuda_13 = 0 < driver < _CUDA_13_DRIVER
    gpu_needs_cuda_13 = capability > _CUDA_12_6_CAPABILITY

    if gpu_needs_cuda_13 and (torch_says_too_old or driver_lacks_cuda_13):
        advice = f"its driver is too old. Update the driver to {_CUDA_13_DRIVER} or later"
        if not is_cuda_13:
            advice += f", and then install: {_INSTALL.format('cu130')}"
        return advice
    if torch_says_too_old or (is_cuda_13 and driver_lacks_cuda_13):
        return (
            f"its driver is too old for this build of torch (CUDA {torch.version.cuda}). Update "
            f"the driver to {_CUDA_13_DRIVER} or later, or install an older build: {_INSTALL.format('cu126')}"
        )
    if torch.version.cuda is None:
        build = "cu130" if driver >= _CUDA_13_DRIVER and capability >= _CUDA_13_CAPABILITY else "cu126"
        return f"this build of torch is for the CPU only. Install another: {_INSTALL.format(build)}"
    reason = complaint.partition("(Triggered")[0].strip()  # without the place in torch's source
    return f"torch cannot use it: {reason or 'it finds no device; is CUDA_VISIBLE_DEVICES right?'}"


def _ask_the_driver() -> _Gpu:
    """Ask nvidia-smi about the first GPU. If there is none, the name is empty."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return _Gpu()
    fields = output.partition("\n")[0].split(",")
    name, driver, capability, *_ = [*fields, "", ""]  # a missing field is empty
    driver_version = _version_numbers(driver)
    return _Gpu(
        name=name.strip(),
        driver=driver_version[0] if driver_version else 0,
        capability=_version_numbers(capability) or _CUDA_13_CAPABILITY,
    )


def _version_numbers(text: str) -> tuple[int, ...]:
    return tuple(int(digits) for digits in re.findall("[0-9]+", text))


def refuse_old_gpu() -> None:
    """Raise if this build of torch has no kernels for the GPU."""
    device = devices.best_device()
    if device.type != "cuda" or torch.version.hip or device.index >= torch.cuda.device_count():
        return
    major, minor = torch.cuda.get_device_capability(device)
    matches = [re.fullmatch(r"sm_(\d+)\w?", name) for name in torch.cuda.get_arch_list()]
    built_for = [int(match[1]) for match in matches if match]
    if built_for and 10 * major + minor < min(built_for):
        raise UserError(
            f"{devices.describe_device(device)} is sm_{major}{minor}, and this torch starts at sm_{min(built_for)}. "
            f"Install an older build: {_INSTALL.format('cu126')}"
        )


def refuse_the_cpu_by_accident(problem: str | None, base: Base) -> None:
    """Raise if a GPU problem would put a published model on the CPU, where it would take days. A tiny one may go on."""
    if problem and base.transformer["num_layers"] * _width(base) > _MAX_CPU_SIZE:
        raise UserError(
            f"{base.kind} is too large to fall back on the CPU. Fix the above, or set CUDA_VISIBLE_DEVICES=-1"
        )


def _width(base: Base) -> int:
    return base.transformer["num_attention_heads"] * base.transformer["attention_head_dim"]


# ---- Precision ----


def default_precision(base: Base, is_dry_run: bool, may_be_fp16: bool = True) -> str:
    """Return the --mixed_precision that suits this model on this device. A dry run plans for a GPU."""
    if devices.best_device().type == "cpu" and not is_dry_run:
        return "no"
    prefers_fp16 = base.native_dtype == torch.float16 or lacks_bf16()
    return "fp16" if prefers_fp16 and may_be_fp16 else "bf16"


def lacks_bf16() -> bool:
    """Whether the GPU has no bf16, like Colab's T4. torch would emulate it, slowly and with no fused attention."""
    return devices.best_device().type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def choose_matmul(args: Namespace, base: Base, device: torch.device, resumed: RunRecord | None) -> str:
    """Return --matmul_precision if it runs here, is accurate and is faster than the plain matmul, or else "native".

    All ranks choose alike. A resumed run chooses as it did before, so that timing cannot change its result.
    """
    asked = args.matmul_precision
    if asked == "native":
        return asked
    earlier_choice = None
    if resumed and resumed.settings.get("matmul_precision") == asked:
        earlier_choice = resumed.matmul

    error = speedup = 0.0
    try:
        error, speedup = _compare_with_native(args, base, device)
        problem = None if error < _MAX_ERROR else f"is {error:.0%} off the plain matmul"
    except (RuntimeError, NotImplementedError) as failure:  # no such kernel on this GPU
        problem = f"does not run here ({first_line(failure)[:200]})"
    release_memory()  # or the plan would find that much less of the GPU free
    if not problem and earlier_choice == "native":
        problem = "was not used before this checkpoint"
    elif not problem and not earlier_choice and speedup < _MIN_SPEEDUP:
        problem = f"runs at {speedup:.2f}x the speed of the plain matmul here"
        if not args.compile:
            problem += " (--compile may change that)"

    problems = [of_rank for of_rank in gather(problem) if of_rank]
    if problems:
        warn(f"--matmul_precision {asked} {problems[0]}: using the plain one")
        return "native"
    say(f"{'matmuls':11}{asked}: {speedup:.2f}x as fast as the plain ones (timed), and {error:.1%} off")
    return asked


def _compare_with_native(args: Namespace, base: Base, device: torch.device) -> tuple[float, float]:
    """Measure the error and the speed-up, forward and backward, of two layers like a block's feed-forward ones."""
    width = _width(base)
    tokens = count_tokens(base, main_shape(training_shapes(args)))
    rows = min(_MAX_ROWS, args.train_batch_size * tokens)
    dtype = compute_dtype(args)
    with torch.random.fork_rng(devices=[]):
        linears = [nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)]
        x, output_grad = torch.randn(2, rows, width).to(device, dtype)

    def forward_and_backward(layers: nn.Module) -> Tensor:
        inputs = x.detach().requires_grad_()
        output = layers(inputs)
        (input_grad,) = torch.autograd.grad(output, inputs, output_grad)
        return torch.cat([output.detach(), input_grad]).float()

    def measure(matmul: str) -> tuple[Tensor, float]:
        packed = [PackedLinear(linear, args.base_precision, device, dtype=dtype, matmul=matmul) for linear in linears]
        layers = nn.Sequential(*packed)
        if args.compile:
            layers.compile()
        result = forward_and_backward(layers)
        return result, best_seconds(partial(forward_and_backward, layers), device)

    native_result, native_seconds = measure("native")
    result, seconds = measure(args.matmul_precision)
    error = (result - native_result).norm() / native_result.norm()
    return error.item(), native_seconds / seconds
