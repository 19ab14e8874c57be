"""`module.to(...)`, `.float()` or `.cuda()` in forward stops a trace, even where it changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from dynamo_polyfills.hooks import calls, fixes, retry, tensors, tracing, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _leaves


def _apply(self: nn.Module, fn: Callable[[Any], Any], recurse: bool = True) -> nn.Module:
    if recurse:
        for child in self.children():
            child._apply(fn)
    for name, parameter in list(self._parameters.items()):
        if parameter is not None:
            with torch.no_grad():
                converted = fn(parameter)
            if _differs(parameter, converted, True):
                self._parameters[name] = nn.Parameter(converted, parameter.requires_grad)
    for name, buffer in list(self._buffers.items()):
        if buffer is not None and _differs(buffer, converted := fn(buffer), False):
            self._buffers[name] = converted
    return self


def _differs(old: torch.Tensor, new: torch.Tensor, is_parameter: bool) -> bool:
    return old is not new


def _trace_differs(call: calls.Call) -> Variable:
    old, new, is_parameter = call.args
    differs = variables.example(old) is not variables.example(new)
    made = tracing.notes(call.tx, _leaves.Made).nodes
    if differs and is_parameter.as_python_constant() and old.as_proxy().node not in made:
        variables.decline("this would convert the module's parameters. Convert it before the compiled call")
    return variables.constant(differs)


def _parse_to(call: calls.Call) -> Variable:
    def real(argument: Variable) -> Any:
        return variables.example(argument) if tensors.is_tensor(argument) else argument.as_python_constant()

    parsed = torch._C._nn._parse_to(*map(real, call.args), **{k: real(v) for k, v in call.kwargs.items()})
    return torch._dynamo.variables.TupleVariable(list(map(variables.constant, parsed)))


def changes() -> Iterator[Undo]:
    yield _leaves.install()
    yield calls.intercept(torch._C._nn._parse_to, _parse_to)
    yield calls.intercept(_differs, _trace_differs)
    yield calls.redirect(nn.Module._apply, _apply)
    yield calls.redirect(nn.RNNBase._apply, _apply)


def _concerned(failure: retry.Failure) -> bool:
    return failure.is_inside(
        "nn/modules/module.py", "to", "_apply", "float", "double", "half", "bfloat16", "cpu", "cuda"
    )


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "leaving alone the parameters that need no conversion", changes)


def probe() -> None:
    layer = nn.Linear(2, 2)
    assert_compiles(lambda x: layer.to(x.dtype)(x), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.module_to",
    summary="Call `Module.to` and its relatives where they leave existing parameters as they are",
    torch="2.5-2.11",
    native="2.12-2.16",
    apply=apply,
    probe=probe,
)
