"""`nn.TransformerEncoder` and `nn.TransformerDecoder` read the mask on the host to see whether it is causal.

The answer only picks a kernel. Torch's own layers get the mask too, and applying it gives the same result.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import transformer

from dynamo_polyfills.hooks import calls, fixes, retry, tensors, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _has_stock_layers(stack: Any) -> bool:
    for layer in stack.layers:
        if type(layer) is not nn.TransformerEncoderLayer and type(layer) is not nn.TransformerDecoderLayer:
            return False
        if type(layer.self_attn) is not nn.MultiheadAttention:
            return False
    return True


def _detect(call: calls.Call) -> Variable | None:
    given: dict[str, Variable] = inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments
    told = "is_causal" in given and given["is_causal"].python_type() is not type(None)
    if told or not tensors.is_tensor(given["mask"]) or call.tx.f_code.co_filename != transformer.__file__:
        return None
    stock_layers = variables.inline(call.tx, _has_stock_layers, [call.tx.symbolic_locals["self"]])
    return variables.constant(False) if stock_layers.as_python_constant() else None


def changes() -> Iterator[Undo]:
    yield calls.intercept(transformer._detect_is_causal_mask, _detect)


def _concerned(failure: retry.Failure) -> bool:
    detects = any("_detect_is_causal_mask" in frame.code.co_names for frame in failure.frames)
    return detects and failure.mentions("data-dependent", "Data-dependent", "bool")


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "applying the mask without asking whether it is causal", changes)


def probe() -> None:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2, 0.0, batch_first=True), 1)
    causal = nn.Transformer.generate_square_subsequent_mask(2)
    assert_compiles(lambda x, mask: encoder(x, mask), (torch.rand(1, 2, 2), causal), backend="eager")


PATCH = Patch(
    id="torch_api.causal_mask_hint",
    summary="Pass a mask to `nn.TransformerEncoder` or `nn.TransformerDecoder` without `is_causal`",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
