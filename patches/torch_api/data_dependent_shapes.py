"""Before 2.10, `nonzero`, boolean masks, `unique` and `.item()` need switches that `fullgraph` leaves off."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import fixes
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning(
        "capture_dynamic_output_shape_ops", "capture_scalar_outputs", "dynamic shape operator", "Tensor.item"
    )
    yield fixes.when(concerned, "capturing sizes and numbers that depend on data", changes)


def probe() -> None:
    assert_compiles(lambda x: x[x > 0] * 2, (torch.tensor([1.0, -1.0]),), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.data_dependent_shapes",
    summary="Capture operators whose sizes depend on data, such as boolean masks, under `fullgraph=True`",
    torch="2.5-2.9",
    native="2.10-2.16",
    apply=apply,
    probe=probe,
)
