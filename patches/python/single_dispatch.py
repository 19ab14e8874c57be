"""A `functools.singledispatch` call stops a trace: from 2.7, only while its cache is cold."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, guards, queries
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_same

from ._tracing import kind_of, no_crash


def _dispatch(call: calls.Call) -> Variable | None:
    if not call.args or (kind := kind_of(call.args[0].realize())) is None:
        return None
    if call.source is not None:
        guards.install(call.source, "ID_MATCH")
    with no_crash(call.function.__name__):
        chosen = queries.ask(call.tx, call.function.dispatch, kind)
        return chosen.call_function(call.tx, call.args, call.kwargs)


def apply() -> Iterator[Undo]:
    yield calls.intercept(functools.singledispatch(repr).__code__, _dispatch, lazy=True)  # type: ignore[attr-defined]


def probe() -> None:
    @functools.singledispatch
    def double(item: Any) -> Any:
        return item * 2

    double.register(list, lambda items: [double(item) for item in items])
    # An eager call would fill the cache of the dispatch, and hide the gap.
    got = torch.compile(lambda x: double([x, -x]), backend="eager", fullgraph=True)(torch.ones(2))
    assert_same(got, double([torch.ones(2), -torch.ones(2)]))


PATCH = Patch(
    id="python.single_dispatch",
    summary="`functools.singledispatch`",
    torch="2.5-2.11",
    native="2.12-2.16",
    apply=apply,
    probe=probe,
)
