"""Replace a file that a person may save at any moment, without ever losing what they saved.

A plain rename would destroy a save that came after our last look. So the two files trade names instead. We then see
what we have displaced, and trade back if it is not what we had read.
"""

import ctypes
import glob
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.console import warn

_CURRENT_FOLDER = -100  # Linux's AT_FDCWD
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE, and macOS's RENAME_SWAP


def replace_if_unchanged(path: Path, before: bytes | None, after: bytes) -> bool:
    """Store `after` in a file if it still holds `before`, where None means no file. Returns whether it was stored."""
    if before is not None and (not os.access(path, os.W_OK) or _is_open_for_writing(path)):
        return False
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)  # a killed run may have left it as a second name of the file
    try:
        _write(partial, after)
        if before is None:
            return _create(partial, path)
        with suppress(OSError):  # some file systems have no modes
            shutil.copymode(path, partial)
        # The name says what the file may hold, so that the next run can finish a swap that was killed.
        spare = partial.rename(path.with_name(f".{path.name}.{_checksum(before)}-{_checksum(after)}.swap"))
        try:
            return _swap_in(spare, path, before, after)
        finally:
            finish_swaps(path)
    except (PermissionError, FileNotFoundError):  # Windows refuses while it is open; an editor may have moved it aside
        return False
    finally:
        partial.unlink(missing_ok=True)


def finish_swaps(path: Path) -> None:
    """Remove what swaps have left beside a file. A displaced save goes back, or is kept if there is a later one."""
    for spare in path.parent.glob(f".{glob.escape(path.name)}.*-*.swap"):
        # The name holds the checksums of what we read and of what we wrote. Any other content is a person's save.
        before, after = spare.suffixes[-2].removeprefix(".").split("-")
        holds_a_save = _checksum(spare.read_bytes()) not in (before, after)
        if holds_a_save and path.exists() and _checksum(path.read_bytes()) == after:
            _exchange(spare, path)
        if _checksum(spare.read_bytes()) in (before, after):
            spare.unlink()
        else:
            kept = spare.rename(_free_name_beside(path))
            warn(f"{path} was saved twice while it was being changed. Look in {kept} for edits that it lacks")


def _free_name_beside(path: Path) -> Path:
    """Return the first of NAME-saved-1, NAME-saved-2 and so on that no file has."""
    number = 1
    while (free := path.with_stem(f"{path.stem}-saved-{number}")).exists():
        number += 1
    return free


def _swap_in(spare: Path, path: Path, before: bytes, after: bytes) -> bool:
    """Swap in the spare file, which holds `after`, and keep any hard links to `path`. Returns whether it went in."""
    if not _swap_if_it_holds(before, spare, path):
        return False
    if spare.stat().st_nlink > 1:  # hard links point to the old file, so it gets the new content and goes back
        _write(spare, after)
        _swap_if_it_holds(after, spare, path)
    return True


def _swap_if_it_holds(expected: bytes, spare: Path, path: Path) -> bool:
    """Put `spare` in the place of `path`, if that holds just what is expected and nobody is about to write to it."""
    if path.read_bytes() != expected:
        return False
    _exchange(spare, path)
    # The search for writers is slow, so the content is read both before it and after it.
    if spare.read_bytes() == expected and not _is_open_for_writing(spare) and spare.read_bytes() == expected:
        return True
    _exchange(spare, path)
    return False


def _exchange(spare: Path, path: Path) -> None:
    """Give two files each other's names. `path` exists throughout."""
    if _exchange_atomically(spare, path):
        return
    # Windows and network file systems cannot do it in one step. The old file gets a hard link first, so that a save
    # into it is still seen. Only a save by renaming, between the next two calls, would be missed.
    second_name = path.with_name(f".{path.name}.held")
    second_name.unlink(missing_ok=True)
    try:
        os.link(path, second_name)
    except OSError:
        shutil.copyfile(path, second_name)
    os.replace(spare, path)
    os.replace(second_name, spare)


def _exchange_atomically(spare: Path, path: Path) -> bool:
    """Ask the system to exchange two names in one step. Returns whether it did."""
    if os.name != "posix":
        return False
    libc = ctypes.CDLL(None)
    if hasattr(libc, "renameat2"):  # Linux
        return libc.renameat2(_CURRENT_FOLDER, bytes(spare), _CURRENT_FOLDER, bytes(path), _EXCHANGE) == 0
    if hasattr(libc, "renamex_np"):  # macOS
        return libc.renamex_np(bytes(spare), bytes(path), _EXCHANGE) == 0
    return False


def _create(partial: Path, path: Path) -> bool:
    """Give the partial file its final name, unless a file has that name by now. Returns whether it did."""
    try:
        os.link(partial, path)  # which, unlike a rename, never replaces a file
    except OSError:
        if path.exists():
            return False
        os.replace(partial, path)
    return True


def _write(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _is_open_for_writing(path: Path) -> bool:
    """Whether a program has the file open. What the program wrote after a swap would go to a file that we delete."""
    if os.name == "nt":  # Windows itself refuses to replace an open file
        return False
    real_path = os.path.realpath(path)  # as the system lists open files
    for process in psutil.process_iter(["open_files"]):
        for file in process.info["open_files"] or ():
            if file.path == real_path and getattr(file, "mode", "w") != "r":
                return True
    return False
