"""Carries values out of the two arms of a branch, through `cond` or through `where`."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.tensors import here
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _predication, _strides, _subgraph, _symbols
from ._graph import call, decline, fake, ledger, storage, tensors, to_number
from ._predicate import Predicate, select
from ._region import Region
from ._relations import is_differentiable

Pair = tuple[Node | None, Node | None]
"""A tensor in each arm's graph. None where that path has no use for the value."""


@dataclass
class Crossed:
    results: list[Variable]
    entries: list[Node]
    """The nodes through which gradients return from the arms."""


def cross(tx: Tracer, test: Predicate, arms: list[Region], pairs: list[Pair], written: list[Any]) -> Crossed:
    same_sizes = all(
        len({_sizes(arm, n) for arm, n in zip(arms, pair, strict=True) if n}) == 1 for pair in pairs
    )
    if same_sizes and all(_predication.is_cheap(tx, arm.nodes) for arm in arms):
        devices = {fake(node).device for pair in pairs for node in pair if node and fake(node).dim()}
        if test.device == _symbols.CPU or devices <= {test.device}:
            return _where(tx, test, arms, pairs, written)
    return _cond(tx, test, arms, pairs, written)


def _sizes(arm: Region, node: Node) -> tuple[Any, ...]:
    return tuple(arm.stand_ins.outer(size) for size in fake(node).shape)


def _where(tx: Tracer, test: Predicate, arms: list[Region], pairs: list[Pair], written: list[Any]) -> Crossed:
    envs, entries = [], []
    for side, arm in enumerate(arms):
        values: dict[Any, Any] = {}
        for outer in arm.captures.values():
            if (key := _subgraph.identity(outer)) not in values:
                values[key] = outer
                if arm.nodes and is_differentiable([outer]):  # The arm not taken may have a NaN derivative.
                    open_and_shut = (outer, call(tx, "detach", outer))[:: -1 if side else 1]
                    values[key] = call(tx, torch.where, test.tensor, *open_and_shut)
                    entries.append(values[key].as_proxy().node)
                if any(key == _subgraph.identity(other) for other in written):
                    values[key] = call(tx, torch.clone, values[key])
                    ledger(tx).saved.append(values[key].as_proxy().node)
        env = {inner: values[_subgraph.identity(outer)] for inner, outer in arm.captures.items()}
        for node in arm.nodes:
            env[node] = _predication.replay(tx, node, env)
        envs.append(env)
    results = []
    for pair in pairs:
        sides = [env[node] for env, node in zip(envs, pair, strict=True) if node]
        if len(sides) == 1:
            sides.insert(pair.index(None), call(tx, torch.zeros_like, sides[0]))
        results.append(
            call(tx, torch.where, test.tensor, *sides) if fake(sides[0]).dim() else _scalar(tx, test, sides)
        )
    return Crossed(results, entries)


def _scalar(tx: Tracer, test: Predicate, sides: list[Any]) -> Variable:
    chosen = select(tx, test.tensor, *sides)
    return (
        chosen
        if fake(chosen).device == fake(sides[0]).device
        else call(tx, "to", chosen, fake(sides[0]).device)
    )


def _cond(tx: Tracer, test: Predicate, arms: list[Region], pairs: list[Pair], written: list[Any]) -> Crossed:
    differentiable = is_differentiable([node for pair in pairs for node in pair if node])
    has_backward = differentiable and not variables.is_export(tx)
    if has_backward and releases.current() < (2, 7):
        decline("a data-dependent branch needs a gradient, which takes torch 2.7. Use `torch.no_grad()`.")
    finishers = [_Output(tx, arms, pair, has_backward) for pair in pairs]
    operands = _subgraph.Operands(tx, arms, written)
    modules = [operands.module(arm) for arm in arms]
    arguments = tuple(operands.arguments(differentiable))
    results = _subgraph.call_operator(tx, arms, torch.ops.higher_order.cond, test.tensor, *modules, arguments)
    entry = results[0].as_proxy().node.args[0]
    remaining = iter(results)
    return Crossed([finisher.finish(remaining) for finisher in finishers], [entry])


class _Output:
    """Brings one pair into the form that `cond` needs on the inside, and back on the outside."""

    def __init__(self, tx: Tracer, arms: list[Region], pair: Pair, has_backward: bool) -> None:
        self.tx = tx
        present = [(arm, node) for arm, node in zip(arms, pair, strict=True) if node]
        like = fake(present[0][1])
        self.dtype, self.requires_grad = like.dtype, is_differentiable([node for _, node in present])
        # The backward pass of `cond` fails on an output that is not floating point.
        self.disguised = has_backward and not (like.is_floating_point() or like.is_complex())
        shapes = [_sizes(arm, node) for arm, node in present]
        choices = [
            [_symbols.evaluate(tx, size) for size in dict.fromkeys(sizes)]
            for sizes in zip(*shapes, strict=True)
        ]
        self.sizes = [sizes[0] if len(sizes) == 1 else None for sizes in choices]
        """None where the arms differ, or where only an arm knows the size."""
        self.padded: dict[int, Any] = {}
        if has_backward or releases.current() < (2, 7):  # There, both arms must give the same shape.
            for dim, sizes in enumerate(choices):
                if len(sizes) == 2 and all(size is not None for size in sizes):
                    longest = _symbols.arithmetic(tx, torch.sym_max, *sizes)
                    self.padded[dim] = (longest, min(_symbols.bounds(fake(size))[0] for size in sizes))
        orders = {_strides.dense_order(fake(node)) for _, node in present}
        self.order = orders.pop() if len(orders) == len(set(shapes)) == 1 else None
        for arm, node in zip(arms, pair, strict=True):
            with arm.entered():
                self._prepare(arm, torch.fx.Proxy(node, arm.tracer) if node else self._filler(like))

    def _filler(self, like: torch.Tensor) -> Variable:
        sizes = [2 if size is None else size for size in self.sizes]
        return call(self.tx, torch.zeros, sizes, dtype=like.dtype, device=like.device)

    def _prepare(self, arm: Region, value: Any) -> None:
        tx, lengths = self.tx, []
        for dim, (longest, _) in self.padded.items():
            length = _symbols.size(tx, value, dim)
            missing = _symbols.arithmetic(tx, operator.sub, longest, length)
            value = call(
                tx, torch.nn.functional.pad, value, (0, 0) * (fake(value).dim() - dim - 1) + (0, missing)
            )
            lengths.append(call(tx, torch.scalar_tensor, length, dtype=torch.float64, device=_symbols.CPU))
        inputs = [node for node in arm.tracer.graph.nodes if node.op == "placeholder"]
        taken = {storage(tensor) for node in (*inputs, *arm.outputs) for tensor in tensors(node)}
        if (
            storage(fake(value)) in taken
            or self.order is None
            or fake(value).is_conj()
            or fake(value).is_neg()
            or _strides.dense_order(fake(value)) != self.order
        ):
            value = _subgraph.copy_in_order(tx, value, self.order)
        if self.disguised:
            value = call(tx, "view" if self.dtype is torch.int64 else "to", value, torch.float64)
        arm.outputs += [here(tx, output).node for output in (value, *lengths)]

    def finish(self, results: Any) -> Variable:
        tx, value = self.tx, next(results)
        if variables.is_export(tx):
            # ExecuTorch leaves a result in memory that the next `cond` reuses, and drops a plain `clone`.
            value = call(tx, "copy_", call(tx, torch.empty_like, value), value)
        if fake(value).requires_grad and not self.requires_grad:
            value = call(tx, "detach", value)
        if self.disguised:
            value = call(tx, "view" if self.dtype is torch.int64 else "to", value, self.dtype)
        for dim, (longest, shortest) in self.padded.items():
            length = to_number(tx, call(tx, "long", call(tx, "detach", next(results))))
            _symbols.assume_within(tx, length, shortest, _symbols.bounds(fake(longest))[1])
            value = call(
                tx, "index_select", value, dim, call(tx, torch.arange, length, device=fake(value).device)
            )
        for dim, size in enumerate(self.sizes):
            found = fake(value).shape[dim]
            if size is not None and _symbols.expression(found) != _symbols.expression(fake(size)):
                # `cond` gives every data-dependent size a new symbol, even one on which the arms agree.
                value = call(
                    tx, "index_select", value, dim, call(tx, torch.arange, size, device=fake(value).device)
                )
        return value
