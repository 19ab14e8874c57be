"""How the outputs of a region relate to its inputs: which they alias, and where their gradients go."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import nodes, schemas, variables
from dynamo_polyfills.hooks.tensors import here
from dynamo_polyfills.hooks.variables import Tracer

from . import _aliases, _ordering, _predication, _symbols, _writes
from ._gradients import Flow
from ._graph import call, decline, fake, notes, storage, tensors
from ._logic import Condition
from ._region import Region

Row = list[tuple[Any, Condition]]
"""Sources, each with the condition in the region under which it counts. A node is an input of the region."""


def is_differentiable(values: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        tensor.requires_grad for value in values for tensor in tensors(value)
    )


def gradient_rows(tx: Tracer, region: Region, outputs: list[Node]) -> list[Row]:
    if variables.is_export(tx) or not is_differentiable(outputs):
        return [[] for _ in outputs]
    _writes.note_backward(tx, region)
    flow = Flow(tx, region.tracer)
    return [list(flow.sources(node)) for node in outputs]


def check_repeatable(tx: Tracer, region: Region, outputs: list[Node]) -> None:
    """If any output of its branch or loop needs a gradient, the backward pass runs the region again."""
    if variables.is_export(tx) or not is_differentiable(outputs):
        return
    does = nodes.behaviour(tx, *region.nodes)
    if does.draws:
        decline(
            f"a data-dependent branch or loop draws random numbers ({does.draws}) and needs a gradient. "
            "The backward pass would draw others. Draw them before it, or run it under `torch.no_grad()`."
        )
    if does.opaque:
        decline(
            f"a data-dependent branch or loop needs a gradient, so the backward pass would run {does.opaque} "
            "a second time, and that may have side effects. Call it outside."
        )
    for called in (each.operator for node in region.nodes for each in nodes.operations(tx, node)):
        if schemas.is_ordered(called):
            decline(
                "a data-dependent branch or loop needs a gradient, which this torch cannot take past "
                f"{called}. Call it outside, or use the `_ex` form of a `torch.linalg` function."
            )


def identity_row(tx: Tracer, region: Region, output: Node, earlier: dict[int, int]) -> tuple[Row, bool]:
    """Which tensors an output is, and whether that covers every way in which it may share their memory.

    An integer source is the index of an earlier output, which `earlier` holds by the id of its fake.
    """
    inputs = {id(fake(node)): node for node in region.tracer.graph.nodes if node.op == "placeholder"}
    outside = {storage(tensor) for node in inputs.values() for tensor in tensors(node)}
    with region.entered():
        found = _aliases.origins(tx, torch.fx.Proxy(output, region.tracer))
    row: Row = []
    is_complete = all(_aliases.is_tracked(tx, fake(tensor)) for tensor, _ in found)
    for tensor, when in found:
        if id(fake(tensor)) in inputs:
            row.append((inputs[id(fake(tensor))], when))
        elif id(fake(tensor)) in earlier:
            row.append((earlier[id(fake(tensor))], when))
        elif storage(fake(tensor)) in outside:
            view = _hoist(tx, region, tensor.node)
            row += [] if view is None else [(here(tx, view), when)]
            is_complete &= view is not None
    return row, is_complete


def _hoist(tx: Tracer, region: Region, node: Node) -> Any:
    """The same view of a tensor from outside, taken outside."""
    if node.op == "placeholder":
        return region.captures.get(node)
    is_view = isinstance(fake(node), torch.Tensor) and node.all_input_nodes
    if not (is_view and nodes.can_run_anyway(tx, node)) or _symbols.is_unbacked(fake(node)):
        return None
    base = node.all_input_nodes[0]
    if not isinstance(fake(base), torch.Tensor) or storage(fake(base)) != storage(fake(node)):
        return None
    if fake(base) is fake(node):
        return _hoist(tx, region, base)
    env = {arg: _hoist(tx, region, arg) for arg in node.all_input_nodes}
    return None if any(value is None for value in env.values()) else _predication.replay(tx, node, env)


def token(tx: Tracer, region: Region) -> Node | None:
    """An output that keeps the region's checks and effects alive, if it has any."""
    tokens = notes(tx).ledgers[region.tracer].tokens
    if not tokens and not any(_is_effect(tx, node) for node in region.nodes):
        return None
    _ordering.hold_back_checked_values(tx, region.tracer)
    with region.entered():
        result = call(tx, torch.scalar_tensor, False, dtype=torch.bool, device=_symbols.CPU)
        for other in tokens:
            result = call(tx, torch.logical_or, result, other)
    return result.as_proxy().node


def _is_effect(tx: Tracer, node: Node) -> bool:
    if str(getattr(node.target, "__name__", node.target)).startswith(("_check", "_assert")):
        return bool(set(node.all_input_nodes) - notes(tx).certain)
    does = nodes.behaviour(tx, node)
    return bool(does.opaque or does.checks or does.draws) or (
        isinstance(node.target, torch._ops.HigherOrderOperator) and not node.users
    )
