"""Keep what the planner has counted, for as long as no code that took part has changed."""

import functools
import inspect
import json
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..checkpointing import atomic_file
from ..dataset.cache import make_key

_LIBRARIES = ("torch", "diffusers", "peft", "transformers")


def counted(cache: Path | None, key: object, count: Callable[[], Any]) -> Any:
    """`count()`, which gives JSON, or its earlier result for this key."""
    if cache is None:
        return count()
    path = cache / "plans" / f"{make_key(key, _code_stamp())}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_text())
        if stored["checksum"] == make_key(stored["value"]):
            return stored["value"]
    value = count()
    with suppress(OSError), atomic_file(path, sync=False) as partial:
        partial.write_text(json.dumps({"value": value, "checksum": make_key(value)}))
    return value


@functools.cache
def _code_stamp() -> str:
    """The libraries' versions, this package's files, and those of whatever the script has imported from beside it."""
    modules = [vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)]
    own = {
        Path(file) for file in modules if isinstance(file, str) and not file.startswith((sys.prefix, sys.base_prefix))
    }
    files = sorted(path for path in own | set(Path(__file__).parent.parent.rglob("*.py")) if path.suffix == ".py")
    contents = [zlib.crc32(path.read_bytes()) for path in files if path.is_file()]
    return make_key([version(name) for name in _LIBRARIES], contents)
