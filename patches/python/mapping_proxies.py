"""A read of a `MappingProxyType`, as in `Signature.bind`, stops a trace once any dict has been written to."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import guards, objects
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _shows_another_dict(proxy: Any, *written: Any) -> bool:
    (shown,) = gc.get_referents(proxy)
    return type(shown) in (dict, collections.OrderedDict) and not any(shown is each for each in written)


def _read(stock: Any, proxy: Variable, args: Any, kwargs: Any) -> Variable:
    tx = args[0]
    if proxy.source is not None and tx.output.side_effects.has_existing_dict_mutation():
        sources = [variable.source for variable in objects.written(tx).values() if "items" in vars(variable)]
        if all(sources) and guards.answer(tx, _shows_another_dict, proxy.source, *sources):
            activity.fired(PATCH.id)
            return proxy.dv_dict.call_method(*args, **kwargs)
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.MappingProxyVariable, "call_method", _read)


def probe() -> None:
    defaults = types.MappingProxyType({"gain": 2})

    def fn(x: torch.Tensor, seen: dict[str, bool]) -> torch.Tensor:
        seen["fn"] = True
        return x * defaults.get("gain", 1)

    assert_compiles(fn, (torch.ones(2), {}))


PATCH = Patch(
    id="python.mapping_proxies",
    summary="Read a `MappingProxyType` after a write to another dict",
    torch="2.7-2.15",
    native="2.16",
    apply=apply,
    probe=probe,
)
