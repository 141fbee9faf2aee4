"""Fit a window to the model: choose which part of its picture to keep, and work out what training takes of it."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from trainer.data.frames import frames_at_true_speed, frames_in_range, longest_shape, spread_windows
from trainer.data.shots import Stretch
from trainer.data.watching import Activity, Seen
from trainer.files.video import MUCH_CROPPED, cropped_share

from .record import Target
from .table import Row, new_row

_ENOUGH_OF_SUBJECT = 0.85  # with this share inside a crop, the subject counts as kept
_HEADROOM = 0.08  # of the crop's height, above a subject that is too tall for it
_FIGURE_WIDTH = 0.375  # of an upright picture's width
_SHARE_IN_FIGURE = 0.7  # with this share inside that width, the subject is a figure and not a close-up
_LOWEST_FACE = 0.4  # of a close-up's height, from its top. The middle of its crop lies no lower


class Crop(NamedTuple):
    """A part of a frame, in pixels, in the order in which the table writes it."""

    width: int
    height: int
    left: int
    top: int


class Window(NamedTuple):
    """A row for the table, and what training will get of it."""

    start: float
    end: float  # 0 for a still
    crop: str
    bars_crop: str  # the crop that would remove only its black bars, if it has any
    options: Row  # the cells that tell training how to pick its frames
    trained_seconds: float
    lost_share: float  # of the picture, to a crop that follows the subject

    def row(self, name: str) -> Row:
        return new_row(name, self.start, self.end, self.crop) | self.options


def fit_window(stretch: Stretch, seen: Seen, target: Target, keep_whole: bool) -> Window:
    """Give a stretch of a file its crop, and the options with which training reads it as it was meant."""
    height, width = seen.size
    picture = Crop(width, height, left=0, top=0)
    if stretch.crop:  # it has black bars
        picture = Crop(*map(int, stretch.crop.split(":")))
    crop = picture
    if target.is_cropped and seen.activity:
        crop = crop_to_subject(picture, seen.size, _activity_in(stretch, seen), target.shape[1:])
    lost_share = 1 - crop.width * crop.height / (picture.width * picture.height)
    crop_text = ":".join(map(str, crop)) if lost_share else stretch.crop

    seconds = stretch.end - stretch.start  # 0 for a still
    options = {}
    if seconds and keep_whole:
        options["keep_whole"] = "yes"
    elif seconds:
        count, seconds = _trained_windows(stretch, seen, target)
        if count > 1:
            options["windows"] = "0"  # as many as fit
    return Window(
        start=stretch.start,
        end=stretch.end,
        crop=crop_text,
        bars_crop=stretch.crop,
        options=options,
        trained_seconds=seconds,
        lost_share=lost_share,
    )


def _trained_windows(stretch: Stretch, seen: Seen, target: Target) -> tuple[int, float]:
    """Return how many samples of the model's length a stretch gives, and the seconds that they cover."""
    inside = frames_in_range(seen.times, stretch.start, stretch.end)
    times = [max(0, time - stretch.start) for time in seen.times[inside.start : inside.stop]]
    frames = longest_shape(frames_at_true_speed(times, target.fps), target.shape).frames
    count = 1
    if frames == target.shape.frames:
        count = len(spread_windows(times, frames, target.fps, most=0))
    return count, min(stretch.end - stretch.start, count * frames / target.fps)


def _activity_in(stretch: Stretch, seen: Seen) -> Activity:
    """Average the activity that was measured during a stretch, or else over the whole file."""

    def look_at(time: float) -> int:
        return bisect_left(seen.frames, bisect_left(seen.times, time))

    # Not its first look, whose motion would be that of the cut before it.
    looks = range(look_at(stretch.start) + 1, look_at(stretch.end))
    measured = [seen.activity[look] for look in looks if look in seen.activity]
    if not measured:
        measured = list(seen.activity.values())
    by_row, by_column = zip(*measured)
    return np.mean(by_row, axis=0), np.mean(by_column, axis=0)


def crop_to_subject(picture: Crop, size: tuple[int, int], activity: Activity, target: tuple[int, int]) -> Crop:
    """Return the part of `picture` that has the proportions of `target`, and holds the detail and the motion.

    `picture` is what black bars leave of a frame of `size`. Both sizes are (height, width). A picture that would
    lose little comes back as it is, and training takes its centre.
    """
    width, height, left, top = picture
    frame_height, frame_width = size
    target_height, target_width = target
    by_row, by_column = activity
    if cropped_share((height, width), target_height, target_width) <= MUCH_CROPPED:
        return picture

    is_too_tall = height / width > target_height / target_width
    if is_too_tall:
        kept_height = round(width * target_height / target_width)
        subject = _subject(_by_pixel(by_row, frame_height, top, height))
        is_narrow = _is_narrow(_subject(_by_pixel(by_column, frame_width, left, width)))
        return picture._replace(height=kept_height, top=top + _first_row(subject, kept_height, is_narrow))

    # A wide picture is composed around its centre, so it is cropped here only if that would miss its subject.
    kept_width = round(height * target_width / target_height)
    subject = _subject(_by_pixel(by_column, frame_width, left, width))
    shares = _shares_in_window(subject, kept_width)
    centre_keeps_subject = shares[len(shares) // 2] >= _ENOUGH_OF_SUBJECT
    no_crop_keeps_subject = shares.max() < _ENOUGH_OF_SUBJECT
    if centre_keeps_subject or no_crop_keeps_subject:
        return picture
    return picture._replace(width=kept_width, left=left + _centred_start(shares))


def _by_pixel(profile: np.ndarray, side: int, first: int, count: int) -> np.ndarray:
    """Stretch a coarse profile over a side's pixels, and return `count` of them from `first` on."""
    centres = (np.arange(len(profile)) + 0.5) * side / len(profile)
    # Cells that touch a black bar show its edge, which is no part of the picture.
    margin = 1.5 * side / len(profile) if count < side else 0
    inside = (centres > first + margin) & (centres < first + count - margin)
    return np.interp(np.arange(first, first + count), centres[inside], profile[inside])


def _subject(activity: np.ndarray) -> np.ndarray:
    """Return what stands out from a profile's background, in shares that sum to 1. An even profile gives zeros."""
    background = np.quantile(activity, 0.1)
    excess = (activity - background).clip(min=0)
    stands_out = excess.sum() > 0.1 * activity.sum()
    return excess / excess.sum() if stands_out else np.zeros_like(excess)


def _shares_in_window(subject: np.ndarray, length: int) -> np.ndarray:
    """Return the subject's share in a window of this length, for each place where that could begin."""
    running = np.concatenate([[0], subject.cumsum()])
    return running[length:] - running[:-length]


def _centred_start(shares: np.ndarray) -> int:
    """Of the starts that keep about the most, return the middle one."""
    best_starts = np.flatnonzero(shares >= shares.max() - 0.01)
    return int(np.median(best_starts))


def _is_narrow(subject: np.ndarray) -> bool:
    """Whether most of a subject lies in as few columns as a standing figure takes."""
    shares = _shares_in_window(subject, round(_FIGURE_WIDTH * len(subject)))
    return bool(shares.max() >= _SHARE_IN_FIGURE)


def _first_row(subject: np.ndarray, length: int, is_narrow: bool) -> int:
    """Choose a crop's first row, so that a figure keeps its head and a close-up keeps its face."""
    shares = _shares_in_window(subject, length)
    if shares.max() >= _ENOUGH_OF_SUBJECT or not subject.any():
        return _centred_start(shares)
    if is_narrow:  # a figure, whose top is its head
        top = np.argmax(subject > 0.15 * subject.max())
        return int(np.clip(top - _HEADROOM * length, 0, len(shares) - 1))
    # The top of a close-up is only hair or forehead. Its face is the busiest part, down to the upper middle.
    last_start = max(0, round(_LOWEST_FACE * len(subject) - length / 2))
    return _centred_start(shares[: last_start + 1])
