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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true")
    fsdp = parser.parse_args().fsdp
    from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

    folder = Path("runs/smoke-fsdp" if fsdp else "runs/smoke")
    shutil.rmtree(folder, ignore_errors=True)
    model, clips, out = make_tiny_model(folder / "model", "5b"), make_clips(folder / "clips"), folder / "out"
    captioned = shutil.copytree(clips / "videos", folder / "captioned")  # as train_minimal.py takes them
    for path, caption in zip(sorted(captioned.iterdir()), (clips / "prompts.txt").read_text().splitlines()):
        path.with_suffix(".txt").write_text(caption)
    flags = f"--pretrained_model_name_or_path {model} --data_root {clips} --output_dir {out} --eval_steps 20"
    flags += f" --latent_cache_dir {folder / 'cache'} --max_train_steps 60"
    if fsdp:
        launch = "-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node 2 train_full_fsdp.py"
        on_cpu = {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < 2 else {}
        command = [sys.executable, *f"{launch} {flags} --learning_rate 1e-3".split()]
        subprocess.run(command, check=True, timeout=600, env=os.environ | on_cpu | {"OMP_NUM_THREADS": "1"})
        transformer = CogVideoXTransformer3DModel.from_pretrained(out, subfolder="transformer")
        pipeline = CogVideoXPipeline.from_pretrained(model, transformer=transformer)
    else:
        train_cogvideox_lora.main(f"{flags} --rank 16 --learning_rate 3e-3".split())
        pipeline = CogVideoXPipeline.from_pretrained(model)
        pipeline.load_lora_weights(out)

    first = json.loads((out / "baseline.json").read_text())["eval_loss"]
    with open(out / "metrics.csv") as file:
        last = float(list(csv.DictReader(file))[-1]["eval_loss"])
    if not last < first:
        raise RunError(f"the loss at fixed noise did not fall: {first:.4f} to {last:.4f}")
    video = pipeline.to(best_device())("a red square moving left", num_inference_steps=10, output_type="pt").frames[0]
    write_video(folder / "sample.mp4", (video * 255).round().byte().cpu(), fps=8)
    print(
        f"OK: the loss at fixed noise fell from {first:.4f} to {last:.4f}; the stock pipeline wrote {folder}/sample.mp4"
    )


if __name__ == "__main__":
    run_script(main)
