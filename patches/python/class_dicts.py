"""`type(self).__dict__.keys()` and `vars(cls).items()` stop a trace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import queries, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.objects import stores
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._tracing import after_failure, is_a, lazy_items, unpack

ID = "python.class_dicts"
_READS = ("keys", "values", "items", "get", "copy", "__getitem__", "__contains__", "__iter__", "__len__")


def _names(cls: type) -> tuple[str, ...]:
    return tuple(vars(cls))


def _snapshot(tx: Tracer, proxy: Variable) -> Variable | None:
    owner = proxy.obj.unwrap()
    if proxy.name != "__dict__" or not is_a(owner, "UserDefinedClassVariable") or stores(tx, owner):
        return None
    activity.fired(ID)
    queries.guard(tx, _names, owner.value)
    source = torch._dynamo.source.AttrSource(variables.pin(tx, owner.value), "__dict__")
    return lazy_items(tx, vars(owner.value), source)


def _method(stock: Any, proxy: Variable, args: Any, kwargs: Any) -> Variable:
    def on_snapshot() -> Variable | None:
        contents = _snapshot(args[0], proxy)
        return None if contents is None else contents.call_method(*args)

    if proxy.name != "__dict__" or len(args) != 4 or args[1] not in _READS:
        return stock(*args, **kwargs)
    return after_failure(lambda: stock(*args, **kwargs), on_snapshot)


def _iterate(stock: Any, proxy: Variable, args: Any, kwargs: Any) -> list[Variable]:
    contents = _snapshot(args[0], proxy)
    return stock(*args, **kwargs) if contents is None else unpack(args[0], contents)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.GetAttrVariable, "call_method", _method)
    yield wrap(torch._dynamo.variables.GetAttrVariable, "unpack_var_sequence", _iterate)


def probe() -> None:
    class Defaults:
        gain = 2

    assert_compiles(
        lambda x: (x + 1, [name for name in Defaults.__dict__.keys() if "_" not in name]), (torch.ones(2),)
    )


PATCH = Patch(
    id=ID,
    summary="List the `__dict__` of a class",
    torch="2.5-2.11",
    native="2.12-2.16",
    apply=apply,
    probe=probe,
)
