"""Dynamo finds a text that is formatted after the graph unequal to every string, and misses it as a key.

So where the program reads such a text, its sizes are fixed. One that shows tensor values is declined.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, instructions, texts, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from ._mirror import Mirror, Rules, Unknown
from ._tracing import call

_READERS = (len, int, float, getattr, hasattr, operator.eq, operator.ne)
_LOOKUPS = ("get", "pop", "setdefault", "remove", "discard", "__getitem__", "__delitem__", "__contains__")


def _read(tx: Tracer, variable: Variable) -> Variable:
    if not texts.is_deferred(variable):
        return variable
    try:
        return variables.constant(Mirror(tx, Rules()).value(variable))
    except Unknown:
        variables.decline("the program reads a data-dependent text. Compare the values in it instead.")


def _start(variable: Variable) -> str | None:
    """How a string is known to begin. None for anything else."""
    if texts.is_deferred(variable):
        return "".join(part for part in texts.parts(variable)[:1] if isinstance(part, str))
    return variable.value if isinstance(vars(variable).get("value"), str) else None


def _key(tx: Tracer, container: Variable, key: Variable) -> Variable:
    """Stock torch goes by identity, which is right unless another key might be the same text."""
    if not texts.is_deferred(key):
        return key
    if isinstance(items := vars(container.realize()).get("items"), dict) and container.source is None:
        others = (_start(each.vt.realize()) for each in items if each.vt is not key)
        mine = _start(key) or ""
        if not any(each is not None and (each.startswith(mine) or mine.startswith(each)) for each in others):
            return key
    return _read(tx, key)


def _reading_call(made: calls.Call) -> Variable | None:
    args = list(made.args)
    if made.function in (getattr, hasattr):
        args[1:2] = [_read(made.tx, name) for name in args[1:2]]
    elif made.function in (operator.getitem, operator.contains) and len(args) == 2:
        args = [_read(made.tx, args[0]), _key(made.tx, *args)]
    else:
        args = [_read(made.tx, arg) for arg in args]
    return (
        None
        if all(map(operator.is_, args, made.args))
        else call(made.tx, made.function, *args, **made.kwargs)
    )


def _compare(stock: Callable[[], None], tx: Tracer, _: Any) -> None:
    tx.stack[-2:] = [_read(tx, operand) for operand in tx.stack[-2:]]
    stock()


def _contain(stock: Callable[[], None], tx: Tracer, _: Any) -> None:
    key, container = tx.stack[-2:]
    tx.stack[-2:] = [_key(tx, container, key), _read(tx, container)]
    stock()


def _look_up(stock: Any, container: Variable, args: Any, kwargs: Any) -> Variable:
    if len(args) == 4 and args[2] and texts.is_deferred(args[2][0]) and args[1] in _LOOKUPS:
        tx, name, (key, *rest), options = args
        return stock(tx, name, [_key(tx, container, key), *rest], options)
    return stock(*args, **kwargs)


def protect() -> Iterator[Undo]:
    kinds = torch._dynamo.variables
    for function in (*_READERS, operator.getitem, operator.contains):
        yield calls.intercept(function, _reading_call, lazy=True)
    for kind in (kinds.ConstDictVariable, kinds.SetVariable):
        yield wrap(kind, "call_method", _look_up)
    yield instructions.handle(["COMPARE_OP"], _compare)
    yield instructions.handle(["CONTAINS_OP"], _contain)
