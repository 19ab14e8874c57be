"""A compiled function keeps the attention kernel of its first call when called under another `sdpa_kernel`.

The kernel is chosen while compiling, so the flags belong in the guards and in the on-disk cache keys.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import cache_keys, calls, queries, variables
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_same

from ._flags import attention_flags


def _choosers() -> tuple[Any, ...]:
    functional, operator = torch.nn.functional, torch.ops.aten.scaled_dot_product_attention
    return (
        functional.scaled_dot_product_attention,
        functional.multi_head_attention_forward,
        operator,
        operator.default,
    )


def _key(targets: list[Any]) -> str | None:
    chooses = set(map(id, targets)) & set(map(id, _choosers()))
    return f"attention flags {attention_flags().hex()}" if chooses else None


def _guard(call: calls.Call) -> None:
    if not variables.is_export(call.tx):
        queries.guard(call.tx, attention_flags, binding=False)
        activity.fired(PATCH.id)


def apply() -> Iterator[Undo]:
    for chooser in _choosers():
        yield calls.intercept(chooser, _guard, lazy=True)
    yield cache_keys.add(_key)


def probe() -> None:
    def attend(q: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, q, q)

    compiled, q = torch.compile(attend, fullgraph=True, backend="aot_eager"), torch.randn(1, 2, 4, 8)
    q = q.transpose(1, 2)  # The flash kernel keeps this layout in its result, and the math kernel does not.
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(backend):
            assert_same(compiled(q).stride(), attend(q).stride())


PATCH = Patch(
    id="sdpa.stale_kernel",
    summary="Recompile attention when the flags that choose its kernel change",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
