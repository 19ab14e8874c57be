"""With a backend that runs Dynamo's graph as it is, a checkpoint's dropout draws again in the backward pass.

The gradients are then silently wrong. Backends built on AOTAutograd keep the numbers, and are left alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _call(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    body, *operands = args
    is_traced = (
        torch._guards.detect_fake_mode(operands) or torch.fx.experimental.proxy_tensor.get_proxy_mode()
    )
    if is_traced or not isinstance(body, torch.fx.GraphModule):
        return stock(*args, **kwargs)
    options = {**kwargs, "use_reentrant": False}
    if contexts := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = contexts
    return checkpoint(body, *operands, **options)


def apply() -> Iterator[Undo]:
    yield wrap("torch._higher_order_ops.wrap", "TagActivationCheckpoint.__call__", _call)


def _recompute_all() -> Any:
    return create_selective_checkpoint_contexts([])


def probe() -> None:
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x * torch.rand_like(x)

    def program(x: torch.Tensor) -> torch.Tensor:
        return checkpoint(noisy, x, use_reentrant=False, context_fn=_recompute_all)

    assert_compiles(program, (torch.ones(4, requires_grad=True),), backend="eager")


PATCH = Patch(
    id="torch_api.checkpoint_draws",
    summary='Keep the random numbers of a checkpoint for its backward pass with `backend="eager"`',
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
