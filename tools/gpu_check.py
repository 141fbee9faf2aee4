"""Turn this machine's GPU into evidence: one Markdown page to paste into a bug report.

    python -m tools.gpu_check
    python -m tools.gpu_check --data_root footage

It uses the published 5b (or 2b, on a card under 22 GiB) if that can be downloaded, and random weights of the same size
if not. The download aside, it starts no new check after --minutes. A check that fails is recorded, and the rest go on.

With --data_root, three more checks ask whether our claims hold for the published weights, however long they take: the
loss on fewer frames, the solvers' distances, and the recommended settings against AdamW. Give them the clips that you
would train on. The page gets only numbers from them.
"""

import argparse
import io
import platform
import shutil
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F

import benchmark
import sample
import train_cogvideox_lora
from benchmark import random_batch
from common.checkpointing import atomic_file, named_trainable, read_plain_state
from common.device import GIB, autocast, best_device, describe_device, free_memory_gib
from common.samplers import keyed_generator
from tools import weights_check
from tools.card import write_full_size_model
from tools.tiny import make_clips
from trainer.console import run_script
from trainer.engine.attention import race_kernels
from trainer.engine.offload import copies_ahead
from trainer.engine.precision import MATMULS, place_model
from trainer.engine.recompute import MODES
from trainer.errors import RunError, UserError
from trainer.files.video import read_frames
from trainer.library_types import Transformer
from trainer.model.adapter_files import has_lora_file
from trainer.model.cogvideox import Base, Shape, count_tokens, make_inputs
from trainer.model.finding import open_base
from trainer.model.loading import fetch_weights, load_transformer, release_memory
from trainer.settings.hardware import find_gpu_problem, lacks_bf16
from trainer.settings.parser import Parser
from trainer.settings.values import number

_PACKAGES = ("torch", "diffusers", "transformers", "peft", "accelerate", "av", "bitsandbytes", "torchao")
_SMALL = Shape(9, 240, 368)  # for the checks whose answer does not depend on the size

Checks = dict[str, Callable[[], str]]  # by their titles. Each returns its section of the page


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", help="a Hub name or a folder of a text-to-video model, in place of that choice")
    add("--random_weights", action="store_true", help="download nothing")
    add(
        "--folder",
        type=Path,
        default=Path("runs/gpu-check"),
        help="for the page and all that it makes (runs/gpu-check)",
    )
    add("--minutes", type=number(float, above=0), default=7.0, help="(7, so that it ends within ten)")
    add("--compile", action="store_true", help="also time the compiled steps, which takes minutes more")
    add("--data_root", type=Path, help="twenty or so of your clips, for the checks of the published weights")
    add("--id_token", help="their trigger word, which clips without captions need")
    add("--steps", type=number(int, 2), default=200, help="of AdamW on those clips (200)")
    args = parser.parse_args(argv)
    if args.data_root and args.random_weights:
        parser.error("--data_root is for checks of the published weights: drop it, or --random_weights")
    return args


def find_model(args: argparse.Namespace, device: torch.device) -> tuple[str, str]:
    """Get a model onto the disk. Return its name or folder, and what the page should say of its weights."""
    if args.model:
        fetch_weights(open_base(args.model), args.model)
        return args.model, "as given"

    can_run_5b = free_memory_gib(device) >= 22 and not lacks_bf16()
    kind = "5b" if can_run_5b else "2b"
    if args.random_weights:
        reason = "as asked"
    else:
        name = f"zai-org/CogVideoX-{kind}"
        try:
            fetch_weights(open_base(name), name)
            return name, "the published weights"
        except UserError:
            if args.data_root:  # random weights would answer none of its questions
                raise
            reason = "the published ones could not be downloaded"

    folder = args.folder / kind
    if not (folder / "clips").exists():  # the clips are written last
        write_full_size_model(folder, kind)
    return str(folder / "model"), f"random weights at full size ({reason})"


def versions(device: torch.device) -> str:
    """Describe the hardware, and list the installed packages' versions."""
    software = [f"Python {platform.python_version()} on {platform.platform()}"]
    for name in _PACKAGES:
        with suppress(ImportError):
            software.append(f"{name} {version(name)}")
    ram = psutil.virtual_memory().total / GIB
    return f"{describe_device(device)}, CUDA {torch.version.cuda}, {ram:.0f} GiB of RAM\n\n{', '.join(software)}"


def parity(base: Base, shape: Shape, device: torch.device, dtype: torch.dtype) -> str:
    """Compare the adapter's gradient from our step with that from diffusers and peft, on the same batch and weights."""
    source = load_transformer(base)
    batch = random_batch(base, shape)
    place_model(source, device, dtype)
    rank = 8
    blocks = base.transformer["num_layers"]

    def gradient(model: Transformer, stock: bool) -> torch.Tensor:
        params = list(named_trainable(model).values())
        generator = keyed_generator("parity")
        for p in params:
            p.data = 0.01 * torch.randn(p.shape, generator=generator).to(device)
        inputs, target = make_inputs(base, batch, device, dtype)
        with autocast(device, dtype) if stock else nullcontext():
            loss = F.mse_loss(model(**inputs).sample.float(), target)
        scale = 1024 if dtype == torch.float16 else 1  # as the scaler would, or small gradients vanish
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(scale * loss, params)])

    expected = gradient(benchmark.stock_model(source, rank, checkpointing=True, compiled=False)[0], stock=True)

    def error_of(model: Transformer) -> float:
        difference = gradient(model, stock=False) - expected
        return (difference.norm() / expected.norm()).item()

    errors = {}
    for mode in MODES:
        model = benchmark.our_model(source, rank, [mode] * blocks, compiled=False, blocks_to_swap=2)[0]
        with copies_ahead(device.type == "cuda"):
            gradient(model, stock=False)  # the first pass only learns the order of the swapped weights
            errors[mode] = error_of(model)
    text = f"At {shape} in {dtype}, our gradient differs from the stock step's by: "
    text += ", ".join(f"{error:.2%} ({mode})" for mode, error in errors.items())
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    if not all(error < tolerance for error in errors.values()):
        raise RunError(f"{text}, which is more than rounding")

    for matmul in MATMULS[1:]:  # the lossy ones, whose error is only reported
        model = benchmark.our_model(source, rank, ["full"] * blocks, compiled=False, matmul=matmul)[0]
        try:
            text += f". With {matmul} matmuls: {error_of(model):.2%}"
        except RuntimeError:
            text += f". There are no {matmul} matmuls here"
    return text


def attention_race(base: Base, device: torch.device, dtype: torch.dtype) -> str:
    """Time each attention kernel at the model's native size."""
    tokens = count_tokens(base, base.native_shape)
    times = race_kernels(device, dtype, base.transformer["attention_head_dim"], tokens, always_time=True)
    heading = f"Those that run and agree with the reference, both ways for 8 heads of {tokens:,} tokens:\n\n"
    lines = []
    for (kernel, kernel_version), seconds in times.items():
        lines.append(f"- {kernel_version or kernel.name.lower()}: {1000 * seconds:.2f} ms")
    return heading + "\n".join(lines)


def speed_and_memory(base: Base, device: torch.device, compiled: bool) -> str:
    """Run benchmark.py on the model's architecture. Its weights are random, which changes neither speed nor memory."""
    flags = ["--rounds", "2", "--one_at_a_time", "--offload", "--compile" if compiled else "--no-compile"]
    if device.type == "cuda":
        flags += ["--matmuls", "int8", "fp8"]
    is_tiny = base.transformer["num_layers"] < 30
    if is_tiny:
        flags += ["--shape", str(base.native_shape)]
    else:
        flags += ["--model", "5b" if base.transformer["use_rotary_positional_embeddings"] else "2b"]
        flags += ["--shape", "49x480x720" if free_memory_gib(device) > 38 else "17x480x720"]  # small cards are slow too
    with redirect_stdout(io.StringIO()) as printed:
        benchmark.main(flags)
    return f"`python benchmark.py {' '.join(flags)}`\n\n```\n{printed.getvalue()}```"


def resume(model: str, shape: Shape, folder: Path) -> str:
    """Train for three steps, resume after the first, and compare where the two runs end."""
    clips = make_clips(folder / "clips", count=2, shape=shape)
    flags = ["--pretrained_model_name_or_path", model, "--data_root", str(clips)]
    flags += ["--latent_cache_dir", str(folder / "cache")]
    flags += f"--rank 8 --max_train_steps 3 --checkpointing_steps 1 --video_resolution_buckets {shape}".split()
    train_cogvideox_lora.main([*flags, "--output_dir", str(folder / "straight")])
    release_memory()
    flags += ["--resume_from_checkpoint", str(folder / "straight/checkpoint-1")]
    train_cogvideox_lora.main([*flags, "--output_dir", str(folder / "resumed")])

    def flat_weights(checkpoint: str) -> torch.Tensor:
        weights = read_plain_state(folder / checkpoint)["weights"]
        return torch.cat([weight.flatten() for weight in weights.values()])

    start = flat_weights("straight/checkpoint-1")
    straight = flat_weights("straight/checkpoint-3")
    resumed = flat_weights("resumed/checkpoint-3")
    apart = ((resumed - straight).norm() / (straight - start).norm()).item()
    text = f"Resumed after step 1 of 3, the weights end {apart:.2%} of their way from the straight run's."
    if not apart < 0.25:  # so wide, since Adam's first steps magnify the rounding in small gradients
        raise RunError(text)
    return text


def make_sample(model: str, shape: Shape, folder: Path) -> str:
    """Run sample.py, with the adapter from `resume` if that check left one."""
    path = folder / "sample.mp4"
    flags = f"--num_frames {shape.frames} --height {shape.height} --width {shape.width}".split()
    flags += ["--num_inference_steps", "20"]
    if has_lora_file(folder / "straight"):
        flags += ["--lora", str(folder / "straight")]
    flags += ["--pretrained_model_name_or_path", model, "--prompt", "a cat on a wall", "--output", str(path)]
    sample.main(flags)
    frames = read_frames(path, range(shape.frames), (shape.height, shape.width)).float()
    return f"`sample.py` wrote {path.name}: {shape}, with pixels of {frames.mean():.0f} ± {frames.std():.0f}."


def weights_checks(args: argparse.Namespace, model: str, work: Path) -> Checks:
    """Return the checks of the published weights, or none without --data_root. Raise if its clips will not do."""
    if not args.data_root:
        return {}
    trial = weights_check.Trial(model, args.data_root, args.id_token, work)
    weights_check.check_clips(trial)
    return {
        "The loss on fewer frames": lambda: weights_check.loss_on_fewer_frames(trial),
        "The solvers' distances": lambda: weights_check.solvers(trial),
        "The recommended settings against AdamW": lambda: weights_check.short_race(trial, args.steps),
    }


def run_checks(checks: Checks, unhurried: Checks, page: Path, heading: str, minutes: float) -> list[str]:
    """Run each check into a section of the page, and return the titles of the checks that failed.

    None of the `checks` starts after these `minutes`. The `unhurried` ones follow them in any case.
    """
    started = time.monotonic()
    text = heading
    failed = []
    for title, check in (checks | unhurried).items():
        has_time = title in unhurried or time.monotonic() - started < 60 * minutes
        try:
            result = check() if has_time else "Skipped: the time was up."
        except Exception:  # the page is there to show any failure
            result = f"**Failed.**\n\n```\n{traceback.format_exc(limit=-6)}```"
            failed.append(title)
        release_memory()
        text += f"\n## {title}\n\n{result}\n"
        with atomic_file(page) as partial:  # after each check, in case the next takes the process down
            partial.write_text(f"{text}\nThe checks took {time.monotonic() - started:.0f} s.\n", encoding="utf-8")
    return failed


def main(argv: list[str] | None = None) -> None:
    problem = find_gpu_problem()
    args = parse_args(argv)
    device = best_device()
    if device.type != "cuda" and not args.model:
        raise UserError(problem or "there is no CUDA device. To try the checks on the CPU, name a tiny --model")
    model, about_weights = find_model(args, device)
    base = open_base(model)
    work = args.folder / "work"
    shutil.rmtree(work, ignore_errors=True)

    shape = Shape(*(min(small, native) for small, native in zip(_SMALL, base.native_shape)))
    dtype = torch.float16 if lacks_bf16() else base.native_dtype
    parity_dtype = dtype if device.type == "cuda" else torch.float32
    checks: Checks = {
        "Versions": lambda: versions(device),
        "Parity with the stock step": lambda: parity(base, shape, device, parity_dtype),
        "A resume": lambda: resume(model, shape, work),
        "A sample": lambda: make_sample(model, shape, work),
        "Attention kernels": lambda: attention_race(base, device, dtype),
        "Speed, and predicted beside measured memory": lambda: speed_and_memory(base, device, args.compile),
    }
    page = args.folder / "gpu-check.md"
    heading = f"# cogtune on this machine\n\n{base.kind}, with {about_weights}.\n"
    failed = run_checks(checks, weights_checks(args, model, work), page, heading, args.minutes)
    if failed:
        raise RunError(f"{page} shows what failed: {', '.join(failed)}")
    print(f"wrote {page}: please send it to us")
    if not args.data_root:
        print("To check our claims on the published weights too, add --data_root with some of your clips")


if __name__ == "__main__":
    run_script(main)
