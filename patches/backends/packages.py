"""`importlib.metadata.version("torch")` stops a trace, because Dynamo does not enter the import system."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import calls, queries
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _version(call: calls.Call) -> Variable | None:
    if (known := call.constants()) is None:
        return None
    return queries.ask(call.tx, call.function, *known[0])


def apply() -> Iterator[Undo]:
    yield calls.intercept(importlib.metadata.version, _version)


def probe() -> None:
    assert_compiles(lambda x: x + importlib.metadata.version("torch").startswith("2."), (torch.ones(2),))


PATCH = Patch(
    id="backends.packages",
    summary="Look up installed packages and compare their versions",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
