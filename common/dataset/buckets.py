"""Which shape a clip gets, which of its frames, and which clips make up a step."""

import math
import statistics
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

import torch

from ..model.cogvideox import Shape
from ..samplers import keyed_generator
from ..system.errors import UserError


def longest_shape(frame_count: int, limit: Shape) -> Shape:
    """With no buckets: the longest 8k+1 count, up to the limit's, that the clip has frames for."""
    return limit._replace(frames=(min(frame_count, limit.frames) - 1) // 8 * 8 + 1)


def choose_bucket(times: Sequence[float], size: tuple[int, int], buckets: Sequence[Shape], fps: float) -> Shape:
    """The nearest proportions; of those the longest that the clip fills, else the shortest that it has frames for."""
    still = len(times) == 1
    possible = [b for b in buckets if (b.frames == 1) == still and b.frames <= len(times)]
    if not possible:
        if still:
            raise UserError(f"is a still, and no bucket has one frame (such as {buckets[0]._replace(frames=1)})")
        lengths = [bucket.frames for bucket in buckets if bucket.frames > 1]
        needed = f"needs at least {min(lengths)}" if lengths else "one-frame buckets are for stills"
        raise UserError(f"has {len(times)} frames, and {needed}")

    def preference(bucket: Shape) -> tuple[float, ...]:
        mismatch = round(abs(math.log(bucket.height / bucket.width * size[1] / size[0])), 6)
        length = -bucket.frames if _fills(times, bucket.frames, fps) else bucket.frames
        enlarges = bucket.height > size[0] or bucket.width > size[1]
        return mismatch, length, enlarges, bucket.height if enlarges else -bucket.height

    return min(possible, key=preference)


def pick_frames(times: Sequence[float], count: int, fps: float) -> tuple[list[int], float]:
    """The indices of `count` frames at `fps`, and how many times slower than life they will play."""
    if count == 1:
        return [0], 1.0
    if len(times) > count and _fills(times, count, fps):
        slack = _slack(times)
        return [bisect_right(times, k / fps + slack) - 1 for k in range(count)], 1.0
    indices = [round(k * (len(times) - 1) / (count - 1)) for k in range(count)]
    return indices, (count - 1) / fps / max(times[-1], 1e-3)


def frames_at(times: Sequence[float], moments: Sequence[float]) -> list[int]:
    """The index of the frame that belongs to each moment. The last frame lasts as long as the others do."""
    slack = _slack(times)
    if moments[-1] > times[-1] + slack / 0.49:
        raise UserError(f"ends at {times[-1]:.2f} s, and the clip is read up to {moments[-1]:.2f} s")
    return [bisect_right(times, moment + slack) - 1 for moment in moments]


def steps_per_epoch(shapes: Sequence[Shape], global_batch: int) -> int:
    return len(_epoch(tuple(shapes), global_batch, 0, 0))


def clips_at(shapes: Sequence[Shape], global_batch: int, seed: int, step: int) -> list[int]:
    """The indices of the clips in this step's global batch. They share one shape."""
    epoch, index = divmod(step, steps_per_epoch(shapes, global_batch))
    return _epoch(tuple(shapes), global_batch, seed, epoch)[index]


@lru_cache(maxsize=4)
def _epoch(shapes: tuple[Shape, ...], global_batch: int, seed: int, epoch: int) -> list[list[int]]:
    """Every clip comes up in every epoch: a bucket's last batch is filled with repeats, not dropped."""
    generator = keyed_generator(seed, "order", epoch)
    members: dict[Shape, list[int]] = {}
    for index in torch.randperm(len(shapes), generator=generator).tolist():
        members.setdefault(shapes[index], []).append(index)
    batches = [
        [clips[(start + i) % len(clips)] for i in range(global_batch)]
        for clips in members.values()
        for start in range(0, len(clips), global_batch)
    ]
    return [batches[i] for i in torch.randperm(len(batches), generator=generator).tolist()]


def _slack(times: Sequence[float]) -> float:
    """Just under half the usual gap: the nearest frame at a steady rate, and the one on screen during a long hold."""
    return 0.49 * statistics.median([b - a for a, b in zip(times, times[1:])] or [0])


def _fills(times: Sequence[float], count: int, fps: float) -> bool:
    return (count - 1) / fps <= times[-1] + _slack(times)
