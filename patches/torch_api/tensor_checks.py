"""`torch._check_tensor_all` reads its tensor inside one node of the graph, where Dynamo loses track of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, fixes, retry
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _check_with(error_type: type[Exception], cond: torch.Tensor, message: Any = None) -> None:
    if cond.dtype != torch.bool:
        raise TypeError(f"the condition of a check is a tensor of {cond.dtype}, and not of torch.bool")
    if error_type is RuntimeError and message is None:
        torch._check(cond.all().long().item() >= 1)  # Torch 2.6 and 2.7 drop the check of an equality.
    elif not cond.all():
        raise error_type("a check on a tensor failed" if message is None else message())


def _check(cond: torch.Tensor, message: Any = None) -> None:
    _check_with(RuntimeError, cond, message)


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    yield calls.redirect(torch._check_tensor_all, _check)
    yield calls.redirect(torch._check_tensor_all_with, _check_with)


def _concerned(failure: retry.Failure) -> bool:
    # The failure may show only at the next operator, by which time the check's frame has ended.
    nodes = [node for frame in failure.frames[:1] for node in frame.tracer.output.graph.nodes]
    checks = (torch._check_tensor_all, torch._check_tensor_all_with)
    named = any(check.__name__ in frame.code.co_names for frame in failure.frames[:1] for check in checks)
    return named or any(node.target in checks for node in nodes)


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "reading the tensors of `torch._check_tensor_all` first", changes)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        torch._check_tensor_all(x > 0)
        return x + 1

    assert_compiles(program, (torch.ones(2),))


PATCH = Patch(
    id="torch_api.tensor_checks",
    summary="Check a condition on a tensor with `torch._check_tensor_all`",
    torch="2.5-2.12",
    native="2.13-2.16",
    apply=apply,
    probe=probe,
)
