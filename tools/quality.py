"""Work to quality: does a cheaper step reach the same adapter with less work? It needs no published weights.

    python -m tools.quality

It pretrains a small model on textured, moving clips at one size, and fine-tunes adapters on a new concept in several
ways. Each way gets the best of several rates, and three seeds. The held-out loss at full size is plotted against the
counted work. Finished runs are kept, so it goes on after an interruption.
"""

import io
import json
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

import train_cogvideox_lora
import train_full_fsdp
from tools.demo_parts import train_vae
from tools.textures import COLOURS, NEW_CONCEPT, PATTERNS, textured_clip, write_clips
from trainer import html
from trainer.console import run_script
from trainer.data.frames import scaled_shape
from trainer.engine.trace import Job, trace_step
from trainer.html import line_chart
from trainer.metrics import read_metrics
from trainer.model.cogvideox import Shape
from trainer.model.loading import open_base
from trainer.model.tiny import make_tiny_model

FOLDER = Path("runs/quality")
SHAPE, BLOCKS, RANK, BATCH = Shape(9, 128, 192), 6, 16, 2
STEPS, FIRST_RATE, SEEDS = 200, 1e-2, (0, 1, 2)
Curve = list[tuple[float, float]]


class Way(NamedTuple):
    work: float  # as a share of the long plain run's
    sizes: str = ""  # --size_schedule
    cosine: bool = False  # otherwise the rate falls late, as a square root does


WAYS = {
    "plain": Way(1),
    "plain, 0.7 as long": Way(0.7),
    "plain, half as long": Way(0.5),
    "0.5:0.5 0.75:0.8": Way(0.5, "0.5:0.5 0.75:0.8"),
    "0.5:0.4 0.75:0.8": Way(0.5, "0.5:0.4 0.75:0.8"),
    "cosine: half as long": Way(0.5, cosine=True),
    "cosine: 0.5:0.5 0.75:0.8": Way(0.5, "0.5:0.5 0.75:0.8", cosine=True),
}


def pretrain() -> None:
    from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

    torch.manual_seed(0)
    untrained = make_tiny_model(
        FOLDER / "untrained",
        "5b",
        vae={"block_out_channels": (16, 16, 32, 32), "sample_height": 480, "sample_width": 720},
        transformer={"num_layers": BLOCKS, "num_attention_heads": 4, "max_text_seq_length": 16}
        | {"sample_height": SHAPE.height // 8, "sample_width": SHAPE.width // 8},
    )
    # A real VAE has seen every size and subject, so this one gets patches of all the patterns at both sizes.
    patches = []
    for index in range(192):
        shape, pattern = scaled_shape(SHAPE, (1, 0.5)[index % 2]), (*PATTERNS, NEW_CONCEPT)[index // 2 % 4]
        top, left = (int(torch.randint(side - 47, ())) for side in shape[1:])
        patches.append(textured_clip(shape, list(COLOURS)[index % 3], pattern, index)[..., top:, left:][..., :32, :48])
    train_vae(untrained / "vae", torch.stack(patches), 500, 250)

    clips = write_clips(FOLDER / "old", SHAPE, 135, is_new=False)
    more = "--max_train_steps 1500 --train_batch_size 4 --learning_rate 2e-3 --lr_warmup_steps 50 --random_flip"
    train_full_fsdp.main(flags(untrained, clips, FOLDER / "pretrained", more))
    write_clips(FOLDER / "new", SHAPE, 24, is_new=True)
    write_clips(FOLDER / "held-out", SHAPE, 6, is_new=True)
    transformer = CogVideoXTransformer3DModel.from_pretrained(FOLDER / "pretrained", subfolder="transformer")
    CogVideoXPipeline.from_pretrained(untrained, transformer=transformer).save_pretrained(FOLDER / "base")


def flags(model: Path, clips: Path, out: Path, more: str) -> list[str]:
    text = f"--pretrained_model_name_or_path {model} --data_root {clips} --output_dir {out} --lr_scheduler cosine"
    return f"{text} --latent_cache_dir {FOLDER}/cache --checkpointing_steps 9999 --overwrite_output_dir {more}".split()


@cache
def flop_a_step(shape: Shape) -> float:
    job = Job(shape, torch.float32, batch_size=BATCH, rank=RANK, cache=FOLDER / "cache")
    return trace_step(open_base(str(FOLDER / "base")), job, ["none"] * BLOCKS).flop


def cost_at(way: Way, share: float) -> float:
    """The counted work of the step that comes when this share of the run is done."""
    stages = (map(float, stage.split(":")) for stage in way.sizes.split())
    return flop_a_step(scaled_shape(SHAPE, next((scale for scale, end in stages if share < end), 1)))


def fine_tune(way: Way, rate: float, seed: int) -> Curve:
    """The held-out loss against the work so far, as a share of the long plain run's."""
    whole = STEPS * flop_a_step(SHAPE)
    steps = int(way.work * whole / fmean(cost_at(way, index / 100) for index in range(100))) // 5 * 5
    out = FOLDER / "runs" / f"{steps} {way.sizes} {way.cosine} {rate} {seed}".replace(" ", "_").replace(":", "-")
    more = f"--max_train_steps {steps} --learning_rate {rate} --seed {seed} --rank {RANK} --train_batch_size {BATCH}"
    more += f" --lr_warmup_steps 10 --eval_data_root {FOLDER}/held-out --eval_steps {steps // 5}"
    more += f" --size_schedule {way.sizes}" if way.sizes else ""
    if not way.cosine:
        more += " --lr_scheduler polynomial --lr_power 0.5"
    if not (out / "README.md").exists():
        torch.set_num_threads(1)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            train_cogvideox_lora.main(flags(FOLDER / "base", FOLDER / "new", out, more))
    work = list(accumulate((cost_at(way, step / steps) / whole for step in range(steps)), initial=0.0))
    rows = [row for row in read_metrics(out / "metrics.csv") if row["eval_loss"]]
    before = json.loads((out / "baseline.json").read_text())["eval_loss"]
    return [(0.0, before), *((work[int(row["step"])], float(row["eval_loss"])) for row in rows)]


def tuned(way: Way) -> tuple[float, list[Curve]]:
    """The rate moves by factors of two, on the first seed, until both of its neighbours are worse."""
    rate = FIRST_RATE
    while True:
        best = min((rate, rate / 2, rate * 2), key=lambda tried: fine_tune(way, tried, SEEDS[0])[-1][1])
        if best == rate:
            return rate, [fine_tune(way, rate, seed) for seed in SEEDS]
        rate = best


def write_figure(curves: dict[str, Curve]) -> None:
    """Without step 0, which is far above the rest."""
    chart = line_chart(
        {name: curve[1:] for name, curve in curves.items()}, "work, as a share of the plain run's", False
    )
    legend = ['<text x="4" y="12" fill="#555">held-out loss at full size, mean of three seeds</text>']
    for index, (name, colour) in enumerate(zip(curves, html.COLOURS)):
        legend.append(f'<text x="386" y="{34 + 13 * index}" text-anchor="end" fill="{colour}">{name}</text>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="720" style="background: white" '
    (FOLDER / "quality.svg").write_text(chart.replace("<svg ", opening).replace("</svg>", "".join(legend) + "</svg>"))


def main() -> None:
    if not (FOLDER / "base/model_index.json").exists():
        pretrain()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = dict(zip(WAYS, pool.map(tuned, WAYS.values())))
    means = {}
    for name, (rate, curves) in results.items():
        means[name] = [(points[0][0], fmean(loss for _, loss in points)) for points in zip(*curves)]
        (_, before), (work, loss), each = means[name][0], means[name][-1], [curve[-1][1] for curve in curves]
        spread = f"{min(each):.4f} to {max(each):.4f}"
        print(f"{name:24} rate {rate:<7g} work {work:.2f}  loss from {before:.4f} to {loss:.4f} ({spread})")
    write_figure({name: curve for name, curve in means.items() if not WAYS[name].cosine})
    print(f"wrote {FOLDER}/quality.svg")


if __name__ == "__main__":
    run_script(main)
