"""Eager's `trunc_normal_` as one operator. Imported at first use."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_polyfills.hooks import nodes
from dynamo_polyfills.hooks.operators import define

_sample = define(
    "truncated_normal(Tensor like, float[] parameters, int serial) -> Tensor",
    lambda like, parameters, serial: torch.nn.init.trunc_normal_(torch.empty_like(like), *parameters),
    lambda like, parameters, serial: torch.empty_like(like),
    pure=True,
    random=True,
)


@nodes.only_computes
def fill_truncated_normal(tensor: torch.Tensor, parameters: Any, serial: int, generator: Any) -> torch.Tensor:
    """`generator` is there for `torch_api.generators` to find, which then passes its state instead."""
    with torch.no_grad():
        return tensor.copy_(_sample(tensor, parameters, serial))
