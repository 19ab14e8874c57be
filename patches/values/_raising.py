"""A variant whose trace ends in an exception of the program has no graph, but the call has to raise it."""

from __future__ import annotations

import threading
from typing import Any

from dynamo_polyfills.hooks import frames, retry

from . import _variants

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
            _variants.explain_limit(error, args[0])
            raise
        refusal = error
    code, scope, given = args[:3]
    frames.as_call(code, scope, given, next((arg for arg in args[3:5] if type(arg) is tuple), None))()
    raise refusal
