"""`register_hook` on a tensor made in the region needs compiled autograd, or a hook without side effects."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import boundary, fixes, retry, tensors
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def changes() -> Iterator[Undo]:
    from . import _backward

    yield boundary.install()
    yield tensors.intercept_method("register_hook", _backward.register_hook)


def _concerned(failure: retry.Failure) -> bool:
    # From 2.11 Dynamo traces the hook, and fails with whatever the hook itself does.
    return any("register_hook" in frame.code.co_names for frame in failure.frames)


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "calling tensor hooks from the backward graph", changes)


def probe() -> None:
    def scenario(wrap):  # type: ignore[no-untyped-def]
        seen = []

        def loss(x: torch.Tensor) -> torch.Tensor:
            hidden = x.exp()
            hidden.register_hook(lambda grad: seen.append(grad))
            return hidden.square().sum()

        wrap(loss)(torch.ones(2, requires_grad=True)).backward()
        return seen

    assert_scenario(scenario)


PATCH = Patch(
    id="torch_api.gradient_hooks",
    summary="Register any Python hook on a tensor that the region computes",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
