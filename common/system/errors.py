"""The errors that get a plain message: what a user can mend. The rest get tracebacks."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class UserError(ValueError):
    """Bad flags or bad input. The message names the cause and the mend. Exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a reason that needs no traceback. Exit status 1."""


@contextmanager
def user_input(prefix: str = "") -> Iterator[None]:
    """Blame a ValueError in the block on the input. The toolbox files import no sibling, so they raise that."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{prefix}{error}") from error


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" (did you mean {close[0]}?)" if close else ""


def first_few(names: Sequence[object], count: int = 3) -> str:
    """The start of a list that may be long, for a message."""
    text = ", ".join(map(str, names[:count]))
    return f"{text} and {len(names) - count:,} more" if len(names) > count else text
