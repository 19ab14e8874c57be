"""Guards: Dynamo's own kinds, and checks that are written in Python.

A *source* is Dynamo's path to an object from the frame's locals or globals, such as `L['self'].weight`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import releases
from . import frames, tracing, variables
from .variables import Tracer


def install(source: Any, kind: str, **options: Any) -> None:
    """Install one of Dynamo's guards, such as `TYPE_MATCH`."""
    custom(source, _builder(kind, **options))


@functools.cache
def _builder(kind: str, **options: Any) -> Any:
    """Dynamo drops a repeated guard only if the same object builds it."""
    build = getattr(torch._dynamo.guards.GuardBuilder, kind)
    return functools.partial(build, **options) if options else build


def absent_from_instance(source: Any, value: Any, name: str) -> None:
    """Recompile when `name` turns up in an object's `__dict__`."""
    if isinstance(value, torch.nn.Module) or releases.current() >= (2, 9):
        install(source, "NOT_PRESENT_IN_GENERIC_DICT", attr=name)
    else:
        install(torch._dynamo.source.AttrSource(source, "__dict__"), "DICT_CONTAINS", key=name, invert=True)


def presence_of(source: Any, name: str) -> None:
    """Recompile when `hasattr` answers differently."""
    if releases.current() >= (2, 12):
        install(source, "HASATTR", attr=name)
    else:
        install(torch._dynamo.source.AttrSource(source, name), "HASATTR")


def that(source: Any, holds: Callable[[Any], bool], claim: str, binding: bool = True) -> None:
    """Recompile unless `holds` for the object at `source`, whichever object that is.

    `binding` is as in `queries.guard`.
    """
    from . import claims

    tx, text = tracing.current(), f"{name_of(source)} {claim}"

    def build(builder: Any, guard: Any) -> None:
        add_check(builder.get_guard_manager(guard), lambda method: holds(method.__self__), text, guard)

    # Dynamo skips the guards on a module whose dicts are unchanged, but not those on one of its methods.
    guard = custom(torch._dynamo.source.AttrSource(source, "__sizeof__"), build)
    if binding:
        variables.keep_in_process(tx)
        claims.insist(tx, guard, holds, [source], text)


def answer(tx: Tracer, question: Callable[..., Any], *sources: Any) -> Any:
    """Answer `question` about the objects at `sources`, and recompile when the answer changes."""
    from . import claims

    names = list(map(name_of, sources))
    found = question(*(value_at(tx, source) for source in sources))
    text = f"{getattr(question, '__name__', 'question')}({', '.join(names)}) == {found!r}"
    holds = functools.partial(_answers, question, found)

    def build(builder: Any, _: Any) -> None:
        add_last_check(builder, holds, names, text)

    if variables.import_path(question) is None or type(found) not in (bool, int):
        variables.keep_in_process(tx)
    claims.insist(tx, custom(sources[0], build), holds, sources, text)
    return found


def _answers(question: Callable[..., Any], expected: Any, *values: Any) -> bool:
    return bool(question(*values) == expected)


def custom(source: Any, build: Callable[[Any, Any], None]) -> Any:
    """Have Dynamo call `build(builder, guard)` after the trace. Its logs show the function's name.

    The user may drop such a guard, unless it is passed on to `claims.insist`.
    """
    guard, tx = source.make_guard(build), tracing.current()
    is_closure = "<locals>" in getattr(build, "__qualname__", "") and not frames.is_library(build.__module__)
    if not (is_closure and tx and variables.is_captured(tx)):  # Saved guards could not be loaded again.
        torch._dynamo.guards.install_guard(guard)
    return guard


def add_check(manager: Any, holds: Callable[[Any], bool], text: str, guard: Any = None) -> None:
    """While guards are built: check the one object that `manager` stands for."""
    stack = [guard and guard.user_stack] if releases.current() >= (2, 11) else []
    manager.add_lambda_guard(holds, [text], *stack)


def add_last_check(builder: Any, holds: Callable[..., bool], names: Sequence[str], text: str) -> None:
    """While guards are built: check several objects, once the other guards have vouched for their types."""
    code = f"___holds({', '.join(names)})"
    builder.add_python_lambda_leaf_guard_to_root([code], [text], {**helpers(), "___holds": holds})


def name_of(source: Any) -> str:
    """The expression for a source."""
    return source.name() if callable(source.name) else source.name


def path_of(source: Any) -> list[Any]:
    """A source, and then each that it starts from."""
    path = [source]
    while (source := getattr(source, "base", None)) is not None:
        path.append(source)
    return path


def value_at(tx: Tracer, source: Any) -> Any:
    """The object at a source, in the call that is being traced."""
    return eval(name_of(source), {"L": tx.output.local_scope, "G": tx.output.global_scope}, helpers())


def value_for(builder: Any, source: Any) -> Any:
    """As `value_at`, while guards are built."""
    return builder.get(source.name() if callable(source.name) else source)


def helpers() -> dict[str, Any]:
    """What the expression for a source may call."""
    guards = torch._dynamo.guards
    return dict(guards._get_closure_vars() if hasattr(guards, "_get_closure_vars") else guards.CLOSURE_VARS)
