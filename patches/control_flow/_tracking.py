"""Whether a tensor requires grad on every path. A joined fake does if it does on any.

The answer is read from the autograd graph of the fakes, in which each join has left its verdict.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import nodes
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import decline, fake, ledger, line, notes, storage, tensors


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


def note_sources(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    """Trace a node, and note which arguments each result passes a gradient to: not `w` in `x.type_as(w)`."""
    if not torch.is_grad_enabled():
        notes(tx).sources[node] = {}  # What it writes to may require grad all the same.
        return stock()
    given = {arg: _ends(tensors(arg)) for arg in node.all_input_nodes}
    result, known = stock(), set[Any]().union(*given.values())
    if len(known) > 1 and nodes.is_plain_call(node) and node not in notes(tx).lowered:
        does = nodes.behaviour(tx, node)
        written = [tensor for arg in given for tensor in tensors(arg) if storage(tensor) in does.writes]
        if getattr(node.target, "__name__", "").startswith("_foreach_"):
            notes(tx).sources[node] = _by_position(node, node.args[0] if written else tensors(node))
        elif not (does.opaque or any(tensor._is_view() for tensor in written)):
            found = notes(tx).sources[node] = collections.defaultdict(set)
            for tensor in (*tensors(node), *written):
                history = _history(tensor, known)
                found[storage(tensor)] |= {arg for arg in given if given[arg] & history}
    return result


def _by_position(node: Node, results: Any) -> dict[int, set[Node]]:
    """The results of a `_foreach_` operator share one autograd node, but each has its own arguments."""
    found: dict[int, set[Node]] = collections.defaultdict(set)
    for index, result in enumerate(results):
        for arg in (*node.args, *node.kwargs.values()):
            own = arg[index] if isinstance(arg, (list, tuple)) else arg
            found[storage(fake(result))] |= {own} if isinstance(own, Node) else set()
    return found


def _ends(given: list[torch.Tensor]) -> set[Any]:
    return {edge(tensor) if tensor.grad_fn else id(tensor) for tensor in given if tensor.requires_grad}


def _history(tensor: torch.Tensor, known: set[Any]) -> set[Any]:
    """The edges and leaves behind a tensor, as far as the known ones."""
    pending, seen = [*_ends([tensor])], set()
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            if step not in known and type(step) is tuple:
                parents = (each for each in step[0].next_functions if each[0])
                pending += [id(p.variable) if hasattr(p, "variable") else (p, place) for p, place in parents]
    return seen


def check_use(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    if node.target is torch.autograd.grad and ledger(tx).links:
        decline("autograd cannot follow a data-dependent branch or loop inside one graph. Call it outside.")
    result = stock()
    if notes(tx).cut_off and torch.is_grad_enabled() and node not in notes(tx).lowered:
        is_detached = getattr(node.target, "__name__", node.target) in ("detach", "_get_data_attr")
        if not is_detached and any(t.is_floating_point() or t.is_complex() for t in tensors(node)):
            refuse_cut_off(tx, [tensor for arg in node.all_input_nodes for tensor in tensors(arg)])
    return result


def refuse_cut_off(tx: Tracer, used: list[torch.Tensor]) -> None:
    for _, where in filter(None, map(notes(tx).cut_off.get, map(id, used))):
        decline(
            f"the data-dependent branch or loop at {where} picks a tensor that requires grad while grad mode "
            "is off, and its gradient would be lost. Detach it, or pick it with grad mode on."
        )
