"""The videos in report.html."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ..files.video import read_tags


class _Sample(NamedTuple):
    step: int
    prompt_index: int
    path: Path


def samples_section(folder: Path) -> Iterator[str]:
    """Show a row of videos for each prompt and seed, also for those that a resumed run no longer samples."""
    rows: dict[str, list[_Sample]] = {}  # by the prompt's words and the seed, since a resume may move it in the list
    for path in sorted(folder.glob("samples/step-*.mp4")):
        if match := re.fullmatch(r"step-(\d+)-(\d+)-(.*-(?:seed|score).*)", path.stem):
            step, prompt_index, name = match.groups()
            rows.setdefault(name, []).append(_Sample(int(step), int(prompt_index), path))
    if rows:
        yield "<h2>Samples</h2>"

    def latest_first(name: str) -> tuple[int, int]:
        latest = rows[name][-1]
        return -latest.step, latest.prompt_index

    for name in sorted(rows, key=latest_first):
        yield from _sample_row(folder, name, rows[name])


def _sample_row(folder: Path, name: str, samples: Sequence[_Sample]) -> Iterator[str]:
    """Show the videos of one prompt and seed, step by step."""
    label, _, seed = name.rpartition("-seed")
    all_tags = [_cached_tags(sample.path, sample.path.stat().st_mtime_ns) for sample in samples]
    prompt = all_tags[-1].get("prompt") or label.replace("-", " ")  # a video without tags has only its file's name
    details = f"seed {seed}"
    if image := all_tags[-1].get("image"):
        details += f", {image}"
    if score := all_tags[-1].get("score"):  # a video from a script's `score`
        prompt = all_tags[-1]["clip"]
        details = score
    yield f'<h3>{escape(prompt)} <span class="soft">{escape(details)}</span></h3><div class="strip">'
    for sample, tags in zip(samples, all_tags):
        address = quote(sample.path.relative_to(folder).as_posix())
        # With each video's size, the page has its full length before the videos load.
        size = f'width="{tags.get("width")}" height="{tags.get("height")}"'
        yield f'<figure><video src="{address}" {size} controls loop muted playsinline preload="auto"></video>'
        yield f"<figcaption>step {sample.step}</figcaption></figure>"
    yield "</div>"


# The report is rewritten often. `mtime` is in a cache's key, so that only a changed file is read again.
@lru_cache(maxsize=4096)
def _cached_tags(path: Path, mtime: int) -> dict[str, Any]:
    return read_tags(path)
