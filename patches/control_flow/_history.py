"""Follows a loop's carries over all its turns: which input each one aliases, or depends on."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx import Node

from dynamo_polyfills.hooks.tensors import here
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _strides, _symbols
from ._graph import Relation, call, decline, notes
from ._predicate import flag
from ._region import Region
from ._relations import Row


def new_input(
    tx: Tracer,
    shape: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device,
    order: _strides.Order | None = None,
    requires_grad: bool = False,
) -> Variable:
    """An input of the current graph that is not taken from outside."""
    with tx.output.fake_mode:
        example = torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=dtype, device=device)
        example = example.requires_grad_().clone() if requires_grad else example
    node = tx.output.current_tracer.create_graph_input("carried", type(example), example)
    return wrap_fx_proxy(tx, node, example_value=example)


class History:
    """`rows` relates each carry after a turn to the carries before it, `holders`, and to outer tensors.

    If the outcome depends on the number of turns or on the paths taken, each carry gets a companion: an
    integer with one bit for each group of sources.
    """

    def __init__(
        self, tx: Tracer, body: Region, holders: list[Node], firsts: list[Any], rows: list[Row]
    ) -> None:
        self.tx, self.rows = tx, rows
        self.index = {holder: index for index, holder in enumerate(holders)}
        self.outer = {**body.captures, **dict(zip(holders, firsts, strict=True))}
        self.carries: list[tuple[Variable, Variable, Variable]] = []
        """The input, first value and next value of each companion."""
        self.groups: dict[Any, list[Any]] = {}
        self.followed = [index for index, row in enumerate(rows) if row]
        if not self._is_settled():
            self._follow(body, holders)

    def _is_settled(self) -> bool:
        once = [{source for source, _ in row} for row in self.rows]
        twice = [
            set().union(*(once[self.index[s]] if s in self.index else {s} for s in found)) for found in once
        ]
        return once == twice and all(when is True for row in self.rows for _, when in row)

    def _follow(self, body: Region, holders: list[Node]) -> None:
        tx, flags = self.tx, {}  # type: ignore[var-annotated]
        columns: dict[Any, list[Any]] = {}
        for index, row in enumerate(self.rows):
            for source, when in row:
                columns.setdefault(source, []).append((index, when))
        for source, column in columns.items():
            self.groups.setdefault(source if source in self.index else tuple(column), []).append(source)
        if len(self.groups) > 62:
            decline("a data-dependent loop has too many tensors that only some of its turns use.")
        bits = {source: 1 << place for place, group in enumerate(self.groups.values()) for source in group}
        self.followed = sorted(
            {*self.followed, *(self.index[source] for source in bits if source in self.index)}
        )
        with body.entered():
            inputs = {holders[index]: new_input(tx, (), torch.int64, _symbols.CPU) for index in self.followed}
        for index in self.followed:
            with body.entered():
                mask = _integer(tx, 0)
                for bit, when in dict.fromkeys(
                    (inputs.get(s, bits[s]), when) for s, when in self.rows[index]
                ):
                    chosen = call(tx, torch.where, call(tx, "cpu", flag(tx, when, flags)), bit, 0)
                    mask = call(tx, operator.or_, mask, chosen)
            self.carries.append((inputs[holders[index]], _integer(tx, bits.get(holders[index], 0)), mask))

    def relations(self, results: Iterator[Variable]) -> list[Relation]:
        """Takes the companions' final values from `results`."""
        tx = self.tx
        found: list[Any] = [[] if self.carries else row for row in self.rows]
        for index in self.followed if self.carries else ():
            mask, possible = next(results), self._possible(index)
            for place, group in enumerate(self.groups.values()):
                if possible.issuperset(group):
                    is_set = call(tx, torch.ne, call(tx, operator.and_, mask, 1 << place), 0)
                    found[index] += [(source, notes(tx).logic.atom(is_set)) for source in group]
        return [[(here(tx, self.outer.get(source, source)), when) for source, when in row] for row in found]

    def _possible(self, index: int) -> set[Any]:
        found: set[Any] = set()
        pending = [index]
        while pending:
            new = {source for source, _ in self.rows[pending.pop()]} - found
            found |= new
            pending += [self.index[source] for source in new if source in self.index]
        return found


def _integer(tx: Tracer, value: int) -> Variable:
    return call(tx, torch.full, (), value, dtype=torch.int64, device=_symbols.CPU)
