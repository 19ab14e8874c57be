"""Registering a hook on a module stops a trace, because its handle counts in a class attribute."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from dynamo_polyfills.hooks import calls, guards, objects, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_TABLES = {
    torch.nn.Module.register_forward_hook: (
        "_forward_hooks",
        "_forward_hooks_with_kwargs",
        "_forward_hooks_always_called",
    ),
    torch.nn.Module.register_forward_pre_hook: ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
}


class Handle(RemovableHandle):
    """Takes its id as an argument, and holds the tables themselves, which Dynamo can trace."""

    def __init__(self, key: int, tables: list[Any]) -> None:
        self.id, self.tables = key, tables

    def remove(self) -> None:
        for table in self.tables:
            if self.id in table:
                del table[self.id]


def _tables(hooks_dict: Any, *, extra_dict: Any = None) -> list[Any]:
    extra = [] if extra_dict is None else extra_dict if isinstance(extra_dict, list) else [extra_dict]
    return [(), hooks_dict, *extra]  # Torch 2.6 would put a copy of a changed dict into the first place.


def _register(names: tuple[str, ...], call: calls.Call) -> Variable | None:
    """Dynamo reads a module's hook tables without tracking them, so it gets tables that it can write."""
    tx, module = call.tx, call.args[0]
    real, known = objects.behind(module), tx.output.side_effects
    if variables.is_export(tx) or real is objects.UNKNOWN or real not in known:
        return None
    for name in names:
        if name not in objects.stores(tx, module):
            source, table = torch._dynamo.source.AttrSource(module.source, name), getattr(real, name)
            guards.that(module.source, functools.partial(_has_keys, name, [*table]), "has other hooks")
            known.store_attr(module, name, variables.build(tx, table, source))
    return None


def _has_keys(name: str, keys: list[int], module: Any) -> bool:
    return [*getattr(module, name, ())] == keys


def _handle(call: calls.Call) -> Variable | None:
    """The id is drawn while tracing. The guards on the tables keep the code from using it twice in one."""
    tx = call.tx
    if variables.is_export(tx) or tx.f_code not in {method.__code__ for method in _TABLES}:
        return None
    key = variables.constant(RemovableHandle(collections.OrderedDict()).id)
    tables = variables.inline(tx, _tables, call.args, call.kwargs)
    return variables.build(tx, Handle, variables.pin(tx, Handle)).call_function(tx, [key, tables], {})


def apply() -> Iterator[Undo]:
    for method, names in _TABLES.items():
        yield calls.intercept(method, functools.partial(_register, names))
    yield calls.intercept(RemovableHandle, _handle)


def probe() -> None:
    layer = torch.nn.Tanh()

    def step(x: torch.Tensor) -> torch.Tensor:
        handle = layer.register_forward_hook(lambda module, args, output: output * 2)
        x = layer(x)
        handle.remove()
        return layer(x)

    assert_compiles(step, (torch.ones(2),), (torch.zeros(2),))


PATCH = Patch(
    id="effects.module_hooks",
    summary="Register and remove a module's hooks during the call",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
