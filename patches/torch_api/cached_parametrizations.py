"""Before 2.7 Dynamo cannot enter `parametrize.cached()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils import parametrizations, parametrize

from dynamo_polyfills.hooks import boundary, calls, fixes, tracing
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


class _Cache:
    def __init__(self) -> None:
        self.depth = 0
        self.values: dict[int, Variable] = {}


def _start(tx: Tracer) -> Callable[[], None]:
    boundary.require_top_level(tx, "parametrize.cached()")
    cache = tracing.notes(tx, _Cache)
    cache.depth += 1

    def finish() -> None:
        cache.depth -= 1
        if not cache.depth:
            cache.values.clear()

    return finish


def _compute(call: calls.Call) -> Variable | None:
    cache = tracing.notes(call.tx, _Cache)
    if not cache.depth:
        return None
    boundary.require_top_level(call.tx, "a cached parametrization")
    key = id(call.args[0].value)
    if key not in cache.values:
        cache.values[key] = call.stock()
    return cache.values[key]


def changes() -> Iterator[Undo]:
    from ._block import Block

    yield calls.intercept(parametrize.cached, lambda call: Block(_start))
    yield calls.intercept(parametrize.ParametrizationList.forward, _compute)


def apply() -> Iterator[Undo]:
    yield fixes.when(fixes.mentioning("function cached in"), "caching parametrizations in the trace", changes)


def probe() -> None:
    layer = parametrizations.weight_norm(torch.nn.Linear(2, 2))

    def twice(x: torch.Tensor) -> Any:
        with parametrize.cached():
            return layer(layer(x))

    assert_compiles(twice, (torch.ones(2),))


PATCH = Patch(
    id="torch_api.cached_parametrizations",
    summary="Enter `parametrize.cached()`",
    torch="2.5-2.6",
    native="2.7-2.16",
    apply=apply,
    probe=probe,
)
