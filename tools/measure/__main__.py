"""The measurements that the manual quotes, other than the benchmark's. Each runs on a CPU.

python -m tools.measure data        # cold and warm starts at 1,000 and 10,000 clips
python -m tools.measure sharding    # memory per rank while a 1 GB model loads and saves, at 1, 2 and 4 ranks
python -m tools.measure loading     # the private memory that casting and packing a 1 GB model add
python -m tools.measure gradients   # the error of each lossy option, on random weights and on DINOv2's
python -m tools.measure preparing   # prepare.py's time and memory, beside decoding
python -m tools.measure growth      # the CPU time of several jobs, and of each at ten times its size
python -m tools.measure baking      # the memory that export.py --merge takes for 5b
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

import train_full_fsdp
import trainer
from common.device import peak_memory_gib, reset_peak_memory
from tools.measure.footage import preparing
from tools.measure.growth import growth
from tools.measure.step import baking, gradients
from tools.tiny import make_clips, make_tiny_model, moving_square
from trainer.console import run_script, say
from trainer.distributed import gather
from trainer.engine.precision import place_model
from trainer.files.video import write_video
from trainer.files.weights import mapped_weights
from trainer.library_types import TextEncoder, Transformer
from trainer.model.cogvideox import Base
from trainer.model.finding import open_base
from trainer.model.loading import load_text_encoder, load_transformer, release_memory
from trainer.run import loop as training_loop
from trainer.run.dataset import examine_data
from trainer.run.feed import encode_once
from trainer.settings.read import read_settings

CPU = torch.device("cpu")
_ONE_GB_TRANSFORMER = {"num_layers": 16, "num_attention_heads": 16, "attention_head_dim": 64, "time_embed_dim": 256}


def in_new_process(*arguments: object, ranks: int = 0) -> None:
    """Run this module again on the CPU, so that the peak memory starts afresh. With `ranks`, run it under torchrun."""
    command = [sys.executable]
    if ranks:
        command += f"-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node {ranks}".split()
    command += ["-m", "tools.measure", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    results = [line for line in done.stdout.splitlines() if line.startswith("  ")]  # results are indented
    print("\n".join(results), flush=True)
    if done.returncode:
        sys.exit(done.stderr)


def data(folder: Path) -> None:
    """Time the checking and encoding of many clips, with an empty cache and with a full one."""
    model = make_tiny_model(folder / "model", "5b")
    for count in (1_000, 10_000):
        clips = folder / f"clips{count}"
        for index in range(count):
            # Equal clips would share their encodings, so each shows its index as a bar code.
            frames = moving_square("red", "left")
            bits = [(index >> bit) & 1 for bit in range(14)]
            frames[..., :8, :14] = 255 * torch.tensor(bits)
            write_video(clips / f"{index}.mp4", frames, fps=8)
            (clips / f"{index}.txt").write_text(f"clip {index}")
        flags = f"--pretrained_model_name_or_path {model} --data_root {clips} --latent_cache_dir {clips}-cache"
        for start in ("cold", "warm"):
            print(f"{count:,} clips, {start}")
            in_new_process("one-start", *flags.split())


def one_start(flags: list[str]) -> None:
    """Check and encode the clips once, for `data`."""
    args, base = read_settings(flags, sharded=False)
    started = time.perf_counter()
    encode_once(args, base, examine_data(args, base), CPU)
    print(f"  {time.perf_counter() - started:.1f} s, peak {peak_memory_gib(CPU):.2f} GiB")


def sharding(folder: Path) -> None:
    """Measure each rank's memory in a full fine-tune of one step."""
    model = make_tiny_model(folder / "model", "5b", transformer=_ONE_GB_TRANSFORMER)
    clips = make_clips(folder / "clips")
    stored_bytes = sum(path.stat().st_size for path in model.glob("transformer/*"))
    print(f"weights: {stored_bytes / 1e9:.2f} GB")
    flags = f"--pretrained_model_name_or_path {model} --data_root {clips} --latent_cache_dir {folder / 'cache'}"
    flags += f" --max_train_steps 1 --output_dir {folder / 'out'}"
    for ranks in (1, 2, 4):
        print(f"{ranks} ranks: resident GiB before and at the peak, by rank")
        in_new_process("one-run", *flags.split(), ranks=ranks)
        shutil.rmtree(folder / "out")


def one_run(flags: list[str]) -> None:
    """Train on one rank, for `sharding`, and print the memory around loading, saving and exporting."""

    def watched(name: str, function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            release_memory()
            reset_peak_memory(CPU)
            before = peak_memory_gib(CPU)
            function(*args)
            say(f"  {name:16}" + ", ".join(gather(f"{before:.2f} to {peak_memory_gib(CPU):.2f}")))

        return call

    for module, name in ((trainer, "apply_fsdp"), (training_loop, "save_checkpoint"), (trainer, "finish")):
        setattr(module, name, watched(name, getattr(module, name)))
    train_full_fsdp.main(flags)


def loading(folder: Path) -> None:
    """Measure the memory that loading adds: for the transformer in each --base_precision, and for T5."""
    text_encoder = {"d_model": 1024, "d_ff": 4096, "d_kv": 64, "num_heads": 16, "num_layers": 16}
    model = make_tiny_model(folder, "5b", transformer=_ONE_GB_TRANSFORMER, text_encoder=text_encoder)
    for case in ("native", "fp8", "int8", "nf4", "t5", "streamed-t5"):
        in_new_process("one-load", model, case)


def one_load(arguments: list[str]) -> None:
    """Load one model that is stored in fp32 for use in bf16, for `loading`, and print the private memory added."""
    model_folder, case = arguments
    base = open_base(model_folder)
    is_t5 = "t5" in case
    is_streamed = case == "streamed-t5"

    def load(base: Base) -> Transformer | TextEncoder:
        if is_t5:
            encoder = load_text_encoder(base, CPU, torch.bfloat16, streamed=is_streamed)
            encoder(torch.zeros(1, 8, dtype=torch.long))
            return encoder
        model = load_transformer(base)
        place_model(model, CPU, torch.bfloat16, case)
        return model

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(_private_bytes())

    # A tiny model goes first, so that what the libraries take at their first use is not counted.
    with tempfile.TemporaryDirectory() as folder:
        tiny = make_tiny_model(Path(folder), "5b")
        load(open_base(str(tiny)))
    readings = [_private_bytes()]
    done = threading.Event()
    threading.Thread(target=watch).start()
    model = load(base)
    done.set()

    kept = 0 if is_streamed else _weight_bytes(model)
    part = "text_encoder" if is_t5 else "transformer"
    stored = [tensor.nbytes for tensor in mapped_weights(base.folder / part).values()]
    added = max(readings) - readings[0]
    print(
        f"  {case}: {sum(stored) / 1e6:.0f} MB stored, largest tensor {max(stored) / 1e6:.0f}; "
        f"kept {kept / 1e6:.0f}, added {added / 1e6:.0f}"
    )


def _private_bytes() -> int:
    """Return this process's resident memory without the pages of mapped files, which the system can drop."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _weight_bytes(model: torch.nn.Module) -> int:
    """Count the bytes of a model's parameters and of its quantised weights."""
    tensors = list(model.parameters())
    for module in model.modules():
        tensors += getattr(module, "packed", ())
    return sum(tensor.nbytes for tensor in tensors)


def main() -> None:
    # These commands are for `in_new_process`, and so are not in --help.
    inner = {"one-start": one_start, "one-run": one_run, "one-load": one_load}
    if len(sys.argv) > 1 and sys.argv[1] in inner:
        inner[sys.argv[1]](sys.argv[2:])
        return

    functions = (data, sharding, loading, gradients, preparing, growth, baking)
    measurements = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=measurements)
    measure = measurements[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    run_script(main)
