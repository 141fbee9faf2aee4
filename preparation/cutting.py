"""Give each new file of the folder its rows in the table. A file that has been cut is not cut again unasked."""

import base64
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from trainer.console import progress, say, warn
from trainer.data.clips import Clip
from trainer.data.prepared import Entry, Record, caption_of
from trainer.data.shots import Stretch, find_stretches, is_repeat, photo_stretch, repeat_tolerance, whole_stretch
from trainer.data.watching import Seen, measure_activity, watch
from trainer.errors import UserError, bullets, plural
from trainer.files.video import header_seconds, read_frames, scan_video, timed_frames

from .framing import Window, fit_window
from .inventory import take_inventory
from .record import COPY_OF, Rules, Target, add_to_record, claim_folder
from .table import CANNOT_HOLD, Row, Table, change_table, has_range, name_of, saving_now_and_then


def cut_new_files(
    root: Path,
    seconds: float,
    encoding: str | None = None,
    rules: Rules | None = None,
    cut_again: Collection[str] | None = None,
    target: Target | None = None,
) -> list[str]:
    """Add rows for the new files. Returns a line for each that could not be added, which is tried again next time."""
    rules = rules or Rules()
    target = target or Target()
    faults = []
    with claim_folder(root):
        record, new = take_inventory(root, seconds, encoding, rules.stored, cut_again, _looks_like)
        known = _Signatures(record)
        waiting = {name: entry["rows"] for name, entry in record.items() if entry.get("rows")}  # for the table
        sizes = [os.path.getsize(clip.path) if os.path.isfile(clip.path) else 0 for clip in new]
        with (
            saving_now_and_then(partial(_add_rows, root, encoding, waiting)) as save_if_due,
            progress("finding shots", sum(sizes), unit="B", unit_scale=True, leave=False, delay=0 if new else 1) as bar,
        ):
            for clip, size in zip(new, sizes):
                done = bar.n
                try:
                    stretches, seen = _stretches(clip, seconds, rules, partial(_advance, bar, done, size))
                except (UserError, OSError) as error:
                    faults.append(f"{clip.name} {getattr(error, 'strerror', None) or error}")
                    continue
                finally:
                    _advance(bar, done, size, 1)
                if not rules.keep_whole:
                    stretches = [known.checked(clip.name, stretch) for stretch in stretches]
                windows = [fit_window(s, seen, target, rules.keep_whole) for s in stretches if not s.problem]
                entry = _entry(clip, seconds, rules, stretches, windows)
                add_to_record(root, [entry])
                waiting[clip.name] = entry["rows"]
                say(_describe(clip, stretches, windows))
                save_if_due()
    return faults + [f"the name or the caption of {name} {CANNOT_HOLD}" for name in waiting]


def _advance(bar: tqdm, done: int, size: int, share: float) -> None:
    bar.update(done + int(size * share) - bar.n)


class _Signatures:
    """The windows that have been kept, by their brightness, so that a new one is compared with only some."""

    def __init__(self, record: Record) -> None:
        self.places: dict[tuple[int, int], list[str]] = defaultdict(list)
        self.pictures: dict[tuple[int, int], bytearray] = defaultdict(bytearray)
        for name, entry in record.items():
            for start, text in entry["signatures"]:
                self._keep(name, start, base64.b64decode(text))

    def checked(self, name: str, stretch: Stretch) -> Stretch:
        """Mark a window as a copy, or else keep it."""
        if stretch.problem:
            return stretch
        ours, (length, level) = np.frombuffer(stretch.signature, np.uint8)[None], self._key(stretch.signature)
        most = repeat_tolerance(stretch.signature) * length
        for key in [(length, near) for near in range(level - 2, level + 3) if (length, near) in self.places]:
            earlier = np.frombuffer(self.pictures[key], np.uint8).reshape(-1, length)
            distances, nearest = cv2.batchDistance(ours, earlier, cv2.CV_32S, normType=cv2.NORM_L1, K=1)
            del earlier  # a bytearray cannot grow while it is viewed
            if distances.item() <= most:
                return stretch._replace(problem=f"{COPY_OF}{self.places[key][nearest.item()]}")
        self._keep(name, stretch.start, stretch.signature)
        return stretch

    def _keep(self, name: str, start: float, signature: bytes) -> None:
        self.places[self._key(signature)].append(f"{name} at {start:.1f} s" if start else name)
        self.pictures[self._key(signature)] += signature

    @staticmethod
    def _key(signature: bytes) -> tuple[int, int]:
        return len(signature), sum(signature) // len(signature)


def _stretches(
    clip: Clip, seconds: float, rules: Rules, on_progress: Callable[[float], object]
) -> tuple[list[Stretch], Seen]:
    """Watch a file. Returns its windows and what is left out between them, and all that was seen."""
    scan = scan_video(clip.path, seconds=0)
    size = (scan.height, scan.width)
    if len(scan.times) > 1:
        length = header_seconds(clip.path) or float("inf")
        seen = watch(timed_frames(clip.path), None, lambda time: on_progress(min(1, time / length)))
        return [whole_stretch(seen)] if rules.keep_whole else find_stretches(seen, seconds, rules.shortest), seen
    if not rules.takes_stills:
        return [Stretch(0, 0, "a still, from which an image-to-video model learns nothing")], Seen(size)
    pixels = read_frames(clip.path, [0], size)[0]
    photo = photo_stretch(pixels)
    seen = Seen(size, times=[0], frames=[0], activity={0: measure_activity(pixels.permute(1, 2, 0).numpy())})
    return [photo._replace(problem="") if rules.keep_whole else photo], seen


def _looks_like(clip: Clip, entry: Entry) -> bool:
    """Whether a file still gives an entry's windows, as it does when only its tags have been edited."""
    if not entry["signatures"]:
        return False
    try:
        stretches, _ = _stretches(clip, entry["seconds"], Rules(*entry.get("rules") or ()), float)
    except (UserError, OSError):
        return False
    now = {round(stretch.start, 2): stretch.signature for stretch in stretches}
    found = [is_repeat(base64.b64decode(text), now.get(round(start, 2), b"")) for start, text in entry["signatures"]]
    return all(found) if "digest" in entry else any(found)  # an entry without one was made by other detectors


def _add_rows(root: Path, encoding: str | None, waiting: dict[str, list[Row]], attempts: int) -> None:
    """Add the waiting files' rows to the table, and take those files out of `waiting`.

    A person's row for a whole file becomes its first window, and passes its other cells to the rest.
    """

    def add(table: Table) -> None:
        own: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(table.rows):
            own[name_of(root, row)].append(index)
        for name, windows in waiting.items():
            if not all(map(table.can_hold, windows)):
                continue
            if not own[name]:
                table.new_rows += windows
            elif not windows:
                warn(f"{name} has nothing usable, but keeps the row that you gave it")
            elif len(own[name]) == 1 and not has_range(table.rows[own[name][0]]):
                given = {column: cell for column, cell in table.rows[own[name][0]].items() if column and cell.strip()}
                if cells := {column: cell for column, cell in windows[0].items() if cell and column not in given}:
                    table.new_cells[own[name][0]] = cells
                table.new_rows += [window | given for window in windows[1:]]

    if waiting:
        table = change_table(root, encoding, add, attempts)
        added = [name for name, windows in waiting.items() if all(map(table.can_hold, windows))]
        add_to_record(root, [{"name": name, "rows": []} for name in added if waiting.pop(name)])


def _entry(clip: Clip, seconds: float, rules: Rules, stretches: list[Stretch], windows: list[Window]) -> Entry:
    kept = [stretch for stretch in stretches if not stretch.problem]
    return {
        "name": clip.name,
        "seconds": seconds,
        "rules": rules.stored,
        "signatures": [(s.start, base64.b64encode(s.signature).decode()) for s in kept],
        "left_out": [(round(s.start, 2), round(s.end, 2), s.problem) for s in stretches if s.problem],
        "rows": [window.row(clip.name) | {"caption": caption_of(clip)} for window in windows],
    }


def _describe(clip: Clip, stretches: list[Stretch], windows: list[Window]) -> str:
    """Say what training will get of a file, and what is left out."""
    crops = "".join(f", cropped to {crop}" for crop in dict.fromkeys(window.crop for window in windows) if crop)
    if lost := max((window.lost_share for window in windows), default=0):
        crops += f", which loses {lost:.0%} of the picture"
    if not stretches[-1].end:
        return f"{clip.name}: a still{crops}" if windows else f"{clip.name}: left out, as it is {stretches[0].problem}"
    used = sum(window.trained_seconds for window in windows)
    lines = [f"left out {s.start:.1f} to {s.end:.1f} s: {s.problem}" for s in stretches if s.problem]
    summary = f"{clip.name}: {plural(len(windows), 'window')}, {used:.1f} of {stretches[-1].end:.1f} s{crops}"
    return summary + bullets(lines, len(lines))
