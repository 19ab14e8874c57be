"""A graph break at `register_hook` hides from the hook the gradient of each earlier use of the tensor."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import boundary, calls, tensors, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def _register_hook(call: calls.Call) -> Variable | None:
    users = call.args[0].as_proxy().node.users
    used = any(getattr(user.meta.get("example_value"), "requires_grad", False) for user in users)
    if not used or torch._dynamo.compiled_autograd.compiled_autograd_enabled or variables.is_export(call.tx):
        return None
    try:
        return call.stock()  # From 2.11 this takes a hook that it can trace.
    except torch._dynamo.exc.Unsupported as refusal:
        from . import _backward

        refusal.remove_from_stats()
        return _backward.register_hook(call)


def apply() -> Iterator[Undo]:
    yield boundary.install()
    yield tensors.intercept_method("register_hook", _register_hook)


def probe() -> None:
    def loss(x: torch.Tensor, seen: list[torch.Tensor]) -> torch.Tensor:
        hidden = x.exp()
        early = hidden * 5
        hidden.register_hook(lambda grad: seen.append(grad))
        return (early + hidden).sum()

    def scenario(wrap):  # type: ignore[no-untyped-def]
        seen = []
        wrap(loss)(torch.ones(2, requires_grad=True), seen).backward()
        return seen

    assert_scenario(scenario, fullgraph=False)


PATCH = Patch(
    id="torch_api.late_gradient_hooks",
    summary="Give a hook the whole gradient of a tensor that was used before the hook was registered",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
