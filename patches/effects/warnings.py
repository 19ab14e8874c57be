"""`warnings.warn` and the filters stop a trace.

A warning is an ordered effect, issued from the user's own line under the filters of that moment.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, effects, objects, queries, recipes, sites, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._shared import is_stocks, known


@dataclass
class _Scope:
    """A `catch_warnings` block, or the frame itself."""

    filters: tuple[Any, ...] = ()
    """Those that the trace has put in front of the real ones."""
    is_recorded: bool = False
    opening: list[effects.Effect] = field(default_factory=list)
    """The effects that only set up this block."""
    is_early: bool = False
    """Whether one of its filters precedes every operator, so that the graph may have to run inside it."""
    end: int | None = None
    """How many operators there were when the block ended."""


def _scopes(tx: Tracer) -> list[_Scope]:
    return effects.ledger(tx).notes.setdefault(_Scope, [_Scope()])


def _warn(call: calls.Call) -> Variable | None:
    if is_stocks(call):
        return None
    tx, depth = call.tx, known(call, 2, "stacklevel", 1)
    if _scopes(tx)[-1].is_recorded:
        variables.decline(
            "the trace cannot see what catch_warnings records. Record around the compiled call."
        )
    text, category = _message(call)
    if type(depth) is not int or category is None:
        return None
    frames = sites.users(tx)
    frame = frames[min(max(depth, 1), len(frames)) - 1] if frames else tx
    place = frame.f_globals.get("__name__", "<string>"), sites.line(frame)
    if queries.ask(tx, _raises, _scopes(tx)[-1].filters, text, category, *place).as_python_constant():
        if not tracing.forbids_breaks(tx):
            return None
        _raise(call, text, category)
    effects.require_place(tx, "a warning")
    function = sites.caller(tx, call.function, depth)
    effects.record(tx, "a warning", recipes.of_call(tx, function, call.args, call.kwargs))
    effects.keep_apart(tx, "showing a warning", [warnings._showwarnmsg_impl, warnings.showwarning])  # type: ignore[attr-defined]
    return variables.constant(None)


def _message(call: calls.Call) -> tuple[str | None, Any]:
    """The text, if the trace knows it, and the category."""
    message = call.args[0] if call.args else call.kwargs.get("message")
    if message is None:
        return None, None
    kind = recipes.kind_of(message)
    category = kind if issubclass(kind, Warning) else known(call, 1, "category", None) or UserWarning
    # Looking at a message from outside would guard it.
    text = None if objects.is_lazy(message) or kind is not str else known(call, 0, "message")
    return (text if type(text) is str else None), (category if isinstance(category, type) else None)


def _raises(first: tuple[Any, ...], text: str | None, category: type, module: str, line: int) -> bool:
    for action, pattern, kind, home, lineno in (*first, *warnings.filters):
        in_module = home is None or (home == module if isinstance(home, str) else home.match(module))
        if issubclass(category, kind) and in_module and lineno in (0, line):
            if pattern is None or (text is not None and re.match(pattern, text)):
                return action == "error"
    return False


def _raise(call: calls.Call, text: str | None, category: type[Warning]) -> None:
    """Where a handler may catch it, raise in the trace. Otherwise the effect raises, after the graph."""
    tx = call.tx
    if any(map(tracing.handlers, tracing.stack(tx))):
        if text is None:
            variables.decline(
                "this warning is an error, and its text is not known while tracing. Raise it yourself."
            )
        variables.throw(tx, category, text)
    written = bool(objects.written(tx))

    def check() -> None:
        if written or effects.updated_inputs(tx):
            variables.decline(
                "this warning is an error, in a call that also changes state. Change the filter."
            )

    effects.ledger(tx).checks.append(check)


def _filter(call: calls.Call) -> Variable | None:
    tx = call.tx
    if variables.is_export(tx) or (given := call.constants()) is None:
        return None
    if not tracing.forbids_breaks(tx):
        effects.require_place(tx, "changing the warning filters")
    args, kwargs = given
    scope = _scopes(tx)[-1]
    with warnings.catch_warnings():
        warnings.resetwarnings()
        warnings.simplefilter("default", Warning, 2**30)  # Shows whether the new filter goes first.
        call.function(*args, **kwargs)
        if warnings.filters[0][4] == 2**30:
            variables.decline("a filter added with append=True is not traced. Add it before the call.")
        scope.filters = (warnings.filters[0], *scope.filters)
    if len(_scopes(tx)) > 1:
        call.function(
            *args, **kwargs
        )  # Dynamo has really entered the block, and operators warn while traced.
    change = recipes.of_call(tx, call.function, call.args, call.kwargs)
    scope.opening.append(_record(tx, change, len(_scopes(tx)) > 1))
    _reach_operators(tx, scope)
    return variables.constant(None)


def _reach_operators(tx: Tracer, scope: _Scope) -> None:
    """Operators warn while the graph runs, so a filter reaches all of them or none."""
    start, raises = len(effects.work(tx)), scope.filters[0][0] == "error"
    opening = [effect for each in _scopes(tx) for effect in each.opening]
    is_first = not start and not effects.nesting(tx) and set(effects.pending(tx)) <= set(opening)
    scope.is_early |= is_first

    def check() -> None:
        total = len(effects.work(tx))
        end = total if scope.end is None else scope.end
        if end == start:
            return
        if is_first and end == total and (scope.end is not None or scope is _scopes(tx)[0]):
            for effect in opening:
                effect.early = True
        elif raises or not tracing.forbids_breaks(tx):
            variables.decline(
                "this warning filter would have to reach some operators of the graph and not others. "
                "Set it around the compiled call."
            )

    effects.ledger(tx).checks.append(check)


def _record(tx: Tracer, recipe: recipes.Recipe, is_local: bool) -> effects.Effect:
    """A block is dropped unless it holds another effect, so it is that effect which needs its place."""
    if not is_local:
        return effects.record(tx, "changing the warning filters", recipe, late=True)
    effects.ledger(tx).effects.append(effect := effects.Effect(recipe, early=False, cleans_up=True))
    return effect


def _enter(stock: Any, block: Variable, args: Any, kwargs: Any) -> Variable:
    (tx,) = args
    options = {name: value.as_python_constant() for name, value in block.catch_warnings_args.items()}
    outer = _scopes(tx)[-1]
    result = stock(tx)
    added = (warnings.filters[0],) if options.get("action") else ()
    scope = _Scope((*added, *outer.filters), outer.is_recorded or bool(options.get("record")))

    def enter(run: recipes.Run) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        effects.at_exit(run, stack.close)
        stack.enter_context(warnings.catch_warnings(**options))
        return stack

    scope.opening.append(_record(tx, recipes.Recipe(enter), is_local=True))
    _scopes(tx).append(scope)
    return result


def _exit(stock: Any, block: Variable, args: Any, kwargs: Any) -> Variable:
    tx = args[0]
    if len(_scopes(tx)) > 1:
        scope = _scopes(tx).pop()
        scope.end = len(effects.work(tx))
        if (scope.is_early and scope.end) or not effects.cancel(tx, *scope.opening):
            _record(tx, recipes.call(contextlib.ExitStack.close, scope.opening[0].result()), is_local=True)
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    block = torch._dynamo.variables.CatchWarningsCtxManagerVariable
    yield effects.install()
    yield calls.intercept(warnings.warn, _warn, lazy=True)
    yield calls.intercept(warnings.simplefilter, _filter)
    yield calls.intercept(warnings.filterwarnings, _filter)
    yield wrap(block, "enter", _enter)
    yield wrap(block, "exit", _exit)


def probe() -> None:
    def step(x: torch.Tensor) -> torch.Tensor:
        warnings.warn("probe", BytesWarning, stacklevel=1)
        return x + 1

    def scenario(wrap: Any) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = wrap(step)(torch.ones(2))
        return result, [str(warning.message) for warning in caught if warning.category is BytesWarning]

    assert_scenario(scenario)


PATCH = Patch(
    id="effects.warnings",
    summary="Warn from the caller's line, under the filters of that moment",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
