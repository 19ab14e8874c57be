"""From 2.12 `trunc_normal_` samples by rejection, in a Python loop on a tensor's value."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import torch
from torch.nn import init

from dynamo_polyfills.hooks import calls, fixes, retry, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _operators


def _trunc_normal_(call: calls.Call) -> Variable:
    from ._truncated import fill_truncated_normal

    signature = inspect.signature(init.trunc_normal_)
    given = signature.bind(*call.args, **call.kwargs).arguments
    tensor, *numbers, generator = (
        given[name] if name in given else variables.constant(parameter.default)
        for name, parameter in signature.parameters.items()
    )
    parameters = variables.constant(tuple(float(torch._dynamo.utils.guard_if_dyn(n)) for n in numbers))
    variables.emit(
        call.tx, fill_truncated_normal, [tensor, parameters, _operators.serial(call.tx), generator]
    )
    return tensor


def changes() -> Iterator[Undo]:
    yield calls.intercept(init.trunc_normal_, _trunc_normal_)


def _concerned(failure: retry.Failure) -> bool:
    return not failure.export and failure.is_inside("nn/init.py", "trunc_normal_")


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "running trunc_normal_ as one operator", changes)


def probe() -> None:
    assert_compiles(lambda x: init.trunc_normal_(torch.empty_like(x), a=-0.5, b=0.5), (torch.ones(8),))


PATCH = Patch(
    id="torch_api.trunc_normal",
    summary="Fill a tensor with `nn.init.trunc_normal_`",
    torch="2.12-2.16",
    native="2.5-2.11",
    apply=apply,
    probe=probe,
)
