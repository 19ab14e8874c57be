"""Take over the attribute reads of particular modules and objects while Dynamo traces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import activity
from ..patch import Undo
from . import variables
from .attributes import combine, put, shared, wrap
from .variables import Tracer, Variable

Handler = Callable[[Tracer, Any, str], "Variable | None"]
"""Given the object and the attribute's name, returns the value, or None to leave the read to stock torch."""

_handlers: dict[int, tuple[Any, Handler, str]] = {}


def intercept(holder: Any, handler: Handler) -> Undo:
    """Hand the reads of `holder`'s attributes to `handler`, except those that the region has assigned."""

    def steps() -> Iterator[Undo]:
        yield _dispatch()
        yield put(_handlers, id(holder), (holder, handler, activity.owner()))

    return combine(steps())


@shared
def _dispatch() -> Iterator[Undo]:
    def read(stock: Any, variable: Variable, args: Any, kwargs: Any) -> Variable:
        if (entry := _handlers.get(id(variable.value))) and len(args) == 2:
            (holder, handler, patch_id), (tx, name) = entry, args
            assigned = tx.output.side_effects.has_pending_mutation_of_attr(variable, name)
            if not assigned and (result := handler(tx, holder, name)) is not None:
                activity.fired(patch_id)
                return result
        return stock(*args, **kwargs)

    kinds = torch._dynamo.variables
    for kind in (kinds.PythonModuleVariable, kinds.UserDefinedObjectVariable):
        yield wrap(kind, variables.getattr_method(), read)
