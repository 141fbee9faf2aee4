"""Give each new file of the folder its rows in the table. A file that has been looked at is never touched again."""

import base64
import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
from tqdm import tqdm

from trainer.console import progress, say, warn
from trainer.data.bars import crop_text, find_edges, shot_bars
from trainer.data.clips import Clip
from trainer.data.shots import Stretch, find_stretches, is_repeat
from trainer.data.watching import THUMBNAIL, is_black, watch
from trainer.errors import UserError, bullets, plural
from trainer.video import header_seconds, read_frames, scan_video

from .stock import caption_of, take_stock
from .table import COPY_OF, Row, add_to_record, name_of, new_row, read_rows, write_rows

_SAVE_EVERY = 2  # seconds


def cut_new_files(root: Path, seconds: float, encoding: str | None = None) -> list[str]:
    """Add rows for the new files. Returns a line for each that could not be read, which is tried again next time."""
    record, new = take_stock(root, seconds, encoding)
    if not new:
        return []

    known = _Signatures(record)
    found: dict[str, list[Row]] = {}
    entries: list[dict[str, Any]] = []
    faults, saved_at = [], time.monotonic()

    def save() -> None:
        if found:
            _add_rows(root, found, encoding)
            add_to_record(root, entries)  # second, so that no file is recorded without its rows
            found.clear()
            entries.clear()

    sizes = [os.path.getsize(clip.path) if os.path.isfile(clip.path) else 0 for clip in new]
    with progress("finding shots", sum(sizes), unit="B", unit_scale=True, leave=False) as bar:
        try:
            for clip, size in zip(new, sizes):
                done = bar.n
                try:
                    stretches = _stretches(clip, seconds, partial(_advance, bar, done, size))
                except (UserError, OSError) as error:
                    faults.append(f"{clip.name} {getattr(error, 'strerror', None) or error}")
                    continue
                finally:
                    _advance(bar, done, size, 1)
                stretches = [known.checked(clip.name, stretch) for stretch in stretches]
                found[clip.name] = _rows(clip, stretches)
                entries.append(_entry(clip, size, seconds, stretches))
                say(_describe(clip, stretches))
                if time.monotonic() > saved_at + _SAVE_EVERY:
                    save()
                    saved_at = time.monotonic()
        finally:
            save()
    return faults


def _advance(bar: tqdm, done: int, size: int, share: float) -> None:
    bar.update(done + int(size * share) - bar.n)


class _Signatures:
    """The windows that have been kept, by their brightness, so that a new one is compared with only a few."""

    def __init__(self, record: dict[str, dict[str, Any]]) -> None:
        self.kept: dict[int, list[tuple[str, bytes]]] = defaultdict(list)
        for name, entry in record.items():
            for start, text in entry["signatures"]:
                self._keep(name, start, base64.b64decode(text))

    def checked(self, name: str, stretch: Stretch) -> Stretch:
        if stretch.problem:
            return stretch
        level = sum(stretch.signature) // len(stretch.signature)
        for where, earlier in (pair for near in range(level - 2, level + 3) for pair in self.kept[near]):
            if is_repeat(stretch.signature, earlier):
                return stretch._replace(problem=f"{COPY_OF}{where}")
        self._keep(name, stretch.start, stretch.signature)
        return stretch

    def _keep(self, name: str, start: float, signature: bytes) -> None:
        self.kept[sum(signature) // len(signature)].append((f"{name} at {start:.1f} s" if start else name, signature))


def _stretches(clip: Clip, seconds: float, on_progress: Callable[[float], object]) -> list[Stretch]:
    scan = scan_video(clip.path, seconds=0)
    if len(scan.times) > 1:
        length = header_seconds(clip.path) or float("inf")
        return find_stretches(watch(clip.path, lambda time: on_progress(min(1, time / length))), seconds)
    pixels = read_frames(clip.path, [0], (scan.height, scan.width))[0].permute(1, 2, 0).contiguous().numpy()
    crop = crop_text(shot_bars([find_edges(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))]), (scan.height, scan.width))
    small = cv2.resize(pixels, THUMBNAIL, interpolation=cv2.INTER_AREA)
    return [Stretch(0, 0, "black" if is_black(pixels) else "", crop, small.tobytes())]


def _rows(clip: Clip, stretches: list[Stretch]) -> list[Row]:
    caption = {"caption": caption_of(clip)}
    kept = [stretch for stretch in stretches if not stretch.problem]
    return [new_row(clip.name, s.start, s.end, s.crop) | caption for s in kept]


def _add_rows(root: Path, found: dict[str, list[Row]], encoding: str | None) -> None:
    """Add rows to the table as it is now. A row for a whole file passes its caption and other cells to its windows."""
    rows, waiting = [], dict(found)
    for row in read_rows(root, encoding):
        name = name_of(root, row)
        if not found.get(name) or row["start_seconds"] or row["end_seconds"]:
            rows.append(row)
            if name in found and not found[name]:
                warn(f"{name} has nothing usable, but keeps the row that you gave it")
        else:
            rows += [window | {column: cell for column, cell in row.items() if cell} for window in found[name]]
        waiting.pop(name, None)
    write_rows(root, [*rows, *(row for windows in waiting.values() for row in windows)], encoding)


def _entry(clip: Clip, size: int, seconds: float, stretches: list[Stretch]) -> dict[str, Any]:
    return {
        "name": clip.name,
        "bytes": size,
        "seconds": seconds,
        "signatures": [(s.start, base64.b64encode(s.signature).decode()) for s in stretches if not s.problem],
        "left_out": [(round(s.start, 2), round(s.end, 2), s.problem) for s in stretches if s.problem],
    }


def _describe(clip: Clip, stretches: list[Stretch]) -> str:
    kept = [stretch for stretch in stretches if not stretch.problem]
    crops = "".join(f", cropped to {crop}" for crop in dict.fromkeys(s.crop for s in kept) if crop)
    if not stretches[-1].end:
        return f"{clip.name}: a still{crops}" if kept else f"{clip.name}: left out, as it is {stretches[0].problem}"
    used = sum(stretch.end - stretch.start for stretch in kept)
    lines = [f"left out {s.start:.1f} to {s.end:.1f} s: {s.problem}" for s in stretches if s.problem]
    summary = f"{clip.name}: {plural(len(kept), 'window')}, {used:.1f} of {stretches[-1].end:.1f} s{crops}"
    return summary + bullets(lines, len(lines))
