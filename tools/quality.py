"""A race to the same adapter: how much work do settings need to reach the loss that the strongest peer ends with?

    python -m tools.quality                    # on generated clips, in about 50 minutes on two cores
    python -m tools.quality --footage videos   # on windows of your own videos

It pretrains a small 5b on camera pans, and teaches adapters a new look and a new motion. Work is counted at the
published 5b's prices. One seed and one set of held-out clips choose each rate. The figures come from other seeds, on
other clips. To enter settings, add their flags to `PEERS` or `OURS`. Finished runs are kept and not repeated.
"""

import argparse
import json
import math
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tools.race.base import CONCEPTS, pretrain, tune_process
from tools.race.runs import TUNING_SEED, Course, fine_tune, load_footage
from trainer.console import progress, quiet_libraries, run_script
from trainer.data.cache import make_key
from trainer.model.lora import BLOCK_TARGETS

SEEDS, PRETRAINING_CLIPS, PRETRAINING_STEPS = (1, 2, 3), 2000, 4000
GOAL, LEAST, MOST = 0.4, 0.05, 1  # shares of the strongest peer's work
FEED_FORWARD = f"--target_modules {' '.join(BLOCK_TARGETS)}"
FRAMES, ROOT_DECAY = "--frame_schedule 7:0.7", "--lr_scheduler polynomial --lr_power 0.5"
ADAM = f"{FEED_FORWARD} {FRAMES} --lr_scheduler linear"
MUON = f"{FEED_FORWARD} --optimizer muon"
# Each entry has its flags, and the rate at which the search for the best one begins.
PEERS = {
    "attention only, constant rate": ("", 4e-3),
    "attention only, cosine": ("--lr_scheduler cosine", 8e-3),
    "strongest peer": (f"{FEED_FORWARD} --lr_scheduler cosine", 8e-3),
}
OURS = {
    "recommended": (f"{MUON} {FRAMES} {ROOT_DECAY}", 0.024),
    "recommended, without a warm-up": (f"{MUON} {FRAMES} {ROOT_DECAY} --lr_warmup_steps 0", 0.024),
    "recommended, with linear decay": (f"{MUON} {FRAMES} --lr_scheduler linear", 0.032),
    "recommended, on whole clips": (f"{MUON} {ROOT_DECAY}", 0.024),
    "AdamW": (ADAM, 8e-3),
    "AdamW, clipped at 0.01": (f"{ADAM} --max_grad_norm 0.01", 8e-3),
    "AdamW, beta1 0.5": (f"{ADAM} --adam_beta1 0.5", 8e-3),
    "AdamW, both": (f"{ADAM} --max_grad_norm 0.01 --adam_beta1 0.5", 8e-3),
}


class Result(NamedTuple):
    rate: float
    losses: dict[float, list[float]]  # by work, one for each seed. Each is the end of a whole run of that length
    motion: list[float]  # in samples, at the work that the rate was tuned for


def race(course: Course, concept: str, name: str, target: float | None = None) -> Result:
    """Tune an entry's rate, and run it with each seed: a peer for all of the work, and any other for `GOAL`.

    With a `target`, the work is then halved or doubled until the mean loss has been on both sides of that.
    """
    (flags, rate), first = (PEERS | OURS)[name], 1 if name in PEERS else GOAL

    def run(work: float, rate: float, seed: int) -> dict[str, float]:
        return fine_tune(course, concept, f"{flags} --learning_rate {rate} --seed {seed}", work)

    while (best := min((rate, rate / 2, rate * 2), key=lambda tried: run(first, tried, TUNING_SEED)["loss"])) != rate:
        rate = best
    losses, work = {}, first
    while work not in losses and LEAST <= work <= MOST:
        losses[work] = [run(work, rate, seed)["loss"] for seed in SEEDS]
        if target:
            work = work / 2 if fmean(losses[work]) <= target else work * 2
    return Result(rate, losses, [run(first, rate, seed)["motion"] for seed in SEEDS])


def work_to_reach(curve: dict[float, float], target: float) -> float:
    """Interpolate, in the logarithm of the work, where the loss falls to `target`. It is infinite if it never does."""
    reached = min((work for work, loss in curve.items() if loss <= target), default=math.inf)
    before = reached / 2
    if reached == math.inf or before not in curve:
        return reached
    return before * 2 ** ((curve[before] - target) / (curve[before] - curve[reached]))


def mean_curve(result: Result) -> dict[float, float]:
    return {work: fmean(losses) for work, losses in sorted(result.losses.items())}


def table(results: dict[str, Result], base: dict[str, float]) -> str:
    """Write one concept's results as Markdown."""
    lines = ["| Entry | Rate | Work | Held-out loss (range) | Motion in samples |", "|---" * 5 + "|"]
    lines.append(f"| the base | | 0 | {base['loss']:.4f} | {base['motion']:.2f} |")
    for name, result in results.items():
        for place, (work, losses) in enumerate(result.losses.items()):
            loss = f"{fmean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})"
            motion = "" if place else f"{fmean(result.motion):.2f}"
            lines.append(f"| {name} | {result.rate:g} | {work:g} | {loss} | {motion} |")
    return "\n".join(lines)


def _start_process() -> None:
    quiet_libraries()
    tune_process()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, metavar="FOLDER", help="take the scenes from the videos in here")
    parser.add_argument("--folder", type=Path, default=Path("runs/quality"), help="for the results (runs/quality)")
    args = parser.parse_args(argv)
    footage = load_footage(args.footage)
    key = make_key([video.sum().item() for video in footage], PRETRAINING_CLIPS, PRETRAINING_STEPS)
    course = Course(args.folder / key[:12], args.footage)
    course.folder.mkdir(parents=True, exist_ok=True)

    results: dict[str, dict[str, Result]] = {concept: {} for concept in CONCEPTS}
    with ProcessPoolExecutor(2, get_context("spawn"), _start_process) as pool:
        if not (course.folder / "encoder.pt").exists():
            pool.submit(pretrain, course.folder, footage, PRETRAINING_CLIPS, PRETRAINING_STEPS).result()
        untrained = f"--learning_rate 1 --seed {SEEDS[0]}"
        bases = {concept: pool.submit(fine_tune, course, concept, untrained, 0) for concept in CONCEPTS}
        with progress("racing", len(PEERS | OURS) * len(CONCEPTS)) as bar:
            jobs = {(c, name): pool.submit(race, course, c, name) for name, c in product(PEERS | OURS, CONCEPTS)}
            for (concept, name), job in jobs.items():
                results[concept][name] = job.result()
                bar.update()
        targets = {concept: mean_curve(results[concept]["strongest peer"])[1] for concept in CONCEPTS}
        for concept, job in {c: pool.submit(race, course, c, "recommended", targets[c]) for c in CONCEPTS}.items():
            results[concept]["recommended"] = job.result()

    text = "\n\n".join(f"**A {c}**\n\n{table(results[c], bases[c].result())}" for c in CONCEPTS)
    needed = {c: work_to_reach(mean_curve(results[c]["recommended"]), targets[c]) for c in CONCEPTS}
    numbers = {concept: round(work, 3) if work < math.inf else None for concept, work in needed.items()}
    (args.folder / "table.md").write_text(f"{text}\n")
    (args.folder / "result.json").write_text(json.dumps(numbers))
    print(f"{text}\n\nrecommended: {json.dumps(numbers)}. See table.md and result.json in {args.folder}")


if __name__ == "__main__":
    run_script(main)
