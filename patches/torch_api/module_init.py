"""A module cannot be built in forward if its constructor says `nn.Module.__init__(self)` or sets a buffer."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import torch
from torch import nn

from dynamo_polyfills.hooks import calls, fixes, retry, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_SETTER = nn.Module.__setattr__.__code__


def _signature(call: calls.Call) -> Variable | None:
    """`Module.__setattr__` asks whether `register_buffer` takes `persistent`."""
    method = call.args[0] if call.tx.f_code is _SETTER else None
    if not isinstance(method, torch._dynamo.variables.UserMethodVariable):
        return None
    signature = inspect.signature(method.get_function())
    return variables.build(call.tx, signature, variables.pin(call.tx, signature))


def changes() -> Iterator[Undo]:
    # While it compiles, Dynamo has a wrapper of its own in the constructor's place, and skips that.
    yield calls.redirect(nn.Module.__init__, torch._dynamo.mutation_guard.unpatched_nn_module_init)
    yield calls.intercept(inspect.signature, _signature)


def _concerned(failure: retry.Failure) -> bool:
    asks_for_a_signature = any(frame.code is _SETTER for frame in failure.frames[1:])
    return asks_for_a_signature or failure.mentions("patched_init")


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "tracing the constructor of `nn.Module`", changes)


class _Weighted(nn.Module):
    def __init__(self, weights: torch.Tensor) -> None:
        nn.Module.__init__(self)
        self.weights = nn.Buffer(weights + 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weights


def probe() -> None:
    assert_compiles(lambda x: _Weighted(x)(x), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.module_init",
    summary="Build a module in forward that calls `nn.Module.__init__` by name or sets an `nn.Buffer`",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
