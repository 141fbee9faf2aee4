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
from trainer.model.cogvideox import Base
from trainer.model.loading import load_text_encoder, load_transformer, open_base, release_memory
from trainer.run import loop as training_loop
from trainer.run.dataset import examine_data
from trainer.run.feed import encode_once
from trainer.settings.read import read_settings

CPU = torch.device("cpu")


def in_new_process(*arguments: object, ranks: int = 0) -> None:
    launcher = f"-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node {ranks}" * bool(ranks)
    command = [sys.executable, *launcher.split(), "-m", "tools.measure", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    print(*(line for line in done.stdout.splitlines() if line.startswith("  ")), sep="\n", flush=True)
    if done.returncode:
        sys.exit(done.stderr)


def data(folder: Path) -> None:
    model = make_tiny_model(folder / "model", "5b")
    for count in (1_000, 10_000):
        clips = folder / f"clips{count}"
        for i in range(count):  # all different, or they would share their encodings
            frames = moving_square("red", "left")
            frames[..., :8, :14] = torch.tensor([255 * (i >> bit & 1) for bit in range(14)])
            write_video(clips / f"{i}.mp4", frames, fps=8)
            (clips / f"{i}.txt").write_text(f"clip {i}")
        flags = f"--pretrained_model_name_or_path {model} --data_root {clips} --latent_cache_dir {clips}-cache"
        for start in ("cold", "warm"):
            print(f"{count:,} clips, {start}")
            in_new_process("one-start", *flags.split())


def one_start(flags: list[str]) -> None:
    args, base = read_settings(flags, sharded=False)
    started = time.perf_counter()
    encode_once(args, base, examine_data(args, base), CPU)
    print(f"  {time.perf_counter() - started:.1f} s, peak {peak_memory_gib(CPU):.2f} GiB")


def sharding(folder: Path) -> None:
    size = {"num_layers": 16, "num_attention_heads": 16, "attention_head_dim": 64, "time_embed_dim": 256}
    model, clips = make_tiny_model(folder / "model", "5b", transformer=size), make_clips(folder / "clips")
    print(f"weights: {sum(path.stat().st_size for path in model.glob('transformer/*')) / 1e9:.2f} GB")
    flags = f"--pretrained_model_name_or_path {model} --data_root {clips} --latent_cache_dir {folder / 'cache'}"
    for ranks in (1, 2, 4):
        print(f"{ranks} ranks: resident GiB before and at the peak, by rank")
        in_new_process("one-run", *f"{flags} --max_train_steps 1 --output_dir {folder / 'out'}".split(), ranks=ranks)
        shutil.rmtree(folder / "out")


def one_run(flags: list[str]) -> None:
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
    size = {"num_layers": 16, "num_attention_heads": 16, "attention_head_dim": 64, "time_embed_dim": 256}
    text = {"d_model": 1024, "d_ff": 4096, "d_kv": 64, "num_heads": 16, "num_layers": 16}
    model = make_tiny_model(folder, "5b", transformer=size, text_encoder=text)
    for what in ("native", "fp8", "int8", "nf4", "t5", "streamed-t5"):
        in_new_process("one-load", model, what)


def one_load(arguments: list[str]) -> None:
    """Stored in fp32, loaded for bf16. Private memory leaves out the files' pages, which the system can drop."""
    base, what = open_base(arguments[0]), arguments[1]

    def load(base: Base) -> Any:
        if "t5" in what:
            encoder = load_text_encoder(base, CPU, torch.bfloat16, streamed=what != "t5")
            encoder(torch.zeros(1, 8, dtype=torch.long))
            return encoder
        model = load_transformer(base)
        place_model(model, CPU, torch.bfloat16, what)
        return model

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while not done.wait(0.001):
            seen.append(private())

    with tempfile.TemporaryDirectory() as folder:  # so that what the libraries take at their first use is not counted
        load(open_base(str(make_tiny_model(Path(folder), "5b"))))
    seen, done = [private()], threading.Event()
    threading.Thread(target=watch).start()
    model = load(base)
    done.set()
    tensors = [*model.parameters(), *(t for module in model.modules() for t in getattr(module, "packed", ()))]
    kept = 0 if what == "streamed-t5" else sum(t.nbytes for t in tensors)
    stored = mapped_weights(base.folder / ("text_encoder" if "t5" in what else "transformer")).values()
    sizes = (sum(t.nbytes for t in stored), max(t.nbytes for t in stored), kept, max(seen) - seen[0])
    print(
        "  {}: {:.0f} MB stored, largest tensor {:.0f}; kept {:.0f}, added {:.0f}".format(
            what, *(n / 1e6 for n in sizes)
        )
    )


def main() -> None:
    inner = {"one-start": one_start, "one-run": one_run, "one-load": one_load}
    if sys.argv[1:2] and sys.argv[1] in inner:
        return inner[sys.argv[1]](sys.argv[2:])
    functions = (data, sharding, loading, gradients, preparing, growth, baking)
    measurements = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=measurements)
    measure = measurements[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    run_script(main)
