"""Which stretches of a file become clips: the range that its row names, and the windows spread over that."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from ..system.errors import UserError
from .buckets import frames_at, pick_frames, usual_gap


def frames_in_range(times: Sequence[float], start: float | None, end: float | None) -> range:
    """From the frame that belongs to `start`, up to but without the one that belongs to `end`."""
    near = bisect_left(times, start or 0)
    slack = 0.49 * usual_gap(times[max(0, near - 50) : near + 50])
    if (start or 0) > times[-1] + slack:
        raise UserError(f"ends at {times[-1]:.2f} s, before its start_seconds ({start:g})")
    first = bisect_right(times, (start or 0) + slack) - 1
    return range(first, len(times) if end is None else max(first + 1, bisect_left(times, end - slack)))


def spread_windows(times: Sequence[float], frames: int, fps: float, most: int) -> list[tuple[list[int], float]]:
    """The indices of each window's frames, and its slow-down. They do not overlap; `most` 0 is as many as fit."""
    latest_start = times[-1] - (frames - 1) / fps
    fitting = int((latest_start + 1e-4) // (frames / fps)) + 1
    count = min(most or fitting, fitting)
    if count < 2:
        return [pick_frames(times, frames, fps)]
    starts = (latest_start * index / (count - 1) for index in range(count))
    return [(indices_at(times, [start + k / fps for k in range(frames)]), 1.0) for start in starts]


def indices_at(times: Sequence[float], moments: Sequence[float]) -> list[int]:
    """As `frames_at`, in time that does not grow with the length of the file."""
    first, last = max(0, bisect_left(times, moments[0]) - 8), bisect_right(times, moments[-1]) + 8
    return [first + index for index in frames_at(times[first:last], moments)]
