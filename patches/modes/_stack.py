"""Dynamo's symbolic stack of function modes, and which functions a mode gets to see."""

from __future__ import annotations

import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks.attributes import shared, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

entered_kinds: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes of users' modes that some region has entered. After a graph break they arrive from outside."""


@shared
def remember_entered_kinds() -> Iterator[Undo]:
    def push(stock: Any, state: Any, args: Any, kwargs: Any) -> None:
        if not _comes_from_outside(args[0]) and is_users(kind := args[0].python_type()):
            entered_kinds.add(kind)
        stock(*args, **kwargs)

    module = "torch._dynamo.variables.torch_function"
    yield wrap(module, "SymbolicTorchFunctionState.push_torch_function_mode", push)
    yield entered_kinds.clear


def is_users(kind: type) -> bool:
    return not kind.__module__.startswith("torch.")


def _comes_from_outside(mode: Variable) -> bool:
    return isinstance(mode.source, torch._dynamo.source.TorchFunctionModeStackSource)


def of(tx: Tracer) -> Any:
    state = getattr(tx, "symbolic_torch_function_state", None)
    return tx.symbolic_torch_function_mode_stack if state is None else state.mode_stack


def has_own_mode_on_top(tx: Tracer) -> bool:
    """Whether the innermost mode was entered in the region, and not by its caller."""
    stack = of(tx)
    if not stack:
        return False
    return not _comes_from_outside(stack[-1]) or (
        bool(entered_kinds) and stack[-1].python_type() in entered_kinds
    )


def reaches_modes(function: Any) -> bool:
    """Whether eager mode hands a call of `function` to the active function mode."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return True
    if isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType)):
        # Torch does not list factories as overridable, since no tensor subclass gets to see them.
        name = function.__name__
        homes = (torch._C._VariableFunctions, torch.Tensor)
        if any(function is getattr(home, name, None) for home in homes) and hasattr(torch.ops.aten, name):
            return True
    return id(function) in _listed()


@functools.cache
def _listed() -> dict[int, Any]:
    from torch.utils._device import _device_constructors

    listed = itertools.chain(_device_constructors(), *torch.overrides.get_overridable_functions().values())
    return {id(function): function for function in listed}


@functools.cache
def as_method(op: Callable[..., Any], tensors: tuple[bool, ...]) -> tuple[Any, str, list[int]] | None:
    """The tensor method that an operator turns into, its name, and the order of its operands."""
    if (
        not any(tensors)
        or op in (operator.not_, operator.length_hint)
        or (op is operator.getitem and not tensors[0])
    ):
        return None
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append((func, args))

    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        samples = [torch.empty(1, device="meta") if is_tensor else 0 for is_tensor in tensors]
    with Watch():
        op(*samples)
    target, operands = seen[0]
    name = next(name for name in dir(torch.Tensor) if getattr(torch.Tensor, name) is target)
    order = list(range(len(samples)))
    return target, name, order if operands[0] is samples[0] else order[::-1]
