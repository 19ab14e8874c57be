"""Whether a tensor requires grad on every path. A joined fake does if it does on any.

The answer is read from the autograd graph of the fakes, in which each join has left its verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import nodes
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import decline, line, notes, tensors


def is_certain(tx: Tracer, tensor: torch.Tensor) -> bool:
    """Whether the fake's `requires_grad` is eager's on every path."""
    if not tensor.requires_grad:
        return id(tensor) not in notes(tx).cut_off
    return _always_tracked(tx, edge(tensor))


def edge(tensor: torch.Tensor) -> Any:
    return tensor.grad_fn, tensor.output_nr


def _always_tracked(tx: Tracer, start: Any) -> bool:
    verdicts, pending, seen = notes(tx).verdicts, [start], set()
    while pending:
        if (step := pending.pop()) in verdicts:
            if verdicts[step]:
                return True
        elif step not in seen:
            seen.add(step)
            if not (parents := [each for each in getattr(step[0], "next_functions", ()) if each[0]]):
                return True
            pending += parents
    return False


def always(tx: Tracer, tensors: Iterable[torch.Tensor]) -> bool:
    return all(tensor.requires_grad and is_certain(tx, tensor) for tensor in tensors)


def note_join(tx: Tracer, joined: torch.Tensor, sides: list[torch.Tensor], is_always: bool) -> None:
    if joined.requires_grad:
        notes(tx).verdicts[edge(joined)] = is_always
    elif any(side.requires_grad or not is_certain(tx, side) for side in sides):  # Joined under `no_grad`.
        notes(tx).cut_off[id(joined)] = (joined, line(tx))


def note_write(tx: Tracer, tensor: torch.Tensor, before: Any) -> None:
    """A write on one path may have made it require grad. `before` is its edge, if it did already."""
    for each in (tensor, tensor._base) if tensor._is_view() else (tensor,):
        if each.grad_fn is not None and edge(each) != before:
            notes(tx).verdicts[edge(each)] = before is not None and _always_tracked(tx, before)


def note_unrelated(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    """Trace a node, and note the arguments that get no gradient from it, as `w` in `x.type_as(w)`."""
    if not torch.is_grad_enabled():
        note_untracked(tx, node)
        return stock()
    given = {
        arg: {edge(t) if t.grad_fn else id(t) for t in tensors(arg) if t.requires_grad}
        for arg in node.all_input_nodes
    }
    result, known = stock(), set[Any]().union(*given.values())
    does = nodes.behaviour(tx, node) if len(known) > 1 and nodes.is_plain_call(node) else None
    if does is None or does.writes or does.opaque or node in notes(tx).lowered:
        return result
    pending, seen = [edge(t) if t.grad_fn else id(t) for t in tensors(node) if t.requires_grad], set()
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            if step not in known and type(step) is tuple:
                parents = (each for each in step[0].next_functions if each[0])
                pending += [id(p.variable) if hasattr(p, "variable") else (p, place) for p, place in parents]
    notes(tx).unrelated.update((node, arg) for arg, edges in given.items() if edges.isdisjoint(seen))
    return result


def note_untracked(tx: Tracer, node: Node) -> None:
    """For a node under `no_grad`. What it writes to may require grad all the same."""
    notes(tx).unrelated.update((node, arg) for arg in node.all_input_nodes)


def check_use(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    if notes(tx).cut_off and torch.is_grad_enabled() and node not in notes(tx).lowered:
        refuse_cut_off(tx, [tensor for arg in node.all_input_nodes for tensor in tensors(arg)])
    return stock()


def refuse_cut_off(tx: Tracer, used: list[torch.Tensor]) -> None:
    for _, where in filter(None, map(notes(tx).cut_off.get, map(id, used))):
        decline(
            f"the data-dependent branch or loop at {where} picks a tensor that requires grad while grad mode "
            "is off, and its gradient would be lost. Detach it, or pick it with grad mode on."
        )
