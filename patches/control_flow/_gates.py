"""The functions that a graph calls to stop gradients. AOTAutograd traces through them, leaving `where`.

A region cannot know which of its results the program goes on to use. The gradient does not tell: an unused
result gets zeros, but so may a used one. So each result has a marker, a scalar zero whose gradient says it.

    def arm(x):                                 y, y_marker, z, z_marker = cond(...)
        y, z = gate(x).sqrt(), gate(x) * 2      y = y - signal(y_marker)
        return y, tap(y), z, tap(z)             z = z - signal(z_marker)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dynamo_polyfills.hooks import nodes
from dynamo_polyfills.hooks.operators import define

from ._logic import Steps

Answers = dict[int, torch.Tensor]
"""The values of a graph's predicates, and in the backward pass whether each of its results was used."""
Test = tuple[Steps, int]
"""A condition on the answers: a `_logic.program`, and the place of its result."""


@functools.cache
def kept_copy() -> Any:
    """A `clone` that is not fused, nor made again in the backward pass from an overwritten input."""
    copy = define("kept_copy(Tensor tensor) -> Tensor", _clone, _clone, pure=True, capturable=True)
    torch.library.register_autograd(copy, lambda _, gradient: gradient)
    return copy


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


@nodes.only_computes
def no_answers() -> Answers:
    return {}


@torch.fx.node.has_side_effect
@nodes.only_computes
def answer(predicate: torch.Tensor, answers: Answers, index: int) -> None:
    """A gate may lie earlier in the graph than the predicates that it depends on."""
    answers[index] = predicate


@nodes.only_computes
def tap(result: torch.Tensor, answers: Answers, index: int) -> torch.Tensor:
    """The marker of a result. It depends on the result only so that it gets a gradient."""
    none_of_it = result.unsqueeze(0)[:0].sum()
    marker = (none_of_it.real if result.is_complex() else none_of_it).float()
    return _on_backward(marker, lambda gradient: answers.update({index: gradient != 0}))


@nodes.only_computes
def signal(marker: torch.Tensor, answers: Answers | None = None, test: Test = ((), 1)) -> torch.Tensor:
    """Gives the marker a gradient of one if `test` holds, and else of zero."""
    return _on_backward(marker, lambda gradient: _holds(test, answers or {}, gradient).to(gradient.dtype))


@nodes.only_computes
def gate(tensor: torch.Tensor, answers: Answers, test: Test) -> torch.Tensor:
    return _on_backward(tensor, lambda gradient: torch.where(_holds(test, answers, gradient), gradient, 0))


def _holds(test: Test, answers: Answers, like: torch.Tensor) -> torch.Tensor:
    values = [like.new_full((), truth, dtype=torch.bool) for truth in (False, True)]
    for atom, then, otherwise in test[0]:
        values.append(
            torch.where(answers.get(atom, values[0]).to(like.device), values[then], values[otherwise])
        )
    return values[test[1]]


@nodes.only_computes
def with_dense_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """`cond` refuses a gradient that shares memory with another, or has the zero strides of a sum's."""
    return _on_backward(tensor, lambda gradient: gradient.clone(memory_format=torch.contiguous_format))


def _on_backward(tensor: torch.Tensor, hook: Callable[[torch.Tensor], Any]) -> torch.Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda gradient: None if gradient is None else hook(gradient))
    return view
