"""The names of the files and folders that a run writes."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..console import say, warn_once
from ..errors import first_few, user_input
from ..toolbox import checkpointing

CONFIG, METRICS, REPORT, CARD = "config.yaml", "metrics.csv", "report.html", "README.md"
BASELINE_FILE = "baseline.json"  # the eval losses before the first step, which has no row
EXTRA_FILE = "extra_weights.safetensors"
SAMPLES, SCRIPT_COPY = "samples", "script_copy"
PLAN, DATA_FINDINGS = "plan.json", "data_findings.txt"
DATA_REPORT, DATA_PICTURES = "data_report.html", "data_report_files"
EXPORTS = ("transformer", "ema", EXTRA_FILE, *(name.split("/")[0] for name in checkpointing.LORA_FILES.values()))
SAMPLE_NAME = re.compile(r"(step-\d{6,}|\d+)-.*-seed\d+(-\w+)?\.mp4")
_NUMBERED = re.compile(r"(checkpoint|export|replaced)-\d+|config\.\d+\.yaml")


def exports_in(folder: Path) -> list[Path]:
    """List the exported files and folders in `folder`."""
    return [folder / name for name in EXPORTS if (folder / name).exists()]


def run_outputs(folder: str, names: Collection[str]) -> set[str]:
    """Pick out the entries of a folder that a run has written, which are not data."""
    outputs = {PLAN, DATA_REPORT, DATA_PICTURES, DATA_FINDINGS}
    if CONFIG in names and (METRICS in names or "replaced-1" in names):
        outputs |= {CONFIG, METRICS, REPORT, BASELINE_FILE, SCRIPT_COPY, *EXPORTS, *filter(_NUMBERED.fullmatch, names)}
    if "logs" in Path(folder).parts:
        outputs |= {name for name in names if name.startswith(("events.out.tfevents.", "wandb"))}
    if os.path.basename(folder) == SAMPLES:
        outputs |= set(filter(SAMPLE_NAME.fullmatch, names))
    return outputs.intersection(names)


def move_aside(folder: Path, paths: Sequence[Path]) -> None:
    """Move these, which are inside `folder`, into a new `replaced-N/` there. Nothing is deleted."""
    if not paths:
        return
    aside = next(path for n in itertools.count(1) if not (path := folder / f"replaced-{n}").exists())
    for path in paths:
        target = aside / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        checkpointing.move(path, target)
    say(f"moved {first_few([path.relative_to(folder).as_posix() for path in paths], 6)} to {aside}")


@contextmanager
def exclusive(path: Path, refusal: str, is_reentrant: bool = False) -> Iterator[None]:
    """Hold a lock on this file, or raise if another process has it. Where there are no locks, warn and go on."""
    with ExitStack() as stack:
        with user_input():
            is_held = stack.enter_context(checkpointing.locked(path, refusal, is_reentrant))
        if not is_held:
            warn_once(f"the file system of {path.parent} has no locks, so do not work there twice at once")
        yield
