"""An error in a branch of `torch.cond` says only to "Scroll up", where there is often nothing to see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import retry
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo

_ADVICE = " Scroll up to find out what causes the graph break."


def _name_the_cause(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return stock(*args, **kwargs)
    except torch._dynamo.exc.UncapturedHigherOrderOpError as error:
        if _ADVICE in str(error) and error.__cause__ is not None:
            place = "".join(f" at {f.code.co_filename}:{f.line}" for f in retry.frames(error)[:1])
            error.args = (str(error).replace(_ADVICE, f" It stopped{place}:\n{error.__cause__}"),)
            activity.fired(PATCH.id)
        raise


def apply() -> Iterator[Undo]:
    yield wrap(
        torch._dynamo.variables.higher_order_ops.CondHigherOrderVariable, "call_function", _name_the_cause
    )


def probe() -> None:
    def step(x: torch.Tensor) -> torch.Tensor:
        torch._dynamo.graph_break()
        return x + 1

    try:
        torch.compile(lambda x: torch.cond(x.sum() > 0, step, step, (x,)), fullgraph=True, backend="eager")(
            torch.ones(2)
        )
    except torch._dynamo.exc.TorchDynamoException as error:
        assert "graph_break" in str(error) and "Scroll up" not in str(error), error
    else:
        raise AssertionError("a graph break compiled")


PATCH = Patch(
    id="control_flow.cond_errors",
    summary="Name the cause when a branch of `torch.cond` cannot be traced",
    torch="2.5-2.8",
    native="2.9-2.16",
    apply=apply,
    probe=probe,
)
