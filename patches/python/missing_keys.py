"""Once `options["gain"]` has raised a `KeyError`, it does so for every dict: nothing guards the miss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._tracing import kind_of

ID = "python.missing_keys"


def _look_up(stock: Any, mapping: Variable, args: Any, kwargs: Any) -> Variable:
    tx, key = args
    if mapping.source is not None and key not in mapping:
        activity.fired(ID)
        if (
            kind_of(key.realize()) in (str, int)
            and key.is_python_constant()
            and not tx.output.side_effects.is_modified(mapping)
        ):
            mapping.install_dict_contains_guard(tx, [variables.constant(key.as_python_constant())])
        else:
            mapping.install_dict_keys_match_guard()
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", _look_up)


def probe() -> None:
    def fn(x: torch.Tensor, options: dict[str, int]) -> torch.Tensor:
        try:
            return x * options["gain"]
        except KeyError:
            return x + 1

    assert_compiles(fn, (torch.ones(2), {}), (torch.ones(2), {"gain": 3}))


PATCH = Patch(
    id=ID,
    summary="A caught `KeyError` recompiles when the key appears",
    torch="2.7-2.15",
    native="2.5-2.6, 2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
