"""Dynamo records an assignment to a property as a plain store, and runs the setter only after the graph."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _assign(tx: Tracer, target: Variable, name: Variable, value: Variable) -> Variable | None:
    """Trace what a data descriptor does with an assignment, or return None if there is none to trace."""
    kinds = torch._dynamo.variables
    if not isinstance(target, kinds.UserDefinedObjectVariable) or not name.is_python_constant():
        return None
    descriptor = inspect.getattr_static(type(target.value), name.as_python_constant(), None)
    operands = [target] if type(value) is kinds.DeletedVariable else [target, value]
    if type(descriptor) is property:
        function = descriptor.fset if operands[1:] else descriptor.fdel
    else:
        function = inspect.getattr_static(type(descriptor), "__set__" if operands[1:] else "__delete__", None)
    if not inspect.isfunction(function) or function in _untraceable(tx):
        return None
    if type(descriptor) is not property:
        operands.insert(0, variables.build(tx, descriptor, variables.pin(tx, descriptor)))
    activity.fired(PATCH.id)
    try:
        variables.inline(tx, function, operands)
    except torch._dynamo.exc.Unsupported as error:
        if not tracing.is_one_graph(tx):
            raise
        # Stock's late call of the setter is right as long as the region does not look at the outcome.
        error.remove_from_stats()
        _untraceable(tx).add(function)
        tracing.start_again(tx, "a setter cannot be traced")
    return variables.constant(None)


def _untraceable(tx: Tracer) -> set[Any]:
    return tracing.memory(tx).setdefault("untraceable setters", set())


def _setattr(stock: Any, target: Variable, args: Any, kwargs: Any) -> Variable:
    goes_to_dict = len(args) != 3 or kwargs.get("directly_update_dict")
    result = None if goes_to_dict else _assign(args[0], target, *args[1:])
    return stock(*args, **kwargs) if result is None else result


def _super_setattr(stock: Any, parent: Variable, args: Any, kwargs: Any) -> Variable:
    result = None
    if len(args) == 4 and args[1] in ("__setattr__", "__delattr__") and parent.objvar is not None:
        tx, method, operands, _ = args
        if parent._resolved_getattr_and_source(tx, method)[0] is getattr(object, method):
            deleted = torch._dynamo.variables.DeletedVariable()
            result = _assign(tx, parent.objvar.realize(), *[*operands, deleted][:2])
    return stock(*args, **kwargs) if result is None else result


def _load(stock: Any, effects: Any, args: Any, kwargs: Any) -> Variable:
    if len(args) >= 2 and isinstance(args[0], torch._dynamo.variables.UserDefinedObjectVariable):
        descriptor = inspect.getattr_static(type(args[0].value), args[1], None)
        tx = tracing.current()
        if type(descriptor) is property and descriptor.fset in _untraceable(tx):
            variables.decline(f"`{args[1]}` is read after a setter that cannot be traced. Set it outside")
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    kinds = torch._dynamo.variables
    yield wrap(kinds.UserDefinedObjectVariable, "method_setattr_standard", _setattr)
    yield wrap(kinds.SuperVariable, "call_method", _super_setattr)
    yield wrap("torch._dynamo.side_effects", "SideEffects.load_attr", _load)


def probe() -> None:
    class Tempered(torch.nn.Module):
        @property
        def heat(self) -> torch.Tensor:
            return self.stored

        @heat.setter
        def heat(self, value: torch.Tensor) -> None:
            self.stored = value.clamp(min=1.0)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            self.heat = x
            return x + self.heat + self.stored

    model = Tempered()
    model.heat = torch.full((2,), 5.0)
    assert_compiles(model, (torch.zeros(2),))


PATCH = Patch(
    id="stale.property_setters",
    summary="Run a property's setter at the assignment",
    torch="2.5-2.11",
    native="2.12-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
