"""Brings an arm's writes back to the tensors outside it, and works out on which paths they happen.

The operators work on copies, so `if c: w.add_(1)` becomes `w.copy_(cond(c, ...))`. Where `c` is false that
changes no value. It must not count as a write either, or a backward pass that has saved `w` would fail.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _tracking
from ._graph import call, decline, fake, ledger, notes, tensors
from ._logic import Condition
from ._predicate import flag
from ._region import Region


def conditions(tx: Tracer, tracer: Any) -> dict[int, Condition]:
    """When one graph writes to each storage."""
    logic, backs = notes(tx).logic, notes(tx).ledgers[tracer].write_backs
    found: dict[int, Condition] = collections.defaultdict(bool)
    for node in tracer.graph.nodes:
        for key in nodes.behaviour(tx, node).writes:
            found[key] = logic.either(found[key], backs.get(node, True))
    return found


def note_backward(tx: Tracer, region: Region) -> None:
    """The region's backward pass has copies of its operands, where eager's has the tensors themselves.

    That shows if one is later written to through `.data`, which autograd does not notice.
    """
    used = set[int]()
    for node in region.nodes:
        if nodes.behaviour(tx, node).writes & used & notes(tx).unversioned:
            _refuse_late_write()
        if any(tensor.requires_grad for tensor in tensors(node)):
            used |= nodes.storages([*map(fake, node.all_input_nodes)])
    notes(tx).kept_for_backward |= used - region.written


def watch_data(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    result = stock()
    if node.target is torch._C._autograd._get_data_attr:
        notes(tx).unversioned |= nodes.storages(node)
    check_late_write(tx, node)
    return result


def check_late_write(tx: Tracer, node: Node) -> None:
    if (watched := notes(tx).unversioned & notes(tx).kept_for_backward) and watched & nodes.behaviour(
        tx, node
    ).writes:
        _refuse_late_write()


def _refuse_late_write() -> NoReturn:
    decline(
        "a tensor is written to through `.data` after a data-dependent branch or loop has used it, and the "
        "backward pass would see the old values. Write to it first, or after the backward pass."
    )


def write_back(tx: Tracer, target: Proxy, value: Variable, when: Condition) -> None:
    tensor = fake(target)
    base, before = tensor._base if tensor._is_view() else tensor, _tracking.edge(tensor)
    is_always = _tracking.always(tx, [tensor])
    is_leaf = base.is_leaf and base.requires_grad  # Then it was changed under no_grad.
    if variables.is_export(tx) or tx.output.current_tracer.parent is not None:
        if is_leaf and torch.is_grad_enabled():
            target, value = call(tx, "detach", target), call(tx, "detach", value)
        copy = call(tx, "copy_", target, value)
    else:
        is_written = None if when is True else flag(tx, when, ledger(tx).flags)
        copy = call(tx, copy_if, target, value, is_written, tensor.requires_grad and not is_leaf)
    ledger(tx).write_backs[copy.as_proxy().node] = when
    _tracking.note_write(tx, tensor, before if is_always else None)


@nodes.only_computes
def copy_if(target: torch.Tensor, value: torch.Tensor, is_written: Any, has_history: bool) -> torch.Tensor:
    """A backend that traces this gets the copy on every path, and the epilogue resets the version."""
    is_traced = type(is_written) is not torch.Tensor or torch.fx.experimental.proxy_tensor.get_proxy_mode()
    # With grad mode on, AOTAutograd 2.11 writes another tensor's values through a parameter's `detach()`.
    with torch.set_grad_enabled(has_history and torch.is_grad_enabled()):
        return target.copy_(value) if is_traced or is_written else target
