"""Autograd never visits what the path taken did not use. A graph does, with a gradient of zero.

That turns a gradient of `None` into zeros, and an infinite derivative into NaN. So this works out when
each tensor is reached, and stops gradients wherever they leave a part of the graph that was not.
"""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import nodes, schemas
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _gates
from ._graph import ALIGN_GRADIENTS, call, decline, fake, ledger, notes, planned, storage, tensors
from ._logic import Condition, Decision, program

Edge = tuple[Node, Node]
"""A node, and one that it passes a gradient to."""


class Flow:
    """The differentiable edges of one graph. Views and in-place results count as their base."""

    def __init__(self, tx: Tracer, tracer: Any) -> None:
        self.logic, self.graph, self.ledger = notes(tx).logic, tracer.graph, notes(tx).ledgers[tracer]
        self.arrived, self.lowered = notes(tx).arrivals, notes(tx).lowered
        self.inputs = [n for n in self.graph.nodes if n.op in ("placeholder", "get_attr") and _keys(n)]
        self.tx, self.known = tx, notes(tx).sources
        self.edges: dict[Node, list[tuple[Node, Condition]]] = {}
        for node in self.graph.nodes:
            if node in self.ledger.links:
                self.edges[node] = [(source.node, when) for source, when in self.ledger.links[node]]
            elif node.op.startswith("call") and node not in self.ledger.entries and self._results(node):
                self.edges[node] = [(arg, True) for arg in node.all_input_nodes if self._fed_by(node, arg)]

    def _results(self, node: Node) -> set[int]:
        """Identifies the differentiable tensors that a node makes or writes to."""
        written = nodes.behaviour(self.tx, node).writes if node.op.startswith("call") else set()
        return _keys(node).union(*(_keys(arg) & written for arg in node.all_input_nodes if written))

    def _fed_by(self, node: Node, source: Node) -> set[int]:
        """The results of a node whose gradient goes to one of its sources."""
        if node in self.ledger.links:
            return _keys(node)
        known = self.known.get(node)
        found = {key for key in self._results(node) if known is None or source in known.get(key, ())}
        is_item = node.target is operator.getitem and _keys(node) <= _keys(source)
        return set() if is_item or not _keys(source) else {key for key in found if _keys(source) != {key}}

    def reach(self, seeds: dict[Node, Condition]) -> tuple[dict[int, Condition], dict[Edge, Condition]]:
        """When the gradient of the seeds arrives at each tensor, and when it passes along each edge."""
        logic = self.logic
        reached: dict[int, Condition] = collections.defaultdict(bool)
        for node, when in seeds.items():
            reached.update({key: logic.either(reached[key], when) for key in _keys(node)})
        passes: dict[Edge, Condition] = {}
        for node, sources in reversed(self.edges.items()):
            for source, _ in sources:
                passes[node, source] = logic.any(reached[key] for key in self._fed_by(node, source))
            for source, when in sources:
                for key in _keys(source):
                    reached[key] = logic.either(reached[key], logic.both(passes[node, source], when))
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
            state.update({k: self.logic.any([*found, state[k], is_new_leaf]) for k in self._results(node)})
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
        self._check_gates_suffice(reached, passes)
        joins = {
            entry: self.logic.any(reached[key] for result in results for key in _keys(result))
            for entry, results in self.ledger.entries.items()
        }
        if is_region:
            reached.update({key: True for node in self.inputs for key in _keys(node)})
        idle = self._feeding_joins()
        gates = [
            (node, source, when)
            for (node, source), when in passes.items()
            if node not in self.ledger.links and any(reached[key] is not when for key in _keys(source))
            if isinstance(when, Decision) or (when is False and node in idle)
        ]
        # A gate is a view, and a write has to reach the tensor itself.
        gates = [gate for gate in gates if not _keys(gate[1]) & nodes.behaviour(self.tx, gate[0]).writes]
        for entry, when in joins.items():
            if isinstance(when, Decision):
                gates += [(entry, source, when) for source in entry.all_input_nodes if _keys(source)]
        order = {node: index for index, node in enumerate(self.graph.nodes)}
        gates = [gate for gate in gates if isinstance(fake(gate[1]), torch.Tensor)]
        gates.sort(key=lambda gate: (order[gate[0]], order[gate[1]]))
        signals = {node: when for node, when in signals.items() if when is not True}
        return self._insert(gates, signals, [*seeds] * always_tap)

    def _check_gates_suffice(self, reached: dict[int, Condition], passes: dict[Edge, Condition]) -> None:
        """A gate lies between nodes, so it can do nothing about a zero that goes astray inside of one."""
        uneven = {
            key
            for node, sources in self.edges.items()
            for source, when in sources
            for key in _keys(source)
            if self.logic.both(passes[node, source], when) not in (False, reached[key])
        }
        for node in (
            node for node in self.graph.nodes if node.op.startswith("call") and node not in self.lowered
        ):
            name, is_opaque = (
                getattr(node.target, "__name__", node.target),
                nodes.behaviour(self.tx, node).opaque,
            )
            shared = [self._fed_by(node, source) for source, _ in self.edges.get(node, ())]
            if name != "lstm_cell" and any(len({reached[k] for k in keys} - {False}) > 1 for keys in shared):
                decline(
                    f"which results of {name} get a gradient depends on the path of a data-dependent branch "
                    "or loop. Compute them one by one, or inside the branch."
                )
            is_reached = any(reached[key] is not False for key in _keys(node))
            if (
                is_reached
                and not is_opaque
                and any(map(schemas.only_counts, nodes.operations(self.tx, node)))
            ):
                decline(
                    "a norm of order 0 is differentiated beside a data-dependent branch or loop. Detach it."
                )
            if is_opaque or not nodes.is_plain_call(node):  # It may have a backward pass of its own.
                given = [tensor for arg in node.all_input_nodes for tensor in tensors(arg)]
                for tensor in (each for each in tensors(node) or given if each.requires_grad):
                    key = storage(tensor)
                    is_alias = tensor._is_view() or (bool(tensors(node)) and key in map(storage, given))
                    if (is_opaque and isinstance(reached[key], Decision)) or (is_alias and key in uneven):
                        decline(
                            f"a hook or a custom backward pass ({name}) would run although the path of a "
                            "data-dependent branch or loop gives it no gradient. Move it into the branch."
                        )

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
    if planned(ALIGN_GRADIENTS):
        result = call(tx, _gates.with_dense_gradient, result)
    tied = call(tx, torch.sub, result, call(tx, "to", sent, fake(result).dtype))
    ledger(tx).signals[sent.as_proxy().node] = tied.as_proxy().node
    return tied


def _keys(node: Node) -> set[int]:
    """Identifies the differentiable tensors in a node's value."""
    return {storage(tensor) for tensor in tensors(node) if tensor.requires_grad}


def _like(value: torch.Tensor, target: Any, source: Node, *args: Any) -> Node:
    node = source.graph.call_function(target, (source, *args))
    node.meta["example_value"] = value
    return node
