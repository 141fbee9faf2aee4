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
from concurrent.futures import Executor, ProcessPoolExecutor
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

SEEDS = (1, 2, 3)
PRETRAINING_CLIPS = 2000
PRETRAINING_STEPS = 4000

# Work is a share of the strongest peer's work.
GOAL_WORK = 0.4
MIN_WORK = 0.05
MAX_WORK = 1

FEED_FORWARD = f"--target_modules {' '.join(BLOCK_TARGETS)}"
FRAMES = "--frame_schedule 7:0.7"
ROOT_DECAY = "--lr_scheduler polynomial --lr_power 0.5"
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
    """How one entry did on one concept."""

    rate: float
    losses: dict[float, list[float]]  # by work, one for each seed. Each is the end of a whole run of that length
    motion: list[float]  # in samples, at the work that the rate was tuned for


def race(course: Course, concept: str, name: str, target: float | None = None) -> Result:
    """Tune an entry's rate, and run the entry with each seed: a peer for all of the work, and ours for `GOAL_WORK`.

    With a `target`, the work is then halved or doubled until the mean loss has been on both sides of the target.
    """
    flags, rate = (PEERS | OURS)[name]
    first_work = 1 if name in PEERS else GOAL_WORK

    def run(work: float, rate: float, seed: int) -> dict[str, float]:
        return fine_tune(course, concept, f"{flags} --learning_rate {rate} --seed {seed}", work)

    def tuning_loss(rate: float) -> float:
        return run(first_work, rate, TUNING_SEED)["loss"]

    # Halve or double the rate until neither is better. Runs are kept on disk, so asking for one again is free.
    while True:
        best = min((rate, rate / 2, rate * 2), key=tuning_loss)
        if best == rate:
            break
        rate = best

    losses = {}
    work = first_work
    while work not in losses and MIN_WORK <= work <= MAX_WORK:
        losses[work] = [run(work, rate, seed)["loss"] for seed in SEEDS]
        if target:
            work = work / 2 if fmean(losses[work]) <= target else work * 2
    motion = [run(first_work, rate, seed)["motion"] for seed in SEEDS]
    return Result(rate, losses, motion)


def work_to_reach(curve: dict[float, float], target: float) -> float:
    """Return the work at which the loss falls to `target`, or infinity. It is interpolated in the work's logarithm."""
    enough = [work for work, loss in curve.items() if loss <= target]
    if not enough:
        return math.inf
    reached = min(enough)
    before = reached / 2
    if before not in curve:
        return reached
    share_of_doubling = (curve[before] - target) / (curve[before] - curve[reached])
    return before * 2**share_of_doubling


def mean_curve(result: Result) -> dict[float, float]:
    """Return the loss by work, averaged over the seeds."""
    return {work: fmean(losses) for work, losses in sorted(result.losses.items())}


def table(results: dict[str, Result], base: dict[str, float]) -> str:
    """Write one concept's results as Markdown."""
    lines = ["| Entry | Rate | Work | Held-out loss (range) | Motion in samples |", "|---|---|---|---|---|"]
    lines.append(f"| the base | | 0 | {base['loss']:.4f} | {base['motion']:.2f} |")
    for name, result in results.items():
        for place, (work, losses) in enumerate(result.losses.items()):
            loss = f"{fmean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})"
            motion = f"{fmean(result.motion):.2f}" if place == 0 else ""
            lines.append(f"| {name} | {result.rate:g} | {work:g} | {loss} | {motion} |")
    return "\n".join(lines)


def _start_process() -> None:
    quiet_libraries()
    tune_process()


def race_all(pool: Executor, course: Course) -> dict[str, dict[str, Result]]:
    """Race every entry on every concept. Return the results by concept, and then by entry."""
    results: dict[str, dict[str, Result]] = {concept: {} for concept in CONCEPTS}
    races = list(product(PEERS | OURS, CONCEPTS))
    with progress("racing", len(races)) as bar:
        jobs = [pool.submit(race, course, concept, name) for name, concept in races]
        for (name, concept), job in zip(races, jobs):
            results[concept][name] = job.result()
            bar.update()

    # Now that the targets are known, find how much work the recommended settings need to reach them.
    jobs = [pool.submit(race, course, concept, "recommended", target_loss(results[concept])) for concept in CONCEPTS]
    for concept, job in zip(CONCEPTS, jobs):
        results[concept]["recommended"] = job.result()
    return results


def target_loss(results: dict[str, Result]) -> float:
    """Return the loss that the strongest peer ends with, after all of its work."""
    return mean_curve(results["strongest peer"])[1]


def write_results(folder: Path, results: dict[str, dict[str, Result]], untrained: dict[str, dict[str, float]]) -> None:
    """Write and print each concept's table, and the work that the recommended settings needed."""
    sections = []
    needed = {}
    for concept in CONCEPTS:
        sections.append(f"**A {concept}**\n\n{table(results[concept], untrained[concept])}")
        work = work_to_reach(mean_curve(results[concept]["recommended"]), target_loss(results[concept]))
        needed[concept] = round(work, 3) if work < math.inf else None
    text = "\n\n".join(sections)
    (folder / "table.md").write_text(f"{text}\n")
    (folder / "result.json").write_text(json.dumps(needed))
    print(f"{text}\n\nrecommended: {json.dumps(needed)}. See table.md and result.json in {folder}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, metavar="FOLDER", help="take the scenes from the videos in here")
    parser.add_argument("--folder", type=Path, default=Path("runs/quality"), help="for the results (runs/quality)")
    args = parser.parse_args(argv)

    # Other footage, or another length of pretraining, gets a folder of its own.
    footage = load_footage(args.footage)
    key = make_key([video.sum().item() for video in footage], PRETRAINING_CLIPS, PRETRAINING_STEPS)
    course = Course(args.folder / key[:12], args.footage)
    course.folder.mkdir(parents=True, exist_ok=True)

    with ProcessPoolExecutor(max_workers=2, mp_context=get_context("spawn"), initializer=_start_process) as pool:
        if not (course.folder / "encoder.pt").exists():
            pool.submit(pretrain, course.folder, footage, PRETRAINING_CLIPS, PRETRAINING_STEPS).result()
        # A run without any work measures the base model.
        flags = f"--learning_rate 1 --seed {SEEDS[0]}"
        base_jobs = {concept: pool.submit(fine_tune, course, concept, flags, work=0) for concept in CONCEPTS}
        results = race_all(pool, course)
    untrained = {concept: job.result() for concept, job in base_jobs.items()}
    write_results(args.folder, results, untrained)


if __name__ == "__main__":
    run_script(main)
