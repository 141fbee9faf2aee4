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
from trainer.data.prepared import Entry, Record, caption_of, read_entries
from trainer.data.shots import Stretch, find_stretches, is_repeat, photo_stretch, repeat_tolerance, whole_stretch
from trainer.data.watching import Seen, measure_activity, watch
from trainer.errors import UserError, bullets, first_few, plural
from trainer.files.video import header_seconds, read_frames, scan_video, timed_frames

from .framing import Window, fit_window
from .inventory import take_inventory
from .record import COPY_OF, Rules, Target, add_to_record, claim_folder
from .table import CANNOT_HOLD, Row, Table, change_table, has_range, name_of, read_rows, saving_now_and_then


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
        record, new_clips = take_inventory(root, seconds, encoding, rules.stored, cut_again, _looks_like)
        signatures = _Signatures(record)
        # By file name, the rows that are in the record but not yet in the table.
        waiting = {name: entry["rows"] for name, entry in record.items() if entry.get("rows")}
        sizes = [os.path.getsize(clip.path) if os.path.isfile(clip.path) else 0 for clip in new_clips]
        delay = 0 if new_clips else 1
        with (
            saving_now_and_then(partial(_add_rows, root, encoding, waiting)) as save_if_due,
            progress("finding shots", sum(sizes), unit="B", unit_scale=True, leave=False, delay=delay) as bar,
        ):
            for clip, size in zip(new_clips, sizes):
                show_progress = partial(_show_progress, bar, bar.n, size)
                try:
                    stretches, seen = _watch_file(clip, seconds, rules, show_progress)
                except (UserError, OSError) as error:
                    reason = getattr(error, "strerror", None) or error
                    faults.append(f"{clip.name} {reason}")
                    continue
                finally:
                    show_progress(1)

                if not rules.keep_whole:
                    stretches = [signatures.mark_if_copy(clip.name, stretch) for stretch in stretches]
                usable = [stretch for stretch in stretches if not stretch.problem]
                windows = [fit_window(stretch, seen, target, rules.keep_whole) for stretch in usable]
                entry = _record_entry(clip, seconds, rules, stretches, windows)
                add_to_record(root, [entry])
                waiting[clip.name] = entry["rows"]
                say(_describe(clip, stretches, windows))
                save_if_due()
    return faults + [f"the name or the caption of {name} {CANNOT_HOLD}" for name in waiting]


def undo_subject_crops(root: Path, encoding: str | None) -> None:
    """Take prepare.py's unedited crops around a subject out of the table. Black bars stay cropped."""
    record = read_entries(root)

    def undo(table: Table) -> None:
        for index, row in enumerate(table.rows):
            subject_crops = record.get(name_of(root, row), {}).get("subject_crops", {})
            crop = row["crop"].strip()
            if crop in subject_crops:
                table.new_cells[index] = {"crop": subject_crops[crop]}

    table = change_table(root, encoding, undo)
    if table.new_cells:
        say(f"--uncropped undid the crops of {plural(len(table.new_cells), 'row')}")
    still_cropped = {name_of(root, row) for row in read_rows(root, encoding) if row["crop"].strip()}
    if still_cropped:
        say(
            f"these keep a crop: {first_few(sorted(still_cropped), 10)}. It removes black bars, or is not recorded as "
            "prepare.py's own. To drop it, empty its cell"
        )


def _show_progress(bar: tqdm, bytes_before: int, file_size: int, share_done: float) -> None:
    bytes_done = bytes_before + int(file_size * share_done)
    bar.update(bytes_done - bar.n)


class _Signatures:
    """The windows that have been kept, grouped by their brightness, so that a new one is compared with only some."""

    def __init__(self, record: Record) -> None:
        # Both are by `_group`. A group's signatures lie end to end, in the order of its labels.
        self.labels: dict[tuple[int, int], list[str]] = defaultdict(list)
        self.signatures: dict[tuple[int, int], bytearray] = defaultdict(bytearray)
        for name, entry in record.items():
            for start, encoded in entry["signatures"]:
                self._keep(name, start, base64.b64decode(encoded))

    def mark_if_copy(self, name: str, stretch: Stretch) -> Stretch:
        """Give a window a problem if it is a copy of a window that was kept. Otherwise keep it."""
        if stretch.problem:
            return stretch
        original = self._find_original(stretch.signature)
        if original:
            return stretch._replace(problem=f"{COPY_OF}{original}")
        self._keep(name, stretch.start, stretch.signature)
        return stretch

    def _find_original(self, signature: bytes) -> str | None:
        """Return the label of a kept window that has nearly this signature."""
        pixels = np.frombuffer(signature, np.uint8)[None]
        length, brightness = self._group(signature)
        tolerance = repeat_tolerance(signature) * length
        for near_brightness in range(brightness - 2, brightness + 3):
            group = (length, near_brightness)
            if group not in self.labels:
                continue
            kept = np.frombuffer(self.signatures[group], np.uint8).reshape(-1, length)
            distance, nearest = cv2.batchDistance(pixels, kept, cv2.CV_32S, normType=cv2.NORM_L1, K=1)
            del kept  # a bytearray cannot grow while it is viewed
            if distance.item() <= tolerance:
                return self.labels[group][nearest.item()]
        return None

    def _keep(self, name: str, start: float, signature: bytes) -> None:
        group = self._group(signature)
        self.labels[group].append(f"{name} at {start:.1f} s" if start else name)
        self.signatures[group] += signature

    @staticmethod
    def _group(signature: bytes) -> tuple[int, int]:
        """Return a signature's length, which tells stills from videos, and its mean brightness."""
        return len(signature), sum(signature) // len(signature)


def _watch_file(
    clip: Clip, seconds: float, rules: Rules, on_progress: Callable[[float], object]
) -> tuple[list[Stretch], Seen]:
    """Return a file's windows with what is left out between them, and all that was seen.

    `on_progress` gets the share of the file that is done.
    """
    scan = scan_video(clip.path, seconds=0)
    if len(scan.times) <= 1:
        return _look_at_still(clip, (scan.height, scan.width), rules)
    duration = header_seconds(clip.path) or float("inf")
    seen = watch(timed_frames(clip.path), None, lambda time: on_progress(min(1, time / duration)))
    if rules.keep_whole:
        return [whole_stretch(seen)], seen
    return find_stretches(seen, seconds, rules.shortest), seen


def _look_at_still(clip: Clip, size: tuple[int, int], rules: Rules) -> tuple[list[Stretch], Seen]:
    if not rules.takes_stills:
        problem = "a still, from which an image-to-video model learns nothing"
        return [Stretch(0, 0, problem)], Seen(size)
    pixels = read_frames(clip.path, [0], size)[0]
    stretch = photo_stretch(pixels)
    if rules.keep_whole:
        stretch = stretch._replace(problem="")
    activity = measure_activity(pixels.permute(1, 2, 0).numpy())
    return [stretch], Seen(size, times=[0], frames=[0], activity={0: activity})


def _looks_like(clip: Clip, entry: Entry) -> bool:
    """Whether a file still gives an entry's windows, as it does when only its tags have been edited."""
    if not entry["signatures"]:
        return False
    try:
        stretches, _ = _watch_file(clip, entry["seconds"], Rules.of_entry(entry), on_progress=lambda share: None)
    except (UserError, OSError):
        return False
    current = {round(stretch.start, 2): stretch.signature for stretch in stretches}
    matches = []
    for start, encoded in entry["signatures"]:
        matches.append(is_repeat(base64.b64decode(encoded), current.get(round(start, 2), b"")))
    # An entry without a digest was made by other detectors, so not all of its windows will come out the same.
    return all(matches) if "digest" in entry else any(matches)


def _add_rows(root: Path, encoding: str | None, waiting: dict[str, list[Row]], attempts: int) -> None:
    """Add the waiting files' rows to the table, and take those files out of `waiting`."""
    if not waiting:
        return

    def add(table: Table) -> None:
        row_indices: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(table.rows):
            row_indices[name_of(root, row)].append(index)
        for name, windows in waiting.items():
            if not all(map(table.can_hold, windows)):
                continue
            indices = row_indices[name]
            if not indices:
                table.new_rows += windows
            elif not windows:
                warn(f"{name} has nothing usable, but keeps the row that you gave it")
            elif len(indices) == 1 and not has_range(table.rows[indices[0]]):
                _split_user_row(table, indices[0], windows)

    table = change_table(root, encoding, add, attempts)
    updates = []
    for name, windows in list(waiting.items()):
        if all(map(table.can_hold, windows)):
            del waiting[name]
            if windows:
                updates.append({"name": name, "rows": []})
    add_to_record(root, updates)


def _split_user_row(table: Table, index: int, windows: list[Row]) -> None:
    """Turn the user's row for a whole file into the first window, and copy its filled cells to the other windows."""
    user_cells = {column: cell for column, cell in table.rows[index].items() if column and cell.strip()}
    first, *others = windows
    new_cells = {column: cell for column, cell in first.items() if cell and column not in user_cells}
    if new_cells:
        table.new_cells[index] = new_cells
    table.new_rows += [window | user_cells for window in others]


def _record_entry(clip: Clip, seconds: float, rules: Rules, stretches: list[Stretch], windows: list[Window]) -> Entry:
    """Make the record's entry for a file that has been cut."""
    signatures = []
    left_out = []
    for stretch in stretches:
        if stretch.problem:
            left_out.append((round(stretch.start, 2), round(stretch.end, 2), stretch.problem))
        else:
            signatures.append((stretch.start, base64.b64encode(stretch.signature).decode()))
    return {
        "name": clip.name,
        "seconds": seconds,
        "rules": rules.stored,
        "signatures": signatures,
        "left_out": left_out,
        "subject_crops": {window.crop: window.bars_crop for window in windows if window.lost_share},
        "rows": [window.row(clip.name) | {"caption": caption_of(clip)} for window in windows],
    }


def _describe(clip: Clip, stretches: list[Stretch], windows: list[Window]) -> str:
    """Say what training will get of a file, and what is left out."""
    crops = dict.fromkeys(window.crop for window in windows if window.crop)
    cropping = "".join(f", cropped to {crop}" for crop in crops)
    lost_share = max((window.lost_share for window in windows), default=0)
    if lost_share:
        cropping += f", which loses {lost_share:.0%} of the picture"

    duration = stretches[-1].end
    is_still = not duration
    if is_still and windows:
        return f"{clip.name}: a still{cropping}"
    if is_still:
        return f"{clip.name}: left out, as it is {stretches[0].problem}"

    trained = sum(window.trained_seconds for window in windows)
    summary = f"{clip.name}: {plural(len(windows), 'clip')}, {trained:.1f} of {duration:.1f} s{cropping}"
    left_out = [stretch for stretch in stretches if stretch.problem]
    lines = [f"left out {stretch.start:.1f} to {stretch.end:.1f} s: {stretch.problem}" for stretch in left_out]
    return summary + bullets(lines, len(lines))
