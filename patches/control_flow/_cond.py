"""Traces a `torch.cond` that stock has rejected as the `if` that it means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from . import _markers, _session
from ._branch import branch
from ._predicate import predicate
from ._region import VALUE
from ._symbols import is_dynamic


def changes() -> Iterator[Undo]:
    yield from _session.changes()
    yield wrap(kinds.higher_order_ops.CondHigherOrderVariable, "call_function", _call)


def _call(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    tx, positional, keywords = args
    return _cond(tx, *positional, **keywords)


def _cond(
    tx: Tracer, pred: Variable, true_fn: Variable, false_fn: Variable, operands: Any = None
) -> Variable:
    def arm(function: Variable) -> None:
        VALUE.write(tx, function.call_function(tx, list(VALUE.read(tx).items), {}))

    given = variables.build(tx, list).call_function(tx, [operands] if operands else [], {})
    VALUE.write(tx, kinds.TupleVariable(list(given.items)))
    pred = pred.realize()
    # Stock keeps both arms for a condition on sizes, and so does this.
    is_open = is_dynamic(pred) or isinstance(pred, kinds.SymNodeVariable)
    test = predicate(tx, pred) if is_open else _markers.truth(tx, pred).value
    if isinstance(test, bool):
        arm(true_fn if test else false_fn)
    else:
        branch(tx, (tx.f_code, tx.instruction_pointer), test, lambda: arm(true_fn), lambda: arm(false_fn))
    return tx.symbolic_locals.pop(VALUE.name)
