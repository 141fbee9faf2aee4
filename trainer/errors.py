"""The errors that end a script with a plain message instead of a traceback, and helpers for wording them."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

HARMLESS_QUERIES = ("download", "dl", "raw", "type", "format")
# A path that was made of a URL has one slash after the scheme.
_URL = re.compile(
    r"(?P<scheme>\bhttps?:/{1,2})(?:[^\s/]*@)?(?P<place>[^\s?#]*)(?:\?(?P<query>[^\s#]*[^\s#:,'\")]))?", re.I
)


class UserError(ValueError):
    """Bad flags or bad input. The message names the cause and the fix. The exit status is 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a reason that needs no traceback. Exit status 1."""


class SharedError(RunError):
    """An error that every rank raises at the same point, so that they can still save a checkpoint together."""


class Stalled(SharedError):
    """A signal came while a read of the data was hanging. The run saves, and ends as it does after any signal."""


class Diverged(RunError):
    """The weights, or every loss that they give, are not finite. Such a state is not worth saving."""


class NoRetry(torch.OutOfMemoryError):
    """Out of memory, in a run that has been asked to stop, or that would lose finished steps by starting again."""


@contextmanager
def user_input(prefix: str = "") -> Iterator[None]:
    """Turn a ValueError in the block into a UserError. The toolbox raises ValueError, since it imports nothing."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{prefix}{error}") from error


def without_keys(text: str) -> str:
    """Return a text whose URLs have no password, and no query but for HARMLESS_QUERIES. Any other may be a key."""

    def cleaned(url: re.Match[str]) -> str:
        pairs = (url["query"] or "").split("&")
        query = "&".join(pair for pair in pairs if pair.partition("=")[0] in HARMLESS_QUERIES)
        return url["scheme"] + url["place"] + (f"?{query}" if query else "")

    return _URL.sub(cleaned, text)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " (did you mean X?)" if a known word is within a typo of this one."""
    spelled = {name.strip("-").lower().replace("-", "_"): name for name in known}
    close = difflib.get_close_matches(word.strip("-").lower().replace("-", "_"), spelled, n=1, cutoff=0.8)
    return f" (did you mean {spelled[close[0]]}?)" if close else ""


def bullets(lines: Sequence[str], count: int = 20) -> str:
    """Format the first `count` lines as an indented list, and count the rest."""
    rest = [f"... and {len(lines) - count:,} more"] if len(lines) > count else []
    return "".join(f"\n  {line}" for line in [*lines[:count], *rest])


def first_few(names: Sequence[object], count: int = 3) -> str:
    """Join the first `count` names with commas, and count the rest."""
    text = ", ".join(map(str, names[:count]))
    return f"{text} and {len(names) - count:,} more" if len(names) > count else text


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def format_gib(size: float) -> str:
    """Format a number of bytes for a message, as in "22.5 GiB"."""
    return f"{size / 2**30:.3g} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
