"""Take over the calls of any callable while Dynamo traces. Eager code keeps the original.

Dynamo's rule tables are not edited, so this also works for classes, pybind11 functions and callables that
already have a rule, outlives `init_process_group`, and leaves room for other libraries' polyfills.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import activity
from ..patch import Undo
from . import variables
from .attributes import shared, wrap
from .variables import Tracer, Variable


@dataclass
class Call:
    """A call that Dynamo is about to trace. For a method, `args` starts with the instance."""

    tx: Tracer
    function: Any
    args: list[Variable]
    kwargs: dict[str, Variable]
    stock: Callable[[], Variable]
    """Traces the call as the remaining handlers, or else stock torch, would."""
    source: Any = None
    """Where the callable came from, if it came from outside the region."""

    def realized(self) -> Call:
        kwargs = {name: arg.realize() for name, arg in self.kwargs.items()}
        return replace(self, args=[arg.realize() for arg in self.args], kwargs=kwargs)

    def constants(self) -> tuple[list[Any], dict[str, Any]] | None:
        """The arguments as Python values, or None unless all are known at trace time."""
        if not all(arg.is_python_constant() for arg in (*self.args, *self.kwargs.values())):
            return None
        return (
            [arg.as_python_constant() for arg in self.args],
            {name: arg.as_python_constant() for name, arg in self.kwargs.items()},
        )


Handler = Callable[[Call], "Variable | None"]
"""Returns the call's result, or None to leave the call to the next handler and then to stock torch."""

_handlers: dict[int, list[tuple[Any, Handler, str]]] = {}


def intercept(function: Any, handler: Handler, lazy: bool = False) -> Undo:
    """Hand every traced call of `function` to `handler`. A code object stands for all its closures.

    Realising an argument guards it. With `lazy`, that is left to the handler.
    """
    release = _dispatch()
    entry = (function, handler if lazy else lambda call: handler(call.realized()), activity.owner())
    _handlers.setdefault(id(function), []).append(entry)

    def undo() -> None:
        _handlers[id(function)] = [other for other in _handlers[id(function)] if other is not entry]
        if not _handlers[id(function)]:
            del _handlers[id(function)]
        release()

    return undo


def redirect(function: Any, twin: Callable[..., Any]) -> Undo:
    """Trace the Python function `twin` wherever `function` is called."""
    return intercept(function, lambda call: variables.inline(call.tx, twin, call.args, call.kwargs))


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


@shared
def _dispatch() -> Iterator[Undo]:
    """Wrap `call_function` on each kind of variable that stands for a known callable."""
    kinds = torch._dynamo.variables
    skipped = {kinds.VariableTracker, kinds.functions.BaseUserFunctionVariable, kinds.LazyVariableTracker}
    skipped |= _subclasses(kinds.UnspecializedNNModuleVariable) | {kinds.NNModuleVariable}
    wrapped = {kind for kind in _subclasses(kinds.VariableTracker) - skipped if "call_function" in vars(kind)}

    def wrapper_for(kind: type) -> Callable[..., Any]:
        def wrapper(stock: Any, variable: Variable, args: Any, kwargs: Any) -> Variable:
            fields = vars(vars(variable).get("im_func", variable).realize())
            callee = fields.get("fn", fields.get("value", fields.get("wrapper_obj")))
            if callee is None:  # Later releases have a class of variable for each builtin type.
                callee = getattr(type(variable), "_fn", None)
            function = callee.__func__ if type(callee) is types.MethodType else callee
            handlers = _handlers.get(id(function))
            if handlers is None and type(function) is types.FunctionType:
                handlers = _handlers.get(id(function.__code__))
            # A subclass's wrapper has already seen a call that arrives through super().
            if handlers and kind is next(k for k in type(variable).__mro__ if k in wrapped):
                return ask(
                    handlers, _describe(variable, callee, lambda: stock(*args, **kwargs), *args, **kwargs)
                )
            return stock(*args, **kwargs)

        return wrapper

    for kind in wrapped:
        yield wrap(kind, "call_function", wrapper_for(kind))


def ask(handlers: list[tuple[Any, Handler, str]], call: Call) -> Variable:
    """The first answer of these (callee, handler, patch id), or else stock's."""
    if not handlers:
        return call.stock()
    (_, handler, patch_id), *later = handlers
    rest = functools.partial(ask, later, call)
    if (result := handler(Call(call.tx, call.function, call.args, call.kwargs, rest, call.source))) is None:
        return rest()
    activity.fired(patch_id)
    return result


def _describe(variable: Variable, callee: Any, stock: Any, tx: Tracer, args: Any, kwargs: Any) -> Call:
    if type(callee) is types.MethodType:
        source = variable.source and torch._dynamo.source.AttrSource(variable.source, "__self__")
        callee, bound = callee.__func__, [variables.build(tx, callee.__self__, source)]
    else:
        bound = variable.self_args() if hasattr(variable, "self_args") else []
    return Call(tx, callee, [*bound, *args], dict(kwargs), stock, variable.source)
