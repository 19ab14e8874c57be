"""A distribution that validates its arguments calls `is_dependent`, which Dynamo skips."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributions import constraints, distribution, utils

from dynamo_polyfills.hooks import calls, fixes, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _is_dependent(constraint: Any) -> bool:
    return isinstance(constraint, type(constraints.dependent))


def _getattr(call: calls.Call) -> Variable | None:
    """Read from its class, a lazy property gives another object, which Dynamo can neither build nor guard."""
    if call.tx.f_code.co_filename != distribution.__file__:
        return None
    owner, name = call.args[:2]
    if not isinstance(getattr(owner, "value", None), type):
        return None
    found = inspect.getattr_static(owner.value, name.as_python_constant(), None)
    if not isinstance(found, utils.lazy_property):
        return None
    return variables.build(call.tx, found, variables.pin(call.tx, found))


def changes() -> Iterator[Undo]:
    yield calls.intercept(getattr, _getattr)
    yield calls.redirect(constraints.is_dependent, _is_dependent)


def apply() -> Iterator[Undo]:
    yield fixes.when(fixes.mentioning("is_dependent"), "tracing the checks of a distribution", changes)


def probe() -> None:
    assert_compiles(lambda x: x + constraints.is_dependent(constraints.positive), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.distributions",
    summary="Build a distribution that validates its arguments",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
