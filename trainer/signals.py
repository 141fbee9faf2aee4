"""Signals that ask a run to stop, and waiting for a thread in a way that they can end."""

import queue
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch

from .console import warn
from .errors import NoRetry, Stalled

T = TypeVar("T")
# Besides SIGINT and SIGTERM: a closed terminal, schedulers' three warnings of a time limit, and Windows' Ctrl-Break.
_OTHER_STOP_SIGNALS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_PATIENCE_SECONDS = 2  # for a read, once a signal has come
_received: list[int] = []  # the signals that have come inside `stop_requests`


def is_stop_requested() -> bool:
    """Return whether a signal has asked this process to stop."""
    return bool(_received)


@contextmanager
def stop_requests() -> Iterator[None]:
    """Inside the block, a signal only asks the run to stop. A second Ctrl-C interrupts at once."""

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    if threading.current_thread() is not threading.main_thread():  # only the main thread may handle signals
        yield
        return
    numbers = _stop_signals()
    old_handlers = {}
    for number in numbers:
        old_handlers[number] = signal.signal(number, handle)
    try:
        with _acknowledge_signals(numbers):
            yield
    except torch.OutOfMemoryError as error:
        if _received:
            raise NoRetry from error
        raise
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
        _received.clear()


def _stop_signals() -> list[int]:
    """List the signals to take over: always SIGINT and SIGTERM, and the others unless nohup or the script set them."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]  # Ctrl-C, and a scheduler or `kill`
    for name in _OTHER_STOP_SIGNALS:
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:
            numbers.append(number)
    return numbers


@contextmanager
def _acknowledge_signals(numbers: Collection[int]) -> Iterator[None]:
    """Print a message as soon as the first of these signals comes.

    Python runs a handler only in the main thread, which a backward pass may block for a while. But it writes each
    signal's number to a wake-up socket at once, so a thread that listens there can answer.
    """

    def listen() -> None:
        while byte := reader.recv(1):
            number = byte[0]
            if number in numbers:
                warn(
                    f"{signal.Signals(number).name}: finishing this step, then saving and stopping. "
                    "A second Ctrl-C stops at once, and loses every step since the last checkpoint"
                )
                return

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    old_wakeup_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(old_wakeup_fd)
        writer.shutdown(socket.SHUT_WR)  # which ends the listener's loop
        listener.join()
        writer.close()
        reader.close()


class ReaderThread:
    """One thread that runs jobs in turn. Unlike an executor's, it does not keep the process alive if a job hangs."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_run_jobs, args=(self._jobs,), daemon=True).start()
        # Once this object is collected, a None in the queue ends the thread.
        finalizer = weakref.finalize(self, self._jobs.put, None)
        finalizer.atexit = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue a job, and return its future."""
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def run(self, job: Callable[[], T]) -> T:
        """Queue a job, and wait for its result as `result_unless_stopped` does."""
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
    """Wait for a read, and return its result. Raises Stalled if a signal has come, and the read does not end soon."""
    while wait([future], _PATIENCE_SECONDS).not_done:
        if is_stop_requested():
            raise Stalled("a signal came while the run was waiting for its data")
    return future.result()
