"""Dynamo refuses sparse tensors, even a fixed adjacency matrix that only multiplies dense ones."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import fixes
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def changes() -> Iterator[Undo]:
    from . import _sparse

    yield from _sparse.install()


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning("sparse Tensor")
    yield fixes.when(
        lambda f: concerned(f) and not f.export, "keeping sparse matrices outside the graph", changes
    )


def probe() -> None:
    adjacency = torch.eye(3).roll(1, 0).to_sparse()
    assert_compiles(lambda x: torch.sparse.mm(adjacency, x), (torch.rand(3, 2, requires_grad=True),))


PATCH = Patch(
    id="torch_api.sparse_products",
    summary="Multiply a dense matrix by a sparse one that comes from outside the region",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
