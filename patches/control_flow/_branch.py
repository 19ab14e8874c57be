"""Traces both arms of a branch and joins what they leave behind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import carried, effects, variables
from dynamo_polyfills.hooks.tensors import here
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import (
    _aliases,
    _joined,
    _layouts,
    _raising,
    _relations,
    _subgraph,
    _symbols,
    _tracking,
    _undecided,
    _writes,
)
from ._crossing import Pair, cross
from ._gradients import Flow, tie
from ._graph import (
    Option,
    Relation,
    Replan,
    fake,
    is_tensor,
    ledger,
    line,
    notes,
    number_type,
    storage,
    to_number,
    to_tensor,
)
from ._logic import Condition
from ._predicate import Predicate, flag, select
from ._region import VALUE, Body, Region
from ._state import UNBOUND, Attribute, Slot, give_up, outlives_the_call
from ._structure import Nothing, Unjoinable, check_pair, differences, mismatch, rebuild

Later = Callable[[], Variable]


def branch(tx: Tracer, site: Hashable, test: Predicate, then: Body, otherwise: Body) -> None:
    """An arm that raises becomes a check, and the other arm then simply follows it."""
    first = _arm(tx, site, then, test)
    if first.raised is not None:
        return _guard(tx, test, first, otherwise)
    opposite = test.negated()
    second = _arm(tx, site, otherwise, opposite)
    if second.raised is not None:
        return _guard(tx, opposite, second, then)
    Join(tx, test, [first, second]).run()


def _arm(tx: Tracer, site: Hashable, body: Body, test: Predicate) -> Region:
    region = Region(tx, site)
    with effects.arm(tx) as region.effects:
        return region.trace(functools.partial(_raising.watched, tx, region, body), test.symbolic)


def _guard(tx: Tracer, test: Predicate, arm: Region, rest: Body) -> None:
    pending, operands = _raising.Pending(tx, arm), VALUE.read(tx)
    other = Region(tx, arm.site).trace(lambda: None)
    values = torch._dynamo.variables.TupleVariable(pending.values)
    arm.changes, other.changes = {VALUE: values}, {VALUE: Nothing()}
    Join(tx, test, [arm, other]).run()
    shown = VALUE.read(tx).items
    VALUE.write(tx, operands)
    pending.emit(test, shown)
    rest()


def joined_number(tx: Tracer, slot: Slot, old: Variable) -> None:
    """Dynamo compiles anew for each value of a module's integer, and a counter would exhaust that."""
    if isinstance(slot, Attribute) and isinstance(getattr(slot.owner, "value", None), torch.nn.Module):
        if number_type(old) is int and outlives_the_call(slot) and not variables.is_export(tx):
            if not getattr(torch._dynamo.config, "allow_unspec_int_on_nn_module", True):
                raise Replan.switching_on("allow_unspec_int_on_nn_module")


class Join:
    def __init__(self, tx: Tracer, test: Predicate, arms: list[Region]) -> None:
        self.tx, self.test, self.arms = tx, test, arms
        self.pairs: dict[Hashable, Pair] = {}
        self.results: dict[Hashable, Variable] = {}
        self.tensors: list[Hashable] = []
        """The pairs that are tensors of the user's."""
        self.sides: dict[Hashable, list[Variable]] = {}
        """What each of them is on the paths that have a use for it."""
        self.partners: dict[int, Variable] = {}
        self.untracked: set[Hashable] = set()
        """Those of them that may be a view which cannot be taken again outside."""
        self.flags: list[dict[Any, Variable]] = [{}, {}]

    def run(self) -> None:
        tx, arms = self.tx, self.arms
        written = _subgraph.written_tensors(arms)
        writes = [self._add(outer, outer) for outer in written]
        stores = [self._plan(slot) for slot in {**arms[0].changes, **arms[1].changes}]
        stores += [self._plan_effects(side) for side, arm in enumerate(arms) if arm.effects]
        identities, moments = self._identities(), self._moments(written)
        is_always = {key: _tracking.always(tx, map(fake, self.sides[key])) for key in self.tensors}
        layouts = {key: self._layouts(key) for key in self.tensors}
        gradients = self._gradients([*writes, *self.tensors])
        tokens = [_relations.token(tx, arm) for arm in arms]
        if any(tokens):
            self.pairs["token"] = (tokens[0], tokens[1])
        if self.pairs:
            self._cross(written)
        if any(tokens):
            _raising.note_token(tx, self.results["token"], arms)
        for key, relation in gradients.items():
            ledger(tx).links[self.results[key].as_proxy().node] = self._resolve(relation)
            self.results[key].as_proxy().node.meta[carried.JOINED] = True
        for outer, key, row in zip(written, writes, moments, strict=True):
            when = notes(tx).logic.any(self._when(side, inner) for _, side, inner in row)
            _writes.write_back(tx, outer, self.results[key], when)
        for key, (relation, shared) in identities.items():
            others = [
                other if isinstance(other, torch.Tensor) else fake(self.results[other])
                for other in shared.values()
            ]
            _aliases.note_copy(tx, self.results[key], others)
            if key not in self.untracked:
                _aliases.note_origins(tx, self.results[key], self._resolve(relation))
        for key in self.tensors:
            options = [Option(like, exported and self._when(*exported)) for like, exported in layouts[key]]
            _layouts.note(tx, fake(self.results[key]), options)
            _joined.note(tx, self.results[key], self.sides[key], arms, is_always[key])
        for store in stores:
            store()

    def _cross(self, written: list[Any]) -> None:
        ledger(self.tx).predicates.append(here(self.tx, self.test.tensor).node)
        crossed = cross(self.tx, self.test, self.arms, list(self.pairs.values()), written)
        self.results.update(zip(self.pairs, crossed.results, strict=True))
        for key in self.pairs:
            if marker := self.results.get(("marker", key)):
                self.results[key] = tie(self.tx, self.results[key], marker)
        nodes = [result.as_proxy().node for result in self.results.values()]
        ledger(self.tx).entries.update(dict.fromkeys(crossed.entries, nodes))

    def _layouts(self, key: Hashable) -> list[tuple[torch.Tensor, Any]]:
        """Those that a tensor has on each path, each with its exported condition if that is known."""
        return [
            (like, None if when is None else self._export(side, [(None, when)])[0][1:])
            for side, node in enumerate(self.pairs[key])
            for like, when in (_layouts.of(self.tx, fake(node)) if node else ())
        ]

    def _moments(self, written: list[Any]) -> list[list[Any]]:
        """For each tensor: when it is written to on each path."""
        found = [_writes.conditions(self.tx, arm.tracer) if arm.written else {} for arm in self.arms]
        return [
            [
                entry
                for side, conditions in enumerate(found)
                if (when := conditions.get(storage(fake(outer)), False)) is not False
                for entry in self._export(side, [(outer, when)])
            ]
            for outer in written
        ]

    def _plan(self, slot: Slot) -> Callable[[], None]:
        tx = self.tx
        first, second = (arm.changes[slot] if slot in arm.changes else slot.read(tx) for arm in self.arms)
        try:
            if missing := [value for value in (first, second) if isinstance(value, type(UNBOUND))]:
                if len(missing) == 1 and not (isinstance(first, Nothing) or isinstance(second, Nothing)):
                    raise mismatch(first, second)
                return functools.partial(slot.write, tx, UNBOUND)
            found = differences(tx, first, second, self.arms[0].is_new, self.partners)
            for pair in found.values():
                check_pair(*pair)
                joined_number(tx, slot, pair[0])
        except Unjoinable as problem:
            if isinstance(slot, Attribute) and _undecided.can_wait(tx, slot):
                return self._plan_undecided(slot, first, second, problem)
            return functools.partial(give_up, tx, slot, problem, "the data-dependent branch")
        later = {path: self._leaf(*pair) for path, pair in found.items()}
        return lambda: slot.write(
            tx, rebuild(tx, first, {path: get() for path, get in later.items()}, second)
        )

    def _plan_undecided(
        self, slot: Attribute, first: Any, second: Any, problem: Exception
    ) -> Callable[[], None]:
        """Each arm's value leaves the branch as further outputs."""
        tx, reason = self.tx, f"after the data-dependent branch at {line(self.tx)}, {slot} {problem}"

        def alone(value: Variable, side: int) -> Later:
            if isinstance(value, type(UNBOUND)):
                return lambda: UNBOUND
            one, other = (Nothing(), value) if side else (value, Nothing())
            found = differences(tx, one, other, self.arms[0].is_new)
            later = {path: self._leaf(*pair) for path, pair in found.items()}
            return lambda: rebuild(tx, value, {path: get() for path, get in later.items()})

        sides = alone(first, 0), alone(second, 1)
        return lambda: _undecided.store(tx, slot, self.test.tensor, [get() for get in sides], reason)

    def _plan_effects(self, side: int) -> Callable[[], None]:
        """An arm's effects happen after the graph, on values that leave the branch as further outputs."""
        arm = self.arms[side]
        later = {
            slot: self._leaf(*(Nothing(), value) if side else (value, Nothing()))
            for effect in arm.effects
            for slot, value in effect.recipe.operands.items()
            if arm.owns(value)
        }
        return lambda: effects.resume(
            self.tx, arm.effects, self.test.tensor, not side, {slot: get() for slot, get in later.items()}
        )

    def _leaf(self, first: Variable, second: Variable) -> Later:
        tx, sides = self.tx, [None if isinstance(side, Nothing) else side for side in (first, second)]
        given = [side for side in sides if side is not None]
        owned = any(arm.owns(side) for arm, side in zip(self.arms, (first, second), strict=True))
        if len(given) == 1 and not owned:
            return lambda: given[0]
        if is_tensor(given[0]):
            key = ("tensor", *(side and id(fake(side)) for side in sides))
            if key not in self.pairs:
                self.tensors.append(self._add(*sides, key=key))
                self.sides[key] = given
            return lambda: self.results[key]
        if owned:
            for index, arm in enumerate(self.arms):
                with arm.entered():
                    sides[index] = sides[index] and to_tensor(tx, sides[index], self.test.device)
            number = self._add(*sides)
            return lambda: self._number(self.results[number], given)
        chosen = select(tx, self.test.tensor, *(to_tensor(tx, side, self.test.device) for side in given))
        return lambda: self._number(chosen, given)

    def _number(self, tensor: Variable, choices: list[Variable]) -> Variable:
        number = to_number(self.tx, tensor)
        if number_type(number) is int:
            lows, highs = zip(*(_symbols.bounds(fake(choice)) for choice in choices), strict=True)
            filler = [0] * (len(choices) == 1)
            _symbols.assume_within(self.tx, number, min(*lows, *filler), max(*highs, *filler))
        return number

    def _add(self, *sides: Any, key: Hashable = None) -> Hashable:
        nodes: list[Any] = []
        for arm, side in zip(self.arms, sides, strict=True):
            with arm.entered():
                nodes.append(None if side is None else here(self.tx, side).node)
        key = key or len(self.pairs)
        self.pairs[key] = (nodes[0], nodes[1])
        return key

    def _identities(self) -> dict[Hashable, tuple[list[Any], dict[int, Any]]]:
        """For each tensor: what it is on each path, and every older storage that it may share."""
        found: dict[Hashable, tuple[list[Any], dict[int, Any]]] = {key: ([], {}) for key in self.tensors}
        for side, arm in enumerate(self.arms):
            outside = [
                fake(outer) for outer in arm.captures.values() if isinstance(fake(outer), torch.Tensor)
            ]
            older: dict[int, Any] = {storage(tensor): tensor for tensor in outside}
            earlier: dict[int, int] = {}
            for index, key in enumerate(self.tensors):
                if node := self.pairs[key][side]:
                    row, is_complete = _relations.identity_row(self.tx, arm, node, earlier)
                    self.untracked |= set() if is_complete else {key}
                    found[key][0].extend(self._export(side, row))
                    for member in _aliases.family(self.tx, fake(node)):
                        if member in older:
                            found[key][1][member] = older[member]
                        older.setdefault(member, key)
                    earlier.setdefault(id(fake(node)), index)
        return found

    def _gradients(self, keys: list[Hashable]) -> dict[Hashable, list[Any]]:
        found: dict[Hashable, list[Any]] = {}
        for side, arm in enumerate(self.arms):
            _relations.check_repeatable(
                self.tx, arm, [node for key in self.pairs for node in self.pairs[key] if node]
            )
            nodes = {key: node for key in keys if (node := self.pairs[key][side])}
            rows = _relations.gradient_rows(self.tx, arm, list(nodes.values()))
            if not any(rows):
                continue
            markers = Flow(self.tx, arm.tracer).add_gates(list(nodes.values()), is_region=True)
            for (key, node), row in zip(nodes.items(), rows, strict=True):
                if row:
                    found.setdefault(key, []).extend(self._export(side, row))
                if node in markers:
                    other = self.pairs.get(("marker", key), (None, None))[0]
                    self.pairs["marker", key] = (other, markers[node]) if side else (markers[node], None)
        return found

    def _export(self, side: int, row: _relations.Row) -> list[Any]:
        """A condition that depends on a branch inside the arm leaves it as one more output."""
        arm, exported = self.arms[side], []
        for source, when in row:
            key = None if when is True else (side, when)
            if key and key not in self.pairs:
                with arm.entered():
                    tensor = flag(self.tx, when, self.flags[side])
                self._add(*(None, tensor) if side else (tensor, None), key=key)
            exported.append((arm.captures[source] if isinstance(source, Node) else source, side, key))
        return exported

    def _when(self, side: int, key: Hashable) -> Condition:
        """An exported condition, as it is outside the arm."""
        logic = notes(self.tx).logic
        inner: Condition = True if key is None else logic.atom(self.results[key])
        return logic.choose(self.test.condition, *((False, inner) if side else (inner, False)))

    def _resolve(self, exported: list[Any]) -> Relation:
        relation = []
        for source, side, key in exported:
            outer = self.results[self.tensors[source]] if isinstance(source, int) else source
            relation.append((here(self.tx, outer), self._when(side, key)))
        return relation
