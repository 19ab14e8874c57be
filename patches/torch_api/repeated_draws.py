"""In training, two calls of `randn_like(x)`, or of a fill such as `uniform_`, give the same numbers.

The pass that removes common subexpressions has a list of random operators, and it lacks these.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import cache_keys
from dynamo_polyfills.hooks.attributes import assign
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_FILLS = ("uniform", "normal", "exponential", "cauchy", "geometric", "log_normal", "random")
_OTHERS = ("normal_functional", "randn_like", "randint_like", "_sample_dirichlet")


def _draws_twice(targets: list[Any]) -> str | None:
    names = [str(getattr(target, "__name__", target)).rstrip("_") for target in targets]
    return "separate draws" if sum(name in _FILLS or name in _OTHERS for name in names) > 1 else None


def apply() -> Iterator[Undo]:
    from torch._functorch import compile_utils

    missing = [getattr(torch.ops.aten, name) for name in (*_FILLS, *_OTHERS)]
    yield assign(compile_utils, "rand_ops", [*compile_utils.rand_ops, *missing])
    yield cache_keys.add(_draws_twice)


def probe() -> None:
    def twice(x: torch.Tensor) -> list[torch.Tensor]:
        return [torch.randn_like(x) * x, torch.randn_like(x) * x]

    assert_compiles(twice, (torch.ones(4, requires_grad=True),))


PATCH = Patch(
    id="torch_api.repeated_draws",
    summary="Keep two equal calls of `randn_like`, `uniform_` and the like from being merged into one",
    torch="2.5-2.13",
    native="2.14-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
