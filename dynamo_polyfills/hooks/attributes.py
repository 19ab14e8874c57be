"""Changes to attributes and tables, each undone without disturbing what others changed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import wrapt

from ..patch import Undo

Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]

_ABSENT = object()


def wrap(target: Any, name: str, wrapper: Wrapper) -> Undo:
    """Route calls of `target.name` through `wrapper(wrapped, instance, args, kwargs)`.

    For Dynamo's own machinery only: a proxy on a function that Dynamo traces confuses its guards.
    """
    active = [True]  # wrapt tests its truth on each call, which for a list needs no Python.
    handle = wrapt.wrap_object(target, name, wrapt.FunctionWrapper, (wrapper, active))

    def undo() -> None:
        active.clear()  # Whoever has wrapped or copied our wrapper since still holds it.
        with contextlib.suppress(wrapt.WrapperNotOutermostError):
            wrapt.unwrap_object(target, name, handle, missing_ok=True)

    return undo


def assign(target: Any, name: str, value: Any) -> Undo:
    """Set an attribute of a class or module. The undo leaves it alone if someone has replaced it since."""
    before = vars(target).get(name, _ABSENT)
    setattr(target, name, value)

    def undo() -> None:
        if vars(target).get(name, _ABSENT) is not value:
            return
        if before is _ABSENT:
            delattr(target, name)
        else:
            setattr(target, name, before)

    return undo


def put(table: MutableMapping[Any, Any], key: Any, value: Any) -> Undo:
    """Set an entry of one of Dynamo's tables. The undo leaves it alone if someone has replaced it since."""
    before = table.get(key, _ABSENT)
    table[key] = value

    def undo() -> None:
        if table.get(key, _ABSENT) is not value:
            return
        if before is _ABSENT:
            del table[key]
        else:
            table[key] = before

    return undo


def combine(steps: Iterable[Undo]) -> Undo:
    """Make all the changes, or none, and return one undo for them."""
    with contextlib.ExitStack() as undos:
        for undo in steps:
            undos.callback(undo)
        return undos.pop_all().close


def shared(steps: Callable[[], Iterator[Undo]]) -> Callable[[], Undo]:
    """Decorate changes that several patches need: the first call makes them, the last undo removes them."""
    users = 0
    remove: Undo

    def release() -> None:
        nonlocal users
        users -= 1
        if not users:
            remove()

    @functools.wraps(steps)
    def acquire() -> Undo:
        nonlocal users, remove
        if not users:
            remove = combine(steps())
        users += 1
        return release

    return acquire
