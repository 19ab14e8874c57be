"""Before 2.7, `unique_consecutive` has no kernel for fake tensors."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, fixes, tensors, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _runs(
    input: torch.Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    values, axis = (input.flatten(), 0) if dim is None else (input, dim)
    size = values.size(axis)
    rows = values.movedim(axis, 0).reshape(size, -1)
    changes = (rows[1:] != rows[:-1]).any(1)
    first = torch.cat([changes.new_ones(1), changes])
    starts = first.nonzero()[:, 0]
    results = [values.movedim(axis, 0).contiguous().index_select(0, starts).movedim(0, axis)]
    run = first.cumsum(0) - 1
    if return_inverse:
        results.append(run.view(input.shape) if dim is None else run)
    if return_counts:
        results.append(torch.zeros_like(run).index_add(0, run, torch.ones_like(run))[run[starts]])
    return tuple(results) if len(results) > 1 else results[0]


def _unique_consecutive(call: calls.Call) -> Variable | None:
    tensor = variables.example(inspect.signature(_runs).bind(*call.args, **call.kwargs).arguments["input"])
    if tensor.numel() == 0 or tensor.requires_grad:
        return None
    return variables.inline(call.tx, _runs, call.args, call.kwargs)


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    yield calls.intercept(torch.unique_consecutive, _unique_consecutive)
    yield tensors.intercept_method("unique_consecutive", _unique_consecutive)


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning("aten.unique_consecutive")
    yield fixes.when(concerned, "finding the runs with nonzero", changes)


def probe() -> None:
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_compiles(lambda x: torch.unique_consecutive(x, return_counts=True), (torch.tensor([4, 4, 1]),))


PATCH = Patch(
    id="torch_api.unique_consecutive",
    summary="Trace `unique_consecutive`",
    torch="2.5-2.6",
    native="2.7-2.16",
    apply=apply,
    probe=probe,
)
