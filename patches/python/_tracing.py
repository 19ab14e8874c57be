"""Small steps of tracing that the patches of this subject share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo


def call(tx: Tracer, function: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    """Trace a call of a builtin or of a library function, as if the program had made it."""
    return variables.build(tx, function).call_function(tx, list(args), kwargs)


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


def guard(source: Any, check: str) -> None:
    guards = torch._dynamo.guards
    guards.install_guard(source.make_guard(getattr(guards.GuardBuilder, check)))


def must_be_whole(tx: Tracer) -> bool:
    """Whether a graph break here would be an error."""
    return bool(tx.output.root_tx.one_graph or variables.is_export(tx))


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


def replace(function: Any, twin: Callable[..., Any]) -> Undo:
    return calls.intercept(function, lambda made: run(made.tx, twin, made.args, made.kwargs))
