"""`version.parse(torch.__version__) >= version.parse("2.5")` stops a trace at packaging's regular expression.

A `Version` never changes, so it is traced as a constant.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from packaging import version

from dynamo_polyfills.hooks import calls, queries, rules
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def apply() -> Iterator[Undo]:
    yield rules.constant_type(version.Version)
    yield calls.intercept(version.Version, queries.folded)
    yield calls.intercept(version.parse, queries.folded)


def probe() -> None:
    def shift(x: torch.Tensor, wanted: str) -> torch.Tensor:
        found = version.Version(version.parse(torch.__version__).base_version)
        return x + found.minor if found >= version.parse(wanted) else x

    assert_compiles(shift, (torch.ones(2), "2.5"), (torch.ones(2), "9.0rc1"))


PATCH = Patch(
    id="backends.versions",
    summary="Parse and compare versions with packaging.version",
    torch="2.5-2.12",
    native="2.13-2.16",
    apply=apply,
    probe=probe,
)
