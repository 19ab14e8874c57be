"""With `__setattr__ = dict.__setitem__`, an assignment to an attribute stops the trace or misses the dict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _objects
from ._tracing import run

_ALIASES = {setattr: ("__setattr__", dict.__setitem__), delattr: ("__delattr__", dict.__delitem__)}


def _write(call: calls.Call) -> Variable | None:
    name, alias = _ALIASES[call.function]
    target = call.args[0].realize() if call.args else None
    if target is None or not _objects.is_instance(target):
        return None
    cls = type(target.value)
    if _objects.class_attribute(cls, name) is not alias:
        return None
    if _objects.class_attribute(cls, alias.__name__) is not alias:
        variables.decline(f"{cls.__name__} overrides {alias.__name__} but not {name}. Define both in Python.")
    return run(call.tx, _set_item if call.function is setattr else _delete_item, [target, *call.args[1:]])


def _set_item(mapping: Any, key: str, value: Any) -> None:
    mapping[key] = value


def _delete_item(mapping: Any, key: str) -> None:
    del mapping[key]


def apply() -> Iterator[Undo]:
    for function in _ALIASES:
        yield calls.intercept(function, _write, lazy=True)


def probe() -> None:
    class Options(dict[str, int]):
        __setattr__: Any = dict.__setitem__

    def fn(x: torch.Tensor, options: Options) -> torch.Tensor:
        options.gain = 2  # type: ignore[attr-defined]
        return x * len(options)

    assert_compiles(fn, (torch.ones(2), Options()))


PATCH = Patch(
    id="python.attribute_dicts",
    summary="Dicts whose attributes are their items",
    torch="2.7-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
