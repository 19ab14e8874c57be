"""If an operand requires grad, each call of `cond` first runs both branches on uninitialised memory.

That is slow, and an index or a check in a branch can then fail. It happens in compiled graphs too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_same


def _rehearse(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    true_branch, false_branch, *operands = args
    if torch._guards.detect_fake_mode(operands) is not None:
        return stock(*args, **kwargs)
    if not torch.is_grad_enabled():
        return true_branch, false_branch, None, None
    sizes = torch.fx.experimental.symbolic_shapes.ShapeEnv()
    with torch._subclasses.FakeTensorMode(
        shape_env=sizes, static_shapes=True, allow_non_fake_inputs=True
    ) as mode:
        fakes = [mode.from_tensor(value) if torch.is_tensor(value) else value for value in operands]
        return stock(true_branch, false_branch, *fakes)


def apply() -> Iterator[Undo]:
    yield wrap("torch._higher_order_ops.cond", "create_fw_bw_graph_branches", _rehearse)


def probe() -> None:
    def checked(x: torch.Tensor, is_valid: torch.Tensor) -> torch.Tensor:
        torch._assert_async(is_valid)
        return x + 1

    def program(x: torch.Tensor, is_valid: torch.Tensor) -> torch.Tensor:
        return torch.cond(x.sum() < 0, checked, lambda x, _: x * 2, (x, is_valid))

    compiled = torch.compile(program, fullgraph=True, backend="eager")
    assert_same(compiled(torch.ones(2, requires_grad=True), torch.tensor(False)), torch.full((2,), 2.0))


PATCH = Patch(
    id="control_flow.cond_rehearsal",
    summary="Run only the branch that `cond` takes when an operand requires grad",
    torch="2.5-2.7",
    native="2.8-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
