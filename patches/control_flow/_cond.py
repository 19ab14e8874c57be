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
from ._graph import to_tensor
from ._predicate import Predicate, predicate
from ._region import VALUE
from ._symbols import CPU, is_dynamic, known


def changes() -> Iterator[Undo]:
    yield from _session.changes()
    yield wrap(kinds.higher_order_ops.CondHigherOrderVariable, "call_function", _call)


def _call(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    tx, positional, keywords = args
    return _cond(tx, *positional, **keywords)


def _test(tx: Tracer, pred: Variable) -> Predicate | bool:
    """Stock keeps both arms for a condition on sizes, and so does this."""
    if not isinstance(pred, kinds.SymNodeVariable):
        return predicate(tx, pred) if is_dynamic(pred) else _markers.truth(tx, pred).value
    if variables.is_export(tx) and (not is_dynamic(pred) or known(pred.sym_num != 0) is not None):
        # Tracing takes a size for at least 2, but an exported program is also run on sizes 0 and 1.
        return predicate(tx, to_tensor(tx, pred, CPU))
    return predicate(tx, pred)


def _cond(
    tx: Tracer, pred: Variable, true_fn: Variable, false_fn: Variable, operands: Any = None
) -> Variable:
    def arm(function: Variable) -> None:
        VALUE.write(tx, function.call_function(tx, list(VALUE.read(tx).items), {}))

    given = variables.build(tx, list).call_function(tx, [operands] if operands else [], {})
    VALUE.write(tx, kinds.TupleVariable(list(given.items)))
    pred = pred.realize()
    test = _test(tx, pred)
    if isinstance(test, bool):
        arm(true_fn if test else false_fn)
    else:
        branch(tx, (tx.f_code, tx.instruction_pointer), test, lambda: arm(true_fn), lambda: arm(false_fn))
    return tx.symbolic_locals.pop(VALUE.name)
