"""The real objects behind Dynamo's variables, and what the trace has done to them."""

from __future__ import annotations

import gc
import inspect
import logging
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from . import guards, variables
from .variables import Tracer, Variable

UNKNOWN: Any = object()

_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType, types.CodeType, types.FrameType)


def is_lazy(variable: Variable) -> bool:
    """Whether Dynamo has yet to look at this value, and so to guard it."""
    cache = vars(variable).get("_cache")
    return cache is not None and cache.vt is None and bool(vars(cache).get("source"))


def behind(variable: Variable) -> Any:
    """The object from outside the frame that a variable stands for, or `UNKNOWN`. Nothing gets guarded."""
    if (cache := vars(variable).get("_cache")) is not None:
        if cache.vt is None:
            return cache.value if is_lazy(variable) else UNKNOWN
        variable = cache.vt
    fields = vars(variable)
    if fields.get("source") is None:
        return UNKNOWN
    return fields.get("value", fields.get("cv_obj", UNKNOWN))


def tracked(tx: Tracer, variable: Variable) -> Any:
    """As `behind`, and also for the containers and others that Dynamo mirrors."""
    if (value := behind(variable)) is not UNKNOWN or variable.source is None:
        return value
    known, variable = tx.output.side_effects, variable.realize()
    return next((item for item in known.keepalive if known.id_to_variable.get(id(item)) is variable), UNKNOWN)


def read(tx: Tracer, getter: Callable[[], Any], binding: bool = True) -> Variable:
    """A variable for `getter()`, which the guards and the compiled code call anew each time."""
    holder = type("Read", (), {"value": property(torch._dynamo.disable(lambda _: getter()))})()
    source = torch._dynamo.source.AttrSource(variables.pin(tx, holder), "value")
    variable = variables.build(tx, holder.value, source).realize()
    # Dynamo reuses the variable of an object that it has met, with no guard if that was a local.
    if variable.source is not None and variable.source != source:
        guards.that(
            variable.source, lambda other: other is holder.value, "is no longer the value read", binding
        )
    return variable


def reach(roots: Iterable[Any], depth: int = 6, limit: int = 5000) -> Iterator[Any]:
    """The objects that code holding `roots` gets to in a few steps, the roots included."""
    seen: set[int] = set()
    level = list(roots)
    for _ in range(depth):
        found = []
        for item in level:
            if id(item) not in seen and not issubclass(type(item), _ATOMS) and len(seen) < limit:
                seen.add(id(item))
                yield item
                found += _parts(item)
        level = found


def _parts(item: Any) -> list[Any]:
    if issubclass(type(item), (torch.Tensor, logging.Logger)):
        return []
    if inspect.isfunction(item):
        named = [item.__globals__[name] for name in item.__code__.co_names if name in item.__globals__]
        return [*(item.__closure__ or ()), *(item.__defaults__ or ()), *named]
    return gc.get_referents(item)


def changed(tx: Tracer, roots: Iterable[Any]) -> bool:
    """Whether the trace has written to anything within reach. The real objects do not show that yet."""
    known = written(tx)
    scopes = [item for item in known.values() if type(item).__name__ == "NewGlobalVariable"]
    names = {name for scope in scopes for name in stores(tx, scope)}
    return bool(known) and any(
        id(item) in known or (inspect.isfunction(item) and not names.isdisjoint(item.__code__.co_names))
        for item in reach(roots)
    )


def written(tx: Tracer) -> dict[int, Variable]:
    """By id, the objects from outside the frame that the trace has written to."""
    known = tx.output.side_effects
    return {
        key: item
        for key, item in known.id_to_variable.items()
        if not _is_new(item) and known.is_modified(item)
    }


def _is_new(variable: Variable) -> bool:
    fields = vars(variable)
    return "New" in type(fields.get("mutation_type") or fields.get("mutable_local")).__name__


def stores(tx: Tracer, variable: Variable) -> dict[str, Variable]:
    """The attributes that the trace has set on an object."""
    every = tx.output.side_effects.store_attr_mutations
    return every.get(variable) or every.get(vars(variable).get("mutable_local")) or {}
