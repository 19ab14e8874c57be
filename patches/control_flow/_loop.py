"""Emits `while_loop` for a loop body whose carries are known."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.tensors import here
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _gates, _joined, _raising, _relations, _strides, _subgraph, _tracking, _writes
from ._branch import branch
from ._carries import Carries, Carry
from ._gradients import Flow, tie
from ._graph import call, decline, fake, is_tensor, ledger, notes, storage, tensors, to_tensor
from ._history import History, new_input
from ._predicate import Predicate, flag
from ._region import VALUE, Body, Region
from ._relations import is_differentiable
from ._symbols import CPU


def loop(tx: Tracer, site: Hashable, test: Predicate, turn: Body, skip: Body) -> None:
    """Repeat `turn` while the bool that it leaves in `VALUE` is true.

    The first test is a branch around the loop, since `while_loop` gives wrong gradients for zero turns.
    """

    def at_least_once() -> None:
        carries = Carries(tx, turn)
        body = carries.settle(site)
        if body.raised is None:
            carries.store(_Loop(tx, carries.bodies, list(carries.found.values())).emit())
        elif carries.found:
            decline("a data-dependent loop always raises on its second turn.")
        else:
            turn()  # It raises on its first.

    branch(tx, site, test, at_least_once, skip)


@dataclass
class _Column:
    """One operand of `while_loop`: what it is in the body, before the first turn, and after a turn."""

    holder: Any
    first: Any
    last: Any
    order: _strides.Order | None = None


class _Loop:
    """The lists have an entry for each carry, and then one for each tensor that the body writes to."""

    def __init__(self, tx: Tracer, bodies: list[Region], carries: list[Carry]) -> None:
        """`bodies` holds each trace of the body. The last one counts."""
        body = bodies[-1]
        self.tx, self.body, self.bodies, self.carries = tx, body, bodies, carries
        self.written = _subgraph.written_tensors([body])
        with body.entered():
            lasts = [carry.last_tensor(tx) for carry in carries]
            self.lasts = [here(tx, value).node for value in (*lasts, *self.written)]
        self.firsts = [*(carry.first_tensor(tx) for carry in carries), *self.written]
        self.holders = [*(carry.input.as_proxy().node for carry in carries), *self.lasts[len(carries) :]]
        self.tensors = [index for index, carry in enumerate(carries) if is_tensor(carry.like)]

    def emit(self) -> list[Variable]:
        """Returns the final value of each carry."""
        tx, body = self.tx, self.body
        self._check_writes()
        rows: list[_relations.Row] = [[] for _ in self.lasts]
        is_tracked = all(_aliases.is_tracked(tx, fake(first)) for first in self.firsts)
        for index in self.tensors:
            rows[index], is_complete = _relations.identity_row(tx, body, self.lasts[index], {})
            is_tracked &= is_complete
        identities = History(tx, body, self.holders, self.firsts, rows)
        _relations.check_repeatable(tx, body, self.lasts)
        rows = _relations.gradient_rows(tx, body, self.lasts)
        markers = self._marker_columns(rows)
        gradients = History(tx, body, self.holders, self.firsts, rows)
        token, writes = _relations.token(tx, body), _writes.conditions(tx, body.tracer)
        moments = [writes[storage(fake(outer))] for outer in self.written]
        sometimes = [when for when in dict.fromkeys(moments) if when is not True]
        with body.entered():
            watched = [flag(tx, when, ledger(tx).flags) for when in sometimes]
        watched += [Proxy(token, body.tracer)] if token else []
        is_always = [_tracking.always(tx, [fake(self.lasts[index])]) for index in self.tensors]

        companions = [_Column(*companion) for companion in (*identities.carries, *gradients.carries)]
        ends = iter(self._call([*companions, *map(self._ever, watched), *markers.values()], self.lasts))
        origins, links = identities.relations(ends), gradients.relations(ends)
        happened: dict[Any, Any] = {when: notes(tx).logic.atom(next(ends)) for when in sometimes}
        if token:
            _raising.note_token(tx, next(ends), [body])
        marked = {index: next(ends) for index in markers}
        finals = [tie(tx, end, marked[index]) if index in marked else end for index, end in enumerate(ends)]
        results = ledger(tx).entries[self.node] = [final.as_proxy().node for final in finals]
        ledger(tx).links.update({node: link for node, link in zip(results, links, strict=True) if link})
        for outer, final, when in zip(self.written, finals[len(self.carries) :], moments, strict=True):
            _writes.write_back(tx, outer, final, happened.get(when, True))
        for index in self.tensors:
            family = self._family(index)
            twins = [fake(finals[i]) for i in self.tensors if i < index and family & self._family(i)]
            _aliases.note_copy(tx, finals[index], [*self._reachable(index, set()), *twins])
            if is_tracked and not twins:
                _aliases.note_origins(tx, finals[index], origins[index])
        for index, always in zip(self.tensors, is_always, strict=True):
            carry = self.carries[index]
            _joined.note_carry(tx, finals[index], [carry.last or carry.input], self.bodies, always)
        return finals[: len(self.carries)]

    def _marker_columns(self, rows: list[_relations.Row]) -> dict[int, _Column]:
        """In the backward pass, each turn tells the one before it which carries it has used."""
        tx, body = self.tx, self.body
        graded = [index for index, row in enumerate(rows) if row]
        if not graded:
            return {}
        is_plain = len(graded) == 1 and (self.holders[graded[0]], True) in rows[graded[0]]
        inputs, sent = {}, {}
        with body.entered():
            for index in () if is_plain else graded:
                device = fake(self.lasts[index]).device
                inputs[index] = new_input(tx, (), torch.float32, device, requires_grad=True)
                sent[index] = call(tx, _gates.signal, inputs[index])
                ledger(tx).signals[sent[index].as_proxy().node] = self.holders[index]
            flow = Flow(tx, body.tracer)
            markers = flow.add_gates([self.lasts[i] for i in graded], is_region=True, always_tap=not is_plain)
            lasts = {
                i: call(tx, torch.sub, Proxy(markers[self.lasts[i]], body.tracer), sent[i]) for i in sent
            }
        zero = functools.partial(call, tx, torch.zeros, (), dtype=torch.float32)
        return {i: _Column(inputs[i], zero(device=fake(inputs[i]).device), lasts[i]) for i in inputs}

    def _ever(self, holds: Any) -> _Column:
        """Whether a flag of the body was set in any turn."""
        with self.body.entered():
            seen = new_input(self.tx, (), torch.bool, CPU)
            last = call(self.tx, torch.logical_or, seen, call(self.tx, "cpu", holds))
        return _Column(seen, to_tensor(self.tx, variables.constant(False), CPU), last)

    def _call(self, extras: list[_Column], lasts: list[Node]) -> list[Variable]:
        """Returns the final values of the extra columns, the carries and the tensors written to."""
        tx, body, differentiable = self.tx, self.body, is_differentiable(lasts)
        if differentiable and releases.current() < (2, 9) and not variables.is_export(tx):
            decline("a data-dependent loop needs a gradient, which takes torch 2.9. Use `torch.no_grad()`.")
        values = [*lasts, *body.captures]
        is_complex = is_differentiable(
            [each for each in values if any(t.is_complex() for t in tensors(each))]
        )
        if differentiable and is_complex and not variables.is_export(tx):
            decline("a data-dependent loop needs the gradient of a complex tensor. Pass its `view_as_real`.")
        with body.entered():
            going, again = new_input(tx, (), torch.bool, CPU), to_tensor(tx, body.changes[VALUE], CPU)
        columns = [_Column(going, to_tensor(tx, variables.constant(True), CPU), again), *extras]
        orders = [*(carry.order for carry in self.carries), *[None] * len(self.written)]
        for holder, first, last, order in zip(self.holders, self.firsts, lasts, orders, strict=True):
            columns.append(_Column(Proxy(holder, body.tracer), first, Proxy(last, body.tracer), order))
        with body.entered():
            body.outputs = [_subgraph.copy_in_order(tx, c.last, c.order).as_proxy().node for c in columns]
        operands = _subgraph.Operands(tx, [body], self.written)
        own_inputs = [_subgraph.node_of(c.holder) for c in columns[: len(columns) - len(self.written)]]
        module = operands.module(body, own_inputs)
        others = tuple(operands.arguments(differentiable)[len(self.written) :])

        wanted = [differentiable and is_differentiable([column.holder, column.last]) for column in columns]
        anchor = next((value for value in (*others, *self.firsts) if is_differentiable([value])), None)
        starts = tuple(_start(tx, c, anchor if w else None) for c, w in zip(columns, wanted, strict=True))
        results = _subgraph.call_operator(
            tx,
            [body],
            torch.ops.higher_order.while_loop,
            _subgraph.first_input_of(module),
            module,
            starts,
            others,
        )
        self.node = results[0].as_proxy().node.args[0]
        return [
            call(tx, "detach", result) if fake(result).requires_grad and not is_wanted else result
            for result, is_wanted in zip(results[1:], wanted[1:], strict=True)
        ]

    def _family(self, index: int) -> set[int]:
        return set(_aliases.family(self.tx, fake(self.lasts[index])))

    def _check_writes(self) -> None:
        """A variable that is given other tensors must not reach one that the loop also changes in place."""
        for index in self.tensors:
            reachable = self._family(index).union(_aliases.family(self.tx, fake(self.firsts[index])))
            if nodes.writes(self.tx, fake(self.holders[index])) or reachable & self.body.written:
                decline(
                    "a data-dependent loop changes a tensor in place and also gives its variable another "
                    "tensor. Make the change out of place: `x = x + y` for `x += y`."
                )

    def _reachable(self, index: int, seen: set[int]) -> list[torch.Tensor]:
        """The tensors from outside whose memory a carry may end up with."""
        captured = [fake(value) for value in self.body.captures.values()]
        outside = {storage(tensor): tensor for tensor in captured if isinstance(tensor, torch.Tensor)}
        carried = {storage(fake(holder)): place for place, holder in enumerate(self.holders)}
        found = []
        for key in self._family(index) - seen:
            seen.add(key)
            if key in carried:
                found += [fake(self.firsts[carried[key]]), *self._reachable(carried[key], seen)]
            elif key in outside:
                found.append(outside[key])
        return found


def _start(tx: Tracer, column: _Column, anchor: Any) -> Variable:
    """A column's first value, as a tensor that torch cannot take for a constant.

    The backward pass skips a column whose first value needs no gradient, so that one is tied to `anchor`.
    """
    value, like = column.first, fake(column.first)
    other = call(tx, torch.zeros, (), dtype=like.dtype, device=like.device)
    if anchor is None and like.requires_grad:
        value = call(tx, "detach", value)
    elif anchor is not None:  # A write in the body makes `like` itself seem to need a gradient already.
        other = call(tx, "to", call(tx, "sum", anchor), like.device, like.dtype)
    always = call(tx, torch.ones, (), dtype=torch.bool, device=like.device)
    return _subgraph.copy_in_order(tx, call(tx, torch.where, always, value, other), column.order)
