"""Train on a tiny model, check that the loss at fixed noise fell, and sample through the stock pipeline.

python -m tools.smoke           # a LoRA, on the best device there is
python -m tools.smoke --fsdp    # all weights, on two ranks
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import train_cogvideox_lora
from common.device import best_device
from tools.tiny import make_clips, make_tiny_model
from trainer.console import run_script
from trainer.errors import RunError
from trainer.files.video import write_video
from trainer.library_types import Pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true")
    args = parser.parse_args()

    folder = Path("runs/smoke-fsdp" if args.fsdp else "runs/smoke")
    shutil.rmtree(folder, ignore_errors=True)
    model = make_tiny_model(folder / "model", "5b")
    clips = make_clips(folder / "clips")
    copy_with_captions(clips, folder / "captioned")

    out = folder / "out"
    flags = f"--pretrained_model_name_or_path {model} --data_root {clips} --output_dir {out} --eval_steps 20"
    flags += f" --latent_cache_dir {folder / 'cache'} --max_train_steps 60"
    train = train_all_weights if args.fsdp else train_adapter
    pipeline = train(flags, model, out)

    first = json.loads((out / "baseline.json").read_text())["eval_loss"]
    with open(out / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    last = float(rows[-1]["eval_loss"])
    if not last < first:  # which a NaN fails too
        raise RunError(f"the loss at fixed noise did not fall: {first:.4f} to {last:.4f}")

    pipeline.to(best_device())
    video = pipeline("a red square moving left", num_inference_steps=10, output_type="pt").frames[0]
    path = folder / "sample.mp4"
    write_video(path, (video * 255).round().byte().cpu(), fps=8)
    print(f"OK: the loss at fixed noise fell from {first:.4f} to {last:.4f}; the stock pipeline wrote {path}")


def copy_with_captions(clips: Path, folder: Path) -> None:
    """Copy the clips with a caption file beside each, as train_minimal.py takes them."""
    shutil.copytree(clips / "videos", folder)
    captions = (clips / "prompts.txt").read_text().splitlines()
    for path, caption in zip(sorted(folder.iterdir()), captions):
        path.with_suffix(".txt").write_text(caption)


def train_adapter(flags: str, model: Path, out: Path) -> Pipeline:
    """Train a LoRA, and return the stock pipeline with the export loaded."""
    from diffusers import CogVideoXPipeline

    train_cogvideox_lora.main(f"{flags} --rank 16 --learning_rate 3e-3".split())
    pipeline = CogVideoXPipeline.from_pretrained(model)
    pipeline.load_lora_weights(out)
    return pipeline


def train_all_weights(flags: str, model: Path, out: Path) -> Pipeline:
    """Train on two ranks with FSDP, and return the stock pipeline with the export loaded."""
    from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

    env = os.environ | {"OMP_NUM_THREADS": "1"}
    if torch.cuda.device_count() < 2:
        env["CUDA_VISIBLE_DEVICES"] = ""  # both ranks run on the CPU
    launch = "-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node 2"
    arguments = f"{launch} train_full_fsdp.py {flags} --learning_rate 1e-3".split()
    subprocess.run([sys.executable, *arguments], check=True, timeout=600, env=env)
    transformer = CogVideoXTransformer3DModel.from_pretrained(out, subfolder="transformer")
    return CogVideoXPipeline.from_pretrained(model, transformer=transformer)


if __name__ == "__main__":
    run_script(main)
