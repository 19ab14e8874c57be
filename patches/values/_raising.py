"""A variant whose trace ends in an exception of the program has no graph, but the call has to raise it."""

from __future__ import annotations

import inspect
import threading
import types
from typing import Any

from dynamo_polyfills.hooks import retry

_last = threading.local()


def note(failure: retry.Failure, has_values: bool) -> None:
    _last.raises = has_values and failure.mentions("Observed")


def raise_as_eager(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Run the frame up to its exception, so that the type, the text and the earlier effects are eager's."""
    _last.raises = False
    try:
        return stock(*args, **kwargs)
    except Exception as error:
        if not _last.raises:
            raise
        refusal = error
    _run(args[0], args[1], args[2], next((arg for arg in args[3:5] if type(arg) is tuple), None))
    raise refusal


def _run(code: types.CodeType, scope: dict[str, Any], given: dict[str, Any], closure: Any) -> None:
    names = inspect.getargs(code)
    positional, named = names.args[: code.co_argcount], names.args[code.co_argcount :]
    cells = closure or tuple(types.CellType(given[name]) for name in code.co_freevars)
    types.FunctionType(code, scope, closure=cells)(
        *(given[name] for name in positional),
        *(given[names.varargs] if names.varargs else ()),
        **{name: given[name] for name in named},
        **(given[names.varkw] if names.varkw else {}),
    )
