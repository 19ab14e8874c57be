"""`causal_lower_right(...)` stops a trace, because it makes a tensor subclass that holds no data.

The bias is traced as its three fields, and attention with it as torch's own `CausalBias._dispatch`.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_MODULE = "torch.nn.attention.bias"


def _gives_nans(variant: Any, queries: int, keys: int) -> bool:
    return variant == 2 and queries > keys  # CausalVariant.LOWER_RIGHT


def _construct(call: calls.Call) -> Variable | None:
    from dynamo_polyfills.hooks.stand_ins import Record

    if call.kwargs or len(call.args) != 3 or not call.args[0].is_python_constant():
        return None
    variant = call.args[0].as_python_constant()
    if not isinstance(variant, torch.nn.attention.bias.CausalVariant):
        return None
    if variables.known(
        variables.inline(call.tx, _gives_nans, [variables.constant(int(variant)), *call.args[1:]])
    ):
        variables.decline("torch warns that a lower-right bias with more queries than keys gives NaNs.")
    fields = dict(zip(("variant", "seq_len_q", "seq_len_kv"), call.args, strict=True))
    return Record(call.function, f"{_MODULE}.CausalBias", fields)


def _attend(call: calls.Call) -> Variable | None:
    from dynamo_polyfills.hooks.stand_ins import Record

    mask = call.args[3] if len(call.args) > 3 else call.kwargs.get("attn_mask")
    if not isinstance(mask, Record):
        return None
    return variables.inline(call.tx, torch.nn.attention.bias.CausalBias._dispatch, call.args, call.kwargs)


def apply() -> Iterator[Undo]:
    bias = importlib.import_module(_MODULE)
    yield calls.intercept(bias.CausalBias, _construct)
    yield calls.intercept(torch.nn.functional.scaled_dot_product_attention, _attend)
    for helper in (bias.causal_lower_right, bias.causal_upper_left, bias._raise_kernel_warnings):
        yield calls.redirect(helper, helper)


def probe() -> None:
    lower_right = importlib.import_module(_MODULE).causal_lower_right

    def attend(q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, kv, kv, lower_right(q.shape[2], kv.shape[2])
        )

    assert_compiles(attend, (torch.randn(1, 2, 3, 8), torch.randn(1, 2, 8, 8)))


PATCH = Patch(
    id="sdpa.causal_bias",
    summary="Make and use the causal biases of torch.nn.attention.bias",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    targets=("torch._dynamo", _MODULE),
)
