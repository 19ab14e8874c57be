"""Dynamo enters a function mode without its `__enter__`: `as` binds None, and an override never runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dynamo_polyfills.hooks import variables, with_blocks
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._samples import Shift


def _return_the_mode(stock: Any, mode: Variable, args: Any, kwargs: Any) -> Variable:
    result = stock(*args, **kwargs)
    return mode if type(mode.value).__enter__ is TorchFunctionMode.__enter__ else result


def _trace_overrides(tx: Tracer, mode: Variable) -> tuple[with_blocks.Enter, with_blocks.Exit] | None:
    if type(mode) is not torch._dynamo.variables.torch_function.TorchFunctionModeVariable:
        return None
    kind = type(mode.value)
    if mode.is_supported_torch_function_mode(kind):
        return None
    return (
        lambda tx: variables.inline(tx, kind.__enter__, [mode]),
        lambda tx, error: variables.inline(tx, kind.__exit__, [mode, *error]),
    )


def apply() -> Iterator[Undo]:
    yield wrap("torch._dynamo.variables.torch_function", "TorchFunctionModeVariable.enter", _return_the_mode)
    yield with_blocks.intercept(_trace_overrides)


def probe() -> None:
    def program(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
        with Shift(torch.sin) as mode:
            return x + 1, mode is None

    assert_compiles(program, (torch.ones(2),))


PATCH = Patch(
    id="modes.enter",
    summary="Bind a function mode with `as`, and run its own `__enter__` and `__exit__`",
    torch="2.6-2.16",
    native="2.5",
    mends="compiled",
    apply=apply,
    probe=probe,
)
