"""What several of the effect patches need."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_polyfills.hooks import calls, objects, variables

_CHOICES = ("reorderable_logging_functions", "ignore_logging_functions", "ignore_logger_methods")


def is_stocks(call: calls.Call) -> bool:
    """An exported program holds no effects, and a user's own choice in Dynamo's settings stands."""
    if variables.is_export(call.tx):
        return True
    owner = objects.behind(call.args[0]) if call.args else None
    return any(
        chosen is call.function
        or (getattr(chosen, "__func__", None) is call.function and chosen.__self__ is owner)
        for setting in _CHOICES
        for chosen in getattr(torch._dynamo.config, setting, ())
    )


def known(call: calls.Call, position: int, name: str, default: Any = objects.UNKNOWN) -> Any:
    """The value of one argument, or `UNKNOWN` if the trace does not know it."""
    variable = call.args[position] if 0 <= position < len(call.args) else call.kwargs.get(name)
    if variable is None:
        return default
    return variable.as_python_constant() if variable.is_python_constant() else objects.UNKNOWN
