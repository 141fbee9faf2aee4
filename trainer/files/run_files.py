"""The names of the files and folders that a run writes."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..console import say, warn_once
from ..errors import first_few, user_input
from ..toolbox import checkpointing

CONFIG = "config.yaml"
METRICS = "metrics.csv"
REPORT = "report.html"
CARD = "README.md"
BASELINE_FILE = "baseline.json"  # the eval losses before the first step, which has no row
EXTRA_FILE = "extra_weights.safetensors"
SAMPLES = "samples"
SCRIPT_COPY = "script_copy"
PLAN = "plan.json"
DATA_FINDINGS = "data_findings.txt"
DATA_REPORT = "data_report.html"
DATA_PICTURES = "data_report_files"

_ADAPTER_EXPORTS = [name.split("/")[0] for name in checkpointing.LORA_FILES.values()]  # peft's is a folder
EXPORTS = ("transformer", "ema", EXTRA_FILE, *_ADAPTER_EXPORTS)
SAMPLE_NAME = re.compile(r"(step-\d{6,}|\d+)-.*-seed\d+(-\w+)?\.mp4")
_SCORED_VIDEO_NAME = re.compile(r"(step-\d{6,}|eval)-.*-score\d+(-\w+)?\.mp4")
_NUMBERED = re.compile(r"(checkpoint|export|replaced)-\d+|config\.\d+\.yaml")


def exports_in(folder: Path) -> list[Path]:
    """List the exported files and folders in `folder`."""
    return [folder / name for name in EXPORTS if (folder / name).exists()]


def run_outputs(folder: str, names: Collection[str]) -> set[str]:
    """Return the names among a folder's entries that a run has written, and that are therefore not data."""
    outputs = {PLAN, DATA_REPORT, DATA_PICTURES, DATA_FINDINGS}
    is_run_folder = CONFIG in names and (METRICS in names or "replaced-1" in names)
    if is_run_folder:
        outputs |= {CONFIG, METRICS, REPORT, BASELINE_FILE, SCRIPT_COPY, *EXPORTS}
        outputs |= {name for name in names if _NUMBERED.fullmatch(name)}
    if "logs" in Path(folder).parts:
        outputs |= {name for name in names if name.startswith(("events.out.tfevents.", "wandb"))}
    if os.path.basename(folder) == SAMPLES:
        outputs |= {name for name in names if SAMPLE_NAME.fullmatch(name) or _SCORED_VIDEO_NAME.fullmatch(name)}
    return outputs.intersection(names)


def move_aside(folder: Path, paths: Sequence[Path]) -> None:
    """Move these paths, which are inside `folder`, into a new `replaced-N/` there. Nothing is deleted."""
    if not paths:
        return
    number = 1
    while (folder / f"replaced-{number}").exists():
        number += 1
    aside = folder / f"replaced-{number}"

    for path in paths:
        target = aside / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        checkpointing.move(path, target)
    names = [path.relative_to(folder).as_posix() for path in paths]
    say(f"moved {first_few(names, 6)} to {aside}")


@contextmanager
def exclusive(path: Path, refusal: str, is_reentrant: bool = False) -> Iterator[None]:
    """Hold a lock on this file, or raise if another process has the lock. Without locks, warn and go on."""
    with ExitStack() as stack:
        with user_input():
            is_held = stack.enter_context(checkpointing.locked(path, refusal, is_reentrant))
        if not is_held:
            warn_once(f"the file system of {path.parent} has no locks, so do not work there twice at once")
        yield
