"""A function mode that is entered inside the region misses factories, such as `torch.normal`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _stack
from ._samples import Shift


def _goes_to_a_mode(stock: Any, function: Variable, args: Any, kwargs: Any) -> bool:
    tx = args[0]
    return stock(*args, **kwargs) or (
        _stack.has_own_mode_on_top(tx)
        and tx.symbolic_torch_function_state.torch_function_mode_enabled
        and _stack.reaches_modes(function.value)
    )


def apply() -> Iterator[Undo]:
    kind = torch._dynamo.variables.TorchInGraphFunctionVariable
    yield _stack.remember_entered_kinds()
    yield wrap(kind, "torch_function_override_enabled", _goes_to_a_mode)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        with Shift(torch.normal):
            return torch.normal(x, 0.0)

    assert_compiles(program, (torch.ones(2),))


PATCH = Patch(
    id="modes.factories",
    summary="Show tensor factories to a function mode that is entered inside the region",
    torch="2.6-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
