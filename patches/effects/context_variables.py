"""`ContextVar.set` stops a trace on every release, and `get` does before 2.14.

`get` is a guarded read. A `set` that is reset before any effect could see it costs nothing at run time.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, effects, guards, methods, nodes, objects, recipes, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

_UNSET = object()


class _Reader:
    """The source of a variable's value at the start of the frame.

    Dynamo goes back to a source after the effects have run, so a frame that sets the variable freezes it.
    """

    def __init__(self, variable: contextvars.ContextVar[Any]) -> None:
        self.variable, self.frozen = variable, threading.local()

    def value(self) -> Any:
        held = getattr(self.frozen, "value", ())
        return held[0] if held else self.variable.get(_UNSET) if self.is_set else self.default

    @property
    def is_set(self) -> bool:
        return self.variable.get(_UNSET) is not _UNSET

    @property
    def default(self) -> Any:
        try:
            return contextvars.Context().run(self.variable.get)
        except LookupError:
            return _UNSET

    def change(self, run: recipes.Run, method: str, argument: Any) -> Any:
        if not getattr(self.frozen, "value", ()):
            self.frozen.value = (self.value(),)
            effects.at_exit(run, vars(self.frozen).clear)
        return getattr(self.variable, method)(argument)


@dataclass
class _State:
    """One variable in one trace."""

    reader: _Reader
    value: Variable | None = None
    """What the trace has set it to, if anything."""
    tokens: dict[int, tuple[Variable, Variable | None, effects.Effect, int]] = field(default_factory=dict)
    """By id: the token, the value before it, its effect, and how many operators preceded it."""


def _state(call: calls.Call) -> _State:
    variable = objects.behind(call.args[0])
    guards.install(call.args[0].source, "ID_MATCH")
    return effects.ledger(call.tx).notes.setdefault(variable, _State(_Reader(variable)))


def _get(call: calls.Call) -> Variable | None:
    tx, state = call.tx, _state(call)
    if call.kwargs or len(call.args) > 2:
        return None
    if state.value is not None:
        return state.value
    reader = state.reader
    if len(call.args) == 2 or reader.default is _UNSET:
        source = torch._dynamo.source.AttrSource(variables.pin(tx, reader), "is_set")
        guards.install(source, "CONSTANT_MATCH")
        if not reader.is_set:
            return (
                call.args[1]
                if len(call.args) == 2
                else variables.throw(tx, LookupError, repr(reader.variable))
            )
    return objects.read(tx, reader.value)


def _change(tx: Tracer, state: _State, method: str, argument: recipes.Recipe) -> effects.Effect:
    effects.require_place(tx, "setting a context variable", in_arms=False)
    run = recipes.Recipe(lambda run: run)
    change = recipes.call(state.reader.change, run, recipes.fixed(method), argument)
    effect = effects.record(tx, "setting a context variable", change, late=True)
    effect.cleans_up = True
    return effect


def _set(call: calls.Call) -> Variable | None:
    if variables.is_export(call.tx) or call.kwargs or len(call.args) != 2:
        return None
    tx, state = call.tx, _state(call)
    effect = _change(tx, state, "set", recipes.operand(call.args[1]))
    token = effects.later(tx, effect.result(), contextvars.Token)
    start = len(_calls(tx))
    state.tokens[id(token)] = token, state.value, effect, start
    state.value = call.args[1]
    effects.ledger(tx).checks.append(lambda: _check_unseen(tx, start) if id(token) in state.tokens else None)
    return token


def _reset(call: calls.Call) -> Variable | None:
    tx, state = call.tx, _state(call)
    if len(call.args) != 2 or id(call.args[1].unwrap()) not in state.tokens:
        variables.decline(
            "this token comes from outside the compiled call. Reset the variable where it is set."
        )
    token, state.value, effect, start = state.tokens.pop(id(call.args[1].unwrap()))
    effects.ledger(tx).checks.append(functools.partial(_check_unseen, tx, start, len(_calls(tx))))
    if not effects.nesting(tx) and effects.cancel(tx, effect):
        token.recipe = recipes.call(_spent_token, recipes.fixed(state.reader.variable))
    else:
        _change(tx, state, "reset", token.recipe)
    return variables.constant(None)


def _spent_token(variable: contextvars.ContextVar[Any]) -> contextvars.Token[Any]:
    variable.reset(token := variable.set(None))
    return token


def _calls(tx: Tracer) -> list[Any]:
    return [node for node in tx.output.root_tracer.graph.nodes if node.op.startswith("call_")]


def _check_unseen(tx: Tracer, start: int, stop: int | None = None) -> None:
    """The graph runs before the variable is really set."""
    for node in _calls(tx)[start:stop]:
        name = nodes.behaviour(tx, node).opaque
        if name.rpartition(".")[0] and not name.startswith(("aten.", "prims.", "dynamo_polyfills.")):
            variables.decline(
                f"{name} could not see the context variable set around it. Set it before the call."
            )


def apply() -> Iterator[Undo]:
    yield effects.install()
    for name, handler in (("get", _get), ("set", _set), ("reset", _reset)):
        yield methods.intercept(contextvars.ContextVar, (name,), handler)


def probe() -> None:
    gain = contextvars.ContextVar("gain", default=2.0)

    def step(x: torch.Tensor) -> torch.Tensor:
        token = gain.set(5.0)
        x = x * gain.get()
        gain.reset(token)
        return x + gain.get()

    assert_scenario(lambda wrap: (wrap(step)(torch.ones(2)), gain.get()))


PATCH = Patch(
    id="effects.context_variables",
    summary="Get, set and reset a ContextVar",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
