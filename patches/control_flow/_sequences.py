"""What a loop can walk by index: a `range`, a tensor's rows, and `reversed`, `enumerate` or `zip` of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _layouts, _symbols
from ._graph import call, decline, fake, is_tensor, number_type, to_number, to_tensor
from ._symbols import CPU, arithmetic, is_dynamic

Integer = Any
"""A Python int, or a variable for an integer scalar tensor on the CPU."""


class Sequence(kinds.VariableTracker):
    _nonvar_fields = {"length", "bound", "item", *kinds.VariableTracker._nonvar_fields}

    def __init__(self, length: Integer, bound: float, item: Callable[[Integer], Variable]) -> None:
        super().__init__()
        self.length, self.bound, self.item = length, bound, item
        """`bound` is the most that `length` can be."""


def has_dynamic_length(value: Variable) -> bool:
    if is_tensor(value):
        return bool(fake(value).dim()) and _symbols.is_unbacked(fake(value).shape[0])
    return isinstance(value, Sequence)


def called(tx: Tracer, function: Any, args: list[Variable], kwargs: dict[str, Variable]) -> Sequence | None:
    """The result of a call of one of the builtins, if its length is not known."""
    if function is range and any(map(is_dynamic, args)) and len(args) <= 3:
        return _range(tx, *([variables.constant(0)] * (len(args) == 1)), *args)
    if not any(map(has_dynamic_length, args)):
        return None
    inner = of(tx, args[0])
    if function is reversed:
        last = arithmetic(tx, operator.sub, inner.length, 1)
        return Sequence(
            inner.length, inner.bound, lambda i: inner.item(arithmetic(tx, operator.sub, last, i))
        )
    if function is enumerate:
        first = _integer(tx, [*args[1:], *kwargs.values(), variables.constant(0)][0])
        low = first if type(first) is int else -math.inf

        def numbered(index: Integer) -> Variable:
            number = _number(tx, arithmetic(tx, operator.add, first, index), low, math.inf)
            return kinds.TupleVariable([number, inner.item(index)])

        return Sequence(inner.length, inner.bound, numbered)
    if function is zip:
        if any(value.as_python_constant() for value in kwargs.values()):
            decline("`zip(strict=True)` is given lengths that depend on data. Leave out `strict`.")
        parts, length = [inner, *(of(tx, arg) for arg in args[1:])], None
        for part in parts:
            length = (
                as_tensor(tx, part.length)
                if length is None
                else call(tx, torch.minimum, length, as_tensor(tx, part.length))
            )
        return Sequence(
            length, min(p.bound for p in parts), lambda i: kinds.TupleVariable([p.item(i) for p in parts])
        )
    return None


def of(tx: Tracer, value: Variable) -> Sequence:
    if isinstance(value, Sequence):
        return value
    if is_tensor(value):
        return _rows(tx, value)
    if not isinstance(value, kinds.RangeVariable):
        decline(f"a loop of data-dependent length also walks a {value.python_type().__name__}. Index it.")
    known = value.as_python_constant()
    return _range(tx, *map(variables.constant, (known.start, known.stop, known.step)))


def as_tensor(tx: Tracer, value: Integer) -> Variable:
    return to_tensor(tx, variables.constant(value), CPU) if type(value) is int else value


def _integer(tx: Tracer, value: Variable) -> Integer:
    if value.is_python_constant():
        return operator.index(value.as_python_constant())
    if is_tensor(value) and not (fake(value).is_floating_point() or fake(value).is_complex()):
        return call(tx, "reshape", call(tx, "to", value, CPU, torch.int64, copy=True), ())
    if number_type(value) not in (int, bool):
        decline("a data-dependent `range` is given something other than an integer.")
    return call(tx, "long", to_tensor(tx, value, CPU))


def _number(tx: Tracer, value: Integer, low: float, high: float) -> Variable:
    if type(value) is int:
        return variables.constant(value)
    return _symbols.assume_within(tx, to_number(tx, value), low, high)


def _range(tx: Tracer, start: Variable, stop: Variable, step: Variable | None = None) -> Sequence:
    stride = 1 if step is None else _integer(tx, step)
    if type(stride) is not int or not stride:
        decline("the step of a `range` depends on data or is zero. Use a `while` loop.")
    starts, stops = (
        _symbols.bounds(fake(n)) if number_type(n) is int else (-math.inf, math.inf) for n in (start, stop)
    )
    low, high = (starts[0], stops[1] - 1) if stride > 0 else (stops[0] + 1, starts[1])
    first, end = _integer(tx, start), _integer(tx, stop)
    length = arithmetic(tx, operator.sub, *((end, first) if stride > 0 else (first, end)))
    if abs(stride) > 1:
        length = arithmetic(
            tx, operator.floordiv, arithmetic(tx, operator.add, length, abs(stride) - 1), abs(stride)
        )

    def item(index: Integer) -> Variable:
        return _number(
            tx, arithmetic(tx, operator.add, first, arithmetic(tx, operator.mul, index, stride)), low, high
        )

    return Sequence(length, (high - low) // abs(stride) + 1 if math.isfinite(high - low) else math.inf, item)


def _rows(tx: Tracer, tensor: Variable) -> Sequence:
    size, node, device = _symbols.size(tx, tensor, 0), tensor.as_proxy().node, fake(tensor).device
    counts_up = node.target is torch.arange and len(node.args) == 1 and "end" not in node.kwargs

    def item(index: Integer) -> Variable:
        if type(index) is type(size) is int:
            return call(tx, "select", tensor, 0, index)
        if counts_up and not nodes.writes(tx, fake(tensor)):
            row = call(tx, "to", as_tensor(tx, index), device, fake(tensor).dtype, copy=True)
        else:
            chosen = call(tx, "to", call(tx, "reshape", as_tensor(tx, index), 1), device)
            row = call(tx, "squeeze", call(tx, "index_select", tensor, 0, chosen), 0)
        _layouts.note_row(tx, row, tensor)
        return row

    length = size if type(size) is int else to_tensor(tx, size, CPU)
    return Sequence(length, _symbols.bounds(fake(size))[1], item)
