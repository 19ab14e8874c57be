"""Ask the running process a question at trace time, and guard that the answer still holds."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from . import variables
from .calls import Call
from .variables import Tracer, Variable


class _Answers:
    """Has a property for each question, so that a stock attribute guard asks it again on every call."""


answers = _Answers()
_names: dict[tuple[Any, ...], str] = {}
_PLAIN = (bool, int, str, bytes, type(None))


def guard(tx: Tracer, question: Callable[..., Any], *args: Any) -> None:
    """Recompile when `question(*args)` differs from what it gives outside the region being traced.

    The question and its arguments are hashable and live as long as the process. An answer is a plain
    value or has a stable `repr`.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard

    key = (question, args, tuple(map(type, args)))
    if key not in _names:
        label = re.sub(r"\W+", "_", f"{getattr(question, '__name__', 'ask')}{args!r:.60}")
        _names[key] = f"{label}{len(_names)}"
        setattr(_Answers, _names[key], property(lambda _: _comparable(question, args)))
    source = variables.module_source(tx, __name__, "answers", _names[key])
    install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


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


def _comparable(question: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        answer = question(*args)
    except Exception as error:  # A guard must not raise. The traced program took its failure path.
        return f"raised {error!r}"
    return answer if type(answer) in _PLAIN else repr(answer)
