"""Computes the values that a frame was specialised on again, for another call, and compares them."""

from __future__ import annotations

import importlib
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import _slices

Reading = Callable[[Any], Any]
"""Takes what the program needs from a real value: its truth, its elements or its shape."""


class _Miss(Exception):
    pass


def expect(readings: list[tuple[Reading, str]], index: int, value: Any) -> None:
    reading, expected = readings[index]
    if repr(reading(value)) != expected:  # By text, so that NaN equals itself and -0.0 differs from 0.0.
        raise _Miss


@dataclass
class Check:
    """Held as source, which can be saved with a function that was compiled ahead of time."""

    source: str
    """Defines `forward(attributes, *inputs, readings)`, which calls `expect`."""
    scope: dict[str, Any]
    attributes: Any
    readings: list[tuple[Reading, str]]
    wrapped: list[bool]
    """For each input, whether it is a Python number that Dynamo hands to the graph as a tensor."""

    def __post_init__(self) -> None:
        exec(self.source, scope := dict(self.scope))
        self._forward = scope["forward"]

    def __call__(self, *inputs: Any) -> bool:
        given = (_as_tensor(v) if wrap else v for v, wrap in zip(inputs, self.wrapped, strict=True))
        try:
            with _slices.aside():
                self._forward(self.attributes, *given, self.readings)
        except Exception:  # Whatever else went wrong, a new trace will meet it and report it.
            return False
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        scope = {
            k: _Import(v.__name__) if isinstance(v, types.ModuleType) else v for k, v in self.scope.items()
        }
        return Check, (self.source, scope, self.attributes, self.readings, self.wrapped)


@dataclass
class _Import:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.name,)


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)
