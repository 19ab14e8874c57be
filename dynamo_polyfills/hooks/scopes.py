"""Context managers that set process-wide flags, such as `sdpa_kernel` and `cudnn.flags`, inside a region.

Torch's own context manager does the work. It is entered for real while Dynamo traces, so that queries and
fake tensors see the flags, and again by a pair of graph nodes, so that the backend does.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import activity
from ..patch import Undo
from . import cache_keys, calls, effects, guards, nodes, recipes, tracing, variables
from .attributes import combine, put, shared, wrap
from .variables import Tracer, Variable

Finish = Callable[[Tracer, "list[torch.fx.Node]", "list[str]"], None]
"""Gets the nodes of a block that has ended, and the specs of the scopes that were open, outermost first."""

_factories: dict[Any, tuple[str, Finish | None, str]] = {}
_running = threading.local()


@dataclass
class Traced:
    """The scopes of one trace."""

    count: int = 0
    open: list[str] = field(default_factory=list)


def support(path: str, finish: Finish | None = None) -> Undo:
    """Trace the `@contextmanager` function at a dotted path, in `with` and as a decorator."""
    factory = _resolve(path)

    def create(call: calls.Call) -> Variable | None:
        known = call.constants()
        if scope := known and _variable(factory.__wrapped__, *known):
            _warn_if_deprecated(call.tx, scope)
        return scope

    def steps() -> Iterator[Undo]:
        yield _machinery()
        yield put(_factories, factory.__wrapped__, (path, finish, activity.owner()))
        yield calls.intercept(factory, create)

    return combine(steps())


def manager(spec: str) -> Any:
    """The real context manager. A spec is plain text, which graphs, cache keys and bytecode can all hold."""
    path, args, kwargs = _decode(spec)
    return contextlib.contextmanager(inspect.unwrap(_resolve(path)))(*args, **kwargs)


def _warn_if_deprecated(tx: Tracer, scope: Variable) -> None:
    """`manager` leaves the warning out. It comes from making the manager as eager mode does, on each call."""
    path, args, kwargs = _decode(scope.target_values[0])
    if hasattr(_resolve(path), "__deprecated__") and not variables.is_export(tx):
        make = recipes.call(functools.partial(_resolve(path), *args, **kwargs))
        effects.record(tx, path, make, quiet=True)


@nodes.only_computes
def enter_scope(number: int, spec: str) -> None:
    """A graph node. A backend may run part of a graph more than once, so repeats do nothing."""
    opened = vars(_running).setdefault("scopes", {})
    if number not in opened:
        scope = manager(spec)
        scope.__enter__()
        opened[number] = scope


@nodes.only_computes
def exit_scope(number: int) -> None:
    """A graph node."""
    if scope := vars(_running).get("scopes", {}).pop(number, None):
        scope.__exit__(None, None, None)


def _contained(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a graph or its backend, and close the scopes that an exception leaves open."""
    outer, _running.scopes = getattr(_running, "scopes", {}), {}
    try:
        return function(*args, **kwargs)
    finally:
        for number in reversed(list(_running.scopes)):
            exit_scope(number)
        _running.scopes = outer


@functools.cache
def _resolve(path: str) -> Any:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


@functools.lru_cache(256)
def _decode(spec: str) -> Any:
    def backend(item: dict[str, Any]) -> Any:
        return getattr(torch._C._SDPBackend, item["SDPBackend"]) if "SDPBackend" in item else item

    return json.loads(spec, object_hook=backend)


def _variable(generator: Any, args: Any, kwargs: dict[str, Any]) -> Variable | None:
    from .scope_variable import Scope

    path, finish, _ = _factories[generator]
    call = [path, list(args), kwargs]
    try:
        spec = json.dumps(call, default=lambda backend: {"SDPBackend": backend.name})
        return Scope(spec, finish) if _decode(spec) == call else None
    except AttributeError:  # An argument that torch's function does not take.
        return None


def _reopen(call: calls.Call) -> Variable | None:
    """After a graph break, the rest of the block starts with `with manager(spec)`."""
    path, args, kwargs = _decode(call.args[0].as_python_constant())
    return _variable(_resolve(path).__wrapped__, args, kwargs)


def _call_decorated(call: calls.Call) -> Variable | None:
    """Trace a function that was decorated with one of our context managers outside the region."""
    from torch._dynamo.source import AttrSource, GetItemSource

    def cell(name: str, *path: str) -> tuple[Any, Any]:
        index = call.function.__code__.co_freevars.index(name)
        value, source = (
            call.function.__closure__[index],
            GetItemSource(AttrSource(call.source, "__closure__"), index),
        )
        for step in ("cell_contents", *path):
            value, source = getattr(value, step), AttrSource(source, step)
        return value, source

    if call.source is None:
        return None
    decorator = cell("self")[0]
    if type(decorator) is not contextlib._GeneratorContextManager or decorator.func not in _factories:
        return None
    guards.install(cell("self")[1], "ID_MATCH")
    if (scope := _variable(decorator.func, decorator.args, decorator.kwds)) is None:
        return None
    _warn_if_deprecated(call.tx, scope)
    scope.enter(call.tx)
    try:
        result = variables.build(call.tx, *cell("func")).call_function(call.tx, call.args, call.kwargs)
    except torch._dynamo.exc.ObservedException:
        scope.exit(call.tx)
        raise
    scope.exit(call.tx)
    activity.fired(_factories[decorator.func][2])
    return result


def _compile(wrapped: Any, output: Any, args: Any, kwargs: Any) -> Any:
    if tracing.notes_if_any(output, Traced) is None:
        return wrapped(*args, **kwargs)
    compiled = _contained(wrapped, *args, **kwargs)

    def run(*inputs: Any) -> Any:
        return _contained(compiled, *inputs)

    return run


@shared
def _machinery() -> Iterator[Undo]:
    yield effects.install()
    with activity.applying(""):
        yield calls.intercept(manager, _reopen)
        yield calls.intercept(contextlib.ContextDecorator()(print).__code__, _call_decorated, lazy=True)
    yield wrap(torch._dynamo.output_graph.OutputGraph, "call_user_compiler", _compile)
    for node in (enter_scope, exit_scope):
        torch.fx.node.has_side_effect(node)
        yield cache_keys.vouch_for(node)
