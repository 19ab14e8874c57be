"""NumPy divides `int64` values in `float64`. Torch's imitation of it does so in `float32`.

The same goes for `np.sqrt` and the other functions that turn integers into floats. A program that stock torch
compiles keeps its graph, so this acts only in a retry.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from dynamo_polyfills.hooks import tensors
from dynamo_polyfills.hooks.variables import Tracer


def widen(tx: Tracer, node: torch.fx.Node, function: Callable[..., Any]) -> None:
    """Turn the node's integers into the floats in which NumPy's `function` would compute."""
    numpy = sys.modules["numpy"]
    is_ufunc = isinstance(function, numpy.ufunc) and function.nin == len(node.args)
    if node.kwargs or not (is_ufunc or function is operator.truediv):
        return
    values = torch.fx.map_arg(node.args, lambda arg: arg.meta.get("example_value"))
    samples = [_one_like(numpy, value) for value in values]
    if any(sample is None for sample in samples):
        return
    try:
        with numpy.errstate(all="ignore"):
            result = function(*samples)
            function(*(numpy.asarray(sample, result.dtype) for sample in samples))
    except (AttributeError, TypeError):  # It has several results, or takes integers only.
        return
    if result.dtype.kind == "f":
        dtype = getattr(torch, result.dtype.name)
        node.args = tuple(_as_float(tx, node, arg, dtype) for arg in node.args)


def narrow(tx: Tracer, node: torch.fx.Node, from_numpy: list[bool]) -> None:
    """Beside a tensor, a `float64` scalar of NumPy's counts as a Python float and does not set the dtype."""
    values = torch.fx.map_arg(node.args, lambda arg: arg.meta.get("example_value"))
    if node.kwargs or sorted(from_numpy) != [False, True] or not all(map(torch.is_tensor, values)):
        return
    place = from_numpy.index(True)
    scalar, other = values[place], values[1 - place]
    if scalar.dim() == 0 and scalar.dtype == torch.float64:
        dtype = torch.result_type(other, 1.0)
        if dtype != torch.result_type(other, scalar):
            node.update_arg(place, _as_float(tx, node, node.args[place], dtype))


def _one_like(numpy: Any, value: Any) -> Any:
    """An integer that NumPy promotes as it does `value`, or None if that is no integer."""
    if isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex()):
        return numpy.ones((1,) * value.dim(), str(value.dtype).removeprefix("torch."))
    return 1 if isinstance(value, (int, torch.SymInt)) else None


def _as_float(tx: Tracer, node: torch.fx.Node, arg: Any, dtype: torch.dtype) -> Any:
    if isinstance(arg, torch.fx.Node) and isinstance(arg.meta["example_value"], torch.Tensor):
        return tensors.insert_before(tx, node, torch.ops.aten.to.dtype, arg, dtype)
    return (
        tensors.insert_before(tx, node, torch.sym_float, arg)
        if isinstance(arg, torch.fx.Node)
        else float(arg)
    )
