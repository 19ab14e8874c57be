"""`with contextlib.suppress(KeyError)` stops a trace."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls, instructions, variables
from dynamo_polyfills.hooks.attributes import wrap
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


def _manager(exit_function: Variable) -> Variable | None:
    manager = vars(exit_function).get("ctx")
    return manager if type(getattr(manager, "value", None)) is contextlib.suppress else None


def _exit_on_error(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    """These releases never show an exception to `__exit__`."""
    depth, place = (4, -1) if sys.version_info >= (3, 11) else (7, -2)
    if len(tx.stack) < depth or (manager := _manager(tx.stack[-depth])) is None:
        return stock()
    kinds = variables.attribute(tx, manager, "_exceptions").as_python_constant()
    manager.exit(tx)
    tx.push(variables.constant(issubclass(tx.stack[place].exc_type, kinds)))


def _unwind(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> None:
    """On Python 3.10 they let no exception reach a `with`, whose block works as that of a `try`."""
    if tx.block_stack and (block := tx.block_stack[-1]).inst.opname == "SETUP_WITH":
        place = max(
            i for i, value in enumerate(tx.stack) if type(value).__name__ == "WithExitFunctionVariable"
        )
        if _manager(tx.stack[place]) is not None:
            del tx.stack[place + 1 :]
            tx.block_stack[-1] = replace(block, inst=replace(block.inst, opname="SETUP_FINALLY"))
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield calls.intercept(contextlib.suppress, _new)
    yield enter(contextlib.suppress.__enter__)
    yield enter(contextlib.suppress.__exit__)
    if releases.current() < (2, 7):
        yield instructions.handle(["WITH_EXCEPT_START"], _exit_on_error)
        if sys.version_info < (3, 11):
            yield wrap(torch._dynamo.symbolic_convert.InstructionTranslatorBase, "exception_handler", _unwind)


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
