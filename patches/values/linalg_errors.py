"""`try: cholesky(a)` with `except RuntimeError:` never takes the handler, because tracing cannot see it fail.

Whether it fails is taken as a value. Without `fullgraph=True`, the `try` block runs eagerly.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, retry, tracing, variables
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_MAY_FAIL = "may fail on these values, and the `except` clause has to see that"


def _failure(function: Any, options: dict[str, Any], matrix: torch.Tensor) -> str:
    try:
        function(*[matrix] * (2 if function is torch.linalg.solve else 1), **options)
    except torch.linalg.LinAlgError as error:
        return str(error)
    return ""


def _call(call: calls.Call) -> None:
    tx = call.tx
    if not call.args or variables.is_export(tx) or not tracing.may_be_caught(tx):
        return
    from . import _knowledge

    if not _knowledge.is_asked(tx):
        variables.decline(f"`{call.function.__name__}` {_MAY_FAIL}. Its `_ex` form needs no graph break.")
    options = {name: variables.known(arg) for name, arg in call.kwargs.items() if name in ("upper", "pivot")}
    reading = functools.partial(_failure, call.function, options)
    # Where the value cannot be known, a job whose matrices never fail must still compile as on stock torch.
    if answer := _knowledge.read(tx, call.args[0].as_proxy().node, reading, insist=False):
        activity.fired(PATCH.id)
        if answer[0]:
            variables.throw(tx, torch.linalg.LinAlgError, answer[0])


def _remedy(failure: retry.Failure) -> retry.Fix | None:
    if not failure.frames or not failure.mentions(_MAY_FAIL):
        return None
    from ._knowledge import site
    from ._reads import changes

    where = site(failure.frames[0].tracer)
    return retry.Fix(where, f"finding out whether the call at {where} fails", changes)


def apply() -> Iterator[Undo]:
    yield retry.register(_remedy, rank=-20)
    linalg = torch.linalg
    for function in (linalg.cholesky, linalg.inv, linalg.solve, linalg.lu_factor, torch.inverse):
        yield calls.intercept(function, _call)


def probe() -> None:
    def factorise(matrix: torch.Tensor) -> torch.Tensor:
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return torch.linalg.cholesky(matrix + torch.eye(2))

    assert_compiles(factorise, (torch.eye(2),), (torch.zeros(2, 2),))


PATCH = Patch(
    id="values.linalg_errors",
    summary="Catch the failure of `cholesky`, `inv`, `solve` or `lu_factor`",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
