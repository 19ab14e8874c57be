"""A `torch.Generator` can be neither passed to an operator, nor created or seeded, in a compiled region."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import fixes
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def changes() -> Iterator[Undo]:
    from . import _streams

    yield _streams.install()


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning("Variable(Generator)", "_C.Generator", "Generator.", "torch.Generator")
    yield fixes.when(concerned, "passing each generator's state through the graph", changes)


def probe() -> None:
    def scenario(wrap):  # type: ignore[no-untyped-def]
        generator = torch.Generator().manual_seed(1)
        noise = wrap(lambda g: torch.randn(2, generator=g))
        return noise(generator), noise(generator), generator.get_state()

    assert_scenario(scenario)


PATCH = Patch(
    id="torch_api.generators",
    summary="Create, seed and draw from a `torch.Generator`, with eager's numbers",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
