"""Brings an arm's writes back to the tensors outside it, and works out on which paths they happen.

The operators work on copies, so `if c: w.add_(1)` becomes `w.copy_(cond(c, ...))`. Where `c` is false that
changes no value. It must not count as a write either, or a backward pass that has saved `w` would fail.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.fx import Proxy

from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _tracking
from ._graph import call, fake, ledger, notes
from ._logic import Condition
from ._predicate import flag


def conditions(tx: Tracer, tracer: Any) -> dict[int, Condition]:
    """When one graph writes to each storage."""
    logic, backs = notes(tx).logic, notes(tx).ledgers[tracer].write_backs
    found: dict[int, Condition] = collections.defaultdict(bool)
    for node in tracer.graph.nodes:
        for key in nodes.behaviour(tx, node).writes:
            found[key] = logic.either(found[key], backs.get(node, True))
    return found


def write_back(tx: Tracer, target: Proxy, value: Variable, when: Condition) -> None:
    tensor = fake(target)
    base, before = tensor._base if tensor._is_view() else tensor, _tracking.edge(tensor)
    is_always = _tracking.always(tx, [tensor])
    if base.is_leaf and base.requires_grad and torch.is_grad_enabled():  # It was changed under no_grad.
        target, value = call(tx, "detach", target), call(tx, "detach", value)
    if when is True or variables.is_export(tx) or tx.output.current_tracer.parent is not None:
        copy = call(tx, "copy_", target, value)
    else:
        copy = call(tx, copy_if, target, value, flag(tx, when, ledger(tx).flags))
    ledger(tx).write_backs[copy.as_proxy().node] = when
    _tracking.note_write(tx, tensor, before if is_always else None)


@nodes.only_computes
def copy_if(target: torch.Tensor, value: torch.Tensor, is_written: torch.Tensor) -> torch.Tensor:
    """A backend that traces this gets the copy on every path, and the epilogue resets the version."""
    is_traced = type(is_written) is not torch.Tensor or torch.fx.experimental.proxy_tensor.get_proxy_mode()
    return target.copy_(value) if is_traced or is_written else target
