"""What each marker in rewritten code means to Dynamo. On values that are known, each is plain Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._dynamo import variables as kinds

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _iteration, _raising, _symbols
from ._branch import branch
from ._graph import call, fake, is_tensor, notes, number_type, to_number, to_tensor
from ._predicate import Predicate, predicate
from ._region import VALUE
from ._span import Span, forget_all_but
from ._structure import Nothing
from ._symbols import CPU, is_dynamic


class Marker(kinds.VariableTracker):
    """Calls a function of ours with Dynamo's variables."""

    _nonvar_fields = {"meaning", *kinds.VariableTracker._nonvar_fields}

    def __init__(self, meaning: Callable[..., Variable]) -> None:
        super().__init__()
        self.meaning = meaning

    def call_function(self, tx: Tracer, args: Any, kwargs: Any) -> Variable:
        args = args if self.meaning in (join, hold) else [arg.realize() for arg in args]
        return self.meaning(tx, *args, **kwargs)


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
    if isinstance(container, _SEQUENCES) and container.python_type() in (list, tuple):
        members = [member.realize() for member in _members(container)]
        if any(map(is_dynamic, (item, *members))) and all(
            is_tensor(m) or number_type(m) for m in (item, *members)
        ):
            return _any_equal(tx, item, members)
    return variables.inline(tx, _contains, [item, container])


_SEQUENCES = (kinds.ListVariable, kinds.TupleVariable, kinds.ConstantVariable)


def _members(sequence: Variable) -> list[Variable]:
    return (
        [*map(variables.constant, sequence.value)]
        if type(sequence) is kinds.ConstantVariable
        else sequence.items
    )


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


def subscript(tx: Tracer, container: Variable, index: Variable, is_written: Variable) -> Variable:
    is_scalar = is_tensor(index) and not fake(index).dim() and fake(index).dtype in (torch.int32, torch.int64)
    is_scalar = is_scalar and getattr(fake(index), "constant", None) is None
    if is_tensor(container):
        if is_scalar and notes(tx).regions and is_written.value:
            index = to_number(tx, call(tx, "clone", index))
        elif is_scalar and notes(tx).regions and fake(container).dim():
            # As a view, the row would have a data-dependent offset, which the operators cannot hold.
            row = call(tx, "squeeze", call(tx, operator.getitem, container, call(tx, "reshape", index, 1)), 0)
            _aliases.note_copy(tx, row, [fake(container)])
            return row
    elif is_scalar or (number_type(index) is int and is_dynamic(index)):
        if (members := _choices(tx, container)) is not None:
            return _choose(tx, members, index if is_scalar else to_tensor(tx, index, CPU))
    return variables.build(tx, operator.getitem).call_function(
        tx, [container, in_range(tx, container, index)], {}
    )


def in_range(tx: Tracer, container: Variable, index: Variable) -> Variable:
    """Before 2.9, torch has to be told that a data-dependent index fits. It asserts that at run time."""
    if (
        releases.current() < (2, 9)
        and is_tensor(container)
        and number_type(index) is int
        and is_dynamic(index)
    ):
        if fake(container).dim() and _symbols.bounds(fake(index))[0] >= 0:
            _symbols.check(tx, call(tx, operator.ge, index, 0))
            _symbols.check(tx, call(tx, operator.lt, index, _symbols.size(tx, container, 0)))
    return index


def _choices(tx: Tracer, container: Variable) -> list[Variable] | None:
    if isinstance(container, _SEQUENCES) and container.python_type() in (list, tuple):
        return _members(container)
    if isinstance(container, (kinds.NNModuleVariable, kinds.UnspecializedNNModuleVariable)):
        if container.python_type() in (torch.nn.ModuleList, torch.nn.ParameterList):
            return variables.build(tx, list).call_function(tx, [container], {}).items
    return None


def _choose(tx: Tracer, members: list[Variable], index: Variable) -> Variable:
    """One of several values by a data-dependent index. For callables, the choice is made around the call."""
    site, count = (tx.f_code, tx.instruction_pointer), len(members)
    outside = call(
        tx, torch.logical_or, call(tx, operator.lt, index, -count), call(tx, operator.ge, index, count)
    )
    branch(
        tx,
        site,
        Predicate(tx, outside),
        lambda: variables.throw(tx, IndexError, "list index out of range"),
        lambda: None,
    )
    position = call(tx, operator.mod, index, count)
    if not all(_is_callable(tx, member.realize()) for member in members):
        return _bisect(
            tx, site, position, 0, [functools.partial(lambda value: value, member) for member in members]
        )

    def call_one(tx: Tracer, *args: Variable, **kwargs: Variable) -> Variable:
        calls = [functools.partial(member.call_function, tx, list(args), kwargs) for member in members]
        return _bisect(tx, site, position, 0, calls)

    return Marker(call_one)


def _is_callable(tx: Tracer, value: Variable) -> bool:
    return not is_dynamic(value) and variables.build(tx, callable).call_function(tx, [value], {}).value


def _bisect(tx: Tracer, site: Hashable, position: Variable, first: int, options: list[Any]) -> Variable:
    if len(options) == 1:
        return options[0]()
    half = len(options) // 2
    branch(
        tx,
        site,
        Predicate(tx, call(tx, operator.lt, position, first + half)),
        lambda: VALUE.write(tx, _bisect(tx, site, position, first, options[:half])),
        lambda: VALUE.write(tx, _bisect(tx, site, position, first + half, options[half:])),
    )
    return tx.symbolic_locals.pop(VALUE.name)


def later(tx: Tracer, value: Variable) -> Variable:
    is_open = notes(tx).regions and not value.is_python_constant()
    return Later(value) if is_open and not isinstance(value, kinds.StringFormatVariable) else value


def error(tx: Tracer, kind: Variable) -> Variable:
    """An exception that leaves an arm is made when the graph raises, so its class need not be traceable."""
    known = kind.as_python_constant() if kind.is_python_constant() else None
    is_class = isinstance(known, type) and issubclass(known, Exception)
    if not (is_class and notes(tx).regions) or _raising.handling_frame(tx) is not None:
        return kind
    return Marker(functools.partial(_exception, known))


def _exception(kind: Any, tx: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    exception = kinds.ExceptionVariable(kind, list(args))
    exception.keywords = kwargs
    return exception


MEANINGS: dict[str, Callable[..., Variable]] = {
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
    "subscript": subscript,
    "index": in_range,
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
