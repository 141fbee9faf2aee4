"""Turn this machine's GPU into evidence: one Markdown page to paste into a bug report.

    python -m tools.gpu_check

It uses the published 5b (or 2b, on a card under 22 GiB) if that can be downloaded, and random weights of the same size
if not. The download aside, it starts no new check after --minutes. A check that fails is recorded, and the rest go on.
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
from typing import Any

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
from trainer.model.loading import fetch_weights, load_transformer, open_base, release_memory
from trainer.settings.hardware import find_gpu_problem, lacks_bf16
from trainer.settings.parser import Parser, number

_PACKAGES = ("torch", "diffusers", "transformers", "peft", "accelerate", "av", "bitsandbytes", "torchao")
_SMALL = Shape(9, 240, 368)  # for the checks whose answer does not depend on the size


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
    return parser.parse_args(argv)


def find_model(args: argparse.Namespace, device: torch.device) -> tuple[str, str]:
    """The model's name or folder, and what to say of its weights."""
    if args.model:
        fetch_weights(open_base(args.model), args.model)
        return args.model, "as given"
    kind, why = "5b" if free_memory_gib(device) >= 22 and not lacks_bf16() else "2b", "as asked"
    if not args.random_weights:
        try:
            fetch_weights(open_base(name := f"zai-org/CogVideoX-{kind}"), name)
            return name, "the published weights"
        except UserError:
            why = "the published ones could not be downloaded"
    if not (args.folder / kind / "clips").exists():
        write_full_size_model(args.folder / kind, kind)
    return str(args.folder / kind / "model"), f"random weights at full size ({why})"


def versions(device: torch.device) -> str:
    found = [f"Python {platform.python_version()} on {platform.platform()}"]
    for name in _PACKAGES:
        with suppress(ImportError):
            found.append(f"{name} {version(name)}")
    ram = psutil.virtual_memory().total / GIB
    return f"{describe_device(device)}, CUDA {torch.version.cuda}, {ram:.0f} GiB of RAM\n\n{', '.join(found)}"


def parity(base: Base, shape: Shape, device: torch.device, dtype: torch.dtype) -> str:
    """The adapter's gradient from diffusers' step with peft, and from ours, on the same batch and weights."""
    source, batch = load_transformer(base), random_batch(base, shape)
    place_model(source, device, dtype)

    def gradient(model: Transformer, stock: bool) -> torch.Tensor:
        params, generator = list(named_trainable(model).values()), keyed_generator("parity")
        for p in params:
            p.data = 0.01 * torch.randn(p.shape, generator=generator).to(device)
        inputs, target = make_inputs(base, batch, device, dtype)
        with autocast(device, dtype) if stock else nullcontext():
            loss = F.mse_loss(model(**inputs).sample.float(), target)
        scale = 1024 if dtype == torch.float16 else 1  # as the scaler would, or small gradients vanish
        return torch.cat([part.flatten() for part in torch.autograd.grad(scale * loss, params)])

    theirs = gradient(benchmark.stock_model(source, 8, checkpointing=True, compiled=False)[0], stock=True)
    errors = {}
    for mode in MODES:
        model = benchmark.our_model(source, 8, [mode] * base.transformer["num_layers"], False, blocks_to_swap=2)[0]
        with copies_ahead(device.type == "cuda"):
            gradient(model, stock=False)  # from which it learns the order of the swapped weights
            ours = gradient(model, stock=False)
        errors[mode] = ((ours - theirs).norm() / theirs.norm()).item()
    text = f"At {shape} in {dtype}, our gradient differs from the stock step's by: "
    text += ", ".join(f"{error:.2%} ({mode})" for mode, error in errors.items())
    if not all(error < (1e-4 if dtype == torch.float32 else 0.1) for error in errors.values()):
        raise RunError(f"{text}, which is more than rounding")
    for matmul in MATMULS[1:]:
        model = benchmark.our_model(source, 8, ["full"] * base.transformer["num_layers"], False, matmul=matmul)[0]
        try:
            text += f". With {matmul} matmuls: {(gradient(model, stock=False) - theirs).norm() / theirs.norm():.2%}"
        except RuntimeError:
            text += f". There are no {matmul} matmuls here"
    return text


def attention_race(base: Base, device: torch.device, dtype: torch.dtype) -> str:
    tokens = count_tokens(base, base.native_shape)
    times = race_kernels(device, dtype, base.transformer["attention_head_dim"], tokens, times_a_lone_one=True)
    lines = [
        f"- {version or kernel.name.lower()}: {1000 * seconds:.2f} ms" for (kernel, version), seconds in times.items()
    ]
    return f"Those that run and agree with the reference, both ways for 8 heads of {tokens:,} tokens:\n\n" + "\n".join(
        lines
    )


def speed_and_memory(base: Base, device: torch.device, compiled: bool) -> str:
    """The benchmark, on the model's architecture. Its weights are random, which changes neither."""
    flags = ["--rounds", "2", "--one_at_a_time", "--offload", "--compile" if compiled else "--no-compile"]
    flags += ["--matmuls", "int8", "fp8"] if device.type == "cuda" else []
    if base.transformer["num_layers"] < 30:
        flags += ["--shape", str(base.native_shape)]
    else:
        flags += ["--model", "5b" if base.transformer["use_rotary_positional_embeddings"] else "2b"]
        flags += ["--shape", "49x480x720" if free_memory_gib(device) > 38 else "17x480x720"]  # small cards are slow too
    with redirect_stdout(io.StringIO()) as printed:
        benchmark.main(flags)
    return f"`python benchmark.py {' '.join(flags)}`\n\n```\n{printed.getvalue()}```"


def resume(model: str, shape: Shape, folder: Path) -> str:
    clips = make_clips(folder / "clips", 2, shape)
    flags: list[Any] = [
        "--pretrained_model_name_or_path",
        model,
        "--data_root",
        clips,
        "--latent_cache_dir",
        folder / "cache",
    ]
    flags += f"--rank 8 --max_train_steps 3 --checkpointing_steps 1 --video_resolution_buckets {shape}".split()
    train_cogvideox_lora.main([*flags, "--output_dir", str(folder / "straight")])
    release_memory()
    flags += ["--resume_from_checkpoint", folder / "straight/checkpoint-1"]
    train_cogvideox_lora.main([*flags, "--output_dir", str(folder / "resumed")])

    def weights(checkpoint: str) -> torch.Tensor:
        return torch.cat([weight.flatten() for weight in read_plain_state(folder / checkpoint)["weights"].values()])

    start, straight, resumed = map(weights, ("straight/checkpoint-1", "straight/checkpoint-3", "resumed/checkpoint-3"))
    apart = ((resumed - straight).norm() / (straight - start).norm()).item()
    text = f"Resumed after step 1 of 3, the weights end {apart:.2%} of their way from the straight run's."
    if not apart < 0.25:  # Adam's first steps make much of the rounding in small gradients
        raise RunError(text)
    return text


def make_sample(model: str, shape: Shape, folder: Path) -> str:
    path = folder / "sample.mp4"
    flags = (
        f"--num_frames {shape.frames} --height {shape.height} --width {shape.width} --num_inference_steps 20".split()
    )
    flags += ["--lora", str(folder / "straight")] if has_lora_file(folder / "straight") else []
    sample.main(
        [*flags, "--pretrained_model_name_or_path", model, "--prompt", "a cat on a wall", "--output", str(path)]
    )
    frames = read_frames(path, range(shape.frames), (shape.height, shape.width)).float()
    return f"`sample.py` wrote {path.name}: {shape}, with pixels of {frames.mean():.0f} ± {frames.std():.0f}."


def main(argv: list[str] | None = None) -> None:
    problem, args, device = find_gpu_problem(), parse_args(argv), best_device()
    if device.type != "cuda" and not args.model:
        raise UserError(problem or "there is no CUDA device. To try the checks on the CPU, name a tiny --model")
    model, about = find_model(args, device)
    base, work = open_base(model), args.folder / "work"
    shutil.rmtree(work, ignore_errors=True)
    shape = Shape(*map(min, _SMALL, base.native_shape))
    dtype = torch.float16 if lacks_bf16() else base.native_dtype
    checks: dict[str, Callable[[], str]] = {
        "Versions": lambda: versions(device),
        "Parity with the stock step": lambda: parity(
            base, shape, device, dtype if device.type == "cuda" else torch.float32
        ),
        "A resume": lambda: resume(model, shape, work),
        "A sample": lambda: make_sample(model, shape, work),
        "Attention kernels": lambda: attention_race(base, device, dtype),
        "Speed, and predicted beside measured memory": lambda: speed_and_memory(base, device, args.compile),
    }
    page, started, failed = args.folder / "gpu-check.md", time.monotonic(), []
    text = f"# cogtune on this machine\n\n{base.kind}, with {about}.\n"
    for title, check in checks.items():
        try:
            result = check() if time.monotonic() - started < 60 * args.minutes else "Skipped: the time was up."
        except Exception:  # whatever it is, it is what the page is for
            result = f"**Failed.**\n\n```\n{traceback.format_exc(limit=-6)}```"
            failed.append(title)
        release_memory()
        text += f"\n## {title}\n\n{result}\n"
        with atomic_file(page) as partial:  # after each, in case the next takes the process down
            partial.write_text(f"{text}\nThe checks took {time.monotonic() - started:.0f} s.\n", encoding="utf-8")
    if failed:
        raise RunError(f"{page} shows what failed: {', '.join(failed)}")
    print(f"wrote {page}")


if __name__ == "__main__":
    run_script(main)
