"""Dynamo traces with inference mode switched off, so it refuses to say whether the mode is on."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch.autograd import grad_mode

from dynamo_polyfills.hooks import calls, fixes, guards, queries, tensors, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def _nodes(tx: Tracer) -> list[torch.fx.Node]:
    """All nodes so far, those of the graphs that enclose the current one first."""
    nodes: list[torch.fx.Node] = []
    tracer = tx.output.current_tracer
    while tracer is not None:
        nodes, tracer = [*tracer.graph.nodes, *nodes], tracer.parent
    return nodes


def _mode_after(tx: Tracer, outer: bool, nodes: list[torch.fx.Node]) -> Variable:
    entered = []
    for node in nodes:
        if node.target is grad_mode._enter_inference_mode:
            entered.append(bool(node.args[0]))
        elif node.target is grad_mode._exit_inference_mode:
            entered.pop()
    if not entered:
        queries.guard(tx, torch.is_inference_mode_enabled)
    return variables.constant(entered[-1] if entered else outer)


def _is_inference(outer: bool, call: calls.Call) -> Variable:
    """A tensor is of the kind that its memory was when it was allocated."""
    tx, fake = call.tx, variables.example(*call.args, *call.kwargs.values())
    nodes = _nodes(tx)
    first = next(n for n in nodes if tensors.share_storage(fake, n.meta.get("example_value")))
    if "grapharg" in first.meta:
        return variables.constant(guards.answer(tx, torch.is_inference, first.meta["grapharg"].source))
    if first.op not in ("call_function", "call_method"):
        variables.decline("the origin of this tensor is unknown. Call is_inference() outside the region")
    return _mode_after(tx, outer, nodes[: nodes.index(first)])


def changes() -> Iterator[Undo]:
    outer = torch.is_inference_mode_enabled()  # This runs before Dynamo switches it off.
    yield calls.intercept(
        torch.is_inference_mode_enabled, lambda call: _mode_after(call.tx, outer, _nodes(call.tx))
    )
    yield calls.intercept(torch.is_inference, functools.partial(_is_inference, outer))
    yield tensors.intercept_method("is_inference", functools.partial(_is_inference, outer))


def apply() -> Iterator[Undo]:
    yield fixes.when(fixes.mentioning("is_inference"), "guarding on inference mode", changes)


def probe() -> None:
    def scenario(wrap):  # type: ignore[no-untyped-def]
        x, step = torch.ones(2), wrap(lambda x: x + 1 if torch.is_inference_mode_enabled() else x - 1)
        with torch.no_grad():
            outside = step(x)
        with torch.inference_mode():
            return outside, step(x)

    assert_scenario(scenario)


PATCH = Patch(
    id="torch_api.inference_mode",
    summary="Ask whether inference mode is on, and whether a tensor is an inference tensor",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
