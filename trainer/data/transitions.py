"""Find cuts, flashes, dissolves and wipes in a video's thumbnails, which are uint8 rows of three-channel pixels.

PySceneDetect finds most cuts (see watching.py). Neither it nor FFmpeg has a detector for the rest.
"""

import itertools
from collections.abc import Iterator

import numpy as np

_LONGEST_FLASH = 4  # looks
_LENGTHS = (7, 10, 14, 20, 28, 40)  # of a transition, in looks: from half a second to three
_CHUNK = 512  # looks that are worked on at once, to keep memory flat


def sudden_changes(pictures: np.ndarray, least: float, by_colour: bool = False) -> set[int]:
    """Find the pictures that change by over `least` of 255, and by over three times as much as their neighbours.

    `by_colour` ignores where each colour is. Fast motion moves colours about but keeps them, and a cut does not.
    """
    change = _changes(pictures, by_colour)
    sudden = set()
    for index in np.flatnonzero(change > least).tolist():
        first = max(0, index - 3)
        neighbours = np.delete(change[first : index + 4], index - first)  # three on each side
        if change[index] > 3 * neighbours.max():
            sudden.add(index)
    return sudden


def flashes(pictures: np.ndarray) -> Iterator[range]:
    """Find the looks in which the same picture, or all of the frame, is lit up for a moment."""
    brightness = pictures.mean(axis=1)
    jumps = np.flatnonzero(np.diff(brightness) > 12) + 1
    for first in jumps.tolist():
        # A flash is over when the light that it added has fallen to a quarter of its peak.
        added_light = brightness[first : first + _LONGEST_FLASH + 1] - brightness[first - 1]
        is_over = added_light < 0.25 * np.maximum.accumulate(added_light)
        if not is_over.any():
            continue
        before = pictures[first - 1].astype(np.float32)
        lit = pictures[first].astype(np.float32)
        is_washed_out = brightness[first] > 200 or (lit > 245).mean() > 0.2
        may_be_same_picture = is_washed_out or _correlation(before, lit) > 0.3
        darkened_share = (lit < before - 20).mean()
        if may_be_same_picture and darkened_share < 0.1:
            yield range(first, first + int(is_over.argmax()))


def dissolves(pictures: np.ndarray) -> Iterator[int]:
    """Find the looks inside a quick dissolve: each is the mean of two unlike pictures around it, and paler."""
    for reach, first in itertools.product((2, 4, 8), range(0, len(pictures), _CHUNK)):
        chunk = pictures[first : first + _CHUNK + 2 * reach].astype(np.float32)
        before = chunk[: -2 * reach]
        middle = chunk[reach:-reach]
        after = chunk[2 * reach :]
        if not len(before):
            continue
        change = np.abs(after - before).mean(axis=1)
        distance_from_blend = np.abs(middle - (before + after) / 2).mean(axis=1)
        is_blend = distance_from_blend < 0.2 * change
        for index in np.flatnonzero((change > 15) & is_blend):
            is_paler = middle[index].var() < 0.8 * (before[index].var() + after[index].var()) / 2
            if is_paler:
                yield from range(first + index, first + index + 2 * reach + 1)


def slow_transitions(pictures: np.ndarray) -> Iterator[range]:
    """Find wipes and slow dissolves: the colours change far faster than before and after, and not by a camera move."""
    colours = _colour_quantiles(pictures)
    steps = _changes(pictures)
    is_inside = np.zeros(len(pictures) + 1, bool)  # the one more is False, so that every run of True ends
    for length in _LENGTHS:
        # Try every span of this length. Its drift is the change that the looks on either side would lead us to expect.
        side = max(6, length // 3)
        first = np.arange(side, len(pictures) - length - side)
        last = first + length
        change = _colour_distance(colours, first, last)
        change_before = _colour_distance(colours, first - side, first)
        change_after = _colour_distance(colours, last, last + side)
        drift = np.maximum(change_before, change_after) * length / side
        for start in first[change > np.maximum(8, 3 * drift + 1.5)].tolist():
            stop = start + length + 1
            if _is_transition(pictures[start:stop], steps[start + 1 : stop]):
                is_inside[start:stop] = True

    runs = np.flatnonzero(np.diff(is_inside, prepend=False)).reshape(-1, 2)
    for start, stop in runs.tolist():
        yield _narrow_down(colours, start, stop)


def _narrow_down(colours: np.ndarray, start: int, stop: int) -> range:
    """Find the transition within a run of looks: the shortest span that has nearly all of the change.

    The run is longer than the transition, since many spans around a transition pass for one.
    """
    looks = np.arange(start, stop)
    longest = 2 * _LENGTHS[-1]
    changes = {}  # by length: the change over each span of that length
    for length in range(1, min(len(looks), longest)):
        changes[length] = _colour_distance(colours, looks[:-length], looks[length:])
    greatest_change = max(change.max() for change in changes.values())
    length = min(length for length, change in changes.items() if change.max() >= 0.96 * greatest_change)

    if len(looks) > longest + length:  # several, one after the other
        return range(start, stop)
    begin = start + int(changes[length].argmax())
    margin = 1 + length // 8
    return range(max(start, begin - margin), min(stop, begin + length + margin + 1))


def _is_transition(pictures: np.ndarray, steps: np.ndarray) -> bool:
    """Whether one picture takes another's place evenly: all over and growing paler, or a small part at a time.

    `steps` says how much each picture after the first differs from the one before.
    """
    pixels = pictures.reshape(len(pictures), -1, 3).astype(np.float32)
    first = pixels[0]
    middle = pixels[len(pixels) // 2]
    last = pixels[-1]
    change = np.abs(last - first).mean(axis=1)  # of each pixel
    is_direct = steps.sum() < 3 * change.mean() and steps.max() < 0.3 * change.mean()
    changed_share = (change > 10).mean()
    if not is_direct or changed_share < 0.7 or _correlation(first, last) > 0.65:
        return False

    # Halfway through a dissolve, the picture is a blend of both, and has less contrast than either.
    is_paler = middle.var(axis=0).sum() < 0.75 * (first.var(axis=0).sum() + last.var(axis=0).sum()) / 2
    is_blend = np.abs(middle - (first + last) / 2).mean() < 0.4 * change.mean()

    # In each step of a wipe, a quarter of the pixels make up much of the change.
    pixel_steps = np.abs(np.diff(pixels, axis=0)).sum(axis=2)
    pixel_steps = np.sort(pixel_steps, axis=1)
    largest_quarter = pixel_steps[:, -len(change) // 4 :]
    is_wipe = largest_quarter.sum() > 0.45 * pixel_steps.sum()
    return bool((is_paler and is_blend) or is_wipe)


def _changes(pictures: np.ndarray, by_colour: bool = False) -> np.ndarray:
    """Measure how much each picture differs from the one before, of 255."""
    change = np.zeros(len(pictures))
    for first in range(0, len(pictures) - 1, _CHUNK):
        chunk = pictures[first : first + _CHUNK + 1]
        chunk = _sorted_channels(chunk) if by_colour else chunk.astype(np.int16)
        differences = np.abs(np.diff(chunk, axis=0)).reshape(len(chunk) - 1, -1)
        change[first + 1 : first + len(chunk)] = differences.mean(axis=1)
    return change


def _sorted_channels(pictures: np.ndarray) -> np.ndarray:
    """Sort the values in each channel of each picture. That keeps its colours, and forgets where they are."""
    pixels = pictures.reshape(len(pictures), -1, 3).astype(np.int16)
    return np.sort(pixels, axis=1)


def _colour_quantiles(pictures: np.ndarray) -> np.ndarray:
    """Sum up each picture's colours in one row: every ninth of each channel's sorted values."""
    rows = []
    for first in range(0, len(pictures), _CHUNK):
        chunk = pictures[first : first + _CHUNK]
        rows.append(_sorted_channels(chunk)[:, 4::9].reshape(len(chunk), -1))
    return np.concatenate(rows)


def _colour_distance(colours: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Measure how far the colours of each look in `first` are from those of its counterpart in `last`."""
    return np.abs(colours[first] - colours[last]).mean(axis=-1)


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Measure how alike two pictures are in their shapes, whatever their overall colour."""
    one = one.reshape(-1, 3)
    other = other.reshape(-1, 3)
    one = one - one.mean(axis=0)
    other = other - other.mean(axis=0)
    return float((one * other).sum() / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-6))
