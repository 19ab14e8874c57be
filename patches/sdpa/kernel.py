"""`with sdpa_kernel(...)` stops a trace on 2.5, and 2.6 and 2.7 ignore its `set_priority`.

Every release leaves the flags changed when the block raises, and restores the flags of the first call.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dynamo_polyfills.hooks import rules, scopes
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._flags import attention_flags


def apply() -> Iterator[Undo]:
    yield rules.constant_type(SDPBackend)
    yield scopes.support("torch.nn.attention.sdpa_kernel")
    yield scopes.support("torch.backends.cuda.sdp_kernel")


def probe() -> None:
    def attend(q: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q[rows], q, q)

    def scenario(wrap: Any) -> tuple[torch.Tensor, bytes]:
        wrapped, q = wrap(attend), torch.ones(1, 2, 4, 8)
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            result = wrapped(q, torch.tensor([0]))
            try:
                wrapped(q, torch.tensor([5]))
            except IndexError:
                return result, attention_flags()
        raise AssertionError("an index out of range was accepted")

    assert_scenario(scenario, backend="eager")


PATCH = Patch(
    id="sdpa.kernel",
    summary="Enter sdpa_kernel in any form, honour its priority and always restore the flags",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
