"""`with contextlib.suppress(KeyError)` stops a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls, instructions, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _objects
from ._tracing import enter, pack


def _new(call: calls.Call) -> Variable | None:
    if call.kwargs:
        return None
    manager = _objects.blank(call.tx, contextlib.suppress)
    _objects.store(call.tx, manager, "_exceptions", pack(call.tx, tuple, call.args))
    return manager


def _exit_on_error(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    """These releases never show an exception to `__exit__`."""
    manager = vars(tx.stack[-4]).get("ctx") if len(tx.stack) >= 4 else None
    if manager is None or type(getattr(manager, "value", None)) is not contextlib.suppress:
        return stock()
    kinds = variables.attribute(tx, manager, "_exceptions").as_python_constant()
    manager.exit(tx)
    tx.push(variables.constant(issubclass(tx.stack[-1].exc_type, kinds)))


def apply() -> Iterator[Undo]:
    yield calls.intercept(contextlib.suppress, _new)
    yield enter(contextlib.suppress.__enter__)
    yield enter(contextlib.suppress.__exit__)
    if releases.current() < (2, 7):
        yield instructions.handle(["WITH_EXCEPT_START"], _exit_on_error)


def probe() -> None:
    def fn(x: torch.Tensor) -> torch.Tensor:
        with contextlib.suppress(KeyError):
            x = x * {"shift": 1}["gain"]
        return x + 1

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id="python.suppress",
    summary="`contextlib.suppress`",
    torch="2.5-2.10",
    native="2.11-2.16",
    apply=apply,
    probe=probe,
)
