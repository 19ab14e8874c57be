"""The one way to define an operator of ours. A module that does so is imported at first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .cache_keys import NAMESPACE

_pure: set[Any] = set()


def define(
    signature: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    pure: bool,
    random: bool = False,
    capturable: bool = False,
) -> Any:
    """Register an operator, given as `name(arguments) -> results`, and return it.

    - `pure`: it does nothing but compute its results or raise, so it may be run once more.
    - `random`: it draws from the default generator of its device.
    - `capturable`: it only launches kernels, so a CUDA graph can replay it. One that runs Python or reads a
      tensor on the host cannot be replayed.
    """
    name, bracket, rest = signature.partition("(")
    wanted = {
        "needs_fixed_stride_order": True,
        "pt2_compliant_tag": True,
        "nondeterministic_seeded": random,
        "cudagraph_unsafe": not capturable,
    }
    tags = [getattr(torch.Tag, tag) for tag, is_set in wanted.items() if is_set and hasattr(torch.Tag, tag)]
    qualified = f"{NAMESPACE}::{name}"
    torch.library.define(qualified, bracket + rest, tags=tags)
    torch.library.impl(qualified, "default", torch._dynamo.disable(run))
    torch.library.register_fake(qualified, fake)
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    _pure.update([operator] * pure)
    return operator


def is_pure(operator: Any) -> bool:
    """Whether it is one of ours, and was defined as pure."""
    return operator in _pure
