"""`torch.cond` rejects branches that change an operand, or return `None`, an operand or a Python number."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import retry
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_same

from . import _remedy


def _is_about_cond(failure: retry.Failure) -> bool:
    frames = [
        frame for error in retry.chain(failure.error) for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    while_tracing = any(
        type(frame.f_locals.get("self")).__name__ == "CondHigherOrderVariable" for frame in frames
    )
    return while_tracing or (
        failure.mentions("BackendCompilerFailed", "InductorError")
        and failure.mentions("torch.cond", "higher_order.cond", "cond_true", "cond_false", "target: cond")
    )


def _remedy_for_cond(failure: retry.Failure) -> retry.Fix | None:
    if not _is_about_cond(failure):
        return None
    from . import _cond

    return retry.Fix("torch.cond", "tracing `torch.cond` as an `if`", _cond.changes)


def apply() -> Iterator[Undo]:
    yield _remedy.follow_ups()
    yield retry.register(_remedy_for_cond, rank=5)


def probe() -> None:
    def program(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        def bump(count: torch.Tensor) -> None:
            count += 1

        torch.cond(x.sum() > 0, bump, lambda count: None, [count])
        return count * 2

    compiled, count = torch.compile(program, fullgraph=True, backend="aot_eager"), torch.tensor(4)
    assert_same([compiled(x, count).item() for x in (torch.ones(2), -torch.ones(2))], [10, 10])


PATCH = Patch(
    id="control_flow.cond",
    summary="Accept in `torch.cond` whatever its plain-Python meaning accepts",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
)
