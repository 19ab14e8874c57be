"""Assertions for probes and tests. Eager mode is the oracle in each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class NotApplicable(Exception):
    """The probe's program does not run in eager mode on this torch."""


def assert_compiles(fn: Callable[..., Any], *calls: tuple[Any, ...], **options: Any) -> None:
    """`fn` compiles whole and matches eager on each tuple of arguments in turn. Options: `cross_check`'s."""
    from .comparison import cross_check

    cross_check(fn, *calls[0], then=calls[1:], **options).raise_if_different()


def assert_scenario(scenario: Callable[[Callable[[Any], Any]], Any], **options: Any) -> None:
    """`scenario(wrap)` returns the same whether `wrap` compiles a function whole or leaves it alone."""
    options = {"fullgraph": True, "backend": "aot_eager", **options}
    want = scenario(lambda fn: fn)
    assert_same(scenario(lambda fn: torch.compile(fn, **options)), want)


def assert_exports(fn: Callable[..., Any], *calls: tuple[Any, ...], **options: Any) -> Any:
    """`fn` exports on the first arguments, and that program matches eager on all. Returns the program."""
    from .observation import private_copy

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.fn = private_copy(fn)

        def forward(self, *args: Any) -> Any:
            return self.fn(*args)

    program = torch.export.export(Model(), private_copy(calls[0]), **options)
    exported, eager = program.module(), Model()
    for args in calls:
        mine, theirs = private_copy(args), private_copy(args)
        assert_same((exported(*mine), mine), (eager(*theirs), theirs))
    return program


def assert_same(got: Any, want: Any) -> None:
    """Two nested values have the same structure, types and values."""
    from .comparison import mismatch
    from .observation import leaves

    for (path, mine), (expected, theirs) in zip(leaves("", got), leaves("", want), strict=False):
        if path != expected:
            raise AssertionError(f"compiled has {path} where eager has {expected}")
        if detail := mismatch(mine, theirs):
            raise AssertionError(f"result{path}: {detail}")
        if isinstance(mine, torch.Tensor) and mine.dtype != theirs.dtype:
            raise AssertionError(f"result{path}: compiled has {mine.dtype}, eager has {theirs.dtype}")
