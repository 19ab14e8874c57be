"""A `mask_mod` that is defined in the region stops the trace where torch inspects its signature."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _stand_in(mod: Variable) -> Callable[..., Any] | None:
    """A callable with the same signature as one that the region has made, or None for any other."""
    kinds = torch._dynamo.variables.functions
    mod = mod.realize()
    if type(mod) is kinds.NestedUserFunctionVariable:
        return _with_signature_of(mod)
    if type(mod) is kinds.FunctoolsPartialVariable:
        inner = mod.func.realize()
        function = inner.fn if type(inner) is kinds.UserFunctionVariable else _stand_in(inner)
        return function and functools.partial(
            function, *[None] * len(mod.args), **dict.fromkeys(mod.keywords)
        )
    return None


def _with_signature_of(mod: Variable) -> Callable[..., Any] | None:
    if vars(mod).get("wrapped_fn") or vars(mod).get("wrapped_reconstructible"):
        return None
    code = mod.code.as_python_constant()
    defaults = (None,) * len(mod.defaults.items) if mod.defaults else None
    function = types.FunctionType(code, {}, None, defaults, tuple(types.CellType() for _ in code.co_freevars))
    if mod.kwdefaults:
        function.__kwdefaults__ = {key.vt.as_python_constant(): None for key in mod.kwdefaults.items}
    return function


def _mod_type(call: calls.Call) -> Variable | None:
    if (stand_in := _stand_in(call.args[0])) is None:
        return None
    return variables.build(call.tx, call.function(stand_in))


def apply() -> Iterator[Undo]:
    from torch.nn.attention import flex_attention

    yield calls.intercept(flex_attention._get_mod_type, _mod_type)


def probe() -> None:
    from torch.nn.attention.flex_attention import create_mask

    def program(x: torch.Tensor) -> torch.Tensor:
        return create_mask(lambda b, h, q, kv, shift=1: q - kv < x + shift, 1, 1, 4, 4, device="cpu")

    assert_compiles(program, (torch.tensor(2),), backend="eager")


PATCH = Patch(
    id="flex_attention.local_mods",
    summary="Build masks from a `mask_mod` or `score_mod` that is defined inside the region",
    torch="2.5-2.9, 2.12-2.13",
    native="2.10-2.11, 2.14-2.16",
    targets=("torch._dynamo", "torch.nn.attention.flex_attention"),
    apply=apply,
    probe=probe,
)
