"""SciPy's solver for assignments as one operator. Imported at first use."""

from __future__ import annotations

from typing import Any

import torch
from scipy.optimize import linear_sum_assignment

from dynamo_polyfills.hooks.operators import define


def _solve(costs: torch.Tensor, maximize: bool) -> torch.Tensor:
    return torch.stack([torch.from_numpy(side) for side in linear_sum_assignment(costs.numpy(), maximize)])


_pairs = define(
    "assignment(Tensor costs, bool maximize) -> Tensor",
    _solve,
    lambda costs, maximize: costs.new_empty(2, torch.sym_min(*costs.shape), dtype=torch.int64),
    pure=True,
)


def assign(cost_matrix: Any, maximize: bool = False) -> tuple[Any, Any]:
    costs = torch.as_tensor(cost_matrix)
    if costs.dim() != 2:
        raise ValueError(f"a cost matrix has two dimensions, and not {costs.dim()}")
    rows, columns = _pairs(costs, maximize).unbind()
    return rows.clone().numpy(), columns.clone().numpy()
