"""Choose a clip's shape (its bucket), its frames and its windows, and the clips that make up each step.

Throughout, `times` are the seconds at which a clip's frames begin, counted from its first frame.
"""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from ..model.cogvideox import Shape
from ..toolbox import samplers

SHORTEST = 1.05  # seconds that are worth a window: nine frames at 8 fps
MOST_SLOWDOWN = 1.05  # by which a clip may be slowed, unasked, to reach the next length
_SLACK_SHARE = 0.49  # of a frame's time
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2.39)  # few, so that clips share buckets


class Picked(NamedTuple):
    """The frames that are taken of a clip."""

    indices: list[int]
    slowdown: float  # how many times slower than life they will play


def longest_shape(frame_count: int, limit: Shape) -> Shape:
    """Choose the longest 8k+1 frame count, up to the limit's, that the clip has frames for."""
    available = min(frame_count, limit.frames)
    return limit._replace(frames=(available - 1) // 8 * 8 + 1)


def frames_available(times: Sequence[float], fps: float) -> int:
    """Count the frames that a clip can give: those that it stores, or more if it shows each for longer than 1 / fps.

    A clip of 8k+1 frames was made for training, so it gives just those.
    """
    if len(times) % 8 == 1:
        return len(times)
    return max(len(times), _frames_until(_last_moment(times, fps), fps))


def frames_at_true_speed(times: Sequence[float], fps: float) -> int:
    """Count the frames that a clip gives at `fps`. A clip that falls just short of 8k+1 frames gives that many.

    A clip of 2 s ends one frame before the 17th at 8 fps is due, and would otherwise lose half of its length.
    """
    count = _frames_within(times, fps)
    next_length = math.ceil((count - 1) / 8) * 8 + 1
    seconds_needed = (next_length - 1) / fps
    return next_length if seconds_needed <= MOST_SLOWDOWN * times[-1] else count


def pick_at_true_speed(times: Sequence[float], count: int, fps: float) -> Picked:
    """Pick `count` frames at `fps`, for a count that `frames_at_true_speed` allows."""
    if count <= _frames_within(times, fps):
        return Picked(frames_at_fps(times, count, fps), slowdown=1.0)
    return spread_frames(times, count, fps)


def _frames_within(times: Sequence[float], fps: float) -> int:
    """Count the frames at `fps` that fall within the clip."""
    end = max(_last_moment(times, fps), times[-1] + _slack(times))
    return _frames_until(end, fps)


def _frames_until(seconds: float, fps: float) -> int:
    """Count the frames at `fps` from time 0 to `seconds`, with both ends."""
    return int(seconds * fps + 1e-3) + 1


def choose_bucket(times: Sequence[float], size: tuple[int, int], buckets: Sequence[Shape], fps: float) -> Shape:
    """Choose a clip's bucket: of those nearest its aspect ratio, the longest that it fills, or else the shortest."""
    is_still = len(times) == 1
    candidates = [bucket for bucket in buckets if (bucket.frames == 1) == is_still]
    if not candidates and is_still:
        raise UserError(f"is a still, and no bucket has one frame (such as {buckets[0]._replace(frames=1)})")
    if not candidates:
        raise UserError(f"has {len(times)} frames, and one-frame buckets are for stills")

    available = frames_available(times, fps)
    filled = [bucket for bucket in candidates if bucket.frames <= available]
    at_true_speed = frames_at_true_speed(times, fps)
    height, width = size

    def rank(bucket: Shape) -> tuple[float, ...]:
        ratio_mismatch = round(abs(math.log(bucket.height / bucket.width * width / height)), 6)
        if bucket.frames <= at_true_speed:
            length_rank = -bucket.frames  # first the longest that plays at true speed
        elif bucket.frames == len(times):
            length_rank = 0  # then one that takes every frame
        else:
            length_rank = bucket.frames  # then the shortest
        # The largest size that the clip covers, or else the one that enlarges it least.
        enlarges = bucket.height > height or bucket.width > width
        size_rank = bucket.height if enlarges else -bucket.height
        return ratio_mismatch, length_rank, enlarges, size_rank

    return min(filled or candidates, key=rank)


def natural_shape(times: Sequence[float], size: tuple[int, int], limit: Shape, fps: float) -> Shape:
    """Choose a shape for --auto_buckets: the frame count nearest the clip's length, near its aspect ratio."""
    nearest = 8 * int(_last_moment(times, fps) * fps / 8 + 0.5) + 1
    fewest = 9 if len(times) >= 9 else 1
    frames = min(limit.frames, max(nearest, fewest))
    return nearest_proportions(size, limit._replace(frames=frames))


def nearest_proportions(size: tuple[int, int], limit: Shape) -> Shape:
    """Give a shape the common aspect ratio that is nearest to a picture's, within the same area."""
    ratios = [limit.width / limit.height, limit.height / limit.width]
    ratios += _RATIOS
    ratios += [1 / ratio for ratio in _RATIOS]

    def mismatch(ratio: float) -> float:
        return round(abs(math.log(ratio * size[0] / size[1])), 6)

    height, width = _sides(min(ratios, key=mismatch), area=limit.height * limit.width)
    return Shape(limit.frames, height, width)


@lru_cache
def _sides(ratio: float, area: int) -> tuple[int, int]:
    """Choose a height and a width, both multiples of 16, that are near an aspect ratio and within an area."""
    candidates = []
    for height in range(16, area // 16 + 1, 16):
        for width in range(16, area // height + 1, 16):
            candidates.append((height, width))

    def cost(sides: tuple[int, int]) -> float:
        height, width = sides
        cropped = abs(math.log(width / height / ratio))
        unused = math.log(area / (height * width))
        return 2 * cropped + unused  # cropping the picture counts twice as much as leaving area unused

    return min(candidates, key=cost)


def frames_at_fps(times: Sequence[float], count: int, fps: float) -> list[int]:
    """Pick the first `count` frames at `fps`, from a clip that is long enough."""
    slack = _slack(times)
    return [bisect_right(times, k / fps + slack) - 1 for k in range(count)]


def pick_frames(times: Sequence[float], count: int, fps: float) -> Picked:
    """Pick `count` frames at `fps`. A clip that has just that many, or is too short, is taken whole at any speed."""
    if count == 1:
        return Picked([0], slowdown=1.0)
    if len(times) != count and _fills(times, count, fps):
        return Picked(frames_at_fps(times, count, fps), slowdown=1.0)
    if len(times) < count:
        return spread_frames(times, count, fps)
    indices = [round(k * (len(times) - 1) / (count - 1)) for k in range(count)]
    return Picked(indices, _slowdown(times, count, fps))


def spread_frames(times: Sequence[float], count: int, fps: float) -> Picked:
    """Pick `count` frames evenly in time, from the first frame to the last, whatever speed that gives."""
    moments = [times[-1] * k / (count - 1) for k in range(count - 1)]
    indices = [*frames_at(times, moments), len(times) - 1]
    return Picked(indices, _slowdown(times, count, fps))


def _slowdown(times: Sequence[float], count: int, fps: float) -> float:
    """Return how many times slower than life a whole clip plays as `count` frames at `fps`."""
    seconds_played = (count - 1) / fps
    return seconds_played / max(times[-1], 1e-3)


def frames_at(times: Sequence[float], moments: Sequence[float]) -> list[int]:
    """Find the index of the frame at each moment. The last frame lasts as long as the others do."""
    slack = _slack(times)
    frame_seconds = slack / _SLACK_SHARE
    if moments[-1] > times[-1] + frame_seconds:
        raise UserError(f"ends at {times[-1]:.2f} s, and the clip is read up to {moments[-1]:.2f} s")
    return [bisect_right(times, moment + slack) - 1 for moment in moments]


def indices_at(times: Sequence[float], moments: Sequence[float]) -> list[int]:
    """Do what `frames_at` does, from only the frames near the moments, so that a long file takes no longer."""
    first = max(0, bisect_left(times, moments[0]) - 8)
    stop = bisect_right(times, moments[-1]) + 8
    return [first + index for index in frames_at(times[first:stop], moments)]


def frames_in_range(times: Sequence[float], start: float | None, end: float | None) -> range:
    """Find the frames from `start` up to but without `end`, both in seconds."""
    start = start or 0
    near = bisect_left(times, start)
    slack = _slack(times[max(0, near - 50) : near + 50])
    if start > times[-1] + slack:
        raise UserError(f"ends at {times[-1]:.2f} s, before its start_seconds ({start:g})")
    first = bisect_right(times, start + slack) - 1
    if end is None:
        return range(first, len(times))
    return range(first, max(first + 1, bisect_left(times, end - slack)))


def spread_windows(times: Sequence[float], frames: int, fps: float, most: int) -> list[Picked]:
    """Spread up to `most` windows over a clip, without overlap. With `most=0`, there are as many as fit."""
    latest_start = times[-1] - (frames - 1) / fps
    fitting = int((latest_start + 1e-4) // (frames / fps)) + 1
    count = min(most or fitting, fitting)
    if count < 2:
        return [pick_frames(times, frames, fps)]
    return [_window_at(times, latest_start * index / (count - 1), frames, fps) for index in range(count)]


def strided_windows(times: Sequence[float], frames: int, fps: float, stride: float, most: int) -> list[Picked]:
    """Start a window every `stride` seconds. Of those, take `most` from all over the clip, or with 0 take all."""
    latest_start = times[-1] - (frames - 1) / fps
    stride = max(stride, median_gap(times), 1e-3)  # windows within one frame of each other would be the same
    fitting = int((latest_start + 1e-4) // stride) + 1
    count = min(most or fitting, fitting)
    if count < 2:
        return [pick_frames(times, frames, fps)]
    places = [index * (fitting - 1) // (count - 1) for index in range(count)]
    return [_window_at(times, place * stride, frames, fps) for place in places]


def _window_at(times: Sequence[float], start: float, frames: int, fps: float) -> Picked:
    moments = [start + k / fps for k in range(frames)]
    return Picked(indices_at(times, moments), slowdown=1.0)


def median_gap(times: Sequence[float]) -> float:
    """Return the median seconds between frames."""
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return statistics.median(gaps) if gaps else 0


def _slack(times: Sequence[float]) -> float:
    """Return just under half a frame's time. With it, a search finds the nearest frame, or the one held on screen."""
    return _SLACK_SHARE * median_gap(times)


def _fills(times: Sequence[float], count: int, fps: float) -> bool:
    """Whether a clip lasts long enough for `count` frames at `fps`."""
    last_frame_held = median_gap(times) + 1e-3 if len(times) < count else _slack(times)
    return (count - 1) / fps <= times[-1] + last_frame_held


def _last_moment(times: Sequence[float], fps: float) -> float:
    """Return the last time at which a frame can be taken. At a low frame rate, that is after the last one begins."""
    return times[-1] + max(0, median_gap(times) - 1 / fps)


def bucket_numbers(shapes: Sequence[Shape]) -> Tensor:
    """Give each clip the number of its shape's bucket, counting the shapes as they first appear."""
    numbers: dict[Shape, int] = {}
    return torch.tensor([numbers.setdefault(shape, len(numbers)) for shape in shapes], dtype=torch.int32)


@lru_cache(maxsize=4)  # a tensor is known by its identity
def steps_per_epoch(buckets: Tensor, global_batch: int) -> int:
    return sum(_steps_of_buckets(buckets, global_batch, 0.0))


def clips_at(buckets: Tensor, global_batch: int, seed: int, step: int) -> list[int]:
    """Return the indices of the clips in this step's global batch. They share one shape."""
    epoch, index = divmod(step, steps_per_epoch(buckets, global_batch))
    return _epoch(buckets, global_batch, seed, epoch)[index].tolist()


def _steps_of_buckets(buckets: Tensor, global_batch: int, offset: float) -> list[int]:
    """Share an epoch's steps among the buckets by their sizes. `offset`, in [0, 1), decides which are rounded up."""
    sizes = buckets.bincount().tolist()
    total = len(buckets)
    steps = math.ceil(total / global_batch)
    # Rounding the running totals, and not each share, keeps the sum exact.
    ends = [(clips * steps + int(offset * total)) // total for clips in accumulate(sizes)]
    return [end - start for start, end in pairwise([0, *ends])]


@lru_cache(maxsize=4)
def _epoch(buckets: Tensor, global_batch: int, seed: int, epoch: int) -> Tensor:
    """Shuffle an epoch into batches of one shape, as (steps, global_batch). A short bucket is filled with repeats."""
    # Steps of the golden ratio spread evenly over [0, 1), so the rounding evens out within a few epochs.
    offset = (epoch + 1) * _GOLDEN_RATIO % 1
    steps = _steps_of_buckets(buckets, global_batch, offset)

    generator = samplers.keyed_generator(seed, "order", epoch)
    order = torch.randperm(len(buckets), generator=generator)
    shuffled_buckets = buckets[order]
    parts = []
    for bucket in dict.fromkeys(shuffled_buckets.tolist()):
        clips = order[shuffled_buckets == bucket]
        places = torch.arange(steps[bucket] * global_batch)
        parts.append(clips[places % len(clips)])
    batches = torch.cat(parts).view(-1, global_batch)
    return batches[torch.randperm(len(batches), generator=generator)]
