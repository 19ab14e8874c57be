"""Calls that seem to come from the user's own lines, for whatever looks at its caller's frame."""

from __future__ import annotations

import functools
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import catalog
from . import tracing
from .variables import Tracer

Site = Callable[..., Any]

_STAND_IN = (lambda inner, call: inner.pop()(inner, call) if inner else call()).__code__


def users(tx: Tracer) -> list[Tracer]:
    """The frames being traced, innermost first, without those that eager code would not have."""
    return [frame for frame in tracing.stack(tx) if not _is_machinery(frame.f_code)]


def line(tx: Tracer) -> int:
    return getattr(getattr(tx.current_instruction, "positions", None), "lineno", None) or tx.lineno


def caller(tx: Tracer, function: Callable[..., Any], depth: int = 1) -> Callable[..., Any]:
    """`function`, called under the stack being traced. At least `depth` frames of it are as in eager mode."""
    traced = [_site(frame.f_code, line(frame), frame.f_globals) for frame in users(tx)]

    def call(*args: Any, **kwargs: Any) -> Any:
        stack = [*traced, *_outer_sites(depth - len(traced))] if depth > len(traced) else [*traced]
        return stack.pop()(stack, functools.partial(function, *args, **kwargs))

    return call if traced else function


def frame(tx: Tracer) -> types.FrameType:
    """For a traceback: a frame that never runs, with the name and source positions of the traced one."""
    fields = {name: getattr(tx.f_code, name) for name in ("co_filename", "co_firstlineno", "co_linetable")}
    code = (lambda: (yield)).__code__.replace(co_name=_name(tx.f_code), **fields)
    return types.FunctionType(code, tx.f_globals)().gi_frame


def _name(code: types.CodeType) -> str:
    return re.sub(r"^(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$", r"\1", code.co_name)


def _site(code: types.CodeType, lineno: int, scope: dict[str, Any]) -> Site:
    placed = _STAND_IN.replace(co_filename=code.co_filename, co_name=_name(code), co_firstlineno=lineno)
    return types.FunctionType(placed, scope)


def _outer_sites(count: int) -> list[Site]:
    """The callers of the compiled frame."""
    frames: list[types.FrameType] = []
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and len(frames) <= count:
        if not _is_machinery(frame.f_code):
            frames.append(frame)
        frame = frame.f_back
    return [_site(frame.f_code, frame.f_lineno or 1, frame.f_globals) for frame in frames[1:]]


def _is_machinery(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_machinery())


@functools.cache
def _machinery() -> tuple[str, ...]:
    folders = (
        os.path.dirname(torch._dynamo.__file__),
        os.path.dirname(os.path.dirname(__file__)),
        catalog.folder(),
    )
    return tuple(f"{folder}{os.sep}" for folder in folders)
