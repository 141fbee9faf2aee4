"""Find cuts, flashes, dissolves and wipes in a video's thumbnails, which are uint8 rows of three-channel pixels.

PySceneDetect finds most cuts (see watching.py). Neither it nor FFmpeg has a detector for the rest.
"""

import itertools
from collections.abc import Iterator

import numpy as np

_LONGEST_FLASH = 4  # looks
_LENGTHS = (7, 10, 14, 20, 28, 40)  # of a transition, in looks: from half a second to three
_PART = 512  # looks that are worked on at once, to keep memory flat


def sudden_changes(pictures: np.ndarray, least: float, by_colour: bool = False) -> set[int]:
    """The pictures that differ from the one before by over `least` of 255, and three times more than their neighbours.

    `by_colour` ignores where each colour is. Fast motion moves colours about but keeps them, and a cut does not.
    """
    change, found = _changes(pictures, by_colour), set()
    for index in np.flatnonzero(change > least).tolist():
        neighbours = np.delete(change[max(0, index - 3) : index + 4], min(index, 3))
        if change[index] > 3 * neighbours.max():
            found.add(index)
    return found


def flashes(pictures: np.ndarray) -> Iterator[range]:
    """Find the looks in which the same picture, or all of the frame, is lit up for a moment."""
    brightness = pictures.mean(axis=1)
    for first in (np.flatnonzero(np.diff(brightness) > 12) + 1).tolist():
        before, lit = pictures[first - 1].astype(np.float32), pictures[first].astype(np.float32)
        later = brightness[first : first + _LONGEST_FLASH + 1] - brightness[first - 1]
        is_over = later < 0.25 * np.maximum.accumulate(later)
        is_the_same = brightness[first] > 200 or _correlation(before, lit) > 0.3 or (lit > 245).mean() > 0.2
        if is_over.any() and is_the_same and (lit < before - 20).mean() < 0.1:
            yield range(first, first + int(is_over.argmax()))


def dissolves(pictures: np.ndarray) -> Iterator[int]:
    """Find the looks inside a quick dissolve: each is the mean of two unlike pictures around it, and paler."""
    for reach, first in itertools.product((2, 4, 8), range(0, len(pictures), _PART)):
        part = pictures[first : first + _PART + 2 * reach].astype(np.float32)
        before, middle, after = part[: -2 * reach], part[reach:-reach], part[2 * reach :]
        if not len(before):
            continue
        apart = np.abs(after - before).mean(axis=1)
        is_mean = np.abs(middle - (before + after) / 2).mean(axis=1) < 0.2 * apart
        for index in np.flatnonzero((apart > 15) & is_mean):
            if middle[index].var() < 0.8 * (before[index].var() + after[index].var()) / 2:
                yield from range(first + index, first + index + 2 * reach + 1)


def slow_transitions(pictures: np.ndarray) -> Iterator[range]:
    """Find wipes and slow dissolves: the colours change far faster than before and after, and not by a camera move."""
    parts = (pictures[first : first + _PART] for first in range(0, len(pictures), _PART))
    colours = np.concatenate([_by_colour(part)[:, 4::9].reshape(len(part), -1) for part in parts])
    steps, is_inside = _changes(pictures), np.zeros(len(pictures) + 1, bool)

    def apart(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.abs(colours[first] - colours[last]).mean(axis=-1)

    for length in _LENGTHS:
        side = max(6, length // 3)
        first = np.arange(side, len(pictures) - length - side)
        last = first + length
        drift = np.maximum(apart(first - side, first), apart(last, last + side)) * length / side
        for start in first[apart(first, last) > np.maximum(8, 3 * drift + 1.5)].tolist():
            if _is_transition(pictures[start : start + length + 1], steps[start + 1 : start + length + 1]):
                is_inside[start : start + length + 1] = True

    for start, stop in np.flatnonzero(np.diff(is_inside, prepend=False)).reshape(-1, 2).tolist():
        # Many spans around a transition pass. The shortest one with nearly all of the change is the transition.
        looks = np.arange(start, stop)
        spans = [apart(looks[:-length], looks[length:]) for length in range(1, min(len(looks), 2 * _LENGTHS[-1]))]
        most = max(changes.max() for changes in spans)
        length, changes = next(pair for pair in enumerate(spans, 1) if pair[1].max() >= 0.96 * most)
        begin, margin = start + int(changes.argmax()), 1 + length // 8
        if len(looks) > 2 * _LENGTHS[-1] + length:  # several, one after the other
            yield range(start, stop)
        else:
            yield range(max(start, begin - margin), min(stop, begin + length + margin + 1))


def _is_transition(pictures: np.ndarray, steps: np.ndarray) -> bool:
    """Whether one picture takes another's place evenly: all over and growing paler, or a small part at a time."""
    pixels = pictures.reshape(len(pictures), -1, 3).astype(np.float32)
    first, middle, last = pixels[0], pixels[len(pixels) // 2], pixels[-1]
    change = np.abs(last - first).mean(axis=1)
    is_direct = steps.sum() < 3 * change.mean() and steps.max() < 0.3 * change.mean()
    if not is_direct or (change > 10).mean() < 0.7 or _correlation(first, last) > 0.65:
        return False
    is_paler = middle.var(axis=0).sum() < 0.75 * (first.var(axis=0).sum() + last.var(axis=0).sum()) / 2
    is_blend = np.abs(middle - (first + last) / 2).mean() < 0.4 * change.mean()
    by_size = np.sort(np.abs(np.diff(pixels, axis=0)).sum(axis=2), axis=1)
    is_wipe = by_size[:, -len(change) // 4 :].sum() > 0.45 * by_size.sum()
    return bool((is_paler and is_blend) or is_wipe)


def _changes(pictures: np.ndarray, by_colour: bool = False) -> np.ndarray:
    """How much each picture differs from the one before, of 255."""
    change = np.zeros(len(pictures))
    for first in range(0, len(pictures) - 1, _PART):
        part = pictures[first : first + _PART + 1]
        part = _by_colour(part) if by_colour else part.astype(np.int16)
        change[first + 1 : first + len(part)] = np.abs(np.diff(part, axis=0)).reshape(len(part) - 1, -1).mean(axis=1)
    return change


def _by_colour(pictures: np.ndarray) -> np.ndarray:
    return np.sort(pictures.reshape(len(pictures), -1, 3).astype(np.int16), axis=1)


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """How alike two pictures are in their shapes, whatever their overall colour."""
    one, other = (pixels - pixels.mean(axis=0) for pixels in (one.reshape(-1, 3), other.reshape(-1, 3)))
    return float((one * other).sum() / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-6))
