"""The videos in report.html."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ..files.video import read_tags

# As in step-000500-0-a-cat-seed42 for a sample, and step-000500-0-beach-1f2e3d-score0-restored for a score's video.
_VIDEO_NAME = re.compile(
    r"step-(?P<step>\d+)-(?P<index>\d+)-(?P<name>(?P<label>.*)-(?P<kind>seed|score)(?P<number>\d+)(-(?P<suffix>\w+))?)"
)


class _Sample(NamedTuple):
    step: int
    prompt_index: int
    path: Path


def samples_section(folder: Path) -> Iterator[str]:
    """Yield the HTML of the samples, and then that of the videos from a script's `score`."""
    yield from _section(folder, "Samples", kind="seed")
    yield from _section(folder, "Videos that the script's score made at each eval", kind="score")


def _section(folder: Path, title: str, kind: str) -> Iterator[str]:
    """Yield a row for each video of this kind, with all its steps, also if a resumed run no longer makes that video."""
    rows: dict[str, list[_Sample]] = {}  # by name and not by index, since a resume may move a prompt in the list
    for path in sorted(folder.glob("samples/step-*.mp4")):
        match = _VIDEO_NAME.fullmatch(path.stem)
        if match and match["kind"] == kind:
            rows.setdefault(match["name"], []).append(_Sample(int(match["step"]), int(match["index"]), path))
    if rows:
        yield f"<h2>{title}</h2>"

    def latest_first(name: str) -> tuple[int, int]:
        latest = rows[name][-1]
        return -latest.step, latest.prompt_index

    for name in sorted(rows, key=latest_first):
        yield from _sample_row(folder, rows[name])


def _heading(path: Path, tags: Mapping[str, Any]) -> tuple[str, str]:
    """Return a video's prompt or eval clip, and its small print. A video without tags has only its file's name."""
    match = _VIDEO_NAME.fullmatch(path.stem)
    assert match
    label = match["label"].replace("-", " ")
    if match["kind"] == "score":
        name = tags.get("score") or match["suffix"] or match["number"]
        return f"Eval clip {tags.get('clip') or label}", f"the video named {name}"
    details = [f"seed {match['number']}"]
    if tags.get("image"):
        details.append(tags["image"])
    if match["suffix"]:  # a script's `sample` may return several videos
        details.append(f"the video named {match['suffix']}")
    return tags.get("prompt") or label, ", ".join(details)


def _sample_row(folder: Path, samples: Sequence[_Sample]) -> Iterator[str]:
    """Yield the HTML of one video at each of its steps, under its heading."""
    all_tags = [_cached_tags(sample.path, sample.path.stat().st_mtime_ns) for sample in samples]
    heading, details = _heading(samples[-1].path, all_tags[-1])
    yield f'<h3>{escape(heading)} <span class="soft">{escape(details)}</span></h3><div class="strip">'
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
