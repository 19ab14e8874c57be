"""Torch reasons about a float from `.item()` as about a real number, which NaN and infinity are not.

It takes `v - v` for 0, `abs(v) >= 0` for true and `max(1.0, v)` for `max(v, 1.0)`. Wherever it has simplified
in such a way, the graph does the same arithmetic on tensors, and the result is a new unknown.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills.hooks import tensors
from dynamo_polyfills.hooks.attributes import shared, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from . import _symbols
from ._graph import call, fake, to_number

_ARITHMETIC = {getattr(operator, name) for name in "add sub mul lt le gt ge eq ne".split()}
_IN_PLACE = {operator.iadd: operator.add, operator.isub: operator.sub, operator.imul: operator.mul}
_REPLACES_THE_FIRST = {torch.sym_max: operator.lt, torch.sym_min: operator.gt}


@shared
def hooks() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.SymNodeVariable, "create", _create_number)
    yield tensors.intercept_nodes(_make_number)


def _create_number(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    given = dict(zip(("tx", "proxy"), args, strict=False)) | kwargs
    return _exactly(given["tx"], given["proxy"].node, stock(*args, **kwargs))


def _make_number(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    """Early releases do arithmetic without `create`."""
    result = stock()
    is_replaced = (
        isinstance(result, torch._dynamo.variables.SymNodeVariable) and result.proxy.node is not node
    )
    return result if is_replaced else _exactly(tx, node, result)


def _exactly(tx: Tracer, node: Node, result: Variable) -> Variable:
    target = _IN_PLACE.get(node.target, node.target)
    if (
        isinstance(fake(node), torch.Tensor)
        or node.op != "call_function"
        or not (target in _ARITHMETIC or target in _REPLACES_THE_FIRST)
    ):
        return result
    unknown = set[Any]().union(*map(_floats_in, node.args))
    if not unknown or (target in _ARITHMETIC and _floats_in(node) == unknown and not _is_decided(node)):
        return result
    first, second = (
        call(
            tx,
            torch.scalar_tensor,
            Proxy(arg, tx.output.current_tracer) if isinstance(arg, Node) else arg,
            dtype=torch.float64,
            device=_symbols.CPU,
        )
        for arg in node.args
    )
    if target in _ARITHMETIC:
        return to_number(tx, call(tx, target, first, second))
    is_replaced = call(tx, _REPLACES_THE_FIRST[target], first, second)
    return to_number(tx, call(tx, torch.where, is_replaced, second, first))


def _floats_in(value: Any) -> set[Any]:
    if not _symbols.is_unbacked(number := fake(value)) or isinstance(number, torch.Tensor):
        return set()
    return {symbol for symbol in _symbols.expression(number).free_symbols if not symbol.is_integer}


def _is_decided(node: Node) -> bool:
    return isinstance(fake(node), torch.SymBool) and _symbols.known(fake(node)) is not None
