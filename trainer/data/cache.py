"""The cache on disk: encodings under a hash of all that made them, and memos about files that have not changed.

Every write ends in a rename, and two runs write the same bytes under a key, so runs can share it without a lock.
"""

import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ..console import each
from ..distributed import gather, rank
from ..errors import RunError, UserError
from ..toolbox import checkpointing

_VERSION = "v1"  # a new value, whenever the same key would come to mean other numbers
_INTACT = "sound"  # the topic of a memo that an entry was found intact; stored caches have this word


def make_key(*parts: object) -> str:
    """Hash anything that JSON can hold."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:40]


def remember(cache: Path, path: Path | str, topic: object, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, or its earlier JSON result while the file's path, size and times are the same.

    An error is never remembered, since its cause may pass.
    Memos outlive releases: when a result's layout or meaning changes, give it a new `topic`.
    """
    stamp = file_stamp(path)
    memo_path = _path_of(cache, "notes", make_key(os.path.abspath(path), topic), ".json")
    with suppress(OSError, ValueError, KeyError, TypeError):  # a missing or damaged memo is made again
        with open(memo_path, "rb") as file:
            memo = json.load(file)
        if _is_valid(memo, stamp):
            return memo["value"]

    value = compute()
    if file_stamp(path) == stamp:  # or the file was being written as it was read
        with suppress(OSError):  # a full cache may be read-only
            _write_memo(memo_path, stamp, value)
    return value


def file_stamp(path: Path | str) -> tuple[int, int, int]:
    """Return a file's size, modification time and change time. A copy can keep the first two, but not the last."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_valid(memo: dict[str, Any], stamp: tuple[int, int, int]) -> bool:
    """Whether a memo is intact, and is about the file as it is now. Older memos lack `changed` and `checksum`."""
    size, modified, changed = stamp
    is_current = memo["stamp"] == [size, modified] and memo.get("changed", changed) == changed
    return is_current and memo.get("checksum") in (None, make_key(memo["value"]))


def _write_memo(memo_path: str, stamp: tuple[int, int, int], value: object) -> None:
    size, modified, changed = stamp
    memo = {"stamp": [size, modified], "changed": changed, "value": value, "checksum": make_key(value)}
    with checkpointing.atomic_file(Path(memo_path), sync=False) as partial:
        partial.write_text(json.dumps(memo))


def file_digest(cache: Path, path: Path) -> str:
    """Return the SHA-256 of a file's content. It is read only if it has changed."""

    def compute() -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return remember(cache, path, "sha256", compute)


def marked_digest(digest: str, corrections: Iterable[str]) -> str:
    """Add to a file's digest the corrections that earlier releases did not make, such as deinterlacing.

    So a file that those releases read wrongly gets new keys, and every other file keeps its entries.
    """
    return "+".join([digest, *corrections])


def check_unchanged(cache: Path, path: Path, digest: str) -> None:
    """Raise if a file has changed since it was scanned. Call it after reading, or the cache could get a wrong entry."""
    unmarked_digest = digest.partition("+")[0]
    if not os.path.isfile(path) or file_digest(cache, path) != unmarked_digest:
        raise UserError(f"{path} was changed or removed after it was checked: run again")


def write_entry(cache: Path, key: str, tensors: Mapping[str, Tensor]) -> None:
    """Store tensors under a key, with a checksum."""
    path = _entry_path(cache, key)
    content = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with checkpointing.atomic_file(Path(path)) as partial:
        partial.write_bytes(save(content | {"checksum": _checksum(content)}))
    remember(cache, path, _INTACT, lambda: True)  # or the next start would read the whole cache


def has_entry(cache: Path, key: str) -> bool:
    """Whether the entry is there and intact. It is read only if it has changed since the last check."""
    path = _entry_path(cache, key)

    def confirm() -> bool:
        if _read(path) is None:
            raise FileNotFoundError(path)  # an error, unlike False, is not remembered
        return True

    try:
        return remember(cache, path, _INTACT, confirm)
    except FileNotFoundError:
        return False


def read_entry(cache: Path, key: str) -> dict[str, Tensor]:
    """Read the tensors under a key. A damaged entry is removed, so that the next start encodes it again."""
    path = _entry_path(cache, key)
    content = _read(path)
    if content is None:
        with suppress(OSError):
            os.unlink(path)
        raise RunError(f"{path} was lost or damaged. Run again with --resume_from_checkpoint latest to rebuild it")
    return content


def known_versions(cache: Path, key: str) -> list[str]:
    """List the versions that have been stored of a script's extra."""
    folder = Path(_path_of(cache, "versions", key, suffix=""))
    return sorted(path.name for path in folder.glob("[!.]*"))


def new_version(cache: Path, key: str) -> str:
    """Start a new version of a script's extra, and return its random name."""
    folder = Path(_path_of(cache, "versions", key, suffix=""))
    version = uuid.uuid4().hex
    folder.mkdir(parents=True, exist_ok=True)
    (folder / version).touch()
    return version


def exchange_entries(cache: Path, keys: Iterable[str]) -> None:
    """Give each node's cache the entries that it lacks. Every rank calls this with the keys that it can supply."""
    owners = {}
    for owner, owned_keys in enumerate(gather(list(keys))):
        owners.update(dict.fromkeys(owned_keys, owner))

    missing_here = set()
    if os.environ.get("LOCAL_RANK", "0") == "0":  # one rank writes for each node
        missing_here = {key for key in owners if not has_entry(cache, key)}
    missing_anywhere = set().union(*gather(missing_here))

    for key in each("exchanging encodings", sorted(missing_anywhere), is_quick=True):
        message = [read_entry(cache, key) if rank() == owners[key] else {}]
        dist.broadcast_object_list(message, owners[key], device=torch.device("cpu"))
        if key in missing_here:
            write_entry(cache, key, message[0])


def _read(path: str) -> dict[str, Tensor] | None:
    """Read an entry's tensors, or return None if the entry is missing or damaged."""
    try:
        content = load(Path(path).read_bytes())
        checksum = content.pop("checksum")
        return content if torch.equal(checksum, _checksum(content)) else None
    except (FileNotFoundError, SafetensorError, KeyError):
        return None


def _checksum(content: Mapping[str, Tensor]) -> Tensor:
    """Return the CRC-32 of each tensor's bytes, in the order of their names."""
    buffers = [content[name].view(torch.uint8).numpy().data for name in sorted(content)]
    return torch.tensor([zlib.crc32(buffer) for buffer in buffers])


def _entry_path(cache: Path, key: str) -> str:
    return _path_of(cache, "encodings", key, ".safetensors")


def _path_of(cache: Path, kind: str, key: str, suffix: str) -> str:
    """Return where a key is stored. It is a string, because pathlib is slow at 100,000 look-ups."""
    return os.path.join(cache, _VERSION, kind, key[:2], key + suffix)
