"""Non-strict export runs the user's Python on fake tensors, which have no value to branch on.

After such a failure the model is traced by Dynamo instead, where the other patches of this subject apply.
No function is changed, and Dynamo carries out none of the model's Python side effects, so none happens twice.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import objects, retry
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_exports

_CURABLE = (
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
    "UncapturedHigherOrderOpError",
    "trace a dynamo-optimized function",
)
_ABOUT_COND = (
    "One of torch.cond branch",
    "Expect operands to be a tuple",
    "might be modifying",
    "might be aliasing",
)


def _export(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    stock = functools.partial(_without_leaks, stock)
    if kwargs.get("strict", True):
        return stock(*args, **kwargs)
    model = args[0] if args else kwargs["mod"]
    before = _attributes(model)
    try:
        return stock(*args, **kwargs)
    except Exception as error:
        if not _is_curable(error):
            raise
        failure = error
    vars(failure)["is_retried"] = True  # One entry point of export calls the other.
    try:
        with _as_it_was(model, before), _without_python_effects():
            program = stock(*args, **{**kwargs, "strict": True})
    except Exception as error:
        retry.annotate(
            failure, f"dynamo-polyfills: Retried by tracing with Dynamo. That stopped with:\n{error}"
        )
    else:
        activity.fired(PATCH.id)
        return program
    if graph := vars(failure).get("held_back_graph"):
        print(graph, file=sys.stderr)
    raise failure


def _without_leaks(export: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A failed export leaves its own hook behind, on every module in the process."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = [(hooks, hooks.copy())]
    try:
        return export(*args, **kwargs)
    except Exception:
        _restore(before)
        raise


def _hold_back_the_partial_graph(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Export prints it on the way out, which is only of use if the retry fails too."""
    try:
        return stock(*args, **kwargs)
    except Exception as error:
        if _is_curable(error):
            vars(error)["held_back_graph"] = vars(error).pop("partial_fx_graph", None)
        raise


def _is_curable(error: Exception) -> bool:
    texts = [f"{type(link).__name__}: {link}" for link in retry.chain(error)]
    return "is_retried" not in vars(error) and any(
        p in text for p in (*_CURABLE, *_ABOUT_COND) for text in texts
    )


def _attributes(model: torch.nn.Module) -> list[tuple[Any, Any]]:
    """Each module's attributes, and the lists and dicts that it or its forward holds, beside a copy."""
    tables = [vars(module) for module in model.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in (list, dict)]
    forwards = {inspect.unwrap(type(module).forward) for module in model.modules()}
    tables += [item for item in objects.reach(forwards, depth=3) if type(item) in (list, dict)]
    return [(table, table.copy()) for table in tables]


def _restore(saved: list[tuple[Any, Any]]) -> None:
    for table, content in saved:
        if _identities(table) == _identities(content):
            continue  # Other threads may be reading it.
        table.clear()
        (table.extend if isinstance(table, list) else table.update)(content)


def _identities(table: Any) -> list[int]:
    return [*map(id, table), *map(id, table.values() if isinstance(table, dict) else ())]


@contextlib.contextmanager
def _as_it_was(model: torch.nn.Module, before: list[tuple[Any, Any]]) -> Iterator[None]:
    """The second trace must not see what the first one has counted or cached."""
    after = [(table, table.copy()) for table, _ in before]
    _restore(before)
    try:
        yield
    finally:
        _restore(after)


@contextlib.contextmanager
def _without_python_effects() -> Iterator[None]:
    undo = wrap(torch._dynamo.side_effects.SideEffects, "codegen_update_mutated", lambda *_: None)
    try:
        yield
    finally:
        undo()


def apply() -> Iterator[Undo]:
    for name in ("_export", "_export_for_training"):
        yield wrap("torch.export._trace", name, _export)
    yield wrap("torch.export._trace", "_non_strict_export", _hold_back_the_partial_graph)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        return x + 1 if x.sum() > 0 else x - 1

    assert_exports(program, (torch.ones(2),), (-torch.ones(2),), strict=False)


PATCH = Patch(
    id="control_flow.export",
    summary="Branch and loop on tensor values under non-strict export",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
    targets=("torch._dynamo", "torch.export._trace"),
)
