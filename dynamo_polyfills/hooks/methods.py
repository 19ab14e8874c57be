"""Take over attributes of objects that Dynamo treats as opaque: loggers, locks, streams."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from .. import activity
from ..patch import Undo
from . import calls, guards, objects
from .attributes import put, shared, wrap
from .variables import Tracer, Variable

Kinds = type | tuple[type, ...]
Getter = Callable[[Tracer, Variable, str, Callable[[], Variable]], "Variable | None"]
"""Takes the tracer, the owner, the name and stock's lookup. Returns None to leave the lookup to stock."""

_getters: dict[Getter, Kinds] = {}


def attributes(kinds: Kinds, getter: Getter) -> Undo:
    """Hand each traced attribute lookup on an instance from outside the frame to `getter`."""
    release, forget = _lookups(), put(_getters, getter, kinds)

    def undo() -> None:
        forget()
        release()

    return undo


def intercept(kinds: Kinds, names: Collection[str], handler: calls.Handler) -> Undo:
    """Hand each traced call of these methods to `handler`, with unrealised arguments.

    `Call.function` is the type's own attribute. A method that the instance shadows is left to stock.
    """
    patch_id = activity.owner()

    def getter(tx: Tracer, owner: Variable, name: str, stock: Callable[[], Variable]) -> Variable | None:
        from .stand_ins import Method

        if name not in names:
            return None
        value = objects.tracked(tx, owner)
        if not hasattr(type(value), name) or name in getattr(value, "__dict__", ()):
            return None
        guards.install(owner.source, "TYPE_MATCH")

        def call(tx: Tracer, args: list[Variable], kwargs: dict[str, Variable]) -> Variable:
            def as_stock() -> Variable:
                return stock().call_function(tx, args, kwargs)

            result = handler(calls.Call(tx, getattr(type(value), name), [owner, *args], kwargs, as_stock))
            if result is None:
                return as_stock()
            activity.fired(patch_id)
            return result

        return Method(owner, name, call)

    return attributes(kinds, getter)


def _ask(tx: Tracer, owner: Variable, name: str, stock: Callable[[], Variable]) -> Variable | None:
    value = objects.behind(owner)
    if value is objects.UNKNOWN and type(owner.unwrap()) is torch._dynamo.variables.RandomVariable:
        value = objects.tracked(tx, owner)
    if value is not objects.UNKNOWN:
        for getter, kinds in _getters.items():
            if issubclass(type(value), kinds) and (found := getter(tx, owner, name, stock)) is not None:
                return found
    return None


def _is_bound(value: Any) -> bool:
    """Whether this is a method of a registered kind, as a lookup by its name would give it."""
    if type(value) not in (types.BuiltinMethodType, types.MethodType):
        return False
    owner, name = value.__self__, getattr(value, "__name__", "")
    if not issubclass(type(owner), tuple(_getters.values())):
        return False
    return type(value) is types.BuiltinMethodType or getattr(type(owner), name, None) is value.__func__


@shared
def _lookups() -> Iterator[Undo]:
    dynamo = torch._dynamo

    def load(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> None:
        owner = tx.stack[-1]

        def as_stock() -> Variable:
            tx.push(owner)
            stock(*args, **kwargs)
            return tx.pop()

        # Older releases pass the instruction and newer ones its argument.
        if (found := _ask(tx, owner, getattr(args[0], "argval", args[0]), as_stock)) is None:
            return stock(*args, **kwargs)
        tx.stack[-1] = found

    def look_up(call: calls.Call) -> Variable | None:
        if len(call.args) < 2 or not issubclass(type(objects.behind(call.args[0])), tuple(_getters.values())):
            return None
        owner, name = call.args[:2]
        if (
            call.tx.current_instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            or not name.is_python_constant()
        ):
            return None
        return _ask(call.tx, owner, name.as_python_constant(), call.stock)

    def bound(stock: Any, builder: Any, args: Any, kwargs: Any) -> Variable:
        (value,) = args
        if _is_bound(value):
            source = dynamo.source.AttrSource(builder.source, "__self__")
            owner = dynamo.variables.LazyVariableTracker.create(value.__self__, source)
            if (found := _ask(builder.tx, owner, value.__name__, lambda: stock(value))) is not None:
                guards.install(dynamo.source.AttrSource(builder.source, "__name__"), "CONSTANT_MATCH")
                found.source = builder.source
                return found
        variable = stock(*args, **kwargs)
        if type(variable) is dynamo.variables.misc.LoggingLoggerVariable:
            variable.value = value  # Older releases do not keep it.
        return variable

    yield wrap(dynamo.symbolic_convert.InstructionTranslatorBase, "_load_attr", load)
    yield wrap(dynamo.variables.builder.VariableBuilder, "_wrap", bound)
    yield calls.intercept(getattr, look_up, lazy=True)
