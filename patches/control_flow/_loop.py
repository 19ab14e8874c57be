"""Emits `while_loop` for a loop body whose carries are known."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.tensors import here
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _raising, _relations, _subgraph
from ._branch import branch
from ._carries import Carries, Carry
from ._graph import call, decline, fake, is_tensor, ledger, storage, to_tensor
from ._history import History, new_input
from ._predicate import Predicate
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
            carries.store(_Loop(tx, body, list(carries.found.values())).emit())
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
    order: _subgraph.Order | None = None


class _Loop:
    """The lists have an entry for each carry, and then one for each tensor that the body writes to."""

    def __init__(self, tx: Tracer, body: Region, carries: list[Carry]) -> None:
        self.tx, self.body, self.carries = tx, body, carries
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
        rows, lasts = _relations.gradient_rows(tx, body, self.lasts)
        gradients = History(tx, body, self.holders, self.firsts, rows)
        token = _relations.token(tx, body)

        companions = [_Column(*companion) for companion in (*identities.carries, *gradients.carries)]
        ends = iter(self._call([*companions, *([self._token_column(token)] if token else [])], lasts))
        origins, links = identities.relations(ends), gradients.relations(ends)
        if token:
            _raising.note_token(tx, next(ends), [body])
        finals = list(ends)
        results = ledger(tx).entries[self.node] = [final.as_proxy().node for final in finals]
        ledger(tx).links.update({node: link for node, link in zip(results, links, strict=True) if link})
        for outer, final in zip(self.written, finals[len(self.carries) :], strict=True):
            _subgraph.write_back(tx, outer, final)
        for index in self.tensors:
            family = self._family(index)
            twins = [fake(finals[i]) for i in self.tensors if i < index and family & self._family(i)]
            _aliases.note_copy(tx, finals[index], [*self._reachable(index, set()), *twins])
            if is_tracked and not twins:
                _aliases.note_origins(tx, finals[index], origins[index])
        return finals[: len(self.carries)]

    def _token_column(self, token: Node) -> _Column:
        with self.body.entered():
            seen = new_input(self.tx, (), torch.bool, CPU)
            last = call(self.tx, torch.logical_or, seen, Proxy(token, self.body.tracer))
        return _Column(seen, to_tensor(self.tx, variables.constant(False), CPU), last)

    def _call(self, extras: list[_Column], lasts: list[Node]) -> list[Variable]:
        """Returns the final values of the extra columns, the carries and the tensors written to."""
        tx, body, differentiable = self.tx, self.body, is_differentiable(lasts)
        if differentiable and releases.current() < (2, 9) and not variables.is_export(tx):
            decline("a data-dependent loop needs a gradient, which takes torch 2.9. Use `torch.no_grad()`.")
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
