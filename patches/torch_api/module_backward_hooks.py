"""A module with a full backward hook or a backward pre-hook needs compiled autograd."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import boundary, calls, fixes
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def changes() -> Iterator[Undo]:
    from ._backward import ModuleHooks

    yield boundary.install()
    yield calls.intercept(torch.utils.hooks.BackwardHook, lambda call: ModuleHooks(*call.args))


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning("-level backwards hooks")
    yield fixes.when(concerned, "calling module hooks from the backward graph", changes)


def probe() -> None:
    layer = torch.nn.Tanh()
    layer.register_full_backward_hook(lambda module, into, out: (into[0] / 2,))
    assert_compiles(lambda x: layer(x) * 2, (torch.ones(2, requires_grad=True),))


PATCH = Patch(
    id="torch_api.module_backward_hooks",
    summary="Call modules that have backward hooks, without compiled autograd",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
