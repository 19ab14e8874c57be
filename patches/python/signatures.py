"""An `inspect.Signature` that was made outside the compiled code can be neither read nor bound."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _objects
from ._mirror import Mirror, Rules, Unknown
from ._tracing import enter, pack, pinned, throw


def _parameters(call: calls.Call) -> Variable | None:
    try:
        signature = Mirror(call.tx, Rules()).value(call.args[0])
    except Unknown:
        return None
    items = [(variables.constant(name), pinned(call.tx, each)) for name, each in signature.parameters.items()]
    return pack(call.tx, dict, items)


def _bind(call: calls.Call) -> Variable | None:
    """Binding only sorts the arguments, so the real method can do it with the variables themselves."""
    tx = call.tx
    try:
        bound = call.function(Mirror(tx, Rules()).value(call.args[0]), *call.args[1:], **call.kwargs)
    except Unknown:
        return None
    except TypeError as error:
        throw(tx, error)

    def variable(value: Any) -> Variable:
        if type(value) is dict:
            return pack(
                tx, dict, [(variables.constant(name), variable(item)) for name, item in value.items()]
            )
        return pack(tx, tuple, value) if type(value) is tuple else value

    result = _objects.blank(tx, inspect.BoundArguments)
    _objects.store(tx, result, "arguments", variable(bound.arguments))
    _objects.store(tx, result, "_signature", call.args[0])
    return result


def _apply_defaults(self: Any) -> None:
    """Without the original's `try` in a loop, which these releases trace wrongly on Python 3.10."""
    given = self.arguments
    complete: dict[str, Any] = {}
    for name, parameter in self._signature.parameters.items():
        if name in given:
            complete[name] = given[name]
        elif parameter.default is not inspect.Parameter.empty:
            complete[name] = parameter.default
        elif parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            complete[name] = ()
        elif parameter.kind is inspect.Parameter.VAR_KEYWORD:
            complete[name] = {}
    self.arguments = complete


def apply() -> Iterator[Undo]:
    yield calls.intercept(inspect.Signature.bind, _bind)
    yield calls.intercept(inspect.Signature.bind_partial, _bind)
    yield calls.intercept(vars(inspect.Signature)["parameters"].fget, _parameters)
    yield calls.redirect(inspect.BoundArguments.apply_defaults, _apply_defaults)
    for cls in (inspect.Parameter, inspect.BoundArguments):
        for member in vars(cls).values():
            if isinstance(member, property):
                yield enter(member.fget)


def probe() -> None:
    signature = inspect.signature(lambda x, gain=2: None)

    def fn(x: torch.Tensor) -> torch.Tensor:
        bound = signature.bind(x)
        bound.apply_defaults()
        return torch.mul(*bound.args)

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id="python.signatures",
    summary="Read and bind a stored `inspect.Signature`",
    torch="2.5-2.6",
    native="2.7-2.16",
    apply=apply,
    probe=probe,
)
