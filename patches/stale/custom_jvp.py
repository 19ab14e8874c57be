"""Forward-mode AD differentiates the `forward` of an `autograd.Function` and ignores its `jvp`.

The call goes into the graph whole, and the backend differentiates it as eager does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _purity

_METHODS = ("forward", "setup_context", "jvp", "backward", "vjp", "vmap")


def _stock_fails(tx: Tracer, operands: list[Variable]) -> bool:
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    # Under grad stock breaks the graph, which is right where breaks are allowed.
    tensors = (o for o in operands if isinstance(o, torch._dynamo.variables.TensorVariable))
    return tracing.is_one_graph(tx) and torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


def _apply(stock: Any, function: Variable, args: Any, kwargs: Any) -> Variable:
    tx, operands, keywords = args
    kind = function.fn_cls
    if kind.jvp is torch.autograd.Function.jvp or not _stock_fails(tx, [*operands, *keywords.values()]):
        return stock(*args, **kwargs)
    if obstacle := _purity.guard_or_explain(tx, kind, _METHODS):
        variables.decline(
            f"`{kind.__name__}` has its own `jvp`, so its methods run only while compiling, but they use "
            f"`{obstacle}`. Pass that as an argument of `apply`, or use it outside"
        )
    activity.fired(PATCH.id)

    def apply_with_jvp(*args: Any, **kwargs: Any) -> Any:
        return kind.apply(*args, **kwargs)

    return variables.emit(tx, apply_with_jvp, operands, keywords)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.AutogradFunctionVariable, "call_apply", _apply)


def probe() -> None:
    class RoundThrough(torch.autograd.Function):
        @staticmethod
        def forward(x: torch.Tensor) -> torch.Tensor:
            return x.round()

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            pass

        @staticmethod
        def jvp(ctx: Any, tangent: torch.Tensor) -> torch.Tensor:
            return tangent * 1

    assert_compiles(lambda x: torch.func.jvp(RoundThrough.apply, (x,), (x + 1,)), (torch.ones(2),))


PATCH = Patch(
    id="stale.custom_jvp",
    summary="Use the `jvp` of an `autograd.Function`",
    torch="2.5-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
