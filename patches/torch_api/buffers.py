"""Assigning an `nn.Buffer` in forward reads its `persistent` flag, which Dynamo finds on inputs only."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from dynamo_polyfills.hooks import fixes, guards, retry, tensors, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _attribute(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
    """A conversion that changes nothing returns the buffer itself, but its variable has lost the source."""
    tx, name = args
    if name == "persistent" and tensor.source is None:
        if node := tensors.input_node(tx, tensor):
            source = torch._dynamo.source.AttrSource(node.meta["grapharg"].source, name)
            return variables.build(tx, guards.value_at(tx, source), source)
        if name in vars(variables.example(tensor)):  # The region has called nn.Buffer.
            return variables.constant(variables.example(tensor).persistent)
    return stock(*args, **kwargs)


def changes() -> Iterator[Undo]:
    yield tensors.wrap_attributes(_attribute)


def _concerned(failure: retry.Failure) -> bool:
    setters = (nn.Module.__setattr__.__code__, nn.Module.register_buffer.__code__)
    return any(frame.code in setters for frame in failure.frames[:1])


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "reading `persistent` from the original buffer", changes)


class _Table(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table: torch.Tensor = nn.Buffer(torch.ones(2), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.table = self.table.to(x.dtype)
        self.table = nn.Buffer(self.table * 2, persistent=False)
        return x + self.table


def probe() -> None:
    assert_compiles(_Table(), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.buffers",
    summary="Assign to an `nn.Buffer` in forward",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
