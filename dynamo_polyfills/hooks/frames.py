"""When Dynamo starts to compile a frame, breaks its graph or gives up, and running the frame again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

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


def is_library(module: str | None) -> bool:
    """Whether a module, given by name, is part of torch or of the standard library."""
    package = (module or "").partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def as_call(
    code: types.CodeType, scope: dict[str, Any], given: Mapping[str, Any], cells: Any
) -> Callable[[], Any]:
    """The call that starts a frame with these locals. Without `cells`, the closure is made from them."""
    names = inspect.getargs(code)
    args = [given[name] for name in names.args[: code.co_argcount]] + list(given.get(names.varargs or "", ()))
    kwargs = {name: given[name] for name in names.args[code.co_argcount :]} | given.get(names.varkw or "", {})
    cells = cells or tuple(types.CellType(given[name]) for name in code.co_freevars)
    return functools.partial(types.FunctionType(code, scope, closure=cells), *args, **kwargs)
