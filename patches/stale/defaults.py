"""Constant defaults are not guarded, so functions that share code and differ in them count as one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import frames
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _bind_with_guards(stock: Any, callee: Variable, args: Any, kwargs: Any) -> Any:
    function = callee.fn
    if not getattr(function, "__defaults__", None) or frames.is_library(function.__globals__.get("__name__")):
        return stock(*args, **kwargs)
    with torch._dynamo.config.patch(skip_guards_on_constant_func_defaults=False):
        return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.UserFunctionVariable, "bind_args", _bind_with_guards)


def probe() -> None:
    calls = [(torch.ones(2), lambda x, shift=shift: x + shift) for shift in (1, 5)]
    assert_compiles(lambda x, callback: callback(x), *calls)


PATCH = Patch(
    id="stale.defaults",
    summary="Tell apart functions that differ only in their default arguments",
    torch="2.9-2.11",
    native="2.5-2.8, 2.12-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
