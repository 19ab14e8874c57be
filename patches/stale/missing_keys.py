"""A lookup that raised `KeyError` in the trace is not guarded, so it keeps failing once the key is there."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _guard_absence(tx: Tracer, container: Variable, key: Variable) -> None:
    table = vars(container).get("_base_vt") or container
    if table.source is None:
        return
    activity.fired(PATCH.id)
    # Other keys may come and go, unless the missing one is of a kind that has no guard of its own.
    if type(key.realize()) is torch._dynamo.variables.ConstantVariable:
        variables.build(tx, operator.contains).call_function(tx, [table, key], {})
    elif hasattr(table, "install_dict_keys_match_guard"):
        table.install_dict_keys_match_guard()


def _lookup(stock: Any, container: Variable, args: Any, kwargs: Any) -> Variable:
    try:
        return stock(*args, **kwargs)
    except torch._dynamo.exc.ObservedKeyError:
        _guard_absence(args[0], container, args[1])
        raise


def _method(stock: Any, container: Variable, args: Any, kwargs: Any) -> Variable:
    try:
        return stock(*args, **kwargs)
    except torch._dynamo.exc.ObservedKeyError:
        if len(args) > 2 and args[1] in ("__getitem__", "__delitem__", "pop", "remove") and args[2]:
            _guard_absence(args[0], container, args[2][0])
        raise


def apply() -> Iterator[Undo]:
    kinds = torch._dynamo.variables
    yield wrap(kinds.ConstDictVariable, "getitem_const_raise_exception_if_absent", _lookup)
    wrappers = {"call_method": _method, "mp_subscript_impl": _lookup, "_missing_impl": _lookup}
    for kind in (kinds.ConstDictVariable, kinds.DefaultDictVariable, kinds.SetVariable):
        for name in wrappers.keys() & vars(kind).keys():
            yield wrap(kind, name, wrappers[name])


def probe() -> None:
    def program(x: torch.Tensor, options: dict[str, float]) -> torch.Tensor:
        try:
            return x * options["gain"]
        except KeyError:
            return x

    assert_compiles(program, (torch.ones(2), {}), (torch.ones(2), {"gain": 3.0}))


PATCH = Patch(
    id="stale.missing_keys",
    summary="Notice a key whose absence the region caught as a `KeyError`",
    torch="2.7-2.15",
    native="2.5-2.6, 2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
