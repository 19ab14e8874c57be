"""Dynamo copies the closure of a function that it cannot name, such as a method of a new object.

Changes to what the closure holds are then neither noticed nor written back.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import frames, instructions, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def _holds_state(function: Any) -> bool:
    if not inspect.isfunction(function) or frames.is_library(function.__globals__.get("__name__")):
        return False
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    has_mutable_default = any(isinstance(default, (list, dict, set)) for default in defaults)
    return has_mutable_default or function.__code__.co_freevars not in ((), ("__class__",))


def _bind_with_a_source(stock: Any, callee: Variable, args: Any, kwargs: Any) -> Any:
    tx = args[0]
    source = callee.get_source() if hasattr(callee, "get_source") else callee.source
    if source is not None or not _holds_state(callee.fn) or not variables.can_pin(tx):
        return stock(*args, **kwargs)
    activity.fired(PATCH.id)
    named = torch._dynamo.variables.UserFunctionVariable(callee.fn, source=variables.pin(tx, callee.fn))
    _announce_rebinding(tx, named)
    return named.bind_args(*args, **kwargs)


def _announce_rebinding(tx: Tracer, function: Variable) -> None:
    """2.5 learns of a `nonlocal` store by restarting, but each restart renames a pinned function."""
    if (rebound := getattr(tx.output.root_tx, "mutated_closure_cell_contents", None)) is not None:
        code = function.fn.__code__
        stored = {step.argval for step in instructions.of(code) if step.opname == "STORE_DEREF"}
        cells = [index for index, name in enumerate(code.co_freevars) if name in stored]
        rebound.update(f"{function.source.name()}.__closure__[{index}].cell_contents" for index in cells)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.UserFunctionVariable, "bind_args", _bind_with_a_source)


def probe() -> None:
    def scenario(wrap: Any) -> list[str]:
        events = []

        class Span:
            def mark(self, x: torch.Tensor) -> torch.Tensor:
                events.append("marked")
                return x + 1

        wrap(lambda x: Span().mark(x))(torch.ones(2))
        return events

    assert_scenario(scenario)


PATCH = Patch(
    id="stale.closures",
    summary="Read and update the real closure in methods of objects that the region makes",
    torch="2.5-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
