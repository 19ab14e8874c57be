"""What the decoder's layers do besides compute: as people write it, and as fixed by hand."""

import functools
import logging
import os

import torch
import torch.nn.functional as F
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from .decoder import DEVICE, repeated_attention

log = logging.getLogger("benchmark")
log.setLevel(logging.INFO)
log.addHandler(logging.NullHandler())


def grouped_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def checked_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    if can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, True, True)):
        return grouped_attention(q, k, v)
    return repeated_attention(q, k, v)


def debug_log(x: torch.Tensor) -> torch.Tensor:
    log.debug("peak %.3f in %s", x.max(), x.shape)
    return x


def info_log(x: torch.Tensor) -> torch.Tensor:
    log.info("peak %.3f in %s", x.max(), x.shape)
    return x


def damp(x: torch.Tensor) -> torch.Tensor:
    if x.abs().max() > 4:
        x = x * 0.5
    return x


def damp_by_hand(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs().max() > 4, x * 0.5, x)


def nan_guard(x: torch.Tensor) -> torch.Tensor:
    if torch.isnan(x).any():
        x = torch.nan_to_num(x)
    return x


def nan_guard_by_hand(x: torch.Tensor) -> torch.Tensor:
    return torch.where(torch.isnan(x).any(), torch.nan_to_num(x), x)


@functools.lru_cache
def is_enabled(feature: str) -> bool:
    return feature == "fused"


def consult_settings(x: torch.Tensor) -> torch.Tensor:
    return x if os.getenv("BENCHMARK_SWITCH") is None and is_enabled("fused") else -x


CASES = {
    "Attention check": (
        {"attend": checked_attention},
        {"attend": repeated_attention if DEVICE == "cpu" else grouped_attention},
    ),
    "Disabled log call": ({"hook": debug_log}, {}),
    "Tensor `if`": ({"hook": damp}, {"hook": damp_by_hand}),
    "NaN guard": ({"hook": nan_guard}, {"hook": nan_guard_by_hand}),
}
