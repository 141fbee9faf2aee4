"""A race to the same adapter: how much work does each recipe need to reach the loss that the usual one ends with?

    python -m tools.quality                    # on generated clips, in about an hour on two cores
    python -m tools.quality --footage videos   # on windows of your own videos

It pretrains a small 5b on camera pans, and teaches adapters a new look and a new motion. Work is counted at the
published 5b's prices. To enter a recipe, add its flags to `ENTRIES`. Finished runs are kept and not repeated.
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
from tools.race.runs import Course, fine_tune, load_footage
from trainer.console import progress, quiet_libraries, run_script
from trainer.data.cache import make_key
from trainer.model.lora import BLOCK_TARGETS
from trainer.reports.html import COLOURS, line_chart

SEEDS, PRETRAINING_CLIPS, PRETRAINING_STEPS = (0, 1, 2), 2000, 4000
GOAL, LEAST, MOST = 0.47, 0.05, 1  # shares of the peers' work
FEED_FORWARD = f"--target_modules {' '.join(BLOCK_TARGETS)}"
DECAY = "--lr_scheduler linear --lr_warmup_steps 20"
PLAIN = f"{FEED_FORWARD} {DECAY} --max_grad_norm 0.01 --adam_beta1 0.5"
# The default rank, 128, is this model's whole width, so no higher rank could help the peers.
ENTRIES = {
    "peers": "",
    "peers at rank 64": "--rank 64",
    "averaged weights": "--use_ema --ema_power 0.75",
    "feed-forward": FEED_FORWARD,
    "decay": DECAY,
    "feed-forward, decay": f"{FEED_FORWARD} {DECAY}",
    "best plain": PLAIN,
    "recommended": f"{PLAIN} --frame_schedule 7:0.7",
    "recommended, log-normal": f"{PLAIN} --frame_schedule 7:0.7 --timestep_sampler log_normal",
}
SHOWN = ("peers", "best plain", "recommended")  # in the figure


class Result(NamedTuple):
    rate: float
    losses: dict[float, list[float]]  # by work, one for each seed. Each is the end of a whole run of that length
    motion: list[float]  # in samples, at the work that the rate was tuned for


def race(course: Course, concept: str, name: str, target: float | None = None) -> Result:
    """Tune an entry's rate, and halve or double its work until its mean loss lies on both sides of `target`.

    Without a target it does the peers' whole work.
    """

    def run(work: float, rate: float, seed: int) -> dict[str, float]:
        flags = f"{ENTRIES[name]} --learning_rate {rate} --seed {seed}"
        return fine_tune(course, concept, flags, work, judge=work == first)

    first, rate = GOAL if target else 1, 2e-3 if DECAY in ENTRIES[name] else 1e-3
    while (best := min((rate, rate / 2, rate * 2), key=lambda tried: run(first, tried, SEEDS[0])["loss"])) != rate:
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
    target = mean_curve(results["peers"])[1]
    lines = ["| Entry | Rate | Work | Held-out loss (range) | Motion in samples | Work to the peers' loss |"]
    lines += ["|---" * 6 + "|", f"| the base | | 0 | {base['loss']:.4f} | {base['motion']:.2f} | |"]
    for name, result in results.items():
        work = GOAL if GOAL in result.losses else 1
        losses, needed = result.losses[work], work_to_reach(mean_curve(result), target)
        loss = f"{fmean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})"
        reached = f"{needed:.2f}" if needed < math.inf else f"over {max(result.losses):g}"
        lines.append(f"| {name} | {result.rate:g} | {work:g} | {loss} | {fmean(result.motion):.2f} | {reached} |")
    return "\n".join(lines)


def figure(results: dict[str, dict[str, Result]]) -> str:
    """Draw the mean loss against the work, with the concepts side by side. The peers' final loss is a level line."""
    parts = []
    for place, (concept, entries) in enumerate(results.items()):
        curves = {name: list(mean_curve(entries[name]).items()) for name in SHOWN}
        curves["peers"].insert(0, (0, curves["peers"][-1][1]))
        chart = line_chart(curves, "work, as a share of the peers'", hover=False)
        legend = f'<text x="4" y="12">{concept}: held-out loss at the end of a run, mean of {len(SEEDS)} seeds</text>'
        for row, (name, colour) in enumerate(zip(["the peers' final loss", *SHOWN[1:]], COLOURS)):
            legend += f'<text x="386" y="{34 + 13 * row}" text-anchor="end" fill="{colour}">{name}</text>'
        chart = chart.replace("<svg ", f'<svg x="{410 * place}" width="410" height="216" ')
        parts.append(chart.replace("</svg>", f"{legend}</svg>"))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 216" style="background: white">'
    return f"{opening}{''.join(parts)}</svg>\n"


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
        bases = {concept: pool.submit(fine_tune, course, concept, "--learning_rate 1", 0, True) for concept in CONCEPTS}
        targets: dict[str, float] = {}
        with progress("racing", len(ENTRIES) * len(CONCEPTS)) as bar:
            peers = [name for name in ENTRIES if name.startswith("peers")]
            for names in (peers, [name for name in ENTRIES if name not in peers]):
                jobs = {(c, n): pool.submit(race, course, c, n, targets.get(c)) for n, c in product(names, CONCEPTS)}
                for (concept, name), job in jobs.items():
                    results[concept][name] = job.result()
                    bar.update()
                targets = {concept: mean_curve(results[concept]["peers"])[1] for concept in CONCEPTS}
        ours = {concept: mean_curve(results[concept]["recommended"])[GOAL] for concept in CONCEPTS}
        for concept, job in {c: pool.submit(race, course, c, "best plain", ours[c]) for c in CONCEPTS}.items():
            results[concept]["best plain"].losses.update(job.result().losses)

    text = "\n\n".join(f"**A {c}**\n\n{table(results[c], bases[c].result())}" for c in CONCEPTS)
    for concept in CONCEPTS:
        plain = work_to_reach(mean_curve(results[concept]["best plain"]), ours[concept])
        text += f"\n\nFor the {concept}, best plain needs {plain:.2f} to match the recommended run of {GOAL}."
    needed = {c: work_to_reach(mean_curve(results[c]["recommended"]), targets[c]) for c in CONCEPTS}
    numbers = {concept: round(work, 3) if work < math.inf else None for concept, work in needed.items()}
    (args.folder / "table.md").write_text(f"{text}\n")
    (args.folder / "quality.svg").write_text(figure(results))
    (args.folder / "result.json").write_text(json.dumps(numbers))
    print(f"{text}\n\nrecommended: {json.dumps(numbers)}. See table.md, quality.svg and result.json in {args.folder}")


if __name__ == "__main__":
    run_script(main)
