"""How a fake tensor is laid out, read without adding a guard on its sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy
import torch

from . import _symbols

Order = tuple[int, ...]
"""The dimensions from outermost to innermost."""


def _plain(number: Any) -> Any:
    """A stride is made of `max(1, size)`, which differs from the size only where there are no elements."""
    return sympy.sympify(_symbols.expression(number)).replace(
        lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1,
        lambda part: part.args[1],
    )


def strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    """With None for those that address nothing."""
    sizes = [*map(_symbols.expression, tensor.shape)]
    pairs = zip(sizes, tensor.stride(), strict=True)
    return tuple(None if size == 1 or 0 in sizes else _plain(stride) for size, stride in pairs)


def offset(tensor: torch.Tensor) -> Any:
    return _symbols.expression(tensor.storage_offset())


def is_laid_out_like(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether both have no gaps and their dimensions in one order, whatever their sizes."""
    order = dense_order(other, exactly=False)
    return order is not None and _follows(tensor, order)


def _follows(tensor: torch.Tensor, order: Order) -> bool:
    found, step = strides(tensor), 1
    for dim in reversed(order):
        if found[dim] is not None and sympy.expand(found[dim] - step) != 0:
            return False
        step = step * _plain(tensor.shape[dim])
    return True


def dense_order(tensor: torch.Tensor, exactly: bool = True) -> Order | None:
    """The order of the dimensions, if there are no gaps.

    `exactly`, the strides have to be just those of a new tensor, even where they address nothing.
    """
    plain = tuple(range(tensor.dim()))
    if exactly and (_symbols.is_unbacked(tensor) or offset(tensor) != 0):
        return None
    sizes, steps = ([*map(_plain, numbers)] for numbers in (tensor.shape, tensor.stride()))
    if not exactly and _follows(tensor, plain):
        return plain
    order, step = [], 1  # type: ignore[var-annotated]
    while len(order) < tensor.dim():
        left = [dim for dim in plain if dim not in order]
        fitting = [dim for dim in left if steps[dim] == step or (sizes[dim] == 1 and not exactly)]
        if not fitting:
            return None
        order.insert(0, max(fitting, key=lambda dim: (sizes[dim] == 1, dim)))
        step = step * sizes[order[0]]
    if [dim for dim in order if sizes[dim] != 1] != [dim for dim in plain if sizes[dim] != 1]:
        return tuple(order)
    rows = zip(steps, steps[1:], sizes[1:], strict=False)
    return plain if all(outer == inner * size for outer, inner, size in rows) else None


class Recipe(NamedTuple):
    """A layout that a tensor can be copied into: an order of dimensions, or else fixed strides."""

    order: Order | None
    strides: tuple[int, ...] = ()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.order is None:
            return tensor.new_empty_strided(tensor.shape, self.strides).copy_(tensor)
        return torch.empty_permuted(tensor.shape, self.order, dtype=tensor.dtype, device=tensor.device).copy_(
            tensor
        )


def recipe(tensor: torch.Tensor) -> Recipe | None:
    """None if elements may share memory, or the gaps are not fixed."""
    if (order := dense_order(tensor, exactly=False)) is not None:
        return Recipe(order)
    if not all(type(number) is int for number in (*tensor.shape, *tensor.stride())):
        return None
    extent = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= extent:
            return None
        extent += stride * (size - 1)
    return Recipe(None, tensor.stride())
