"""Conditions on the predicates of a graph, as reduced binary decision diagrams.

Equal conditions are the same object, so "on either arm" is seen to be "always" and costs nothing at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Union

Condition = Union[bool, "Decision"]


@dataclass(frozen=True, eq=False)
class Decision:
    rank: int
    predicate: Any
    then: Condition
    otherwise: Condition


class Logic:
    def __init__(self) -> None:
        self._atoms: dict[Any, Condition] = {}
        self._decisions: dict[tuple[int, Condition, Condition], Decision] = {}
        self._choices: dict[tuple[Condition, Condition, Condition], Condition] = {}

    def atom(self, predicate: Any) -> Condition:
        """The condition that a boolean scalar tensor is true."""
        if predicate not in self._atoms:
            self._atoms[predicate] = self._decide(len(self._atoms), predicate, True, False)
        return self._atoms[predicate]

    def both(self, first: Condition, second: Condition) -> Condition:
        return self.choose(first, second, False)

    def either(self, first: Condition, second: Condition) -> Condition:
        return self.choose(first, True, second)

    def any(self, conditions: Iterable[Condition]) -> Condition:
        result: Condition = False
        for condition in conditions:
            result = self.either(result, condition)
        return result

    def choose(self, test: Condition, then: Condition, otherwise: Condition) -> Condition:
        if isinstance(test, bool) or then is otherwise:
            return then if test else otherwise
        if then is True and otherwise is False:
            return test
        key = (test, then, otherwise)
        if key not in self._choices:
            top = min((part for part in key if isinstance(part, Decision)), key=lambda part: part.rank)
            sides = [
                (part.then, part.otherwise)
                if isinstance(part, Decision) and part.rank == top.rank
                else (part, part)
                for part in key
            ]
            high, low = (self.choose(*side) for side in zip(*sides, strict=True))
            self._choices[key] = self._decide(top.rank, top.predicate, high, low)
        return self._choices[key]

    def _decide(self, rank: int, predicate: Any, then: Condition, otherwise: Condition) -> Condition:
        if then is otherwise:
            return then
        return self._decisions.setdefault((rank, then, otherwise), Decision(rank, predicate, then, otherwise))


Steps = tuple[tuple[int, int, int], ...]
"""Conditions as a program: by an atom, each step picks one of two earlier values. Those start False, True."""


def program(
    conditions: Iterable[Condition], number: Callable[[Any], int]
) -> tuple[Steps, dict[Condition, int]]:
    """The steps, and the place of each condition among their values. `number` numbers a predicate."""
    places: dict[Condition, int] = {False: 0, True: 1}
    steps: list[tuple[int, int, int]] = []

    def place(part: Condition) -> int:
        if isinstance(part, Decision) and part not in places:
            steps.append((number(part.predicate), place(part.then), place(part.otherwise)))
            places[part] = len(places)
        return places[part]

    for condition in conditions:
        place(condition)
    return tuple(steps), places
