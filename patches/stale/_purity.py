"""Makes sure that code which Dynamo does not trace depends only on its arguments and guarded constants."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import frames, guards, instructions, variables
from dynamo_polyfills.hooks.variables import Tracer

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_PURE_PACKAGES = ("torch", "math", "operator", "functools", "itertools", "builtins")
_EFFECTS = ("print", "open", "setattr", "globals", "input")


def guard_or_explain(tx: Tracer, kind: type, methods: Iterable[str]) -> str | None:
    """Guard on what the methods of a class read. Returns the name of the first thing that has no guard."""
    return next(_Walk(tx).members(kind, variables.pin(tx, kind), methods), None)


class _Walk:
    def __init__(self, tx: Tracer) -> None:
        self.tx = tx
        self.seen: set[tuple[int, str]] = set()

    def members(self, holder: Any, source: Any, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            if hasattr(holder, name) and (id(holder), name) not in self.seen:
                self.seen.add((id(holder), name))
                member = torch._dynamo.source.AttrSource(source, name)
                yield from self._value(name, getattr(holder, name), member, names)

    def _value(self, name: str, value: Any, source: Any, attributes: Iterable[str]) -> Iterator[str]:
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if isinstance(value, _CONSTANTS):
            guards.install(source, "CONSTANT_MATCH")
        elif not (callable(value) or inspect.ismodule(value)) or isinstance(value, torch.nn.Module):
            yield name
        elif frames.is_library(home):
            yield from [] if str(home).partition(".")[0] in _PURE_PACKAGES else [name]
        elif inspect.isfunction(value):
            guards.install(source, "ID_MATCH")
            yield from self._function(value)
        elif inspect.isclass(value) or inspect.ismodule(value):
            guards.install(source, "ID_MATCH")
            yield from self.members(value, source, attributes)
        elif getattr(value, "__func__", None) is not torch.autograd.Function.apply.__func__:
            yield name

    def _function(self, function: types.FunctionType) -> Iterator[str]:
        if (id(function), "") in self.seen:
            return
        self.seen.add((id(function), ""))
        sources, code = torch._dynamo.source, function.__code__
        guards.install(sources.AttrSource(variables.pin(self.tx, function), "__code__"), "ID_MATCH")
        item_source = getattr(sources, "DictGetItemSource", sources.GetItemSource)
        steps = list(instructions.of(code))
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        for step in steps:
            name = step.argval
            if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and name in code.co_freevars):
                yield name
            elif step.opname == "LOAD_GLOBAL" and name in function.__globals__:
                source = item_source(variables.pin(self.tx, function.__globals__), name)
                yield from self._outer(name, function.__globals__[name], source, attributes, stored)
            elif step.opname == "LOAD_GLOBAL" and name in _EFFECTS:
                yield name
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            source = sources.AttrSource(variables.pin(self.tx, cell), "cell_contents")
            yield from self._outer(name, cell.cell_contents, source, attributes, stored)

    def _outer(self, name: str, value: Any, source: Any, read: set[str], stored: set[str]) -> Iterator[str]:
        if inspect.isclass(value):
            yield from (f"{name}.{attribute}" for attribute in stored & vars(value).keys())
        yield from self._value(name, value, source, read)
