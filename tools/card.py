"""Run the LoRA script at full size on random weights, with the card capped at --memory_budget, as a smaller one is.

    python -m tools.card 5b runs/card --memory_budget 11 --base_precision fp8

It encodes two clips, samples, and takes three steps. Then it prints the planned peak beside the measured one.
Other flags go to the script. The model is written once, into the folder; its T5 has two layers.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import train_cogvideox_lora
from common.device import GIB
from common.formats.metrics_file import read_metrics
from common.model.architectures import KINDS, published_configs
from common.model.loading import base_from_configs, release_memory
from common.model.tiny import make_clips, make_tiny_model
from common.startup.planner import describe_modes
from common.startup.script import Script
from common.startup.settings import read_settings
from common.startup.start import start_run
from common.system.process import run_script


def write_full_size_model(folder: Path, kind: str) -> None:
    configs = published_configs(kind)
    base = base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"])
    text_encoder = configs["text_encoder"] | {"d_kv": 64, "num_layers": 2}
    torch.set_default_dtype(base.native_dtype)
    with torch.device("cuda"):
        make_tiny_model(folder / "model", kind, transformer=base.transformer, vae=base.vae, text_encoder=text_encoder)
    torch.set_default_dtype(torch.float32)
    release_memory()
    make_clips(folder / "clips", 2, base.native_shape, base.native_fps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=[kind for kind in KINDS if "I2V" not in kind])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory_budget", type=float, help="without it, only write the model")
    args, more = parser.parse_known_args()
    folder = args.folder / args.kind
    if not (folder / "clips").exists():
        write_full_size_model(folder, args.kind)
    if not args.memory_budget:
        return
    torch.cuda.set_per_process_memory_fraction(args.memory_budget * GIB / torch.cuda.mem_get_info()[1])

    out = Path(tempfile.mkdtemp(dir=folder))
    flags = f"--pretrained_model_name_or_path {folder / 'model'} --data_root {folder / 'clips'} --output_dir {out}"
    flags += f" --latent_cache_dir {folder / 'cache'} --memory_budget {args.memory_budget} --rank 64"
    flags += " --max_train_steps 3 --validation_prompt cat --num_inference_steps 1"
    settings, base = read_settings([*flags.split(), *more], sharded=False)
    script = Script(train_cogvideox_lora.make_model, train_cogvideox_lora.step_loss)
    with start_run(settings, base, script) as run:
        train_cogvideox_lora.train(run)
    last = read_metrics(out / "metrics.csv")[-1]
    print(
        f"{args.kind}, budget {args.memory_budget:g} {' '.join(more)}: planned {run.plan.trace.peak / GIB:.2f} GiB, "
        f"measured {float(last['peak_memory_gib']):.2f}; {float(last['step_time']):.2f} s a step; "
        + describe_modes(run.plan)
    )


if __name__ == "__main__":
    run_script(main)
