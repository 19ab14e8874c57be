"""The variable for a context manager that acts on the trace alone. Imported at first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable


class Block(ContextWrappingVariable):
    """A context manager for whole graphs. `start` traces its entry and returns what traces its exit."""

    def __init__(self, start: Callable[[Tracer], Callable[[], Any]], **kwargs: Any) -> None:
        super().__init__(target_values=None, **kwargs)
        self.start = start

    def enter(self, tx: Tracer) -> Variable:
        self.finish = self.start(tx)
        return variables.constant(None)

    def exit(self, tx: Tracer, *args: Variable) -> Variable:
        self.finish()
        return variables.constant(None)
