"""The process group of a run and its few collectives. Everything here also works in a single process."""

import math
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
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def process_group(device: torch.device, timeout: int, even_alone: bool = False) -> Iterator[None]:
    """Connect the processes that a launcher started. `even_alone` makes a group of one, which FSDP needs."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    is_alone = world_size() <= 1
    if dist.is_initialized() or (is_alone and not even_alone):
        yield
        return

    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    time_limit = timedelta(seconds=timeout)
    if is_alone:
        dist.init_process_group(backend, timeout=time_limit, store=_local_store(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, timeout=time_limit)
    try:
        if device.type == "cuda":  # NCCL takes its buffers now, before the memory plan asks what is free
            dist.all_reduce(torch.zeros(1, device=device))
        yield
    except BaseException:
        # With other ranks, this could wait for one that is stuck. The launcher ends the others when this rank exits.
        if is_alone:
            dist.destroy_process_group()
        raise
    barrier()
    dist.destroy_process_group()


def _local_store() -> "dist.Store":
    """Make the store for a group of one, which needs no address or port."""
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    path = os.path.join(tempfile.gettempdir(), f"cogtune-{uuid.uuid4().hex}")  # Windows has no HashStore
    return dist.FileStore(path, 1)


def barrier() -> None:
    """Wait until every rank has come here."""
    sum_over_ranks(0)


def sum_over_ranks(*values: float) -> list[float]:
    """Return each value summed over all ranks."""
    summed = torch.tensor(values, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(summed)
    return summed.tolist()


def any_rank(condition: bool) -> bool:
    """Return whether the condition holds on at least one rank."""
    return sum_over_ranks(condition)[0] > 0


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    values: list[Any] = [value] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def from_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give every rank its result or its error."""
    if not dist.is_initialized():
        return work()
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
    message = [outcome]  # a broadcast fills the other ranks' lists in place
    dist.broadcast_object_list(message, device=torch.device("cpu"))
    outcome = message[0]
    if isinstance(outcome, UserError | OSError):
        raise outcome
    return outcome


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
        failures = [other for other in gather(failure) if other is not None]
        raise failures[0]
    return result


def wait_for_rank_zero(work: Callable[[], None]) -> None:
    """Run long `work` on rank 0. The ranks exchange a message every second, so the group never times out."""
    if world_size() == 1:
        work()
        return
    with ThreadPoolExecutor(1) as pool:
        jobs = [pool.submit(work)] if rank() == 0 else []
        while True:
            unfinished = wait(jobs, timeout=1).not_done
            if not any_rank(bool(unfinished)):
                break
    for job in jobs:
        job.result()  # raises the work's error, if it had one


def even_share(jobs: Sequence[T], group_size: int = 1) -> list[tuple[T, bool]]:
    """Return this rank's share of the jobs, each with whether its result should be counted.

    Every rank gets equally many, since each forward pass of a sharded model is a collective: a rank that has run out
    repeats a job. Neighbouring ranks in groups of `group_size` (context parallel) get the same jobs.
    """
    group_count = world_size() // group_size
    group, rank_in_group = divmod(rank(), group_size)
    jobs_per_group = math.ceil(len(jobs) / group_count)
    share = []
    for index in range(group, jobs_per_group * group_count, group_count):
        is_repeat = index >= len(jobs)
        is_counted = not is_repeat and rank_in_group == 0
        share.append((jobs[index % len(jobs)], is_counted))
    return share


def map_in_threads(work: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """Yield `work(item)` for each item in order, while threads make up to `workers` of the next results.

    Unlike an executor's own `map`, this queues no more than that, so memory stays flat and Ctrl-C need not wait.
    """
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
