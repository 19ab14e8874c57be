"""`if x.sum() > 0:` and `while error > tolerance:` stop `fullgraph=True` and export on every release."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import retry
from dynamo_polyfills.notices import warn
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _remedy

SWITCH = "DYNAMO_POLYFILLS_CONTROL_FLOW"


def _also_without_fullgraph() -> bool:
    typed = os.environ.get(SWITCH, "")
    word = typed.strip(" '\"").lower()
    if word not in ("", "fullgraph", "always"):
        warn(f"{SWITCH}={typed!r} is ignored. It can be 'fullgraph', the default, or 'always'.")
    return word == "always"


def apply() -> Iterator[Undo]:
    yield _remedy.follow_ups()
    yield retry.register(_remedy.convert, rank=10)
    yield retry.try_whole_first(_also_without_fullgraph)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        if x.sum() > 0:
            return x.cumsum(0)
        return x - 1

    assert_compiles(program, (torch.ones(2),), (-torch.ones(2),))


PATCH = Patch(
    id="control_flow.python",
    summary="Branch, loop and raise on tensor values",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
)
