"""The process group of a run and its few collectives. Everything here also works in a single process."""

import os
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import RunError, SharedError, Stalled, UserError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def process_group(device: torch.device, timeout: int, even_alone: bool = False) -> Iterator[None]:
    """Connect the processes that a launcher started. `even_alone` makes a group of one, which FSDP needs."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized() or not (even_alone or world_size() > 1):
        yield
        return
    alone: dict[str, Any] = {} if world_size() > 1 else {"store": _local_store(), "rank": 0, "world_size": 1}
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **alone)
    try:
        if device.type == "cuda":  # NCCL takes its buffers now, before the memory plan asks what is free
            dist.all_reduce(torch.zeros(1, device=device))
        yield
    except BaseException:
        if alone:  # with others it could wait for ranks that are stuck; the launcher ends those when this one exits
            dist.destroy_process_group()
        raise
    barrier()
    dist.destroy_process_group()


def barrier() -> None:
    sum_over_ranks(0)


def sum_over_ranks(*values: float) -> list[float]:
    """Each value summed over all ranks."""
    summed = torch.tensor(values, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(summed)
    return summed.tolist()


def any_rank(condition: bool) -> bool:
    """Whether the condition holds on at least one rank."""
    return sum_over_ranks(condition)[0] > 0


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    values: list[Any] = [value] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def from_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give every rank its result or its error."""
    if not dist.is_initialized():
        return work()
    box: list[Any] = [None]
    if rank() == 0:
        try:
            box = [work()]
        except (UserError, OSError) as error:
            box = [error]
    dist.broadcast_object_list(box, device=torch.device("cpu"))
    if isinstance(box[0], UserError | OSError):
        raise box[0]
    return box[0]


def read_on_every_rank(read: Callable[[], T]) -> T:
    """Return this rank's `read()`. If it fails on one rank, all ranks raise, so that none is left waiting."""
    if world_size() == 1:
        return read()
    failure: SharedError | None = None
    try:
        result = read()
    except Stalled as error:
        failure = Stalled(str(error))
    except (RunError, UserError, OSError) as error:
        failure = SharedError(str(error))
    if any_rank(failure is not None):
        raise next(filter(None, gather(failure)))
    return result


def wait_for_rank_zero(work: Callable[[], None]) -> None:
    """Run long `work` on rank 0. The ranks exchange a message every second, so the group never times out."""
    if world_size() == 1:
        return work()
    with ThreadPoolExecutor(1) as pool:
        jobs = [pool.submit(work)] if rank() == 0 else []
        while any_rank(bool(wait(jobs, timeout=1).not_done)):
            pass
    for job in jobs:
        job.result()


def even_share(jobs: Sequence[T], group_size: int = 1) -> list[tuple[T, bool]]:
    """Return this rank's share of the jobs, each with whether its result should be counted.

    Every rank gets equally many, since each forward pass of a sharded model is a collective: a rank that has run out
    repeats a job. Neighbouring ranks in groups of `group_size` (context parallel) get the same jobs.
    """
    groups, (group, place) = world_size() // group_size, divmod(rank(), group_size)
    indices = range(group, -(-len(jobs) // groups) * groups, groups)
    return [(jobs[i % len(jobs)], i < len(jobs) and place == 0) for i in indices]


def _local_store() -> Any:
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.FileStore(os.path.join(tempfile.gettempdir(), f"cogtune-{uuid.uuid4().hex}"), 1)  # Windows


def map_in_threads(work: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """Like `map`, with up to `workers` results being made in threads while the caller uses the last one.

    Unlike an executor's own `map`, it queues no more than that, so memory stays flat and Ctrl-C need not wait.
    """
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
