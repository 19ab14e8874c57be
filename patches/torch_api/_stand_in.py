"""Variables for objects that Dynamo has none for. Imported at first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import LambdaVariable, VariableTracker
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

from dynamo_polyfills.hooks import boundary, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable


class StandIn(VariableTracker):
    """A subclass defines `get_x(tx)` for each attribute and `do_x(tx, *args)` for each method."""

    kind: type

    def recipe(self) -> tuple[Callable[..., Any], list[Variable]]:
        """The call that makes the real object, if it outlives the graph and has no source."""
        variables.decline(f"this {self.kind.__name__} cannot leave the compiled region")

    def python_type(self) -> type:
        return self.kind

    def var_getattr(self, tx: Tracer, name: str) -> Variable:
        if hasattr(type(self), f"get_{name}"):
            return getattr(self, f"get_{name}")(tx)
        if not hasattr(type(self), f"do_{name}"):
            variables.decline(f"{self.kind.__name__}.{name} is not supported here. Use it outside the region")
        return LambdaVariable(lambda *args, **kwargs: self.call_method(tx, name, args, kwargs))

    tp_getattro_impl = var_getattr

    def call_method(self, tx: Tracer, name: str, args: Any, kwargs: Any) -> Variable:
        if not hasattr(type(self), f"do_{name}"):
            return super().call_method(tx, name, args, kwargs)
        result = getattr(self, f"do_{name}")(
            tx, *(arg.realize() for arg in args), **{key: arg.realize() for key, arg in kwargs.items()}
        )
        return variables.constant(None) if result is None else result

    def call_obj_hasattr(self, tx: Tracer, name: str) -> Variable:
        return variables.constant(hasattr(self.kind, name))

    call_hasattr = call_obj_hasattr

    def reconstruct(self, codegen: Any) -> None:
        boundary.write_call(codegen, *self.recipe())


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
