"""The moments at which Dynamo starts to compile a frame, breaks its graph, or gives up on it."""

from __future__ import annotations

import contextlib
import dis
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import wrapt

from ..patch import Undo
from .attributes import wrap

_FRAMES = "torch._dynamo.convert_frame"


def before_first_compile(action: Callable[[], None]) -> None:
    """Run `action` once. Dynamo's own start callbacks would be dropped by `torch._dynamo.reset()`."""

    def once(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        undo()
        action()
        return wrapped(*args, **kwargs)

    undo = wrap(_FRAMES, "_compile", once)


def is_refusal(error: BaseException) -> bool:
    """Whether Dynamo raised this because it cannot trace something."""
    errors = sys.modules["torch._dynamo.exc"]
    return isinstance(error, (errors.Unsupported, errors.UserError, errors.UncapturedHigherOrderOpError))


def on_graph_break(listener: Callable[[str, list[traceback.FrameSummary]], None]) -> Undo:
    """Report each break, and each frame left uncompiled, with its message and the traced program's stack.

    Dynamo is not imported for this, so a script can still set up its environment first.
    """
    undos, active = contextlib.ExitStack(), True

    def split(wrapped: Any, output: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        if (reason := kwargs.get("reason")) and reason.graph_break:
            listener(reason.reason, reason.user_stack)
        return result

    def give_up(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        except Exception as error:
            if is_refusal(error):
                message = "\n".join([str(error), *getattr(error, "__notes__", ())])
                listener(message, getattr(error, "real_stack", None) or [])
            raise

    def install(dynamo: Any) -> None:
        if active:
            undos.callback(wrap(dynamo.output_graph.OutputGraph, "compile_subgraph", split))
            undos.callback(wrap(_FRAMES, "_compile", give_up))

    def undo() -> None:
        nonlocal active
        active = False
        undos.close()

    wrapt.register_post_import_hook(install, "torch._dynamo")
    return undo


def memory(tx: Any) -> dict[str, Any]:
    """A dict that lasts across the attempts to trace one frame."""
    return vars(tx.speculation_log).setdefault("polyfills", {})


def trace_again(tx: Any, reason: str) -> NoReturn:
    """Start the frame anew. Note in `memory` first what is to go differently."""
    import torch

    tx.speculation_log.clear()
    raise torch._dynamo.exc.RestartAnalysis(restart_reason=f"dynamo-polyfills: {reason}")


def is_library(module: str | None) -> bool:
    """Whether a module, given by name, is part of torch or of the standard library."""
    package = (module or "").partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function and of those defined in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)
