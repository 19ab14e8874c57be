"""`retain_grad()` is dropped in silence up to 2.6, and stops a trace from 2.7."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import boundary, calls, nodes, tensors, tracing, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


class Retained(dict[int, torch.Tensor]):
    """By id, the fake tensors on which a trace has called `retain_grad`."""


def _attribute(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
    tx, name = args
    if name == "retains_grad" and id(variables.example(tensor)) in tracing.notes(tx, Retained):
        return variables.constant(True)
    return stock(*args, **kwargs)


def _retain_grad(call: calls.Call) -> Variable | None:
    if variables.is_export(call.tx) and releases.current() <= (2, 6):
        return None  # It exports today, and an exported program has no use for the gradient.
    from . import _backward

    return _backward.retain_grad(call)


def apply() -> Iterator[Undo]:
    yield boundary.install()
    yield nodes.install()
    yield tensors.wrap_attributes(_attribute)
    yield tensors.intercept_method("retain_grad", _retain_grad)
    yield tensors.allow_method("retain_grad")


def probe() -> None:
    def scenario(wrap):  # type: ignore[no-untyped-def]
        def forward(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            hidden = x * 2
            hidden.retain_grad()
            return hidden, hidden.square().sum()

        hidden, loss = wrap(forward)(torch.ones(2, requires_grad=True))
        loss.backward()
        return hidden.grad

    assert_scenario(scenario)


PATCH = Patch(
    id="torch_api.retain_grad",
    summary="Keep the gradient of a tensor that the region computes",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
