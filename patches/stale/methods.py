"""A method is inlined without a guard, so reloading, replacing or hiding it changes nothing."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import frames, guards, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

_FUNCTION_IN = {classmethod: "__func__", property: "fget"}


def _guard_inlined(stock: Any, callee: Variable, args: Any, kwargs: Any) -> Any:
    tx, operands, _ = args
    function = callee.fn
    if inspect.isfunction(function) and variables.can_pin(tx):
        if function.__name__ == "forward" or not frames.is_library(function.__globals__.get("__name__")):
            _guard(tx, callee, operands[0] if operands and operands[0].is_realized() else None)
    return stock(*args, **kwargs)


def _guard(tx: Tracer, callee: Variable, receiver: Variable) -> None:
    """Guards hang on the class, so their number does not grow with that of its instances."""
    kinds, function = torch._dynamo.variables, callee.fn
    name = function.__name__
    is_instance = isinstance(receiver, kinds.UserDefinedObjectVariable)
    if is_instance or isinstance(receiver, kinds.UserDefinedClassVariable):
        owner = type(receiver.value) if is_instance else receiver.value
        found = inspect.getattr_static(owner, name, None)
        path = [name, _FUNCTION_IN[type(found)]] if type(found) in _FUNCTION_IN else [name]
        if (getattr(found, path[1]) if path[1:] else found) is function:
            _guard_code(tx, owner, path)
            if is_instance and not name.startswith("__") and name != "forward":
                _guard_not_hidden(receiver, name)
            return
    is_in_a_class = function.__qualname__.split(".")[-2:-1] not in ([], ["<locals>"])
    if is_in_a_class or callee.source is None or isinstance(callee, kinds.UserMethodVariable):
        _guard_code(tx, function, [])


class _Guarded(set[Any]):
    """The functions that one trace has guarded. Each guard costs a walk of the stack, even a repeated one."""


def _guard_code(tx: Tracer, holder: Any, path: list[str]) -> None:
    if (key := (id(holder), *path)) in (guarded := tracing.notes(tx, _Guarded)):
        return
    guarded.add(key)
    source = variables.pin(tx, holder)
    for name in (*path, "__code__"):
        source = torch._dynamo.source.AttrSource(source, name)
    guards.install(source, "ID_MATCH")


def _guard_not_hidden(instance: Variable, name: str) -> None:
    if instance.source is not None and name not in getattr(instance.value, "__dict__", (name,)):
        guards.absent_from_instance(instance.source, instance.value, name)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.UserFunctionVariable, "bind_args", _guard_inlined)


def probe() -> None:
    def scenario(wrap: Any) -> torch.Tensor:
        class Step:
            def run(self, x: torch.Tensor) -> torch.Tensor:
                return x + 1

        run = wrap(lambda x: Step().run(x))
        run(torch.ones(2))
        Step.run.__code__ = (lambda self, x: x * 10).__code__
        return run(torch.ones(2))

    assert_scenario(scenario)


PATCH = Patch(
    id="stale.methods",
    summary="Notice a method that is reloaded in place, replaced on its class or hidden on its instance",
    torch="2.5-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
