"""The truth of a value that is not known until the graph runs."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import carried, nodes
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _symbols
from ._graph import call, decline, fake, is_tensor, ledger, notes, number_type, to_tensor
from ._logic import Condition


@dataclass
class Predicate:
    tx: Tracer
    tensor: Variable
    """A boolean scalar that nothing writes to."""
    symbolic: Variable | None = None
    """The same as a `SymBool`, if it says something about data-dependent numbers."""

    @property
    def device(self) -> torch.device:
        return fake(self.tensor).device

    @functools.cached_property
    def condition(self) -> Condition:
        return notes(self.tx).logic.atom(self.tensor)

    def negated(self) -> Predicate:
        opposite = self.symbolic and call(self.tx, torch.sym_not, self.symbolic)
        return Predicate(self.tx, call(self.tx, torch.logical_not, self.tensor), opposite)


def predicate(tx: Tracer, value: Variable) -> Predicate | bool:
    """For a value that `is_dynamic`. A bool, if its truth is certain after all."""
    if not is_tensor(value):
        if number_type(value) is not bool:
            value = call(tx, operator.ne, value, 0)
        if _symbols.may_be_nan(fake(value)):  # Torch would take `not s > 0` for `s <= 0`.
            return Predicate(tx, to_tensor(tx, value, _symbols.CPU))
        if (answer := _symbols.known(fake(value))) is not None:
            return answer
        backing = notes(tx).backing.get(value.as_proxy().node)
        return Predicate(tx, backing) if backing else Predicate(tx, to_tensor(tx, value, _symbols.CPU), value)
    if _symbols.known(fake(value).numel() == 1) is False:
        decline(f"the truth of a tensor of shape {list(fake(value).shape)} is ambiguous. Use `.any()`.")
    if _is_never_drawn(tx, value.as_proxy().node):
        ledger(tx).tokens.append(call(tx, "reshape", value, ()))  # The draw still moves the generator on.
        return False
    tensor = call(tx, "clone", value) if fake(value).dtype is torch.bool else call(tx, torch.ne, value, 0)
    if getattr(fake(tensor), "constant", None) is not None:
        return bool(fake(tensor).constant)
    return Predicate(tx, call(tx, "reshape", tensor, ()) if fake(tensor).dim() else tensor)


def _is_never_drawn(tx: Tracer, node: Node) -> bool:
    """`torch.rand([]) < 0.0`: how layer drop is switched off."""
    if node.target is not operator.lt or not isinstance(draw := node.args[0], Node):
        return False
    if draw.meta.get(carried.DRAWN_BY, draw.target) is not torch.rand:
        return False
    untouched = not nodes.writes(tx, fake(node)) and not nodes.writes(tx, fake(draw))
    return untouched and type(node.args[1]) in (int, float) and node.args[1] <= 0


def flag(tx: Tracer, condition: Condition, done: dict[Any, Variable]) -> Variable:
    """A condition as a boolean scalar of the current graph. `done` holds the ones that are there already."""
    if condition not in done:
        if isinstance(condition, bool):
            done[condition] = call(tx, torch.scalar_tensor, condition, dtype=torch.bool, device=_symbols.CPU)
        elif condition.then is True and condition.otherwise is False:
            done[condition] = condition.predicate
        else:
            sides = [flag(tx, side, done) for side in (condition.then, condition.otherwise)]
            done[condition] = select(tx, condition.predicate, *sides)
    return done[condition]


def select(tx: Tracer, test: Variable, *sides: Variable) -> Variable:
    """`torch.where` for scalars, any of which may be on an accelerator."""
    parts = (test, *sides)
    device = next((fake(part).device for part in parts if fake(part).device != _symbols.CPU), _symbols.CPU)
    return call(
        tx, torch.where, *(p if fake(p).device == device else call(tx, "to", p, device) for p in parts)
    )
