"""`map(f, filter(keep, parts))` calls `keep` with all the parts at once, and `filter(None, parts)` fails."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.attributes import assign
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._tracing import call, kind_of, pinned


def _is_true(item: Any) -> bool:
    return True if item else False


def _filter(made: calls.Call) -> Variable | None:
    if len(made.args) != 2 or kind_of(made.args[0]) is not type(None):
        return None
    return call(made.tx, filter, pinned(made.tx, _is_true), made.args[1])


def apply() -> Iterator[Undo]:
    yield calls.intercept(filter, _filter)
    if kind := getattr(torch._dynamo.variables, "FilterVariable", None):
        # Item by item, which stock torch does right, is then the only way through a filter.
        yield assign(kind, "has_unpack_var_sequence", lambda self, tx: False)
        yield assign(kind, "unpack_var_sequence", lambda self, tx: self.force_unpack_var_sequence(tx))


def probe() -> None:
    def fn(x: torch.Tensor) -> Any:
        parts = filter(lambda part: part.ndim == 1, [x, x.sum(), -x])
        return list(map(torch.mul, parts, filter(None, (2, 0, 3))))

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id="python.filters",
    summary="`filter` inside `map`, `zip` and `*`, and with `None` as its function",
    torch="2.5-2.12",
    native="2.13-2.16",
    apply=apply,
    probe=probe,
)
