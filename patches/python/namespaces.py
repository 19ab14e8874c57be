"""`types.SimpleNamespace(hidden=x)` stops a trace."""

from __future__ import annotations

import types
from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _objects
from ._tracing import fall_back, pinned


def _new(call: calls.Call) -> Variable | None:
    if call.args:
        return None
    dynamo, effects = torch._dynamo, call.tx.output.side_effects
    cls, stand_in = pinned(call.tx, types.SimpleNamespace), types.SimpleNamespace()
    new = dynamo.variables.UserDefinedObjectVariable(
        stand_in,
        cls_source=cls.source,
        base_cls_vt=cls,
        init_args=[],
        mutation_type=dynamo.side_effects.AttributeMutationNew(cls.source),
    )
    effects.id_to_variable[id(stand_in)] = new
    effects.keepalive.append(stand_in)
    for name, value in call.kwargs.items():
        _objects.store(call.tx, new, name, value)
    return new


def _assign(call: calls.Call) -> Variable | None:
    if len(call.args) != 3 or type(vars(call.args[0].realize()).get("value")) is not types.SimpleNamespace:
        return None
    return call.args[0].realize().method_setattr_standard(call.tx, *call.args[1:])


def apply() -> Iterator[Undo]:
    yield fall_back(types.SimpleNamespace, _new)
    yield calls.intercept(setattr, _assign, lazy=True)


def probe() -> None:
    assert_compiles(lambda x: types.SimpleNamespace(hidden=x + 1).hidden, (torch.ones(2),))


PATCH = Patch(
    id="python.namespaces",
    summary="Make a `types.SimpleNamespace`",
    torch="2.7-2.14",
    native="2.15-2.16",
    apply=apply,
    probe=probe,
)
