"""Traces a loop body again and again, until it is known what one turn hands to the next."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _joined, _strides, _structure, _symbols, _tracking
from ._branch import joined_number
from ._graph import DTYPES, call, decline, fake, is_tensor, notes, number_type, to_number, to_tensor
from ._history import new_input
from ._region import VALUE, Body, Region
from ._relations import is_differentiable
from ._state import UNBOUND, Slot, give_up
from ._structure import Nothing, Path, Unjoinable
from ._symbols import CPU


@dataclass
class Carry:
    """A tensor or number that changes from turn to turn."""

    like: Variable
    first: Variable
    requires_grad: bool = False
    low: float = 0
    """Counters start out assumed not to be negative, which indexing needs to know."""
    input: Any = None
    last: Any = None
    witnesses: dict[Hashable, Variable] = field(default_factory=dict)
    """Values that it has had at the start of a turn, one for each way in which they can be told apart."""

    @property
    def order(self) -> _strides.Order | None:
        return _strides.dense_order(fake(self.like)) if is_tensor(self.like) else None

    def enter(self, tx: Tracer) -> Variable:
        if is_tensor(self.like):
            like = fake(self.like)
            self.input = new_input(tx, like.shape, like.dtype, like.device, self.order, self.requires_grad)
        else:
            self.input = new_input(tx, (), DTYPES[self.like.python_type()], CPU)
        return self.input

    def first_tensor(self, tx: Tracer) -> Variable:
        if not isinstance(self.first, Nothing):
            return self.first if is_tensor(self.like) else to_tensor(tx, self.first, CPU)
        if not is_tensor(self.like):
            return to_tensor(tx, variables.constant(self.like.python_type()(0)), CPU)
        like = fake(self.like)
        sizes = [_symbols.evaluate(tx, _symbols.expression(size)) for size in like.shape]
        if any(size is None for size in sizes):
            decline("a data-dependent loop returns a tensor whose shape is only known inside it.")
        return call(tx, torch.zeros, sizes, dtype=like.dtype, device=like.device)

    def last_tensor(self, tx: Tracer) -> Variable:
        if self.last is None:
            return self.input
        return self.last if is_tensor(self.last) else to_tensor(tx, self.last, CPU)


class Carries:
    def __init__(self, tx: Tracer, turn: Body) -> None:
        self.tx, self.turn = tx, turn
        self.found: dict[tuple[Slot, Path], Carry] = {}
        self.shapes: dict[Slot, Any] = {}
        """A value that each changed slot has had after a turn."""
        self.fixed: dict[tuple[Slot, Path], Variable] = {}
        """Constants that a turn puts where there was nothing."""
        self.problems: dict[Slot, Unjoinable] = {}
        self.bodies: list[Region] = []
        self.written: set[int] = set()
        """The storages that a body which may raise writes to."""

    def settle(self, site: Hashable) -> Region:
        """The body, traced with every carry as an input. It may have raised instead."""
        outer = notes(self.tx).written_by_loops
        while True:
            notes(self.tx).written_by_loops = outer | self.written
            before, body = self._assumptions(), Region(self.tx, (site, "body")).trace(self._body)
            notes(self.tx).written_by_loops = outer
            self.bodies.append(body)
            if body.raised is None:
                self._learn(body)
            if self._assumptions() == before:
                return body

    def store(self, tensors: list[Variable]) -> None:
        """Give the variables these values of the carries."""
        tx, values = self.tx, dict(self.fixed)
        for (key, carry), tensor in zip(self.found.items(), tensors, strict=True):
            number = None if is_tensor(carry.like) else to_number(tx, tensor)
            values[key] = _symbols.assume_within(tx, number, carry.low, math.inf) if number else tensor
        for slot, shape in self.shapes.items():
            if slot in self.problems:
                give_up(tx, slot, self.problems[slot], "a turn of the data-dependent loop")
            elif changes := {path: value for (owner, path), value in values.items() if owner == slot}:
                slot.write(tx, _structure.rebuild(tx, slot.read(tx), changes, shape))

    def _body(self) -> None:
        self.store([carry.enter(self.tx) for carry in self.found.values()])
        for carry in (carry for carry in self.found.values() if carry.witnesses):
            sides = [*carry.witnesses.values()]
            _joined.note_carry(
                self.tx, carry.input, sides, self.bodies, _tracking.always(self.tx, map(fake, sides))
            )
            _aliases.note_twins(self.tx, carry.input)
        self.turn()

    def _assumptions(self) -> Any:
        carries = [
            (key, carry.requires_grad, carry.low, len(carry.witnesses)) for key, carry in self.found.items()
        ]
        return carries, list(self.problems), len(self.written)

    def _learn(self, body: Region) -> None:
        if notes(self.tx).ledgers[body.tracer].guards:
            self.written |= body.written
        for carry in self.found.values():
            carry.last = None
        for slot, last in body.changes.items():
            if slot == VALUE or slot in self.problems or isinstance(last, Nothing):
                continue
            self.shapes[slot] = last
            try:
                for path, (old, new) in self._changed_leaves(body, slot, last).items():
                    self._carry(body, slot, path, old, new)
            except Unjoinable as problem:
                self.problems[slot] = problem
                self.found = {key: carry for key, carry in self.found.items() if key[0] != slot}

    def _changed_leaves(self, body: Region, slot: Slot, last: Any) -> dict[Path, tuple[Variable, Variable]]:
        tx, first = self.tx, slot.read(self.tx)
        if isinstance(first, type(UNBOUND)) or isinstance(last, type(UNBOUND)):
            raise _structure.mismatch(first, last)
        # A carry may also be given its first value back.
        leaves = _structure.leaves(tx, last).items()
        carried = {path: (leaf, leaf) for path, leaf in leaves if (slot, path) in self.found}
        return carried | _structure.differences(
            tx, first, last, lambda value: _structure.is_mutable(value) and body.is_new(value)
        )

    def _carry(self, body: Region, slot: Slot, path: Path, first: Variable, last: Variable) -> None:
        _structure.check_pair(first, last)
        joined_number(self.tx, slot, first)
        if isinstance(last, Nothing):
            return
        if isinstance(first, Nothing) and not (is_tensor(last) or number_type(last)):
            self.fixed[slot, path] = last
            return
        like = last if isinstance(first, Nothing) else first
        carry = self.found.setdefault((slot, path), Carry(like, first))
        carry.last = last
        if is_tensor(last):
            sizes = [body.stand_ins.outer(size) for size in fake(last).shape]
            if sizes != [_symbols.expression(size) for size in fake(carry.like).shape]:
                raise _structure.mismatch(carry.like, last)
            carry.requires_grad |= is_differentiable([carry.like, last])
            for value in filter(is_tensor, (carry.first, last)):
                carry.witnesses |= dict.fromkeys(
                    _joined.traits(self.tx, value, self.bodies) - carry.witnesses.keys(), value
                )
        elif number_type(last) is not int or min(_symbols.bounds(fake(n))[0] for n in (carry.like, last)) < 0:
            carry.low = -math.inf
