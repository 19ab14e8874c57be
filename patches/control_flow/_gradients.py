"""Autograd never visits what the path taken did not use. A graph does, with a gradient of zero.

That turns a gradient of `None` into zeros, and an infinite derivative into NaN. So this works out when
each tensor is reached, and stops gradients wherever they leave a part of the graph that was not.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _gates
from ._graph import call, fake, ledger, notes, storage, tensors
from ._logic import Condition, Decision, program


class Flow:
    """The differentiable edges of one graph. Views and in-place results count as their base."""

    def __init__(self, tx: Tracer, tracer: Any) -> None:
        self.logic, self.graph, self.ledger = notes(tx).logic, tracer.graph, notes(tx).ledgers[tracer]
        self.arrived, self.lowered = notes(tx).arrivals, notes(tx).lowered
        self.inputs = [n for n in self.graph.nodes if n.op in ("placeholder", "get_attr") and _keys(n)]
        self.edges: dict[Node, list[tuple[Node, Condition]]] = {}
        for node in self.graph.nodes:
            if node in self.ledger.links:
                self.edges[node] = [(source.node, when) for source, when in self.ledger.links[node]]
            elif node.op.startswith("call") and node not in self.ledger.entries and _keys(node):
                args = (arg for arg in node.all_input_nodes if (node, arg) not in notes(tx).unrelated)
                self.edges[node] = [(arg, True) for arg in args if _keys(arg) - _keys(node)]

    def reach(self, seeds: dict[Node, Condition]) -> tuple[dict[int, Condition], dict[Node, Condition]]:
        """When the gradient of the seeds arrives at each tensor, and when it passes through each node."""
        either = self.logic.either
        reached: dict[int, Condition] = collections.defaultdict(bool)
        for node, when in seeds.items():
            reached.update({key: either(reached[key], when) for key in _keys(node)})
        passes: dict[Node, Condition] = {}
        for node in reversed(self.edges):
            passes[node] = self.logic.any(reached[key] for key in _keys(node))
            for source, when in self.edges[node] if passes[node] is not False else ():
                for key in _keys(source):
                    reached[key] = either(reached[key], self.logic.both(passes[node], when))
        return reached, passes

    def sources(self, output: Node) -> list[tuple[Node, Condition]]:
        """The inputs that a gradient of `output` arrives at."""
        return [(node, when) for node, when in self.arrivals({output: True}) if when is not False]

    def arrivals(self, seeds: dict[Node, Condition]) -> list[tuple[Node, Condition]]:
        reached, _ = self.reach(seeds)
        return [(node, reached[min(_keys(node))]) for node in self.inputs]

    def requires_grad(self, outputs: list[Node]) -> list[Condition]:
        """When each output would require grad in eager mode."""
        # A fake tensor only says whether it requires grad by now, which may be from a write on one path.
        state: dict[int, Condition] = collections.defaultdict(bool)
        given = [node for node in self.inputs if node not in self.arrived or self.arrived[node].requires_grad]
        state.update({key: True for node in given for key in _keys(node)})
        for node, sources in self.edges.items():
            found = [self.logic.both(state[key], when) for arg, when in sources for key in _keys(arg)]
            is_new_leaf = any(tensor.is_leaf and tensor.requires_grad for tensor in tensors(node))
            state.update({key: self.logic.any([*found, state[key], is_new_leaf]) for key in _keys(node)})
        return [state[min(_keys(node))] if _keys(node) else True for node in outputs]

    def add_gates(
        self, outputs: list[Node], *, is_region: bool, always_tap: bool = False
    ) -> dict[Node, Node]:
        """Returns the marker of each output that needs one, as `_gates` describes."""
        seeds: dict[Node, Condition] = {node: True for node in outputs if _keys(node)}
        if is_region and (len(seeds) > 1 or always_tap):
            seeds = {node: self.logic.atom(node) for node in seeds}
        reached, passes = self.reach(seeds)
        signals = {
            node: self.logic.any(reached[key] for key in _keys(used))
            for node, used in self.ledger.signals.items()
        }
        if is_region:
            reached.update({key: True for node in self.inputs for key in _keys(node)})
        idle = self._feeding_joins()
        gates = [
            (node, source, passes[node])
            for node in passes.keys() - self.ledger.links.keys()
            for source, _ in self.edges[node]
            if any(reached[key] is not passes[node] for key in _keys(source))
            if isinstance(passes[node], Decision) or (passes[node] is False and node in idle)
        ]
        for entry, results in self.ledger.entries.items():
            if isinstance(when := self.logic.any(passes.get(result, False) for result in results), Decision):
                gates += [(entry, source, when) for source in entry.all_input_nodes if _keys(source)]
        order = {node: index for index, node in enumerate(self.graph.nodes)}
        gates = [gate for gate in gates if isinstance(fake(gate[1]), torch.Tensor)]
        gates.sort(key=lambda gate: (order[gate[0]], order[gate[1]]))
        signals = {node: when for node, when in signals.items() if when is not True}
        return self._insert(gates, signals, [*seeds] * always_tap)

    def _feeding_joins(self) -> set[Node]:
        """The user's nodes ahead of a join. That gives each operand a gradient, if only of zeros."""
        found = set(self.ledger.entries)
        for node in reversed(self.graph.nodes):
            found.update(node.all_input_nodes if node in found else ())
        return found - self.lowered

    def _insert(
        self, gates: list[Any], signals: dict[Node, Condition], tapped: list[Node]
    ) -> dict[Node, Node]:
        if not (gates or signals or tapped):
            return {}
        graph, atoms = self.graph, {node: index for index, node in enumerate(tapped)}

        def test(when: Condition) -> _gates.Test:
            steps, places = program([when], lambda predicate: atoms.setdefault(predicate, len(atoms)))
            return steps, places[when]

        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            answers = graph.call_function(_gates.no_answers)
        for node, source, when in gates:
            with graph.inserting_before(node):
                node.replace_input_with(source, _like(fake(source), _gates.gate, source, answers, test(when)))
        for node, when in signals.items():
            node.args = (node.args[0], answers, test(when))
        markers = {}
        for predicate, index in atoms.items():
            if isinstance(predicate, Node):
                with fake(predicate).fake_mode:
                    like = _gates.tap(fake(predicate), {}, index)
                markers[predicate] = _like(like, _gates.tap, predicate, answers, index)
            else:
                graph.call_function(_gates.answer, (predicate.as_proxy().node, answers, index))
        return markers


def tie(tx: Tracer, result: Variable, marker: Variable) -> Variable:
    """The same result, whose use the backward pass reports through its marker."""
    sent = call(tx, _gates.signal, marker)
    tied = call(tx, torch.sub, result, call(tx, "to", sent, fake(result).dtype))
    ledger(tx).signals[sent.as_proxy().node] = tied.as_proxy().node
    return tied


def _keys(node: Node) -> set[int]:
    """Identifies the differentiable tensors that a node makes or writes to."""
    is_store = getattr(node.target, "__name__", node.target) in ("setitem", "__setitem__")
    return {storage(tensor) for tensor in tensors(node.args[0] if is_store else node) if tensor.requires_grad}


def _like(value: torch.Tensor, target: Any, source: Node, *args: Any) -> Node:
    node = source.graph.call_function(target, (source, *args))
    node.meta["example_value"] = value
    return node
