"""A race to the same adapter: how much work do our settings need to reach the loss that a tuned AdamW ends with?

    python -m tools.quality                    # on generated clips, in about 36 minutes on two cores
    python -m tools.quality --footage videos   # on windows of your own videos

It has three courses. In `look` and `motion`, adapters teach a small 5b that we pretrain on camera pans, and work is
counted at the published 5b's prices. In `pretrained`, they teach the look to google/ddpm-cifar10-32, which is
downloaded. One seed and one set of held-out clips choose the settings. The figures come from other seeds, on other
clips. To enter settings, add their flags to `OURS`. Finished runs are kept and not repeated.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tools.race import pretrained
from tools.race.base import PRETRAINING_RATE, pretrain, tune_process
from tools.race.runs import TUNING_SEED, Course, fine_tune, load_footage
from tools.race.search import RATES, Choice, choice, search
from trainer import UserError
from trainer.console import progress, quiet_libraries, run_script
from trainer.data.cache import make_key
from trainer.model.lora import BLOCK_TARGETS

SEEDS = (1, 2)
PRETRAINING_CLIPS = 2000
PRETRAINING_STEPS = 4000

# Work is a share of the peer's work. Our rate is tuned at each course's goal.
GOALS = {"look": 0.4, "motion": 0.4, "pretrained": 0.5}
MIN_WORK = 0.1
MAX_WORK = 2.5

# On the clips, every entry adapts these layers. The course `pretrained` has layers of its own, and no frames.
LAYERS = f"--target_modules {' '.join(BLOCK_TARGETS)}"
COSINE = "--lr_scheduler cosine"
LINEAR = "--lr_scheduler linear"
ROOT_DECAY = "--lr_scheduler polynomial --lr_power 0.5"
PEER = "tuned AdamW"
OURS = {
    "recommended": f"--optimizer muon {ROOT_DECAY}",
    "with a frame schedule": f"--optimizer muon --frame_schedule 7:0.7 {ROOT_DECAY}",
}


class Result(NamedTuple):
    """How one entry did on one course."""

    flags: str  # those that the search chose, with our rate at the goal
    runs: dict[float, list[dict[str, float]]]  # by work, one for each seed. Each is a whole run of that length


def measure(course: Course, concept: str, flags: str, work: float, seed: int) -> dict[str, float]:
    """Return the measurements of one run with these flags."""
    return fine_tune(course, concept, f"{LAYERS} {flags} --seed {seed}", work)


def race_peer(course: Course, concept: str) -> Result:
    """Return AdamW's runs for all of the work, with the rate, betas, decay and warm-up that suit this course best."""
    steps = course.pretrained_steps if concept == "pretrained" else course.steps
    choices = [
        choice("learning_rate", RATES, start=8e-3),
        choice("adam_beta1", [0.95, 0.9, 0.7, 0.5, 0], start=0.9),
        Choice([COSINE, LINEAR, ROOT_DECAY], start=COSINE),
        choice("adam_beta2", [0.6, 0.8, 0.95, 0.99, 0.999], start=0.95),
        choice("lr_warmup_steps", [0, steps // 10, 3 * steps // 10], start=steps // 10),
    ]
    flags = search(choices, lambda flags: measure(course, concept, flags, 1, TUNING_SEED)["loss"])
    return Result(flags, {1: [measure(course, concept, flags, 1, seed) for seed in SEEDS]})


def race_ours(course: Course, concept: str, flags: str, target: float) -> Result:
    """Return an entry's runs, at lengths from the goal on until their mean loss has been on both sides of `target`.

    Only the rate is tuned for the course, since a user gets the other settings as they are. A longer run wants a lower
    rate, and a search at each length would take too long. So the rate falls as the square root of the length.
    """
    goal = GOALS[concept]
    rates = choice("learning_rate", RATES, start=32e-3 if concept == "pretrained" else 16e-3)
    rate_flag = search([rates], lambda rate: measure(course, concept, f"{flags} {rate}", goal, TUNING_SEED)["loss"])
    rate_at_goal = float(rate_flag.removeprefix("--learning_rate "))

    runs: dict[float, list[dict[str, float]]] = {}
    work = goal
    doublings = 0.0
    while work not in runs and MIN_WORK <= work <= MAX_WORK:
        rate = rate_at_goal * (goal / work) ** 0.5
        runs[work] = [measure(course, concept, f"{flags} --learning_rate {rate:g}", work, seed) for seed in SEEDS]
        has_reached = fmean(run["loss"] for run in runs[work]) <= target
        doublings += -0.5 if has_reached else 0.5
        work = round(goal * 2**doublings, 2)
    return Result(f"{flags} {rate_flag}", runs)


def race(course: Course, concept: str) -> dict[str, Result]:
    """Return the results of the untrained base, the peer and our entries on one course."""
    untrained = measure(course, concept, "--learning_rate 1", work=0, seed=SEEDS[0])
    results = {"the base": Result("", {0: [untrained]}), PEER: race_peer(course, concept)}
    target = mean_curve(results[PEER])[1]
    for name, flags in OURS.items():
        results[name] = race_ours(course, concept, flags, target)
    return results


def mean_curve(result: Result, measurement: str = "loss") -> dict[float, float]:
    """Return a measurement by work, from the least work on, averaged over the seeds."""
    curve = {}
    for work in sorted(result.runs):
        curve[work] = fmean(run[measurement] for run in result.runs[work])
    return curve


def at_equal_loss(result: Result, target: float) -> dict[str, float] | None:
    """Return the work, and any motion in samples, where the mean loss falls to `target`. None if it never does.

    Both are interpolated between the two runs on either side, the work in its logarithm.
    """
    losses = mean_curve(result)
    enough = [work for work, loss in losses.items() if loss <= target]
    if not enough:
        return None
    after = min(enough)
    before = max((work for work in losses if work < after), default=after)
    share = 0.0
    if before < after:
        share = (losses[before] - target) / (losses[before] - losses[after])

    point = {"work": before * (after / before) ** share}
    if "motion" in result.runs[after][0]:
        motions = mean_curve(result, "motion")
        point["motion"] = motions[before] + share * (motions[after] - motions[before])
    return point


def table(results: dict[str, Result]) -> str:
    """Return one course's results as Markdown."""
    target = mean_curve(results[PEER])[1]
    lines = ["| Entry | Flags | Work | Held-out loss (range) | Motion in samples (range) |", "|---|---|---|---|---|"]
    for name, result in results.items():
        for work, runs in sorted(result.runs.items()):
            loss = _mean_and_range([run["loss"] for run in runs], digits=5)
            motion = _mean_and_range([run["motion"] for run in runs if "motion" in run], digits=2)
            lines.append(f"| {name} | {result.flags} | {work:g} | {loss} | {motion} |")
        point = at_equal_loss(result, target)
        if name in OURS and point:
            motion = f"{point['motion']:.2f}" if "motion" in point else ""
            lines.append(f"| {name}, at the peer's loss | | {point['work']:.2f} | {target:.5f} | {motion} |")
    return "\n".join(lines)


def _mean_and_range(values: list[float], digits: int) -> str:
    if not values:
        return ""
    return f"{fmean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def write_results(folder: Path, results: dict[str, dict[str, Result]]) -> None:
    """Write and print each course's table, and the work that the recommended settings needed."""
    sections = [
        f"The base of `look` and `motion` was pretrained with AdamW, for {PRETRAINING_STEPS} steps. "
        f"That of `pretrained` is {pretrained.MODEL}, an image model, on which --frame_schedule does nothing."
    ]
    needed = {}
    for concept, entries in results.items():
        sections.append(f"**{concept}**\n\n{table(entries)}")
        point = at_equal_loss(entries["recommended"], target=mean_curve(entries[PEER])[1])
        needed[concept] = round(point["work"], 3) if point else None
    text = "\n\n".join(sections)
    (folder / "table.md").write_text(f"{text}\n")
    (folder / "result.json").write_text(json.dumps(needed))
    print(f"{text}\n\nrecommended: {json.dumps(needed)}. See table.md and result.json in {folder}")


def _start_process() -> None:
    quiet_libraries()
    tune_process()


def open_course(folder: Path, footage: Path | None) -> Course:
    """Return the course in a folder under `folder`. Other footage, or another pretraining, gets another folder."""
    checksums = [video.sum().item() for video in load_footage(footage)]
    key = make_key(checksums, "adamw", PRETRAINING_RATE, PRETRAINING_CLIPS, PRETRAINING_STEPS)
    course = Course(folder / key[:12], footage)
    course.folder.mkdir(parents=True, exist_ok=True)
    return course


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, metavar="FOLDER", help="take the scenes from the videos in here")
    parser.add_argument("--folder", type=Path, default=Path("runs/quality"), help="for the results (runs/quality)")
    parser.add_argument("--workers", type=int, default=2, metavar="N", help="processes, each on one core (2)")
    args = parser.parse_args(argv)
    if args.workers < 1:
        raise UserError(f"--workers must be 1 or more, not {args.workers}")
    course = open_course(args.folder, args.footage)
    pretrained.download()

    with ProcessPoolExecutor(args.workers, mp_context=get_context("spawn"), initializer=_start_process) as pool:
        # This course is the longest and needs no base of ours, so it runs beside the pretraining.
        jobs = {"pretrained": pool.submit(race, course, "pretrained")}
        if not (course.folder / "encoder.pt").exists():
            footage = load_footage(args.footage)
            pool.submit(pretrain, course.folder, footage, PRETRAINING_CLIPS, PRETRAINING_STEPS).result()
        for concept in ("look", "motion"):
            jobs[concept] = pool.submit(race, course, concept)

        results = {}
        with progress("racing", len(GOALS)) as bar:
            for concept in GOALS:
                results[concept] = jobs[concept].result()
                bar.update()
    write_results(args.folder, results)


if __name__ == "__main__":
    run_script(main)
