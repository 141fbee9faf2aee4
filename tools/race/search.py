"""The search for an entry's best flags, one choice at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

RATES = [1e-3 * 2.0**power for power in range(-6, 9)]


class Choice(NamedTuple):
    """The flags that one setting may have, in the order of its values, and those with which the search begins."""

    options: Sequence[str]
    start: str


def choice(flag: str, values: Sequence[float], start: float) -> Choice:
    """Return the choice between these values of one flag."""
    return Choice([f"--{flag} {value:g}" for value in values], f"--{flag} {start:g}")


def search(choices: Sequence[Choice], loss_of: Callable[[str], float]) -> str:
    """Return the flags with the lowest loss that a search along each choice in turn finds.

    The first choice is the rate. It is searched again at the end, since the other choices move its best value.
    """
    chosen = [start for _, start in choices]
    for place in [*range(len(choices)), 0]:
        chosen[place] = _descend(choices[place].options, chosen, place, loss_of)
    return " ".join(chosen)


def _descend(options: Sequence[str], chosen: Sequence[str], place: int, loss_of: Callable[[str], float]) -> str:
    """Return the option for `chosen[place]` at which the loss stops falling, from one neighbour to the next."""

    def loss_at(index: int) -> float:
        loss = loss_of(" ".join([*chosen[:place], options[index], *chosen[place + 1 :]]))
        return math.inf if math.isnan(loss) else loss

    start = options.index(chosen[place])
    for direction in (1, -1):
        index = start
        while 0 <= index + direction < len(options) and loss_at(index + direction) < loss_at(index):
            index += direction
        if index != start:
            return options[index]
    return options[start]
