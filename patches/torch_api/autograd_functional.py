"""Dynamo tries to put `jacobian`, `vjp` and the like into the graph, with a function as argument."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import torch
from torch.autograd import functional

from dynamo_polyfills.hooks import calls, fixes, retry
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import autograd_grad


def changes() -> Iterator[Undo]:
    yield from autograd_grad.changes()
    for function in vars(functional).values():
        if inspect.isfunction(function) and function.__module__ == functional.__name__:
            yield calls.redirect(function, function)


def _concerned(failure: retry.Failure) -> bool:
    named = any(set(functional.__all__) & set(frame.code.co_names) for frame in failure.frames[:1])
    return named and failure.mentions("call_function args")


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "tracing into torch.autograd.functional", changes)


def probe() -> None:
    assert_compiles(lambda x: functional.vjp(lambda y: y.sin(), x, x), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.autograd_functional",
    summary="Call `jacobian`, `hessian`, `vjp`, `jvp`, `vhp` and `hvp` of `torch.autograd.functional`",
    torch="2.7-2.16",
    apply=apply,
    probe=probe,
)
