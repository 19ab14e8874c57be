"""`print` and writes to open streams stop a trace."""

from __future__ import annotations

import contextlib
import inspect
import io
import pprint
import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, effects, methods, objects, recipes, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._shared import is_stocks


def _print(call: calls.Call) -> Variable | None:
    if is_stocks(call):
        return None
    tx, kwargs = call.tx, dict(call.kwargs)
    keyword = "file" if call.function is print else "stream"
    if keyword not in kwargs and (redirected := _redirected_stdout(tx)) is not None:
        kwargs[keyword] = redirected
    stream = objects.behind(kwargs[keyword]) if keyword in kwargs else sys.stdout
    if stream is objects.UNKNOWN and not kwargs[keyword].is_python_constant():
        variables.decline("print writes to a stream that was made in this call. Open it before the call.")
    effects.require_place(tx, "print")
    effects.record(tx, "print", recipes.of_call(tx, call.function, call.args, kwargs))
    effects.keep_apart(tx, "the stream", [stream])
    return variables.constant(None)


def _redirected_stdout(tx: Tracer) -> Variable | None:
    known = tx.output.side_effects
    if sys in known and known.has_pending_mutation_of_attr(known[sys], "stdout"):
        return known.load_attr(known[sys], "stdout")
    return None


def _write(call: calls.Call) -> Variable | None:
    """A method written in Python is Dynamo's to trace, down to the built-in one that it calls."""
    if variables.is_export(call.tx) or inspect.isfunction(call.function):
        return None
    effects.require_place(call.tx, "writing to a stream")
    written = effects.record(
        call.tx, "writing to a stream", recipes.of_call(call.tx, call.function, call.args, call.kwargs)
    )
    if call.function.__name__ != "write":
        return variables.constant(None)
    return effects.later(call.tx, written.result(), int)


def apply() -> Iterator[Undo]:
    yield effects.install()
    for function in (print, pprint.pprint, pprint.pp):
        yield calls.intercept(function, _print, lazy=True)
    yield methods.intercept(io.IOBase.__bases__, ("write", "writelines", "flush"), _write)


def probe() -> None:
    def step(x: torch.Tensor) -> torch.Tensor:
        print("got", x * 2)
        return x + 1

    def scenario(wrap: Any) -> Any:
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            return wrap(step)(torch.ones(2)), stream.getvalue()

    assert_scenario(scenario)


PATCH = Patch(
    id="effects.printing",
    summary="Print and write to open streams on every call, with the values of that moment",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
