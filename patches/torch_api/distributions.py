"""A distribution that validates its arguments calls `is_dependent`, which Dynamo skips."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributions import constraints

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _fixes


def _is_dependent(constraint: Any) -> bool:
    return isinstance(constraint, type(constraints.dependent))


def changes() -> Iterator[Undo]:
    yield calls.redirect(constraints.is_dependent, _is_dependent)


def apply() -> Iterator[Undo]:
    yield _fixes.when(_fixes.mentioning("is_dependent"), "tracing the checks of a distribution", changes)


def probe() -> None:
    assert_compiles(lambda x: x + constraints.is_dependent(constraints.positive), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.distributions",
    summary="Build a distribution that validates its arguments",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
