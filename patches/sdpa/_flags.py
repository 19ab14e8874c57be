"""The process-wide settings that decide which attention kernel runs."""

from __future__ import annotations

import re

import torch

_SWITCHES = [
    getattr(torch._C, name)
    for name in dir(torch._C)
    if re.fullmatch(r"_get_(\w+_sdp_enabled|math_sdp_allow_\w+|cudnn_enabled)", name)
]
_priority = getattr(torch._C, "_get_sdp_priority_order", tuple)


def attention_flags() -> bytes:
    """All of them in one value, so that one cheap guard covers them."""
    return bytes([switch() for switch in _SWITCHES] + [int(backend) for backend in _priority()])
