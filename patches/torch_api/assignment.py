"""`scipy.optimize.linear_sum_assignment`, with which detectors match predictions to labels, stops a trace."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import calls, fixes, retry
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import NotApplicable, assert_compiles


def changes() -> Iterator[Undo]:
    from . import _assignment

    yield calls.redirect(_assignment.linear_sum_assignment, _assignment.assign)


def _concerned(failure: retry.Failure) -> bool:
    return (
        "scipy.optimize" in sys.modules and not failure.export and failure.mentions("linear_sum_assignment")
    )


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "calling SciPy's `linear_sum_assignment` as one operator", changes)


def probe() -> None:
    try:
        from scipy.optimize import linear_sum_assignment
    except ImportError as error:
        raise NotApplicable("SciPy is not installed") from error

    def cheapest(costs: torch.Tensor) -> torch.Tensor:
        rows, columns = linear_sum_assignment(costs)
        return costs[torch.as_tensor(rows), torch.as_tensor(columns)]

    assert_compiles(cheapest, (torch.rand(3, 2),), (torch.rand(3, 2),))


PATCH = Patch(
    id="torch_api.assignment",
    summary="Match predictions to labels with SciPy's `linear_sum_assignment`",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
