"""Modes for the probes."""

from __future__ import annotations

from typing import Any

import torch


class Shift(torch.overrides.TorchFunctionMode):
    """Adds one to the result of one function."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result + 1 if func is self.function else result
