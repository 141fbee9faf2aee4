"""What a table's row can say about its clip: a range of time, a crop, and how often it comes up."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ..system.errors import UserError

OPTION_COLUMNS = ("start_seconds", "end_seconds", "crop", "repeats")
MAX_REPEATS = 10_000


def row_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """Fields for its `Clip`. An empty cell sets nothing."""
    cells = {name: "" if row.get(name) is None else str(row[name]).strip() for name in OPTION_COLUMNS}
    start, end = (read_seconds(name, cells[name]) for name in ("start_seconds", "end_seconds"))
    if end is not None and end <= (start or 0):
        raise UserError(f"its end_seconds ({end:g}) is not after its start_seconds ({start or 0:g})")
    return {"start": start, "end": end, "crop": _crop(cells["crop"]), "repeats": _repeats(cells["repeats"])}


def read_seconds(name: str, text: str) -> float | None:
    """A number, with a point or with the comma that many spreadsheets write; or hours:minutes:seconds."""
    if not text:
        return None
    if re.fullmatch(r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}([.,][0-9]+)?", text):
        hours, minutes, seconds = map(float, text.replace(",", ".").split(":"))
        return 3600 * hours + 60 * minutes + seconds
    if re.fullmatch(r"([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?", text):
        seconds = float(text.replace(",", "."))
        if math.isfinite(seconds):
            return seconds
    raise UserError(f"its {name} is {text[:40]!r}, which is not a number of seconds such as 12.5")


def _crop(text: str) -> tuple[int, ...] | None:
    if not text:
        return None
    numbers = re.fullmatch(r"(?:crop=)?" + r"\s*:\s*".join([r"([0-9]{1,6})"] * 4), text)
    if not numbers or min(int(numbers[1]), int(numbers[2])) == 0:
        raise UserError(f"its crop is {text[:40]!r}, which is not WIDTH:HEIGHT:LEFT:TOP such as 1280:536:0:92")
    return tuple(map(int, numbers.groups()))


def _repeats(text: str) -> int:
    whole = re.fullmatch(r"([0-9]{1,9})([.,]0{1,2})?", text or "1")
    if not whole or int(whole[1]) > MAX_REPEATS:
        raise UserError(f"its repeats is {text[:40]!r}, which is not a whole number from 0 to {MAX_REPEATS:,}")
    return int(whole[1])
