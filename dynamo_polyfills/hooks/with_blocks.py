"""Take over `with` statements while Dynamo traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import activity
from ..patch import Undo
from . import tracing
from .attributes import wrap
from .variables import Tracer, Variable

Enter = Callable[[Tracer], Variable]
Exit = Callable[[Tracer, list[Variable]], Variable]
"""Gets the three arguments of `__exit__`."""
Handler = Callable[[Tracer, Variable], "tuple[Enter, Exit] | None"]
"""Says how to trace entering and leaving a manager, or returns None to leave it to stock torch."""


def intercept(handler: Handler) -> Undo:
    """Offer the manager of every traced `with` statement to `handler`.

    A block that it takes cannot be resumed: after a graph break inside, the statement runs eagerly.
    """
    patch_id = activity.owner()

    def setup(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> Any:
        if (steps := handler(tx, tx.stack[-1].realize())) is not None:
            activity.fired(patch_id)
            tx.stack[-1] = _block_class()(*steps)
        return stock(*args, **kwargs)

    return wrap("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.setup_or_before_with", setup)


@functools.cache
def _block_class() -> type:
    generic: Any = torch._dynamo.variables.ctx_manager.GenericContextWrappingVariable

    class Block(generic):
        def __init__(self, enter: Enter, leave: Exit) -> None:
            super().__init__(object())
            self._enter, self._leave = enter, leave

        def enter(self, tx: Tracer) -> Variable:
            # Where a break is an error anyway, stock's record would only replace its reason with a vague one.
            if tracing.is_one_graph(tx):
                _allow_breaks(tx)
            return self._enter(tx)

        def exit(self, tx: Tracer, *args: Variable) -> Variable:
            result = self._leave(tx, list(args))
            if not tracing.is_one_graph(tx):
                _allow_breaks(tx)
            return result

    return Block


def _allow_breaks(tx: Tracer) -> None:
    """Drop stock's record of the innermost block that cannot be resumed."""
    if hasattr(tx, "active_generic_context_managers"):
        tx.active_generic_context_managers.pop()
    else:
        tx.generic_context_manager_depth -= 1
