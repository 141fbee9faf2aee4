"""Hash a model's weights in threads, beside other work. 5b has 20 GiB of them.

A digest is the file's SHA-256, and the cache remembers it. So only a model's first run with a cache has this to do.
"""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..console import progress
from .cache import file_stamp, make_key, remember

_THREADS = 6  # 5b has five large files, and a file's hash cannot be split
_CHUNK_BYTES = 2**24  # large, since a thread must wait for the interpreter's lock after each chunk
_SILENT_SECONDS = 2


@dataclass
class _Hashing:
    """The files that are being hashed, or have been."""

    pool: ThreadPoolExecutor
    digests: dict[tuple[Path, object], Future[str]] = field(default_factory=dict)  # by a file's path and its stamp
    bytes_read: dict[Path, int] = field(default_factory=dict)
    is_over: threading.Event = field(default_factory=threading.Event)


_open_blocks: list[_Hashing] = []


@contextmanager
def hashing_threads() -> Iterator[None]:
    """Let `hash_ahead` work inside this block. What is unfinished at its end is dropped, so that no error must wait."""
    hashing = _Hashing(ThreadPoolExecutor(_THREADS))
    _open_blocks.append(hashing)
    try:
        yield
    finally:
        _open_blocks.pop()
        hashing.is_over.set()
        hashing.pool.shutdown(cancel_futures=True)


def hash_ahead(cache: Path, paths: Iterable[Path]) -> list[Future[str]]:
    """Return each file's digest to come, and start on those that are not under way. Needs `hashing_threads`."""
    hashing = _open_blocks[-1]
    digests = []
    for path in paths:
        key = (path, file_stamp(path))  # so a file that has changed since is hashed again
        if key not in hashing.digests:
            hashing.digests[key] = hashing.pool.submit(_digest, hashing, cache, path)
        digests.append(hashing.digests[key])
    return digests


def files_digest(cache: Path, paths: Iterable[Path]) -> str:
    """Return one digest for these files' contents. A bar shows if they must be waited for."""
    if not _open_blocks:
        with hashing_threads():
            return files_digest(cache, paths)
    paths = list(paths)
    digests = hash_ahead(cache, paths)
    if wait(digests, timeout=_SILENT_SECONDS).not_done:
        _show_progress(_open_blocks[-1], dict(zip(paths, digests)))
    return make_key([digest.result() for digest in digests])


def _digest(hashing: _Hashing, cache: Path, path: Path) -> str:
    """Return what cache.py's `file_digest` would, but count the bytes, and give up when the block ends."""

    def compute() -> str:
        sha256 = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                if hashing.is_over.is_set():
                    raise CancelledError
                sha256.update(chunk)
                hashing.bytes_read[path] = file.tell()
        return sha256.hexdigest()

    return remember(cache, path, "sha256", compute)


def _show_progress(hashing: _Hashing, digests: dict[Path, Future[str]]) -> None:
    """Show a bar until the digests are there."""
    unfinished = [path for path, digest in digests.items() if not digest.done()]
    total = sum(map(os.path.getsize, unfinished))

    def bytes_read() -> int:
        return sum(hashing.bytes_read.get(path, 0) for path in unfinished)

    with progress("hashing the weights, once", total, initial=bytes_read(), unit="B", unit_scale=True) as bar:
        while wait(digests.values(), timeout=0.1).not_done:
            bar.update(bytes_read() - bar.n)
        bar.update(total - bar.n)
