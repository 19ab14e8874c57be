"""What each marker in rewritten code means to Dynamo. On values that are known, each is plain Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _iteration, _subscripts, _unwinding
from ._branch import branch
from ._callback import Marker
from ._graph import call, is_tensor, notes, number_type, to_number, to_tensor
from ._predicate import predicate
from ._span import Span, forget_all_but
from ._structure import Nothing
from ._symbols import CPU, is_dynamic


class Later(kinds.VariableTracker):
    """An object in a message, to be formatted when the graph raises."""

    def __init__(self, shown: Variable) -> None:
        super().__init__()
        self.shown = shown


def test(tx: Tracer, number: Variable, value: Variable, keep: Variable) -> Variable:
    if not is_dynamic(value):
        return value
    if isinstance(decision := predicate(tx, value), bool):
        return variables.constant(decision)
    span = Span(tx, number.value, keep.as_python_constant())
    branch(tx, span.site, decision, lambda: span.run(True), lambda: span.run(False))
    return span.skip()


def join(tx: Tracer, number: Variable, *value: Variable) -> Variable:
    for span in notes(tx).spans[-1:]:
        if span.tx is tx and span.number == number.as_python_constant():
            span.arrived = list(value)
    return value[0] if value else variables.constant(None)


def leave(tx: Tracer, keep: Variable) -> Variable:
    if any(span.tx is tx for span in notes(tx).spans):
        forget_all_but(tx, keep.as_python_constant())
    return variables.constant(None)


def hold(tx: Tracer, number: Variable, value: Variable) -> Variable:
    notes(tx).held[tx, number.as_python_constant()] = value
    return value


def truth(tx: Tracer, value: Variable, *, negate: bool = False) -> Variable:
    if issubclass(type(value), kinds.ConstantVariable):
        return variables.constant(bool(value.value) != negate)
    if not is_dynamic(value):
        return variables.constant(variables.inline(tx, _truth, [value]).as_python_constant() != negate)
    if isinstance(decision := predicate(tx, value), bool):
        return variables.constant(decision != negate)
    decision = decision.negated() if negate else decision
    return decision.symbolic or to_number(tx, decision.tensor)


def _truth(value: Any) -> bool:
    return True if value else False


def to_bool(tx: Tracer, function: Variable, *args: Variable) -> Variable:
    if len(args) == 1 and is_dynamic(args[0]) and function.is_python_constant():
        if function.as_python_constant() is bool:
            return truth(tx, args[0])
    return function.call_function(tx, list(args), {})


def contains(tx: Tracer, item: Variable, container: Variable) -> Variable:
    if is_tensor(container) and (is_tensor(item) or number_type(item)):
        return truth(tx, call(tx, "any", call(tx, operator.eq, container, item)))
    if isinstance(container, kinds.RangeVariable) and is_dynamic(item):
        container = variables.build(tx, tuple(container.as_python_constant()))
    if (found := _subscripts.members(container)) is not None:
        members = [member.realize() for member in found]
        if any(map(is_dynamic, (item, *members))) and all(
            is_tensor(m) or number_type(m) for m in (item, *members)
        ):
            return _any_equal(tx, item, members)
    return variables.inline(tx, _contains, [item, container])


def _contains(item: Any, container: Any) -> bool:
    return item in container


def _any_equal(tx: Tracer, item: Variable, members: list[Variable]) -> Variable:
    found = None
    for member in members:
        equal = truth(tx, variables.build(tx, operator.eq).call_function(tx, [member, item], {}))
        if member is item or (not is_dynamic(equal) and equal.value):
            return variables.constant(True)
        if is_dynamic(equal):
            tensor = to_tensor(tx, equal, CPU)
            found = tensor if found is None else call(tx, torch.logical_or, found, tensor)
    return variables.constant(False) if found is None else to_number(tx, found)


def later(tx: Tracer, value: Variable) -> Variable:
    is_open = notes(tx).regions and not value.is_python_constant()
    return Later(value) if is_open and not isinstance(value, kinds.StringFormatVariable) else value


def error(tx: Tracer, kind: Variable) -> Variable:
    """An exception that leaves an arm is made when the graph raises, so its class need not be traceable."""
    known = kind.as_python_constant() if kind.is_python_constant() else None
    is_class = isinstance(known, type) and issubclass(known, Exception)
    if not (is_class and notes(tx).regions) or _unwinding.handling_frames(tx):
        return kind
    return Marker(functools.partial(_exception, known))


def _exception(kind: Any, tx: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    exception = kinds.ExceptionVariable(kind, list(args))
    exception.keywords = kwargs
    return exception


def load(name: str) -> Marker:
    return Marker(_MEANINGS[name], is_lazy=name in ("join", "hold"))


_MEANINGS: dict[str, Callable[..., Variable]] = {
    "test": test,
    "join": join,
    "leave": leave,
    "hold": hold,
    "held": lambda tx, number: notes(tx).held[tx, number.value],
    "nothing": lambda tx: Nothing(),
    "truth": truth,
    "negate": functools.partial(truth, negate=True),
    "bool": to_bool,
    "contains": contains,
    "subscript": _subscripts.subscript,
    "index": _subscripts.in_range,
    "later": later,
    "error": error,
    "assertion": lambda tx: Marker(functools.partial(_exception, AssertionError)),
    "sequence": _iteration.sequence,
    "iterate": _iteration.iterate,
    "turn": _iteration.turn,
    "surely": _iteration.surely,
    "exhausted": _iteration.exhausted,
    "spin": _iteration.spin,
}
