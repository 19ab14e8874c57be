"""`cond` and `while_loop` fail on a subgraph in which one operator writes to a list of tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from dynamo_polyfills.hooks.schemas import Operation


def write_one_by_one(node: Node, operations: list[Operation]) -> None:
    """Change a node that is a call of such an operator."""
    for called in (each.operator for each in operations if each.operator.namespace == "aten"):
        arguments = called._schema.arguments
        places = [
            place for place, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
        ]
        is_list = any(isinstance(arguments[place].type, torch.ListType) for place in places)
        if is_list and getattr(node.target, "__name__", "").partition(".")[0] == called._opname:
            node.target, node.args = out_of_place, (called._opname.removesuffix("_"), places, *node.args)


def out_of_place(name: str, places: list[int], /, *args: Any, **kwargs: Any) -> Any:
    """`_foreach_add_(xs, 1)` as `for x, new in zip(xs, _foreach_add(xs, 1)): x.copy_(new)`."""
    # Out of place, these two have no derivative, and the third has a wrong one.
    if name == "_foreach_zero":
        return [target.zero_() for target in args[0]]
    if name == "_foreach_copy":
        return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
    if name == "_foreach_addcdiv":
        given = next(iter((*args[3:], *kwargs.values())), 1)
        scales = given if isinstance(given, (list, tuple, torch.Tensor)) else [given] * len(args[0])
        return [x.add_(scale * y / z) for x, y, z, scale in zip(*args[:3], scales, strict=True)]
    targets = pytree.tree_leaves(kwargs.pop("out", None) or [args[place] for place in places])
    if torch.is_grad_enabled():  # The backward pass may need the old values.
        args = pytree.tree_map(lambda arg: arg.clone() if any(arg is each for each in targets) else arg, args)
    values = pytree.tree_leaves(getattr(torch.ops.aten, name)(*args, **kwargs))
    return [target.copy_(value) for target, value in zip(targets, values, strict=True)]
