"""An attribute that is a tensor on one path and `None` or absent on the other, as in a cache that one fills.

If its object was made during the call and the trace does not look again, the choice waits for the graph.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from dynamo_polyfills.hooks import effects, recipes, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import decline
from ._state import UNBOUND, Attribute, outlives_the_call

_ABSENT = object()


def can_wait(tx: Tracer, slot: Attribute) -> bool:
    if outlives_the_call(slot) or variables.is_export(tx) or effects.nesting(tx):
        return False
    is_plain = type(slot.owner) is torch._dynamo.variables.UserDefinedObjectVariable
    return is_plain and hasattr(slot.owner.value, "__dict__") and _is_stored_as_it_is(slot)


def _is_stored_as_it_is(slot: Attribute) -> bool:
    kind = type(slot.owner.value)
    is_descriptor = hasattr(type(getattr(kind, slot.name, None)), "__set__")
    return kind.__setattr__ is object.__setattr__ and not is_descriptor


def store(tx: Tracer, slot: Attribute, test: Variable, sides: list[Variable], reason: str) -> None:
    """Give the attribute the first of `sides` on the calls where `test` holds, and else the second."""
    name = slot.name

    def choose(run: recipes.Run, owner: Any, holds: torch.Tensor, first: Any, second: Any) -> Any:
        if (value := first if holds else second) is _ABSENT:
            effects.at_exit(run, lambda: vars(owner).pop(name, None))
        return value

    if any(side is UNBOUND for side in sides):
        effects.record_early(tx, recipes.fixed(None)).cleans_up = True
    options = [recipes.fixed(_ABSENT) if side is UNBOUND else recipes.operand(side) for side in sides]
    given = recipes.Recipe(lambda run: run), recipes.operand(slot.owner), recipes.operand(test)
    value = effects.later(tx, recipes.call(choose, *given, *options))
    value.sides = sides  # Dynamo rebuilds only the objects that it finds in a variable's fields.
    slot.write(tx, value)
    stores = tx.output.side_effects.store_attr_mutations
    if type(stores[slot.owner]) is not _Stores:
        stores[slot.owner] = _Stores(stores[slot.owner])
        tracing.notes(tx, _Owners).append(slot.owner)
    stores[slot.owner].reasons[name] = reason


def release(output: Any) -> None:
    """The trace is over, and Dynamo has to read the attributes in order to write them."""
    stores = output.side_effects.store_attr_mutations
    for owner in tracing.notes(output, _Owners):
        stores[owner] = dict(dict.items(stores[owner]))


class _Owners(list[Variable]):
    """The objects of one trace that have such attributes."""


class _Stores(dict[str, Variable]):
    """Dynamo's record of an object's attributes, through which every kind of read of them has to go."""

    def __init__(self, stores: dict[str, Variable]) -> None:
        super().__init__(stores)
        self.reasons: dict[Any, str] = {}

    def _refuse(self, *names: Any) -> NoReturn:
        reason = self.reasons[next(iter(names or self.reasons))]
        decline(f"{reason}, and it is used again. Give it the same type and structure on every path.")

    def _checked(self, name: Any) -> Any:
        return self._refuse(name) if name in self.reasons else name

    def __getitem__(self, name: str) -> Variable:
        return super().__getitem__(self._checked(name))

    def __setitem__(self, name: str, value: Variable) -> None:
        super().__setitem__(self._checked(name), value)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._checked(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._checked(name), default)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        self._refuse()

    __len__ = keys = values = items = copy = _refuse
