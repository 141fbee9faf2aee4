"""The errors that end a script with a plain message instead of a traceback, and helpers for wording them."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

HARMLESS_QUERIES = ("download", "dl", "raw", "type", "format")
_URL = re.compile(
    r"(?P<scheme>\bhttps?:/{1,2})"  # a path that was made of a URL has only one slash here
    r"(?:[^\s/?#]*:(?!\d+[?#])[^\s/]*@|[^\s/?#]*@)?"  # a user and a password, which may hold any sign; or a user
    r"(?P<address>[^\s?#]*)"
    r"(?:\?(?P<query>[^\s#]*[^\s#:,'\")]))?",  # punctuation at its end belongs to the sentence
    re.I,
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
    """Turn a ValueError in the block into a UserError. `common/` cannot import ours, so it raises those."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{prefix}{error}") from error


def without_secrets(text: str) -> str:
    """Remove the passwords from a text's URLs, and every query but HARMLESS_QUERIES, since any other may be a key."""

    def cleaned(url: re.Match[str]) -> str:
        address = url["scheme"] + url["address"]
        pairs = (url["query"] or "").split("&")
        harmless_pairs = [pair for pair in pairs if pair.partition("=")[0] in HARMLESS_QUERIES]
        if not harmless_pairs:
            return address
        return address + "?" + "&".join(harmless_pairs)

    return _URL.sub(cleaned, text)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " (did you mean X?)" if a known word is within a typo of this word, or else an empty string."""

    def normalised(name: str) -> str:
        return name.strip("-").lower().replace("-", "_")

    spellings = {normalised(name): name for name in known}
    matches = difflib.get_close_matches(normalised(word), spellings, n=1, cutoff=0.8)
    return f" (did you mean {spellings[matches[0]]}?)" if matches else ""


def bullets(lines: Sequence[str], count: int = 20) -> str:
    """Format the first `count` lines as an indented list, and count the rest."""
    shown = list(lines[:count])
    if len(lines) > count:
        shown.append(f"... and {len(lines) - count:,} more")
    return "".join(f"\n  {line}" for line in shown)


def first_few(names: Sequence[object], count: int = 3) -> str:
    """Join the first `count` names with commas, and count the rest."""
    text = ", ".join(map(str, names[:count]))
    return f"{text} and {len(names) - count:,} more" if len(names) > count else text


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def format_gib(size: float) -> str:
    """Format a number of bytes for a message, as in "22.5 GiB"."""
    return f"{size / 2**30:.3g} GiB"


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 clip" or "1,200 clips"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def without_url_secrets(value: Any) -> Any:
    """Take the secrets out of each URL in plain data. A prompt that only mentions one stays as it is."""
    if isinstance(value, dict):
        return {name: without_url_secrets(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_url_secrets(inner) for inner in value]
    return without_secrets(value) if isinstance(value, str) and value.lower().startswith("http") else value
