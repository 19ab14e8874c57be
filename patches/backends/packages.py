"""`importlib.util.find_spec` and `importlib.metadata.version` stop a trace or go stale.

A lookup takes up to a millisecond, so its guard repeats it only when the import path has changed.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import operator
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, queries, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def _modified(folder: str) -> int:
    try:
        return os.stat(folder or ".").st_mtime_ns
    except OSError:
        return 0


def _summary(lookup: Any, *args: Any) -> str:
    """The answer, without the addresses that the `repr` of a module spec has."""
    try:
        answer = lookup(*args)
    except (ImportError, ValueError) as error:
        return repr(error)
    return repr((answer.name, answer.origin) if hasattr(answer, "origin") else answer)


@functools.lru_cache(256)
def _remembered(world: tuple[Any, ...], *question: Any) -> str:
    return _summary(*question)


def installed(lookup: Any, *args: Any) -> str:
    # A loaded module is found at once, and a submodule in a folder that the import path does not list.
    if lookup is not importlib.metadata.version and (args[0] in sys.modules or "." in str(args[0])):
        return _summary(lookup, *args)
    world = (*sys.path, *map(_modified, sys.path), *map(id, sys.meta_path))
    return _remembered(world, lookup, *args)


def _look_up(call: calls.Call) -> Variable | None:
    if (question := queries.as_question(call)) is None or len(question) < 2:
        return None
    queries.guard(call.tx, installed, *question, binding=False)
    return queries.fold(call.tx, *question)


def _truth(call: calls.Call) -> Variable | None:
    """Older releases take the truth of an object only in an `if`."""
    if len(call.args) == 1 and type(vars(call.args[0]).get("value")) is importlib.machinery.ModuleSpec:
        return variables.constant(call.function(True))
    return None


def apply() -> Iterator[Undo]:
    yield calls.intercept(importlib.util.find_spec, _look_up)
    yield calls.intercept(importlib.metadata.version, _look_up)
    for truth in (bool, operator.not_):
        yield calls.intercept(truth, _truth, lazy=True)


def probe() -> None:
    name = "dynamo_polyfills_probe_package"

    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * len(importlib.metadata.version("wrapt")) + (importlib.util.find_spec(name) is None)

    def scenario(wrap: Any) -> list[torch.Tensor]:
        wrapped = wrap(scale)
        before = wrapped(torch.ones(2))
        sys.modules[name] = os
        try:
            return [before, wrapped(torch.ones(2))]
        finally:
            del sys.modules[name]

    assert_scenario(scenario)


PATCH = Patch(
    id="backends.packages",
    summary="Look up installed packages and their versions",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
