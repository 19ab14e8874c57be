"""Ask the running process a question at trace time, and guard that the answer still holds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import claims, guards, tracing, variables
from .calls import Call
from .variables import Tracer, Variable

_PLAIN = (bool, int, str, bytes, type(None))


@dataclass(eq=False)
class _Question:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    expected: tuple[Any] | None = None
    """Taken when the guards are first built. It is saved with them, where Dynamo saves its guards."""

    def answer(self) -> Any:
        try:
            answer = self.function(*self.args)
        except Exception as error:  # A guard must not raise. The traced program took its failure path.
            return f"raised {error!r}"
        return answer if type(answer) in _PLAIN else repr(answer)

    def holds(self) -> bool:
        if self.expected is None:
            self.expected = (self.answer(),)
        return bool(self.answer() == self.expected[0])

    def __str__(self) -> str:
        return f"{getattr(self.function, '__name__', self.function)}({', '.join(map(repr, self.args))})"


class _Asked(dict[Any, tuple[_Question, Any]]):
    """The questions that one trace has guards for, and those guards."""


class _Binding(set[Any]):
    """Those of them that cannot be dropped."""


def ANSWER_MATCH(builder: Any, guard: Any, question: _Question) -> None:
    """Builds the guard. Dynamo's logs show this name beside those of its own kinds of guard."""
    (expected,) = question.expected = question.expected or (question.answer(),)
    text = f"{question} == {expected!r}"
    guards.add_check(builder.guard_manager.root, lambda _: question.answer() == expected, text, guard)


def guard(tx: Tracer, question: Callable[..., Any], *args: Any, binding: bool = True) -> None:
    """Recompile when `question(*args)` differs from what it gives outside the region being traced.

    The question and its arguments are hashable. An answer is a plain value or has a stable `repr`.
    A `binding` guard holds even where guards are dropped. One that only improves on what stock torch compiles
    is not binding, so that whoever drops guards gets stock's behaviour and no new error.
    """
    asked, key = tracing.notes(tx, _Asked), (question, args, *map(type, args))
    if key not in asked:
        if getattr(tx.output, "package", None) and not _is_portable(key):
            variables.keep_in_process(tx)
        build = functools.partial(ANSWER_MATCH, question=(posed := _Question(question, args)))
        asked[key] = posed, guards.custom(variables.module_source(tx, __name__), build)
    if key not in (bound := tracing.notes(tx, _Binding)) and binding:
        bound.add(key)
        posed, installed = asked[key]
        claims.insist(tx, installed, posed.holds, [], f"{posed} gives the same answer")


def _is_portable(value: Any) -> bool:
    """Whether it would mean the same in another process, as plain values and importable functions do."""
    if type(value) is tuple:
        return all(map(_is_portable, value))
    return type(value) in _PLAIN or variables.import_path(value) is not None


def ask(tx: Tracer, question: Callable[..., Any], *args: Any) -> Variable:
    """The guarded answer as a constant. If the question raises, the traced program sees the exception."""
    guard(tx, question, *args)
    return fold(tx, question, *args)


def fold(tx: Tracer, question: Callable[..., Any], *args: Any) -> Variable:
    """The answer as a constant, with no guard: for what cannot change while the process lives."""
    try:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            answer = question(*args)
    except Exception as error:
        variables.throw(tx, type(error), *error.args)
    if torch._dynamo.variables.ConstantVariable.is_literal(answer) and type(answer) is not list:
        return variables.constant(answer)
    if type(answer) is list:  # A copy that the traced program owns.
        return variables.build(tx, list).call_function(tx, [fold(tx, tuple, answer)], {})
    return variables.build(tx, answer, variables.pin(tx, answer))


def asked(call: Call) -> Variable | None:
    """A handler for `calls.intercept` that answers a call with constant arguments, under a guard."""
    if (question := as_question(call)) is None:
        return None
    return ask(call.tx, *question)


def folded(call: Call) -> Variable | None:
    """As `asked`, with no guard."""
    if (question := as_question(call)) is None:
        return None
    return fold(call.tx, *question)


def as_question(call: Call) -> tuple[Any, ...] | None:
    """The call as a function and its positional arguments, if all are constant and hashable."""
    if (known := call.constants()) is None:
        return None
    args, kwargs = known
    question = (
        (_with_keywords, call.function, tuple(args), *kwargs.items()) if kwargs else (call.function, *args)
    )
    try:
        hash(question)
    except TypeError:
        return None
    return question


def _with_keywords(function: Callable[..., Any], args: tuple[Any, ...], *kwargs: tuple[str, Any]) -> Any:
    return function(*args, **dict(kwargs))
