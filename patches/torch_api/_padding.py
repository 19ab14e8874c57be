"""Constant padding by amounts that are tensors. Torch's own kernel has to know the sign of each."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable


def _applies(input: torch.Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> bool:
    fits = mode == "constant" and len(pad) % 2 == 0 and len(pad) <= 2 * input.dim()
    return fits and True in [isinstance(amount, torch.Tensor) for amount in pad]


def _by_gather(input: torch.Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Any:
    for pair in range(len(pad) // 2):
        dim, left, right = -1 - pair, pad[2 * pair], pad[2 * pair + 1]
        size = input.size(dim)
        length = left + right + size
        if isinstance(length, torch.Tensor):
            length = length.item()
            torch._check(length >= 0)
        if isinstance(left, torch.Tensor):
            left = left.to(input.device)
        # One more element holds the fill value, and every position outside the input points to it.
        filled = torch.nn.functional.pad(input, [0, 0] * pair + [0, 1], value=value)
        positions = torch.arange(length, device=input.device) - left
        input = filled.index_select(dim, torch.where((positions >= 0) & (positions < size), positions, size))
    return input


def pad(call: calls.Call) -> Variable | None:
    if not variables.inline(call.tx, _applies, call.args, call.kwargs).as_python_constant():
        return None
    return variables.inline(call.tx, _by_gather, call.args, call.kwargs)
