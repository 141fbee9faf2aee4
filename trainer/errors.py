"""The errors that get a plain message: what a user can mend. The rest get tracebacks."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class UserError(ValueError):
    """Bad flags or bad input. The message names the cause and the mend. Exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a reason that needs no traceback. Exit status 1."""


class SharedError(RunError):
    """One that every rank raises at the same point, so that they can still save together."""


class Diverged(RunError):
    """The weights, or every loss that they give, are not finite. Such a state is not worth saving."""


@contextmanager
def user_input(prefix: str = "") -> Iterator[None]:
    """Blame a ValueError in the block on the input. The toolbox files import no sibling, so they raise that."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{prefix}{error}") from error


def suggest(word: str, known: Iterable[str]) -> str:
    """A guess at what was meant, if one is as close as a slip of the fingers."""
    spelled = {name.strip("-").lower().replace("-", "_"): name for name in known}
    close = difflib.get_close_matches(word.strip("-").lower().replace("-", "_"), spelled, n=1, cutoff=0.8)
    return f" (did you mean {spelled[close[0]]}?)" if close else ""


def bullets(lines: Sequence[str], count: int = 20) -> str:
    """The start of a list that may be long, one indented line each."""
    rest = [f"... and {len(lines) - count:,} more"] if len(lines) > count else []
    return "".join(f"\n  {line}" for line in [*lines[:count], *rest])


def first_few(names: Sequence[object], count: int = 3) -> str:
    """The start of a list that may be long, for a message."""
    text = ", ".join(map(str, names[:count]))
    return f"{text} and {len(names) - count:,} more" if len(names) > count else text


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def forbid_retry(error: BaseException) -> None:
    """Mark an error after which a run must not start again by itself."""
    vars(error)["must_end"] = True
