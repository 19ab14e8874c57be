"""`with torch.device(...)` stops a trace, because the device enters its function mode from C++."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._device import _device_constructors

from dynamo_polyfills.hooks import calls, variables, with_blocks
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _stack

_FACTORIES = tuple(_device_constructors())


class _DefaultDevice(torch.overrides.TorchFunctionMode):
    """Stands in for torch's `DeviceContext` during a trace. It never outlives its block."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_factory(func) and kwargs.get("device") is None:
            return func(*args, **{**kwargs, "device": self.device})
        return func(*args, **kwargs)


def _is_factory(func: Any) -> bool:
    return func in _FACTORIES


def _fold_is_factory(call: calls.Call) -> Variable:
    return variables.constant(_is_factory(getattr(call.args[0], "value", None)))


def _push(device: torch.device) -> torch.device:
    torch._C._push_on_torch_function_stack(_DefaultDevice(device))
    return device


def _pop() -> None:
    torch._C._pop_torch_function_stack()


def _device_block(tx: Tracer, manager: Variable) -> tuple[with_blocks.Enter, with_blocks.Exit] | None:
    if type(vars(manager).get("value")) is not torch.device:
        return None
    return lambda tx: variables.inline(tx, _push, [manager]), lambda tx, _: variables.inline(tx, _pop, [])


def _default_device(call: calls.Call) -> Variable | None:
    for mode in reversed(_stack.of(call.tx)):
        if mode.source is None and mode.python_type() is _DefaultDevice:
            return variables.inline(call.tx, _as_reported, [mode]) if _reports_blocks() else None
    return None


def _as_reported(mode: _DefaultDevice) -> torch.device:
    return torch.empty(0, device=mode.device).device


def _reports_blocks() -> bool:
    """Older releases answer `get_default_device` from `set_default_device` alone."""
    with torch.device("meta"):
        return torch.get_default_device().type == "meta"


def apply() -> Iterator[Undo]:
    yield with_blocks.intercept(_device_block)
    yield calls.intercept(_is_factory, _fold_is_factory)
    yield calls.intercept(torch.get_default_device, _default_device)


def probe() -> None:
    def program(x: torch.Tensor) -> tuple[torch.Tensor, str]:
        with torch.device("meta"):
            return x + 1, torch.ones(2).device.type

    assert_compiles(program, (torch.ones(2),))


PATCH = Patch(
    id="modes.device",
    summary="Enter `with torch.device(...)`",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
