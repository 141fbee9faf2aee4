"""Choose a clip's shape (its bucket), its frames and its windows, and the clips that make up each step."""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..errors import UserError
from ..model.cogvideox import Shape
from ..toolbox import samplers

SHORTEST = 1.05  # seconds that are worth a window: nine frames at 8 fps
MOST_SLOWDOWN = 1.05  # by which a clip may be slowed, unasked, to reach the next length
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2.39)  # few, so that clips share buckets


def longest_shape(frame_count: int, limit: Shape) -> Shape:
    """Choose the longest 8k+1 frame count, up to the limit's, that the clip has frames for."""
    return limit._replace(frames=(min(frame_count, limit.frames) - 1) // 8 * 8 + 1)


def frames_available(times: Sequence[float], fps: float) -> int:
    """Count the frames that a clip can give: those that it stores, or more if it shows each for longer than 1 / fps.

    A clip of 8k+1 frames was made for training, so it gives just those.
    """
    return len(times) if len(times) % 8 == 1 else max(len(times), int(_last_moment(times, fps) * fps + 1e-3) + 1)


def frames_at_true_speed(times: Sequence[float], fps: float) -> int:
    """Count the frames that a clip gives at `fps`. One that falls just short of 8k+1 frames gives that many.

    A clip of 2 s ends one frame before the 17th at 8 fps is due, and would otherwise lose half of its length.
    """
    count = _frames_within(times, fps)
    next_length = math.ceil((count - 1) / 8) * 8 + 1
    return next_length if (next_length - 1) / fps <= MOST_SLOWDOWN * times[-1] else count


def pick_at_true_speed(times: Sequence[float], count: int, fps: float) -> tuple[list[int], float]:
    """As `pick_frames`, for a count that `frames_at_true_speed` allows."""
    if count <= _frames_within(times, fps):
        return frames_at_fps(times, count, fps), 1.0
    return spread_frames(times, count, fps)


def _frames_within(times: Sequence[float], fps: float) -> int:
    return int(max(_last_moment(times, fps), times[-1] + _slack(times)) * fps + 1e-3) + 1


def choose_bucket(times: Sequence[float], size: tuple[int, int], buckets: Sequence[Shape], fps: float) -> Shape:
    """Choose a clip's bucket: of those nearest its aspect ratio, the longest that it fills, or else the shortest."""
    is_still = len(times) == 1
    possible = [bucket for bucket in buckets if (bucket.frames == 1) == is_still]
    if not possible and is_still:
        raise UserError(f"is a still, and no bucket has one frame (such as {buckets[0]._replace(frames=1)})")
    if not possible:
        raise UserError(f"has {len(times)} frames, and one-frame buckets are for stills")
    available = frames_available(times, fps)
    possible = [bucket for bucket in possible if bucket.frames <= available] or possible
    at_true_speed = frames_at_true_speed(times, fps)

    def preference(bucket: Shape) -> tuple[float, ...]:
        mismatch = round(abs(math.log(bucket.height / bucket.width * size[1] / size[0])), 6)
        if bucket.frames <= at_true_speed:
            length = -bucket.frames
        else:
            length = 0 if bucket.frames == len(times) else bucket.frames
        enlarges = bucket.height > size[0] or bucket.width > size[1]
        return mismatch, length, enlarges, bucket.height if enlarges else -bucket.height

    return min(possible, key=preference)


def natural_shape(times: Sequence[float], size: tuple[int, int], limit: Shape, fps: float) -> Shape:
    """Choose a shape for --auto_buckets: the frame count nearest the clip's length, near its aspect ratio."""
    nearest = 8 * int(_last_moment(times, fps) * fps / 8 + 0.5) + 1
    frames = min(limit.frames, max(nearest, 9 if len(times) >= 9 else 1))
    return nearest_proportions(size, limit._replace(frames=frames))


def nearest_proportions(size: tuple[int, int], limit: Shape) -> Shape:
    """Give a shape the usual aspect ratio that is nearest to a picture's, within the same area."""
    ratios = [limit.width / limit.height, limit.height / limit.width, *_RATIOS, *(1 / ratio for ratio in _RATIOS)]
    ratio = min(ratios, key=lambda ratio: round(abs(math.log(ratio * size[0] / size[1])), 6))
    return Shape(limit.frames, *_sides(ratio, limit.height * limit.width))


@lru_cache
def _sides(ratio: float, area: int) -> tuple[int, int]:
    """Choose multiples of 16 within the area. Cropping the picture counts twice as much as leaving area unused."""
    sides = [(height, width) for height in range(16, area // 16 + 1, 16) for width in range(16, area // height + 1, 16)]
    return min(sides, key=lambda s: 2 * abs(math.log(s[1] / s[0] / ratio)) + math.log(area / (s[0] * s[1])))


def frames_at_fps(times: Sequence[float], count: int, fps: float) -> list[int]:
    """Pick the first `count` frames at `fps`, from a clip that is long enough."""
    slack = _slack(times)
    return [bisect_right(times, k / fps + slack) - 1 for k in range(count)]


def pick_frames(times: Sequence[float], count: int, fps: float) -> tuple[list[int], float]:
    """Pick `count` frames at `fps`. Returns their indices, and how many times slower than life they will play."""
    if count == 1:
        return [0], 1.0
    if len(times) != count and _fills(times, count, fps):
        return frames_at_fps(times, count, fps), 1.0
    if len(times) < count:
        return spread_frames(times, count, fps)
    indices = [round(k * (len(times) - 1) / (count - 1)) for k in range(count)]
    return indices, (count - 1) / fps / max(times[-1], 1e-3)


def spread_frames(times: Sequence[float], count: int, fps: float) -> tuple[list[int], float]:
    """As `pick_frames`, but evenly in time from the first frame to the last, whatever speed that gives."""
    indices = frames_at(times, [times[-1] * k / (count - 1) for k in range(count - 1)])
    return [*indices, len(times) - 1], (count - 1) / fps / max(times[-1], 1e-3)


def frames_at(times: Sequence[float], moments: Sequence[float]) -> list[int]:
    """Find the index of the frame at each moment. The last frame lasts as long as the others do."""
    slack = _slack(times)
    if moments[-1] > times[-1] + slack / 0.49:
        raise UserError(f"ends at {times[-1]:.2f} s, and the clip is read up to {moments[-1]:.2f} s")
    return [bisect_right(times, moment + slack) - 1 for moment in moments]


def indices_at(times: Sequence[float], moments: Sequence[float]) -> list[int]:
    """As `frames_at`, in time that does not grow with the length of the file."""
    first, last = max(0, bisect_left(times, moments[0]) - 8), bisect_right(times, moments[-1]) + 8
    return [first + index for index in frames_at(times[first:last], moments)]


def frames_in_range(times: Sequence[float], start: float | None, end: float | None) -> range:
    """Find the frames from `start` up to but without `end`, both in seconds."""
    near = bisect_left(times, start or 0)
    slack = 0.49 * usual_gap(times[max(0, near - 50) : near + 50])
    if (start or 0) > times[-1] + slack:
        raise UserError(f"ends at {times[-1]:.2f} s, before its start_seconds ({start:g})")
    first = bisect_right(times, (start or 0) + slack) - 1
    return range(first, len(times) if end is None else max(first + 1, bisect_left(times, end - slack)))


def spread_windows(times: Sequence[float], frames: int, fps: float, most: int) -> list[tuple[list[int], float]]:
    """Spread up to `most` windows over a clip, without overlap.

    0 is as many as fit. Each is as `pick_frames` gives it.
    """
    latest_start = times[-1] - (frames - 1) / fps
    fitting = int((latest_start + 1e-4) // (frames / fps)) + 1
    count = min(most or fitting, fitting)
    if count < 2:
        return [pick_frames(times, frames, fps)]
    starts = (latest_start * index / (count - 1) for index in range(count))
    return [(indices_at(times, [start + k / fps for k in range(frames)]), 1.0) for start in starts]


def usual_gap(times: Sequence[float]) -> float:
    """Return the median seconds between frames."""
    return statistics.median([b - a for a, b in zip(times, times[1:])] or [0])


def _slack(times: Sequence[float]) -> float:
    """Return just under half a frame's time. With it, a search finds the nearest frame, or the one held on screen."""
    return 0.49 * usual_gap(times)


def _fills(times: Sequence[float], count: int, fps: float) -> bool:
    held = usual_gap(times) + 1e-3 if len(times) < count else _slack(times)
    return (count - 1) / fps <= times[-1] + held


def _last_moment(times: Sequence[float], fps: float) -> float:
    """Return the last time at which a frame can be taken. At a low frame rate, that is after the last one begins."""
    return times[-1] + max(0, usual_gap(times) - 1 / fps)


def bucket_numbers(shapes: Sequence[Shape]) -> Tensor:
    """Number the clips' buckets."""
    numbers: dict[Shape, int] = {}
    return torch.tensor([numbers.setdefault(shape, len(numbers)) for shape in shapes], dtype=torch.int32)


@lru_cache(maxsize=4)  # a tensor is known by its identity
def steps_per_epoch(buckets: Tensor, global_batch: int) -> int:
    return sum(_steps_of_buckets(buckets, global_batch, 0.0))


def clips_at(buckets: Tensor, global_batch: int, seed: int, step: int) -> list[int]:
    """The indices of the clips in this step's global batch. They share one shape."""
    epoch, index = divmod(step, steps_per_epoch(buckets, global_batch))
    return _epoch(buckets, global_batch, seed, epoch)[index].tolist()


def _steps_of_buckets(buckets: Tensor, global_batch: int, offset: float) -> list[int]:
    """Share an epoch's steps among the buckets by their sizes. `offset`, in [0, 1), decides which are rounded up."""
    sizes = buckets.bincount().tolist()
    total = len(buckets)
    steps = math.ceil(total / global_batch)
    ends = [(clips * steps + int(offset * total)) // total for clips in accumulate(sizes)]
    return [end - start for start, end in pairwise([0, *ends])]


@lru_cache(maxsize=4)
def _epoch(buckets: Tensor, global_batch: int, seed: int, epoch: int) -> Tensor:
    """Shuffle an epoch into batches of one shape, as (steps, global_batch). A short bucket is filled with repeats."""
    # Steps of the golden ratio spread evenly over [0, 1), so the rounding evens out within a few epochs.
    steps = _steps_of_buckets(buckets, global_batch, (epoch + 1) * _GOLDEN_RATIO % 1)
    generator = samplers.keyed_generator(seed, "order", epoch)
    order = torch.randperm(len(buckets), generator=generator)
    shuffled, parts = buckets[order], []
    for bucket in dict.fromkeys(shuffled.tolist()):
        clips = order[shuffled == bucket]
        parts.append(clips[torch.arange(steps[bucket] * global_batch) % len(clips)])
    batches = torch.cat(parts).view(-1, global_batch)
    return batches[torch.randperm(len(batches), generator=generator)]
