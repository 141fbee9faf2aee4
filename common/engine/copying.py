"""Copies to and from the host that run on a stream of their own, ahead of the work that needs them.

All memory belongs to the main stream. A copy holds its tensors until that stream has waited for it, so none is reused
too early. Outside `copies_ahead`, each copy simply runs in its turn.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import _disable_current_modes


@dataclass
class Lane:
    """The side stream, and what is known of the copies to come."""

    streams: Any  # torch.cuda
    stream: Any
    last_stash: Any = None  # a weak reference to what the block before has kept on the host
    uses: tuple[int, ...] = (0, 0)  # the last two weights that were fetched
    followers: dict[tuple[int, ...], Sequence[Tensor]] = field(default_factory=dict)  # what came after each such pair
    coming: tuple[int, list[Tensor], "Copy"] | None = None


_lanes: list[Lane] = []


@contextmanager
def copies_ahead(is_on: bool, streams: Any = torch.cuda) -> Iterator[None]:
    if is_on:
        _lanes.append(Lane(streams, streams.Stream()))
    try:
        yield
    finally:
        if is_on:
            _lanes.pop()


def current_lane() -> Lane | None:
    """There is none in the planner's traces, whose tensors have no data."""
    return _lanes[-1] if _lanes and detect_fake_mode() is None else None


class Copy:
    """Starts at once. Call `wait` before the main stream touches a target."""

    def __init__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self.event, lane = None, current_lane()
        if lane is None:
            _copy(targets, sources)
            return
        streams, stream = lane.streams, lane.stream
        stream.wait_stream(streams.current_stream())  # until the sources are made, and the targets' memory is free
        with streams.stream(stream):
            _copy(targets, sources)
        self.streams, self.event, self.held = streams, stream.record_event(), [*targets, *sources]

    def wait(self) -> None:
        if self.event is not None:
            self.streams.current_stream().wait_event(self.event)
            self.event, self.held = None, []

    __del__ = wait  # one that was never needed may still be writing


def fetch_weights_ahead(packed: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """A swapped layer's tensors on the device. It also starts on those that came next the last time.

    Steps repeat their order, so from the second step on the guess is right. A wrong one only wastes a copy.
    """
    lane = current_lane()
    if lane is None:
        return packed

    def start(tensors: Sequence[Tensor]) -> tuple[int, list[Tensor], Copy]:
        with _disable_current_modes():  # selective recompute would expect the very copies of its forward pass again
            targets = [torch.empty_like(tensor, device=device) for tensor in tensors]
            return tensors[0].data_ptr(), targets, Copy(targets, tensors)

    key = packed[0].data_ptr()
    _, fetched, copy = lane.coming if lane.coming and lane.coming[0] == key else start(packed)
    lane.followers[lane.uses], lane.uses = packed, (lane.uses[1], key)
    following = lane.followers.get(lane.uses)
    lane.coming = start(following) if following else None
    copy.wait()
    return fetched


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking=target.is_cuda or source.is_cuda)
