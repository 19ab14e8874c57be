"""`os.getenv` is read once, while tracing, and the compiled code keeps that answer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, guards, objects, queries, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

_KIND = type(os.environ)


def _value(name: str) -> str | None:
    return os.environ.get(name)


def _is_set(name: str) -> bool:
    return name in os.environ


def _ask(tx: Tracer, question: Callable[[str], Any], name: str) -> Variable:
    """Stock torch compiles this too, and a saved function is often loaded in another environment."""
    queries.guard(tx, question, name, binding=False)
    return queries.fold(tx, question, name)


def _look_up(call: calls.Call) -> Variable | None:
    args = call.args
    if call.function is not os.getenv:
        if not args or objects.behind(args[0]) is not os.environ:
            return None
        guards.install(args[0].source, "ID_MATCH")
        args = args[1:]
    given = dict(zip(("key", "default"), args, strict=False)) | call.kwargs
    key = given.get("key")
    if key is None or not key.is_python_constant() or type(name := key.as_python_constant()) is not str:
        return None
    if objects.changed(call.tx, [os.environ]):
        return None
    if call.function is _KIND.__contains__:
        return _ask(call.tx, _is_set, name)
    value = _ask(call.tx, _value, name)
    if value.as_python_constant() is not None:
        return value
    if call.function is _KIND.__getitem__:
        variables.throw(call.tx, KeyError, name)
    return given.get("default", value)


def apply() -> Iterator[Undo]:
    for function in (os.getenv, _KIND.get, _KIND.__getitem__, _KIND.__contains__):
        yield calls.intercept(function, _look_up, lazy=True)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        step = wrap(lambda x: x * int(os.getenv("DYNAMO_POLYFILLS_PROBE", "2")))
        first = step(torch.ones(2))
        os.environ["DYNAMO_POLYFILLS_PROBE"] = "3"
        try:
            return first, step(torch.ones(2))
        finally:
            del os.environ["DYNAMO_POLYFILLS_PROBE"]

    assert_scenario(scenario)


PATCH = Patch(
    id="effects.environment",
    summary="Follow changes to environment variables",
    torch="2.7-2.16",
    native="2.5-2.6",
    apply=apply,
    probe=probe,
    mends="compiled",
)
