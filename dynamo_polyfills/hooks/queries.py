"""Ask the running process a question at trace time, and guard that the answer still holds."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from . import variables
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
    return variables.build(tx, answer, None if _is_literal(answer) else variables.pin(tx, answer))


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) in (tuple, list) else type(value) in (*_PLAIN, float)


def _comparable(question: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        answer = question(*args)
    except Exception as error:  # A guard must not raise. The traced program took its failure path.
        return f"raised {error!r}"
    return answer if type(answer) in _PLAIN else repr(answer)
