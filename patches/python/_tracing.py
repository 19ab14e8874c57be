"""Small steps of tracing that the patches of this subject share."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo


def call(tx: Tracer, function: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    """Trace a call of a builtin or of a library function, as if the program had made it."""
    needs_source = isinstance(function, type) and function.__module__ != "builtins"
    callee = pinned(tx, function) if needs_source else variables.build(tx, function)
    return callee.call_function(tx, list(args), kwargs)


def unpack(tx: Tracer, iterable: Variable) -> list[Variable]:
    return list(call(tx, list, iterable).items)


def entries(tx: Tracer, mapping: Variable) -> list[tuple[Variable, Variable]]:
    """The keys and values of a dict, with guards on the keys and their order."""
    return [tuple(pair.items) for pair in unpack(tx, mapping.call_method(tx, "items", [], {}))]


def pack(tx: Tracer, kind: type, items: Sequence[Any]) -> Variable:
    """A new container of variables. The items of a dict are pairs."""
    if issubclass(kind, dict):
        items = [pack(tx, tuple, pair) for pair in items]
    whole = torch._dynamo.variables.TupleVariable(list(items))
    return whole if kind is tuple else call(tx, kind, whole)


def lazy_items(tx: Tracer, mapping: Mapping[Any, Any], source: Any) -> Variable:
    """A new dict with the items of a real mapping, each guarded once it is used. The keys are not guarded."""
    dynamo = torch._dynamo
    items = {
        variables.constant(key): dynamo.variables.LazyVariableTracker.create(
            item, dynamo.source.GetItemSource(source, key)
        )
        for key, item in mapping.items()
    }
    new = pack(tx, dict, [])
    for key, item in items.items():
        new.call_method(tx, "__setitem__", [key, item], {})
    return new


def pinned(tx: Tracer, value: Any) -> Variable:
    """A variable for an object that is the same in every call."""
    return variables.build(tx, value, variables.pin(tx, value))


def is_a(variable: Variable, *names: str) -> bool:
    """Whether a variable belongs to one of Dynamo's classes, which not every release needs to have."""
    return any(kind.__name__ in names for kind in type(variable).__mro__)


def kind_of(variable: Variable) -> type | None:
    try:
        return variable.python_type()
    except NotImplementedError:
        return None


@contextlib.contextmanager
def no_crash(what: str) -> Iterator[None]:
    """Turn a crash of Dynamo into a graph break, where stock torch would have broken the graph earlier."""
    errors = torch._dynamo.exc
    try:
        yield
    except (errors.Unsupported, errors.UserError):
        raise
    except Exception as error:
        if isinstance(error, errors.TorchDynamoException):
            raise
        variables.decline(f"this torch cannot trace {what} ({error!r}). Move it out of the compiled code.")


def run(
    tx: Tracer,
    twin: Callable[..., Any],
    args: Sequence[Variable],
    kwargs: Mapping[str, Variable] | None = None,
) -> Variable:
    """Trace a Python function in place of something that stock torch does not trace."""
    with no_crash(twin.__name__.strip("_")):
        return variables.inline(tx, twin, args, kwargs)


def enter(function: Any) -> Undo:
    """Trace a Python function of the standard library, if this torch skips it for the file that it is in."""

    def handler(made: calls.Call) -> Variable | None:
        if not torch._dynamo.trace_rules.check(function, is_inlined_call=True):
            return None
        return run(made.tx, _refiled(function), made.args, made.kwargs)

    return calls.intercept(function, handler, lazy=True)


@functools.cache
def _refiled(function: types.FunctionType) -> types.FunctionType:
    def refile(code: types.CodeType) -> types.CodeType:
        constants = tuple(
            refile(each) if isinstance(each, types.CodeType) else each for each in code.co_consts
        )
        return code.replace(co_filename=f"traced {function.__module__}", co_consts=constants)

    code = refile(function.__code__)
    twin = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def throw(tx: Tracer, error: Exception) -> NoReturn:
    """Raise a real exception again, in the traced program."""
    if type(error).__module__ == "builtins":
        variables.throw(tx, type(error), *error.args)
    run(
        tx,
        _raise_new,
        [pinned(tx, type(error)), variables.build(tx, error.args), variables.build(tx, vars(error))],
    )
    raise AssertionError("unreachable")


def _raise_new(kind: type[Exception], args: tuple[Any, ...], fields: dict[str, Any]) -> NoReturn:
    error = kind.__new__(kind, *args)
    error.args = args
    for name, value in fields.items():
        setattr(error, name, value)
    raise error


def after_failure(stock: Callable[[], Variable], rescue: Callable[[], Variable | None]) -> Variable:
    """Let stock torch go first, so that what it can trace stays as it is."""
    errors = torch._dynamo.exc
    try:
        return stock()
    except Exception as error:
        gave_up = isinstance(error, (errors.Unsupported, errors.UserError, errors.TorchRuntimeError))
        if not gave_up and isinstance(error, errors.TorchDynamoException):
            raise
        try:
            result = rescue()
        except Exception as second:
            if isinstance(second, errors.TorchDynamoException):
                raise
            result = None
        if result is None:
            raise
        if isinstance(error, errors.Unsupported):
            error.remove_from_stats()
        return result


def fall_back(function: Any, handler: calls.Handler) -> Undo:
    """Hand `handler` the calls of `function` that stock torch gives up on, with unrealised arguments."""
    patch_id = activity.owner()

    def rescue(made: calls.Call) -> Variable | None:
        if (result := handler(made)) is not None:
            activity.fired(patch_id)
        return result

    with activity.applying(""):
        return calls.intercept(
            function, lambda made: after_failure(made.stock, lambda: rescue(made)), lazy=True
        )
