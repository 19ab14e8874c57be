"""Tensors that a patch carries through a trace, such as a generator's state.

Converted branches and loops join them as they do local variables.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import boundary, tracing
from .variables import Tracer, Variable

DRAWN_BY = "polyfills_drawn_by"
"""In the meta of a node whose random numbers follow from a carried state: the target that it had."""
JOINED = "polyfills_joined"
"""In the meta of a branch's result, whose gradient is right only in the backward pass of the whole graph."""


@dataclass(eq=False)
class Carried:
    what: str
    """Names it in messages."""
    start: Callable[[Tracer], Variable]
    """Makes the first value, when that is needed."""
    store: Callable[[Tracer], tuple[Any, ...]] | None
    """Gives the function that is to get the last value after the graph, and its earlier arguments."""
    value: Variable | None = None
    _first: Variable | None = None
    _cancel: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return self.what

    def read(self, tx: Tracer) -> Variable:
        self._require_place(tx)
        if self.value is None and self._first is None:
            self._first = self.start(tx)
        return self._first if self.value is None else self.value

    def write(self, tx: Tracer, value: Variable) -> None:
        self._require_place(tx)
        self.value = value
        tracing.notes(tx, _Notes).written[self] = None
        if self.store and tx.output.current_tracer.parent is None:
            self._cancel()
            self._cancel = boundary.after(tx, *self.store(tx), value)

    def _require_place(self, tx: Tracer) -> None:
        if not 0 < tracing.notes(tx, _Notes).joins == len(tx.output.tracers) - 1:
            boundary.require_top_level(tx, self.what)


def owed(tx: Tracer, changes: Mapping[Any, Variable]) -> list[tuple[Any, ...]]:
    """The calls that store each value as it is here, or in `changes`, should the graph end here."""
    values = {each: changes.get(each, each.value) for each in tracing.notes(tx, _Notes).written}
    return [(*each.store(tx), value) for each, value in values.items() if each.store and value is not None]


@dataclass
class _Notes:
    written: dict[Carried, None] = field(default_factory=dict)
    joins: int = 0


@contextlib.contextmanager
def joined(tx: Tracer) -> Iterator[dict[Carried, Variable]]:
    """Trace a subgraph in this block. Its writes are then undone, and the dict holds them for the join."""
    notes, changes = tracing.notes(tx, _Notes), dict[Carried, Variable]()
    before = {each: each.value for each in notes.written}
    notes.joins += 1
    try:
        yield changes
    finally:
        notes.joins -= 1
        for each in notes.written:
            if each.value is not before.get(each):
                changes[each], each.value = each.value, before.get(each)
