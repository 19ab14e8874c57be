"""`itertools.groupby(items, key)` stops a trace unless the key is passed by name."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._tracing import call


def _by_name(made: calls.Call) -> Variable | None:
    if len(made.args) != 2 or made.kwargs:
        return None
    groupby = torch._dynamo.variables.iter.ItertoolsVariable(itertools.groupby)
    return groupby.call_function(made.tx, [call(made.tx, list, made.args[0])], {"key": made.args[1]})


def apply() -> Iterator[Undo]:
    yield calls.intercept(itertools.groupby, _by_name)


def probe() -> None:
    def fn(x: torch.Tensor, kinds: list[int]) -> Any:
        runs = itertools.groupby(enumerate(kinds), lambda pair: pair[1])
        return [x[[index for index, _ in run]] * kind for kind, run in runs]

    assert_compiles(fn, (torch.arange(4.0), [1, 1, 2, 1]))


PATCH = Patch(
    id="python.groupby",
    summary="Give `itertools.groupby` its key by position",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
