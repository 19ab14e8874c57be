"""`nn.Parameter(...)`, `requires_grad=True` and `requires_grad_()` stop a trace, as does a new layer."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import fixes
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _leaves


def changes() -> Iterator[Undo]:
    yield _leaves.install()


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning(
        "requires_grad_",
        "requires_grad=True` ",
        "with requires_grad=True",
        "that require grad",
        "nn.Parameter",
        "nn_parameter construction",
        "Tensor.requires_grad",
        "mutating requires_grad",
        "_LegacyVariableBase",
    )
    yield fixes.when(concerned, "making new leaves depend on a graph input", changes)
    yield fixes.when(
        fixes.mentioning(_leaves.OUTLIVES), "allocating them before the graph", _leaves.as_inputs
    )


def probe() -> None:
    assert_compiles(lambda x: (x + torch.ones_like(x, requires_grad=True)).detach(), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.new_leaves",
    summary="Build parameters, layers and tensors that require grad inside a region",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
