"""Find the kinds of step that a script takes, such as every sixth one, without running each step."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

_FIRST = 8  # these are always tried, since `branches[step % 3]` makes no comparison
_MOST = 24
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
OfStep = Callable[[int], Any]


def steps_to_try(total: int) -> Iterator[int]:
    """Yield the last step, the first few, and then one for each further way that the script's comparisons can go.

    Run the script on each before asking for the next, since that is how its comparisons become known.
    """
    comparisons: dict[object, OfStep] = {}
    tried: list[int] = []

    def outcomes(step: int) -> tuple[object, ...]:
        return tuple(compare(step) for compare in comparisons.values())

    def untried() -> int | None:
        known = set(map(outcomes, tried))
        return next((step for step in range(min(total, 100_000)) if outcomes(step) not in known), None)

    fixed = list(dict.fromkeys([total - 1, *range(min(total, _FIRST))]))
    while len(tried) < _MOST and (step := fixed.pop(0) if fixed else untried()) is not None:
        tried.append(step)
        yield _Watched.make(step, lambda step: step, "step", comparisons)


class _Watched(int):
    """A number that follows from the step. Each comparison with it is noted, as a function of the step."""

    of_step: OfStep
    formula: str
    comparisons: dict[object, OfStep]
    __hash__ = int.__hash__

    @classmethod
    def make(cls, value: int, of_step: OfStep, formula: str, comparisons: dict[object, OfStep]) -> "_Watched":
        made = cls(value)
        made.of_step, made.formula, made.comparisons = of_step, formula, comparisons
        return made

    def __bool__(self) -> bool:
        return self != 0


def _watched_method(name: str, is_reflected: bool = False) -> Callable[[_Watched, Any], Any]:
    def apply(mine: Any, other: Any) -> Any:
        return getattr(operator, name)(*((other, mine) if is_reflected else (mine, other)))

    def method(self: _Watched, other: Any) -> Any:
        if type(other) not in (int, float):
            return apply(int(self), other)

        def of_step(step: int) -> Any:
            return apply(self.of_step(step), other)

        value, formula = apply(int(self), other), f"{self.formula} {name} {is_reflected} {other}"
        if name in _COMPARISONS:
            self.comparisons[formula] = of_step
        return _Watched.make(value, of_step, formula, self.comparisons) if type(value) is int else value

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(_Watched, f"__{_name}__", _watched_method(_name))
for _name in ("add", "sub", "mul"):
    setattr(_Watched, f"__r{_name}__", _watched_method(_name, is_reflected=True))
