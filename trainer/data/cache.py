"""The cache on disk: encodings under a hash of all that made them, and facts about files that have not changed.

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
_INTACT = "sound"  # the topic of a note that an entry was found intact; stored caches have this word


def make_key(*parts: object) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:40]


def remember(cache: Path, path: Path | str, topic: object, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, or its earlier JSON result while the file's path, size and times are the same.

    An error is never remembered, since its cause may pass.
    Notes outlive releases: when a result's layout or meaning changes, give it a new `topic`.
    """
    stamp = _stamp(path)
    note = _place(cache, "notes", make_key(os.path.abspath(path), topic), ".json")
    try:
        with open(note, "rb") as file:
            known = json.load(file)
        is_current = known["stamp"] == stamp[:2] and known.get("changed", stamp[2]) == stamp[2]
        if is_current and known.get("checksum") in (None, make_key(known["value"])):  # older notes lack both
            return known["value"]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    value = compute()
    if _stamp(path) == stamp:  # or it was being written as it was read
        with (
            suppress(OSError),
            checkpointing.atomic_file(Path(note), sync=False) as partial,
        ):  # a full cache may be read-only
            known = {"stamp": stamp[:2], "changed": stamp[2], "value": value, "checksum": make_key(value)}
            partial.write_text(json.dumps(known))
    return value


def file_digest(cache: Path, path: Path) -> str:
    """Return the SHA-256 of a file's content. It is read only if it has changed."""

    def compute() -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return remember(cache, path, "sha256", compute)


def marked_digest(digest: str, corrections: Iterable[str]) -> str:
    """Add to a file's digest the corrections that earlier releases did not make, such as deinterlacing.

    So a file that they read wrongly gets new keys, and every other file keeps its entries.
    """
    return "+".join([digest, *corrections])


def check_unchanged(cache: Path, path: Path, digest: str) -> None:
    """Raise if a file has changed since it was scanned. Call it after reading, or the cache could get a wrong entry."""
    if not os.path.isfile(path) or file_digest(cache, path) != digest.partition("+")[0]:
        raise UserError(f"{path} was changed or removed after it was checked: run again")


def files_digest(cache: Path, paths: Iterable[Path]) -> str:
    return make_key([file_digest(cache, path) for path in paths])


def write_entry(cache: Path, key: str, tensors: Mapping[str, Tensor]) -> None:
    """Store tensors under a key, with a checksum."""
    content = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with checkpointing.atomic_file(Path(_entry(cache, key))) as partial:
        partial.write_bytes(save(content | {"checksum": _checksum(content)}))
    remember(cache, _entry(cache, key), _INTACT, lambda: True)  # or the next start would read the whole cache


def has_entry(cache: Path, key: str) -> bool:
    """Whether the entry is there and intact. It is read only if it has changed since the last check."""
    path = _entry(cache, key)

    def confirm() -> bool:
        if _read(path) is None:
            raise FileNotFoundError(path)
        return True

    try:
        return remember(cache, path, _INTACT, confirm)
    except FileNotFoundError:
        return False


def read_entry(cache: Path, key: str) -> dict[str, Tensor]:
    """Read the tensors under a key. A damaged entry is removed, so that the next start encodes it again."""
    path = _entry(cache, key)
    if (content := _read(path)) is None:
        with suppress(OSError):
            os.unlink(path)
        raise RunError(f"{path} was lost or damaged. Run again with --resume_from_checkpoint latest to rebuild it")
    return content


def known_versions(cache: Path, key: str) -> list[str]:
    """List the versions that have been stored of a script's extra."""
    return sorted(path.name for path in Path(_place(cache, "versions", key, "")).glob("[!.]*"))


def new_version(cache: Path, key: str) -> str:
    path = Path(_place(cache, "versions", key, ""), uuid.uuid4().hex)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path.name


def exchange_entries(cache: Path, keys: Iterable[str]) -> None:
    """Give each node's cache the entries that it lacks. Every rank calls this with the keys that it answers for."""
    owners = {key: owner for owner, own in enumerate(gather(list(keys))) for key in own}
    writes_for_node = os.environ.get("LOCAL_RANK", "0") == "0"
    lacking = {key for key in owners if writes_for_node and not has_entry(cache, key)}
    wanted = sorted(set().union(*gather(lacking)))
    for key in each("exchanging encodings", wanted, is_quick=True):
        box = [read_entry(cache, key) if rank() == owners[key] else {}]
        dist.broadcast_object_list(box, owners[key], device=torch.device("cpu"))
        if key in lacking:
            write_entry(cache, key, box[0])


def _stamp(path: Path | str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]  # a copy can keep the first two, but not the last


def _read(path: str) -> dict[str, Tensor] | None:
    try:
        content = load(Path(path).read_bytes())
        return content if torch.equal(content.pop("checksum"), _checksum(content)) else None
    except (FileNotFoundError, SafetensorError, KeyError):
        return None


def _checksum(content: Mapping[str, Tensor]) -> Tensor:
    return torch.tensor([zlib.crc32(content[name].view(torch.uint8).numpy().data) for name in sorted(content)])


def _entry(cache: Path, key: str) -> str:
    return _place(cache, "encodings", key, ".safetensors")


def _place(cache: Path, kind: str, key: str, suffix: str) -> str:
    return os.path.join(cache, _VERSION, kind, key[:2], key + suffix)  # pathlib is slow at 100,000 look-ups
