"""Under strict export a function mode gets `operator.add` for `x + y`, where eager hands it `Tensor.add`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_exports

from . import _stack
from ._samples import Shift


def _call_mode(stock: Any, state: Any, args: Any, kwargs: Any) -> Any:
    tx, function, types, operands, keywords = args
    kinds = torch._dynamo.variables
    is_operator = getattr(vars(function).get("fn"), "__module__", None) == "_operator"
    if tx.export and is_operator and _stack.has_own_mode_on_top(tx):
        tensors = tuple(isinstance(operand, kinds.TensorVariable) for operand in operands)
        if _stack.is_users(state.mode_stack[-1].python_type()) and (
            seen := _stack.as_method(function.fn, tensors)
        ):
            activity.fired("modes.exported_operators")
            method, _, order = seen
            return stock(tx, variables.build(tx, method), types, [operands[i] for i in order], keywords)
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    module = "torch._dynamo.variables.torch_function"
    yield wrap(module, "SymbolicTorchFunctionState.call_torch_function_mode", _call_mode)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        with Shift(torch.Tensor.mul):
            return x * 3

    assert_exports(program, (torch.ones(2),), strict=True)


PATCH = Patch(
    id="modes.exported_operators",
    summary="Hand operators to a function mode as tensor methods under strict export",
    torch="2.6-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
