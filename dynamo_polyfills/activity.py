"""Reports which patch acted at which line of the user's code."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import traceback
from collections.abc import Callable, Iterable, Iterator

log = logging.getLogger(__package__)
log.addHandler(logging.NullHandler())

_applying: contextvars.ContextVar[str] = contextvars.ContextVar("applying", default="")
_listeners: list[Callable[[str, str, int], None]] = []


@contextlib.contextmanager
def applying(patch_id: str) -> Iterator[None]:
    """Credit the hooks that are installed in this block to a patch."""
    token = _applying.set(patch_id)
    try:
        yield
    finally:
        _applying.reset(token)


def owner() -> str:
    """The id of the patch that is being applied."""
    return _applying.get()


def fired(patch_id: str, where: tuple[str, int] | None = None) -> None:
    """Note that a patch changed a trace: at `where`, or else at the line that Dynamo is tracing."""
    if patch_id and (_listeners or log.isEnabledFor(logging.DEBUG)):
        import torch

        file, line = where or user_line(
            torch._guards.TracingContext.extract_stack() or traceback.extract_stack()
        )
        log.debug("%s fired at %s:%d", patch_id, file, line)
        for listener in _listeners:
            listener(patch_id, file, line)


def listen(listener: Callable[[str, str, int], None]) -> Callable[[], None]:
    """Call `listener(patch_id, file, line)` whenever a patch fires. Returns the undo."""
    _listeners.append(listener)
    return lambda: _listeners.remove(listener)


def user_line(stack: Iterable[traceback.FrameSummary]) -> tuple[str, int]:
    """The innermost frame that belongs to neither torch, the standard library nor this package."""
    import torch

    from . import catalog

    def is_users(file: str) -> bool:
        ours = (os.path.dirname(torch.__file__), os.path.dirname(__file__), str(catalog.folder()))
        in_stdlib = file.startswith((os.path.dirname(os.__file__), "<frozen ")) and "-packages" not in file
        return not in_stdlib and not file.startswith(tuple(folder + os.sep for folder in ours))

    frames = [(frame.filename, frame.lineno or 0) for frame in stack] or [("<unknown>", 0)]
    return next((frame for frame in reversed(frames) if is_users(frame[0])), frames[-1])
