"""Run the LoRA script at full size on random weights, with the card capped at --memory_budget, as a smaller one is.

    python -m tools.card 5b runs/card --memory_budget 11 --base_precision fp8

It encodes two clips and takes two steps. The script prints its plan, and this then prints the measured peak.
Other flags go to the script. The model is written once, into the folder; its T5 has two layers.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import sample
import train_cogvideox_lora
from common.device import GIB, best_device, peak_memory_gib
from tools.tiny import KINDS, make_clips, make_tiny_model, published_configs
from trainer.console import run_script
from trainer.files.metrics import read_metrics
from trainer.model.finding import base_from_configs
from trainer.model.loading import release_memory


def write_full_size_model(folder: Path, kind: str) -> None:
    """Write `model/`, with random weights of the published size but a T5 of two layers, and two clips in `clips/`."""
    configs = published_configs(kind)
    base = base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"])
    text_encoder = configs["text_encoder"] | {"d_kv": 64, "num_layers": 2}
    torch.set_default_dtype(base.native_dtype)
    with best_device():
        make_tiny_model(folder / "model", kind, transformer=base.transformer, vae=base.vae, text_encoder=text_encoder)
    torch.set_default_dtype(torch.float32)
    release_memory()
    make_clips(folder / "clips", count=2, shape=base.native_shape, fps=base.native_fps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=[kind for kind in KINDS if "I2V" not in kind])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory_budget", type=float, help="without it, only write the model")
    parser.add_argument("--sample", action="store_true", help="run sample.py instead")
    args, script_flags = parser.parse_known_args()
    folder = args.folder / args.kind
    if not (folder / "clips").exists():
        write_full_size_model(folder, args.kind)
    if not args.memory_budget:
        return

    device = best_device()
    out = Path(tempfile.mkdtemp(dir=folder))
    if device.type == "cuda":
        _, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(args.memory_budget * GIB / total_bytes)
    flags = f"--pretrained_model_name_or_path {folder / 'model'} --memory_budget {args.memory_budget}"
    flags += " --num_inference_steps 1"
    if args.sample:
        flags += f" --prompt cat --output {out / 'sample.mp4'}"
        sample.main(flags.split() + script_flags)
        print(f"measured {peak_memory_gib(device):.2f} GiB")
        return

    flags += f" --data_root {folder / 'clips'} --output_dir {out} --latent_cache_dir {folder / 'cache'}"
    flags += " --rank 64 --max_train_steps 2"
    train_cogvideox_lora.main(flags.split() + script_flags)
    last = read_metrics(out / "metrics.csv")[-1]
    print(f"measured {float(last['peak_memory_gib']):.2f} GiB and {float(last['step_time']):.2f} s in the last step")


if __name__ == "__main__":
    run_script(main)
