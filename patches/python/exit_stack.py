"""`contextlib.ExitStack` stops a trace before 2.11, and no release can enter `torch.no_grad()` through one.

Dynamo models torch's context managers with variables that only a `with` statement can enter, so the stack
is handed an ordinary object that enters them. Releases that skip `ExitStack` trace a twin of it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def apply() -> Iterator[Undo]:
    from . import _exit_stack

    yield calls.intercept(contextlib.ExitStack.enter_context, _exit_stack.adapt)
    if releases.current() < (2, 11):
        yield calls.intercept(contextlib.ExitStack, _exit_stack.construct)
        yield calls.intercept(_exit_stack.Stack.enter_context, _exit_stack.adapt)


def probe() -> None:
    def square(x: torch.Tensor, frozen: bool) -> torch.Tensor:
        with contextlib.ExitStack() as stack:
            if frozen:
                stack.enter_context(torch.no_grad())
            y = x + 0
        return y * x

    x = torch.ones(2, requires_grad=True)
    assert_compiles(square, (x, True), (x, False))


PATCH = Patch(
    id="python.exit_stack",
    summary="Enter torch's context managers and others through contextlib.ExitStack",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
