"""Traces a loop body until it is known what the body changes, and emits `while_loop`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _raising, _relations, _subgraph, _symbols
from ._branch import branch, joined_number
from ._graph import DTYPES, call, decline, fake, is_tensor, ledger, number_type, storage, to_number, to_tensor
from ._history import History, new_input
from ._predicate import Predicate
from ._region import VALUE, Body, Region
from ._state import UNBOUND, Slot, give_up
from ._structure import (
    Nothing,
    Path,
    Unjoinable,
    check_pair,
    differences,
    is_mutable,
    leaves,
    mismatch,
    rebuild,
)

_WHAT = "a turn of the data-dependent loop"


def loop(tx: Tracer, site: Hashable, test: Predicate, turn: Body, skip: Body) -> None:
    """Repeat `turn` while the bool that it leaves in `VALUE` is true.

    The first test is a branch around the loop, since `while_loop` gives wrong gradients for zero turns.
    """
    branch(tx, site, test, lambda: _Loop(tx, site, turn).run(), skip)


@dataclass
class _Carry:
    """A tensor or number that one turn hands to the next."""

    like: Variable
    first: Variable
    requires_grad: bool = False
    low: float = -math.inf
    input: Any = None
    last: Any = None


class _Loop:
    def __init__(self, tx: Tracer, site: Hashable, turn: Body) -> None:
        self.tx, self.site, self.turn = tx, site, turn
        self.carries: dict[tuple[Slot, Path], _Carry] = {}
        self.shapes: dict[Slot, Any] = {}
        """A value that each changed slot has had after a turn."""
        self.fixed: dict[tuple[Slot, Path], Variable] = {}
        """Constants that a turn puts where there was nothing."""
        self.problems: dict[Slot, Unjoinable] = {}

    def run(self) -> None:
        while (body := Region(self.tx, (self.site, "body")).trace(self._body)).raised is None:
            if not self._learn(body):
                return self._emit(body)
        if self.carries:
            decline("a data-dependent loop always raises on its second turn.")
        self.turn()  # It raises on its first.

    def _body(self) -> None:
        tx = self.tx
        self.go = new_input(tx, (), torch.bool, _symbols.CPU)
        for carry in self.carries.values():
            if is_tensor(carry.like):
                like = fake(carry.like)
                carry.input = new_input(
                    tx, like.shape, like.dtype, like.device, _order(carry), carry.requires_grad
                )
            else:
                carry.input = new_input(tx, (), DTYPES[carry.like.python_type()], _symbols.CPU)
        self._store([carry.input for carry in self.carries.values()])
        self.turn()

    def _store(self, tensors: list[Variable]) -> None:
        tx, values = self.tx, dict(self.fixed)
        for (key, carry), tensor in zip(self.carries.items(), tensors, strict=True):
            number = None if is_tensor(carry.like) else to_number(tx, tensor)
            values[key] = _symbols.assume_within(tx, number, carry.low, math.inf) if number else tensor
        for slot, shape in self.shapes.items():
            if slot in self.problems:
                give_up(tx, slot, self.problems[slot], _WHAT)
            elif changes := {path: value for (owner, path), value in values.items() if owner == slot}:
                slot.write(tx, rebuild(tx, slot.read(tx), changes, shape))

    def _learn(self, body: Region) -> bool:
        """Whether the body has to be traced again, with more carried or less assumed."""
        tx, before = self.tx, self._assumptions()
        for carry in self.carries.values():
            carry.last = None
        for slot, last in body.changes.items():
            if slot == VALUE or slot in self.problems or isinstance(last, Nothing):
                continue
            self.shapes[slot], first = last, slot.read(tx)
            try:
                if isinstance(first, type(UNBOUND)) or isinstance(last, type(UNBOUND)):
                    raise mismatch(first, last)
                found = differences(tx, first, last, lambda value: is_mutable(value) and body.is_new(value))
                # A carry may be given its first value back.
                found |= {
                    p: (leaf, leaf)
                    for p, leaf in leaves(tx, last).items()
                    if (slot, p) in self.carries and p not in found
                }
                for path, (old, new) in found.items():
                    self._carry(body, slot, path, old, new)
            except Unjoinable as problem:
                self.problems[slot] = problem
                self.carries = {key: carry for key, carry in self.carries.items() if key[0] != slot}
        return self._assumptions() != before

    def _assumptions(self) -> Any:
        return [(key, carry.requires_grad, carry.low) for key, carry in self.carries.items()], [
            *self.problems
        ]

    def _carry(self, body: Region, slot: Slot, path: Path, first: Variable, last: Variable) -> None:
        check_pair(first, last)
        joined_number(self.tx, slot, first)
        if isinstance(last, Nothing):
            return
        if isinstance(first, Nothing) and not (is_tensor(last) or number_type(last)):
            self.fixed[slot, path] = last
            return
        carry = self.carries.setdefault(
            (slot, path), _Carry(last if isinstance(first, Nothing) else first, first, low=0)
        )
        carry.last = last
        if is_tensor(last):
            if [body.stand_ins.outer(n) for n in fake(last).shape] != [
                *map(_symbols.expression, fake(carry.like).shape)
            ]:
                raise mismatch(carry.like, last)
            carry.requires_grad |= _relations.is_differentiable([carry.like, last])
        elif number_type(last) is not int or min(_symbols.bounds(fake(n))[0] for n in (carry.like, last)) < 0:
            carry.low = -math.inf

    def _initial(self, carry: _Carry) -> Variable:
        tx, like = self.tx, fake(carry.like)
        if not is_tensor(carry.like):
            zero = variables.constant(carry.like.python_type()(0))
            return to_tensor(tx, zero if isinstance(carry.first, Nothing) else carry.first, _symbols.CPU)
        if not isinstance(carry.first, Nothing):
            return carry.first
        sizes = [_symbols.evaluate(tx, _symbols.expression(size)) for size in like.shape]
        if any(size is None for size in sizes):
            decline("a data-dependent loop returns a tensor whose shape is only known inside it.")
        return call(tx, torch.zeros, sizes, dtype=like.dtype, device=like.device)

    def _emit(self, body: Region) -> None:
        tx, carries = self.tx, list(self.carries.values())
        written = _subgraph.written_tensors([body])
        inputs = [carry.input.as_proxy().node for carry in carries]
        with body.entered():
            lasts = [
                c.input
                if c.last is None
                else c.last
                if is_tensor(c.last)
                else to_tensor(tx, c.last, _symbols.CPU)
                for c in carries
            ]
            outputs = [_subgraph.here(tx, value).node for value in (*lasts, *written)]
            go = to_tensor(tx, body.changes[VALUE], _symbols.CPU)
        firsts = [*map(self._initial, carries), *written]
        self._check_writes(body, carries, firsts, outputs)
        holders = [*inputs, *outputs[len(carries) :]]
        shared = self._shared_storages(body, holders, firsts, outputs)
        users = [index for index, carry in enumerate(carries) if is_tensor(carry.like)]
        rows = [
            _relations.identity_row(tx, body, node, {}) if i in users else []
            for i, node in enumerate(outputs)
        ]
        identities = History(tx, body, holders, firsts, rows)
        rows, outputs = _relations.gradient_rows(tx, body, outputs)
        gradients = History(tx, body, holders, firsts, rows)
        differentiable = _relations.is_differentiable(outputs)
        if differentiable and releases.current() < (2, 9) and not variables.is_export(tx):
            decline("a data-dependent loop needs a gradient, which takes torch 2.9. Use `torch.no_grad()`.")

        token = _relations.token(tx, body)
        extras = [(self.go, call(tx, torch.scalar_tensor, True, dtype=torch.bool, device=_symbols.CPU), go)]
        extras += [*identities.carries, *gradients.carries]
        if token:
            with body.entered():
                seen = new_input(tx, (), torch.bool, _symbols.CPU)
                last = call(tx, torch.logical_or, seen, torch.fx.Proxy(token, body.tracer))
            extras.append((seen, call(tx, torch.logical_not, extras[0][1]), last))
        orders = [*[None] * len(extras), *map(_order, carries), *[None] * len(written)]
        with body.entered():
            values = [
                *(last for _, _, last in extras),
                *(torch.fx.Proxy(node, body.tracer) for node in outputs),
            ]
            body.outputs = [
                _subgraph.copy_in_order(tx, v, o).as_proxy().node for v, o in zip(values, orders, strict=True)
            ]
        operands = _subgraph.Operands(tx, [body], written)
        module = operands.module(body, [*(holder.as_proxy().node for holder, _, _ in extras), *inputs])
        others = operands.arguments(differentiable)[len(written) :]
        wanted = [False] * len(extras) + [
            _relations.is_differentiable([h, o]) for h, o in zip(holders, outputs, strict=True)
        ]
        starts = [first for _, first, _ in extras] + firsts
        anchor = next((value for value in (*starts, *others) if _relations.is_differentiable([value])), None)
        starts = [
            _start(tx, s, order, anchor if grad and differentiable else None)
            for s, order, grad in zip(starts, orders, wanted, strict=True)
        ]
        modules = _subgraph.first_input_of(module), module
        results = _subgraph.call_operator(
            tx, torch.ops.higher_order.while_loop, *modules, tuple(starts), tuple(others)
        )
        entry = results[0].as_proxy().node.args[0]
        results = [
            call(tx, "detach", r) if fake(r).requires_grad and not grad else r
            for r, grad in zip(results, wanted, strict=True)
        ]

        ends = iter(results[1:])
        origins, links = identities.relations(ends), gradients.relations(ends)
        if token:
            _raising.note_token(tx, next(ends), None, [body])
        finals = list(ends)
        ledger(tx).entries[entry] = [final.as_proxy().node for final in finals]
        ledger(tx).links.update(
            {final.as_proxy().node: link for final, link in zip(finals, links, strict=True) if link}
        )
        for outer, final in zip(written, finals[len(carries) :], strict=True):
            _subgraph.write_back(tx, outer, final)
        for index in users:
            twins = [fake(finals[i]) for i in users if i < index and _shares(tx, outputs[i], outputs[index])]
            _aliases.note_copy(tx, finals[index], [*shared[index], *twins])
            _aliases.note_origins(tx, finals[index], origins[index])
        self._store(finals[: len(carries)])

    def _check_writes(
        self, body: Region, carries: list[_Carry], firsts: list[Any], outputs: list[Node]
    ) -> None:
        """A variable that is given other tensors must not reach one that the loop also changes in place."""
        for carry, first, output in zip(carries, firsts, outputs, strict=False):
            reachable = (
                _aliases.family(self.tx, fake(first)).keys() | _aliases.family(self.tx, fake(output)).keys()
            )
            if is_tensor(carry.like) and (fake(carry.input)._version or reachable & body.written):
                decline(
                    "a data-dependent loop changes a tensor in place and also gives its variable another "
                    "tensor. Make the change out of place: `x = x + y` for `x += y`."
                )

    def _shared_storages(
        self, body: Region, holders: list[Node], firsts: list[Any], outputs: list[Node]
    ) -> list[Any]:
        """For each carry, the tensors from outside whose memory it may end up with."""
        outside = {
            storage(fake(c)): fake(c) for c in body.captures.values() if isinstance(fake(c), torch.Tensor)
        }
        carried = {storage(fake(holder)): index for index, holder in enumerate(holders)}

        def visit(index: int, seen: set[int]) -> list[torch.Tensor]:
            found = []
            for key in _aliases.family(self.tx, fake(outputs[index])).keys() - seen:
                seen.add(key)
                if key in carried:
                    found += [fake(firsts[carried[key]]), *visit(carried[key], seen)]
                elif key in outside:
                    found.append(outside[key])
            return found

        return [visit(index, set()) for index in range(len(outputs))]


def _shares(tx: Tracer, first: Node, second: Node) -> bool:
    return bool(_aliases.family(tx, fake(first)).keys() & _aliases.family(tx, fake(second)).keys())


def _order(carry: _Carry) -> _subgraph.Order | None:
    return _subgraph.dense_order(fake(carry.like)) if is_tensor(carry.like) else None


def _start(tx: Tracer, value: Any, order: _subgraph.Order | None, anchor: Any) -> Variable:
    """A carry's first value, as a tensor that torch cannot take for a constant.

    The backward pass skips a carry whose first value needs no gradient, so that one is tied to `anchor`.
    """
    like = fake(value)
    other = call(tx, torch.zeros, (), dtype=like.dtype, device=like.device)
    if anchor is not None:
        other = (
            call(tx, "to", call(tx, "sum", anchor), like.device, like.dtype)
            if not like.requires_grad
            else other
        )
    elif like.requires_grad:
        value = call(tx, "detach", value)
    always = call(tx, torch.ones, (), dtype=torch.bool, device=like.device)
    return _subgraph.copy_in_order(tx, call(tx, torch.where, always, value, other), order)
