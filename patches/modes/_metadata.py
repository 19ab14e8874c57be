"""Checks at run time that a dispatch mode leaves tensors as the trace expects them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node


def is_about_sizes(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), (torch.Size, torch.SymInt, torch.SymBool, int))


def insert_checks(graph: Graph, in_blocks: set[Node], pieces: list[Node]) -> None:
    """Python code was traced for one shape and type of each result, and the pieces for one layout."""
    symbols = [node for node in graph.nodes if node.op == "placeholder" and is_about_sizes(node)]
    for node in [node for node in graph.nodes if node in in_blocks]:
        if isinstance(example := node.meta.get("example_value"), torch.Tensor):
            with graph.inserting_after(node):
                graph.call_function(_checker(node.name, example, symbols), (node, *symbols))
    for node in pieces:
        layouts = {
            index: _evaluator(example.stride(), symbols)
            for index, arg in enumerate(node.args)
            if arg in in_blocks and _is_dense(example := arg.meta.get("example_value"))
        }
        if layouts:
            node.target.compiled = _with_layouts(node.target.compiled, layouts, len(symbols))


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _evaluator(numbers: Any, symbols: list[Node]) -> Callable[..., tuple[int | None, ...]]:
    """Maps the values of the graph's symbols to those of `numbers`. None stands for a data-dependent one."""
    names = [_expression(symbol.meta["example_value"]) for symbol in symbols]
    expressions = list(map(_expression, numbers))

    @functools.lru_cache(256)
    def evaluate(*values: int) -> tuple[int | None, ...]:
        known: list[Any] = [
            e if type(e) is int else e.subs(dict(zip(names, values, strict=True))) for e in expressions
        ]
        return tuple(int(e) if type(e) is int or e.is_number else None for e in known)

    return evaluate


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def _checker(name: str, example: torch.Tensor, symbols: list[Node]) -> Callable[..., None]:
    dtype, device = example.dtype, example.device.type
    shape_for = _evaluator(example.shape, symbols) if _is_dense(example) else None

    def check_result(tensor: torch.Tensor, *values: int) -> None:
        shape = shape_for and shape_for(*values)
        fits = shape is None or (
            len(shape) == tensor.dim()
            and all(want in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
        )
        if not fits or tensor.dtype != dtype or tensor.device.type != device:
            raise RuntimeError(
                f"dynamo-polyfills: under a dispatch mode, `{name}` is a {tensor.dtype} tensor of shape "
                f"{tuple(tensor.shape)} on {tensor.device}, but the region was compiled for {dtype}, {shape} "
                f"and {device}. Enter a mode that changes these around the compiled call"
            )

    return check_result


def _with_layouts(piece: Callable[..., Any], layouts: dict[int, Any], symbols: int) -> Callable[..., Any]:
    """Real kernels and modes may choose other strides than the fake kernels did."""

    def run(*inputs: Any) -> Any:
        copies = {}
        for index, strides_for in layouts.items():
            tensor, strides = inputs[index], strides_for(*inputs[:symbols])
            pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
            if None not in strides and any(size > 1 and got != want for size, got, want in pairs):
                copy = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
                copies[index] = (copy, _version(copy))
        results = piece(*(copies[i][0] if i in copies else value for i, value in enumerate(inputs)))
        for index, (copy, version) in copies.items():
            if version is None or _version(copy) != version:
                inputs[index].copy_(copy)
        return results

    return run


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
