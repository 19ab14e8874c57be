"""`torch.equal`, `allclose` and `is_nonzero` return a Python bool, which stops a trace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, fixes, retry, tensors, variables
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _holds(truths: torch.Tensor) -> bool:
    return truths.all().long().item() == 1  # Early releases cannot read a boolean tensor.


def _equal(input: torch.Tensor, other: torch.Tensor) -> bool:
    if input.shape != other.shape:
        return False
    return _holds(input == other)


def _allclose(*args: Any, **kwargs: Any) -> bool:
    return _holds(torch.isclose(*args, **kwargs))


def _is_nonzero(input: torch.Tensor) -> bool:
    return _holds(input.reshape(()) != 0)


_TWINS: dict[str, Any] = {"equal": _equal, "allclose": _allclose, "is_nonzero": _is_nonzero}


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    for name, twin in _TWINS.items():
        yield calls.redirect(getattr(torch, name), twin)
        yield tensors.intercept_method(
            name, lambda call: variables.inline(call.tx, _TWINS[call.function], call.args, call.kwargs)
        )


def _concerned(failure: retry.Failure) -> bool:
    node = failure.operator()
    return node is not None and getattr(node.target, "__name__", node.target) in _TWINS


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "comparing tensors in the graph", changes)


def probe() -> None:
    def program(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + int(torch.equal(x, y)) + int(x.allclose(y, atol=0.5))

    assert_compiles(program, *((torch.ones(2), torch.full((2,), level)) for level in (1.0, 1.2, 2.0)))


PATCH = Patch(
    id="torch_api.comparisons",
    summary="Compare tensors with `equal`, `allclose` and `is_nonzero`",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
)
