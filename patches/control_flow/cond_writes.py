"""A `torch.cond` whose branch writes to an operand compiles without complaint, and the write is lost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_same


def _refuse_writes(stock: Any, self: Any, args: Any, kwargs: Any) -> Any:
    """The refusal is what `control_flow.cond` answers. It finds the call by the name `self`."""
    tx, positional, keywords = args
    result = stock(*args, **kwargs)
    if not (positional[0] if positional else keywords["pred"]).is_python_constant():
        calls = tx.output.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond)
        if nodes.behaviour(tx, *calls[-1:]).writes:
            variables.decline(
                "a branch of `torch.cond` writes to a tensor from outside, which this torch would lose."
            )
    return result


def apply() -> Iterator[Undo]:
    yield nodes.install()
    yield wrap(
        torch._dynamo.variables.higher_order_ops.CondHigherOrderVariable, "call_function", _refuse_writes
    )


def probe() -> None:
    def program(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        return (
            torch.cond(x.sum() > 0, lambda count: count.add_(1) * 2, lambda count: count * 3, (count,))
            + count
        )

    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    assert_same([compiled(x, torch.ones(())).item() for x in (torch.ones(2), -torch.ones(2))], [6.0, 4.0])


PATCH = Patch(
    id="control_flow.cond_writes",
    summary="Keep the writes that a branch of `torch.cond` makes to its operands",
    torch="2.6",
    apply=apply,
    probe=probe,
    mends="compiled",
)
