"""Dynamo pushes a `TorchFunctionMode` on its stack and then never calls it, so results are silently wrong."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks.attributes import assign, put, wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._samples import Shift


def apply() -> Iterator[Undo]:
    from . import _function_calls as offer

    kinds = torch._dynamo.variables
    yield wrap(kinds.TorchInGraphFunctionVariable, "call_function", offer.function)
    yield wrap(kinds.TensorVariable, "call_method", offer.method)
    yield wrap(kinds.BuiltinVariable, "call_function", offer.operation)
    comparisons = torch._dynamo.symbolic_convert.compare_op_handlers
    for symbol in ("<", "<=", "==", "!=", ">", ">="):
        yield put(comparisons, symbol, offer.comparison(comparisons[symbol].__self__))
    yield assign(kinds.builder, "TorchFunctionModeVariable", offer.existing_mode)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        with Shift(torch.sin):
            return torch.sin(x)

    assert_compiles(program, (torch.ones(2),))


PATCH = Patch(
    id="modes.function",
    summary="Apply a `TorchFunctionMode` that is entered inside the region",
    torch="2.5",
    native="2.6-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
