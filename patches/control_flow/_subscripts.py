"""`container[index]` with a data-dependent index: a tensor's row, or a choice among Python values."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch._dynamo import variables as kinds

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import nodes, texts, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _layouts, _symbols
from ._branch import branch
from ._callback import Marker
from ._graph import call, fake, is_tensor, notes, number_type, to_number, to_tensor
from ._predicate import Predicate
from ._region import VALUE
from ._symbols import CPU, is_dynamic


def subscript(tx: Tracer, container: Variable, index: Variable, is_written: Variable) -> Variable:
    if is_tensor(container):
        is_scalar = _is_scalar(index)
        if is_scalar and notes(tx).regions and is_written.value:
            index = to_number(tx, call(tx, "clone", index))
        elif is_scalar and notes(tx).regions and fake(container).dim():
            # As a view, the row would have a data-dependent offset, which the operators cannot hold.
            row = call(tx, "squeeze", call(tx, operator.getitem, container, call(tx, "reshape", index, 1)), 0)
            _layouts.note_row(tx, row, container)
            return row
    elif (chosen := _by_position(tx, container, index) or _by_key(tx, container, index)) is not None:
        return chosen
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


def members(sequence: Variable) -> list[Variable] | None:
    """Those of a list or tuple."""
    is_sequence = isinstance(sequence, (kinds.ListVariable, kinds.TupleVariable, kinds.ConstantVariable))
    if not is_sequence or sequence.python_type() not in (list, tuple):
        return None
    is_constant = type(sequence) is kinds.ConstantVariable
    return [*map(variables.constant, sequence.value)] if is_constant else sequence.items


def _is_scalar(value: Variable) -> bool:
    is_integer = (
        is_tensor(value) and not fake(value).dim() and fake(value).dtype in (torch.int32, torch.int64)
    )
    return is_integer and getattr(fake(value), "constant", None) is None


def _is_number(value: Variable) -> bool:
    return number_type(value) is int and is_dynamic(value)


def _is_module(value: Variable, *among: Any) -> bool:
    """Whether it is one of these containers, with that class's own way to look up a member."""
    if not isinstance(value, (kinds.NNModuleVariable, kinds.UnspecializedNNModuleVariable)):
        return False
    return any(getattr(value.python_type(), "__getitem__", None) is kind.__getitem__ for kind in among)


def _by_position(tx: Tracer, container: Variable, index: Variable) -> Variable | None:
    if not (_is_scalar(index) or _is_number(index)):
        return None
    if _is_module(container, nn.ModuleList, nn.ParameterList):
        container = variables.build(tx, list).call_function(tx, [container], {})
    if (options := members(container)) is None:
        return None
    index, count = index if is_tensor(index) else to_tensor(tx, index, CPU), len(options)
    outside = call(
        tx, torch.logical_or, call(tx, operator.lt, index, -count), call(tx, operator.ge, index, count)
    )
    _check(tx, outside, lambda: variables.throw(tx, IndexError, "list index out of range"))
    return _choose(tx, options, call(tx, operator.mod, index, count))


def _by_key(tx: Tracer, container: Variable, key: Variable) -> Variable | None:
    """`table[n]` and `experts[f"expert_{n}"]`, among the keys that some integer `n` would give."""
    is_dict = isinstance(container, kinds.ConstDictVariable) and container.python_type() is dict
    if not (is_dict or _is_module(container, nn.ModuleDict)) or (number := _number_in(tx, key)) is None:
        return None
    keys = variables.inline(tx, _keys, [container]).items
    if not all(each.is_python_constant() for each in keys):
        return None
    found = {n: each for each in keys for n in _numbers_that_give(key, each.as_python_constant())}
    if not found:
        return None
    index = number if is_tensor(number) else to_tensor(tx, number, CPU)
    hits = call(tx, torch.stack, [call(tx, operator.eq, index, n) for n in found])
    _check(tx, call(tx, torch.logical_not, call(tx, "any", hits)), lambda: variables.inline(tx, _miss, [key]))
    look_up = variables.build(tx, operator.getitem)
    options = [look_up.call_function(tx, [container, each], {}) for each in found.values()]
    return _choose(tx, options, call(tx, "argmax", call(tx, "long", hits)))


def _keys(mapping: Any) -> list[Any]:
    return [*mapping.keys()]


def _miss(key: Any) -> None:
    raise KeyError(key)


def _number_in(tx: Tracer, key: Variable) -> Variable | None:
    """The one data-dependent integer that a key is, or shows."""
    if not texts.is_deferred(key):
        return key if _is_number(key) else None
    fields = [part for part in texts.parts(key) if not isinstance(part, str)]
    if len(fields) != 1 or (number := fields[0].value) is None or not re.fullmatch(r"\d*d?", fields[0].spec):
        return None
    return (
        number if _is_number(number) or (_is_scalar(number) and not nodes.writes(tx, fake(number))) else None
    )


def _numbers_that_give(key: Variable, wanted: Any) -> list[int]:
    if not texts.is_deferred(key):
        return [int(wanted)] if isinstance(wanted, (int, float)) and wanted % 1 == 0 else []
    parts = texts.parts(key)
    pattern = "".join(re.escape(part) if isinstance(part, str) else " *(-?[0-9]+)" for part in parts)
    if not isinstance(wanted, str) or not (match := re.fullmatch(pattern, wanted)):
        return []
    shown = "".join(part if isinstance(part, str) else format(int(match[1]), part.spec) for part in parts)
    return [int(match[1])] if shown == wanted else []


def _check(tx: Tracer, fails: Variable, throw: Callable[[], Any]) -> None:
    branch(tx, (tx.f_code, tx.instruction_pointer), Predicate(tx, fails), throw, lambda: None)


def _choose(tx: Tracer, options: list[Variable], position: Variable) -> Variable:
    """One of several values. For callables, the choice is made around the call."""
    site = (tx.f_code, tx.instruction_pointer)
    if not all(_is_callable(tx, option.realize()) for option in options):
        return _bisect(tx, site, position, 0, [functools.partial(lambda value: value, o) for o in options])

    def call_one(tx: Tracer, *args: Variable, **kwargs: Variable) -> Variable:
        calls = [functools.partial(option.call_function, tx, list(args), kwargs) for option in options]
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
