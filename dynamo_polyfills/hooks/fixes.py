"""Short ways to offer a fix to `retry`, and to write its changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from ..patch import Undo
from . import retry, truths
from .attributes import combine

Concern = Callable[[retry.Failure], bool]


def when(concerned: Concern, summary: str, changes: retry.Changes, rank: int = -10) -> Undo:
    """Retry under `changes` after a failure that is `concerned`.

    Such a fix answers one particular error, so by default it goes before the rewriting of control flow.
    """
    fix = retry.Fix(key=changes, summary=summary, changes=changes)
    return retry.register(lambda failure: fix if concerned(failure) else None, rank)


def mentioning(*phrases: str) -> Concern:
    return lambda failure: failure.mentions(*phrases)


def once_stock_fails(summary: str) -> bool:
    """For a handler that is always in place: whether this is a retry. If not, a failure will earn one."""
    if not retry.in_force():
        retry.wish(retry.Fix(summary, summary))
    return bool(retry.in_force())


def active(changes: retry.Changes) -> bool:
    """Whether the attempt that this thread is making runs under these changes."""
    return any(fix.changes is changes for fix in retry.in_force())


def setting(**values: bool) -> Undo:
    """Change those of these `torch._dynamo.config` settings that this release has."""
    config, stack = torch._dynamo.config, contextlib.ExitStack()
    stack.enter_context(config.patch({name: on for name, on in values.items() if hasattr(config, name)}))
    return stack.close


def data_dependent_sizes() -> Undo:
    return combine(
        [setting(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True), truths.install()]
    )


def switch_on(name: str) -> retry.Fix:
    """The fix that turns on one setting for this compile alone."""

    def changes() -> Iterator[Undo]:
        yield setting(**{name: True})

    return retry.Fix(name, f"turning on {name}", changes)
