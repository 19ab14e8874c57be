"""A module with full backward hooks compiles whole only under compiled autograd.

Hooks that are added later are noticed, so they have to work. Without `fullgraph`, stock's graph break stays.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from . import _guards


def _backward_hook(call: calls.Call) -> Variable | None:
    tx, module = call.tx, call.args[0]
    compiles_autograd = torch._dynamo.compiled_autograd.compiled_autograd_enabled
    if compiles_autograd or not tx.output.root_tx.one_graph or not _guards.can_pin(tx):
        return None
    if module.source is None or not isinstance(vars(module).get("value"), torch.nn.Module):
        return None
    from . import _hook_sites

    return _hook_sites.trace(tx, module)


def apply() -> Iterator[Undo]:
    yield calls.intercept(BackwardHook, _backward_hook)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        layer, x = torch.nn.Tanh(), torch.ones(2, requires_grad=True)
        layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 10,))
        wrap(lambda x: layer(x))(x).sum().backward()
        return x.grad

    assert_scenario(scenario)


PATCH = Patch(
    id="stale.backward_hooks",
    summary="Run a module's full backward hooks from a whole graph",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
