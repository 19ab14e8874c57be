"""A callable in traced code that is answered by a function of ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks.variables import Tracer, Variable


class Marker(kinds.VariableTracker):
    """Calls a function of ours with Dynamo's variables, which are realised first unless it `is_lazy`."""

    _nonvar_fields = {"meaning", "is_lazy", *kinds.VariableTracker._nonvar_fields}

    def __init__(self, meaning: Callable[..., Variable], is_lazy: bool = False) -> None:
        super().__init__()
        self.meaning, self.is_lazy = meaning, is_lazy

    def call_function(self, tx: Tracer, args: Any, kwargs: Any) -> Variable:
        args = args if self.is_lazy else [arg.realize() for arg in args]
        return self.meaning(tx, *args, **kwargs)
