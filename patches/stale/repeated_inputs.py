"""An `autograd.Function` that gets one tensor twice loses one of its gradients, or stops the trace."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _with_views(stock: Any, function: Variable, args: Any, kwargs: Any) -> Variable:
    """Each repeat becomes a view, whose gradient autograd adds to the original's."""
    tx, operands, keywords = args
    seen: set[int] = set()

    def distinct(operand: Variable) -> Variable:
        if not isinstance(operand, torch._dynamo.variables.TensorVariable):
            return operand
        if id(variables.example(operand)) not in seen:
            seen.add(id(variables.example(operand)))
            return operand
        if _compares_identities(function.fn_cls.forward):
            variables.decline(
                f"`{function.fn_cls.__name__}` gets one tensor twice and tests its arguments with `is`. "
                "Pass the outcome of that test as a flag"
            )
        activity.fired(PATCH.id)
        return operand.call_method(tx, "view_as", [operand], {})

    tensors = [
        o for o in (*operands, *keywords.values()) if isinstance(o, torch._dynamo.variables.TensorVariable)
    ]
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
        return stock(*args, **kwargs)
    return stock(tx, list(map(distinct, operands)), {name: distinct(v) for name, v in keywords.items()})


def _compares_identities(forward: Any) -> bool:
    steps = itertools.pairwise(dis.get_instructions(forward))
    return any(step.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, step in steps)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.AutogradFunctionVariable, "call_apply", _with_views)


def probe() -> None:
    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return a * 2 + b * 5

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> Any:
            return grad * 2, grad * 5

    assert_compiles(lambda x: Blend.apply(x, x), (torch.ones(2, requires_grad=True),))


PATCH = Patch(
    id="stale.repeated_inputs",
    summary="Add up the gradients of a tensor that an `autograd.Function` gets more than once",
    torch="2.11-2.16",
    native="2.5-2.10",
    mends="compiled",
    apply=apply,
    probe=probe,
)
