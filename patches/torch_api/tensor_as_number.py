"""A 0-d tensor used as an index or a size is read inside the operator, where Dynamo loses track of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import calls, fixes, nodes, retry, tensors, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _padding

_READ = torch.ops.aten._local_scalar_dense.default


class _ReadInside(BaseException):
    """Gets past Dynamo's handlers, which would erase the node."""


def _is_integer(value: Any) -> bool:
    fake = value.meta.get("example_value") if isinstance(value, Node) else None
    return (
        isinstance(fake, torch.Tensor)
        and fake.dim() == 0
        and fake.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
        and getattr(fake, "constant", None) is None
    )


@nodes.only_computes
def number(tensor: torch.Tensor) -> Any:
    return tensor.item()


@nodes.only_computes
def position(source: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    """Counts from the front, so that `select` has no sign to guard on."""
    size = source.size(dim)
    found: Any = torch.where(index < 0, index.long() + size, index.long()).item()
    torch._check(found >= 0)
    torch._check(found < size)
    return found


def _dimensions(item: Any) -> int:
    """How many dimensions one part of an index consumes."""
    fake = item.meta["example_value"] if isinstance(item, Node) else item
    if isinstance(fake, torch.Tensor) and fake.dtype in (torch.bool, torch.uint8):
        return fake.dim()
    return 0 if fake is None or fake is Ellipsis or isinstance(fake, bool) else 1


def _select_first(tx: Tracer, node: Node) -> None:
    """Torch applies the integers of an index before its other parts, so they can become calls of `select`."""
    source, index = node.args[:2]
    items = list(index) if isinstance(index, tuple) else [index]
    while (place := next((place for place, item in enumerate(items) if _is_integer(item)), None)) is not None:
        from_the_end = any(other is Ellipsis for other in items[:place])
        dim = -sum(map(_dimensions, items[place:])) if from_the_end else sum(map(_dimensions, items[:place]))
        found = tensors.insert_before(tx, node, position, source, dim, items.pop(place))
        source = tensors.insert_before(tx, node, torch.select, source, dim, found)
        node.args = (source, tuple(items), *node.args[2:])


def _assign(call: calls.Call) -> Variable:
    proxies, _ = torch._dynamo.utils.proxy_args_kwargs(call.args, {})
    if not any(
        _is_integer(getattr(leaf, "node", None)) for leaf in torch.utils._pytree.tree_leaves(proxies[1])
    ):
        return call.stock()
    return variables.emit(call.tx, operator.setitem, call.args)


def _read_first(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    """Give each tensor that the operator reads a node of its own, and pass the number instead."""
    if node.target in ("item", "tolist", "__int__", "__index__", _READ, number, position):
        return stock()
    if node.target in (operator.getitem, operator.setitem) and torch.is_tensor(
        node.args[0].meta.get("example_value")
    ):
        _select_first(tx, node)
    candidates = {id(n.meta["example_value"]): n for n in node.all_input_nodes if _is_integer(n)}
    if not candidates:
        return stock()
    read: list[Node] = []

    def watch(op: Any, args: Any, kwargs: Any) -> None:
        if op is _READ and id(args[0]) in candidates:
            read.append(candidates[id(args[0])])
            raise _ReadInside

    try:
        with tensors.watching_operators(watch):
            return stock()
    except BaseException:  # Torch's argument parser may raise its own in place of ours.
        if not read:
            raise
    node.replace_input_with(read[0], tensors.insert_before(tx, node, number, read[0]))
    return _read_first(tx, node, stock)


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    yield tensors.intercept_nodes(_read_first)
    yield tensors.intercept_method("__setitem__", _assign)
    yield calls.intercept(torch.nn.functional.pad, _padding.pad)


def _concerned(failure: retry.Failure) -> bool:
    if failure.mentions(
        "PendingUnbackedSymbolNotFound", "extract specialized integer", "_local_scalar_dense"
    ):
        return True
    in_operator = any(word in frame.opname for frame in failure.frames[:1] for word in ("CALL", "SUBSCR"))
    return in_operator and failure.mentions("Could not guard on data-dependent")


def apply() -> Iterator[Undo]:
    yield fixes.when(
        _concerned, "reading 0-d tensors before the operators that use them as numbers", changes, rank=-5
    )


def probe() -> None:
    x = torch.rand(3, 2)
    assert_compiles(lambda x, n: x[n - 1] * 2, (x, torch.tensor(0)), (x, torch.tensor(2)))


PATCH = Patch(
    id="torch_api.tensor_as_number",
    summary="Use a computed 0-d tensor as an index, a size or an amount of padding",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
