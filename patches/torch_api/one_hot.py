"""`one_hot` without `num_classes` stops a trace, although the count is one `.item()` away."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from dynamo_polyfills.hooks import calls, fixes, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _inferred(ids: torch.Tensor) -> torch.Tensor:
    torch._assert_async((ids >= 0).all(), "Class values must be non-negative.")
    count: Any = (ids.max() + 1).item()
    torch._check(count >= 1)
    return ids.new_zeros(*ids.shape, count).scatter_(-1, ids.unsqueeze(-1), 1)


def _one_hot(call: calls.Call) -> Variable | None:
    given = dict(zip(("tensor", "num_classes"), call.args, strict=False)) | call.kwargs
    count = given.pop("num_classes", variables.constant(-1))
    if not count.is_python_constant() or count.as_python_constant() != -1:
        return None
    (ids,) = given.values()
    return (
        variables.inline(call.tx, _inferred, [ids]) if variables.example(ids).dtype is torch.int64 else None
    )


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    yield calls.intercept(functional.one_hot, _one_hot)


def apply() -> Iterator[Undo]:
    yield fixes.when(fixes.mentioning("one_hot"), "reading the class count from the data", changes)


def probe() -> None:
    assert_compiles(lambda ids: functional.one_hot(ids), (torch.tensor([0, 2]),), (torch.tensor([3, 1]),))


PATCH = Patch(
    id="torch_api.one_hot",
    summary="Let `one_hot` infer the number of classes",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
