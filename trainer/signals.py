"""Signals that ask a run to stop, and waiting for a thread in a way that they can end."""

import queue
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .console import warn
from .errors import NoRetry, Stalled

T = TypeVar("T")
# Ctrl-C; a scheduler or `kill`; a closed terminal; schedulers' warnings of a time limit; Windows' Ctrl-Break.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_PATIENCE_SECONDS = 2  # for a read, once a signal has come
_received: list[int] = []  # inside `stop_requests`


def is_stop_requested() -> bool:
    """Whether a signal has asked this process to stop."""
    return bool(_received)


@contextmanager
def stop_requests() -> Iterator[None]:
    """Inside the block, a signal only asks the run to stop. A second Ctrl-C interrupts at once."""

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield
        return
    numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    # SIGINT and SIGTERM are always taken over. The others are left alone if nohup or the script has set them.
    numbers[2:] = [number for number in numbers[2:] if signal.getsignal(number) == signal.SIG_DFL]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        with _acknowledge_signals(numbers):
            yield
    except torch.OutOfMemoryError as error:
        if _received:
            raise NoRetry from error
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()


@contextmanager
def _acknowledge_signals(numbers: Collection[int]) -> Iterator[None]:
    """Print a message at the first of these signals, from a thread, since a backward pass may block for a while."""

    def listen() -> None:
        while heard := reader.recv(1):
            if heard[0] in numbers:
                return warn(
                    f"{signal.Signals(heard[0]).name}: finishing this step, then saving and stopping. "
                    "A second Ctrl-C stops at once, and loses every step since the last checkpoint"
                )

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.shutdown(socket.SHUT_WR)
        listener.join()
        writer.close()
        reader.close()


class ReaderThread:
    """One thread that runs jobs in turn. Unlike an executor's, it does not keep the process alive if a job hangs."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_run_jobs, args=(self._jobs,), daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def run(self, job: Callable[[], T]) -> T:
        return result_unless_stopped(self.submit(job))


def _run_jobs(jobs: queue.SimpleQueue[Any]) -> None:
    while item := jobs.get():
        _run_job(*item)
        del item  # which may hold the ReaderThread, and so keep this thread alive


def _run_job(job: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


def result_unless_stopped(future: Future[T]) -> T:
    """Wait for a read. Raises Stalled if a signal has come, and the read does not end soon."""
    while wait([future], _PATIENCE_SECONDS).not_done:
        if is_stop_requested():
            raise Stalled("a signal came while the run was waiting for its data")
    return future.result()
