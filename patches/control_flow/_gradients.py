"""Autograd never visits what the path taken did not use. A graph does, with a gradient of zero.

That turns a gradient of `None` into zeros, and an infinite derivative into NaN. So this works out when
each tensor is reached, and stops gradients wherever they leave a part of the graph that was not.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks.operators import define
from dynamo_polyfills.hooks.variables import Tracer

from ._graph import fake, notes, storage, tensors
from ._logic import Condition, Decision, Steps, program


class Flow:
    """The differentiable edges of one graph. Views and in-place results count as their base."""

    def __init__(self, tx: Tracer, tracer: Any) -> None:
        self.logic, self.graph, self.ledger = notes(tx).logic, tracer.graph, notes(tx).ledgers[tracer]
        self.arrived = notes(tx).arrivals
        self.inputs = [n for n in self.graph.nodes if n.op in ("placeholder", "get_attr") and _keys(n)]
        self.edges: dict[Node, list[tuple[Node, Condition]]] = {}
        for node in self.graph.nodes:
            if node in self.ledger.links:
                self.edges[node] = [(source.node, when) for source, when in self.ledger.links[node]]
            elif node.op.startswith("call") and node not in self.ledger.entries and _keys(node):
                self.edges[node] = [(arg, True) for arg in node.all_input_nodes if _keys(arg) - _keys(node)]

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

    def add_gates(self, outputs: list[Node], *, is_region: bool) -> list[Node]:
        """Returns the outputs to use. A region cannot know which of its outputs will be used."""
        seeds: dict[Node, Condition] = {node: True for node in outputs if _keys(node)}
        if is_region and len(seeds) > 1:
            seeds = {node: self.logic.atom(node) for node in seeds}
        reached, passes = self.reach(seeds)
        if is_region:
            reached.update({key: True for node in self.inputs for key in _keys(node)})
        gates = [
            (node, source, passes[node])
            for node in passes.keys() - self.ledger.links.keys()
            for source, _ in self.edges[node]
            if any(reached[key] is not passes[node] for key in _keys(source))
        ]
        for entry, results in self.ledger.entries.items():
            when = self.logic.any(passes.get(result, False) for result in results)
            gates += [(entry, source, when) for source in entry.all_input_nodes if _keys(source)]
        order = {node: index for index, node in enumerate(self.graph.nodes)}
        gates = [
            gate
            for gate in gates
            if isinstance(gate[2], Decision) and isinstance(fake(gate[1]), torch.Tensor)
        ]
        return self._insert(sorted(gates, key=lambda gate: (order[gate[0]], order[gate[1]])), outputs)

    def _insert(self, gates: list[Any], outputs: list[Node]) -> list[Node]:
        if not gates:
            return outputs
        graph, atoms = self.graph, {}  # type: ignore[var-annotated]
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            answers = graph.call_function(no_answers)
        for node, source, when in gates:
            steps, _ = program([when], lambda predicate: atoms.setdefault(predicate, len(atoms)))
            with graph.inserting_before(node):
                node.replace_input_with(source, _like(source, gate, answers, steps))
        tapped = {}
        for index, predicate in enumerate(atoms):
            if isinstance(predicate, Node):
                tapped[predicate] = _like(predicate, tap, answers, index)
            else:
                graph.call_function(answer, (predicate.as_proxy().node, answers, index))
        return [tapped.get(node, node) for node in outputs]


def _keys(node: Node) -> set[int]:
    """Identifies the differentiable tensors that a node makes or writes to."""
    is_store = getattr(node.target, "__name__", node.target) in ("setitem", "__setitem__")
    return {storage(tensor) for tensor in tensors(node.args[0] if is_store else node) if tensor.requires_grad}


def _like(source: Node, target: Any, *args: Any) -> Node:
    node = source.graph.call_function(target, (source, *args))
    node.meta["example_value"] = fake(source)
    return node


@functools.cache
def kept_copy() -> Any:
    """A `clone` that is not fused, nor made again in the backward pass from an overwritten input."""
    copy = define("kept_copy(Tensor tensor) -> Tensor", _clone, _clone, pure=True, capturable=True)
    torch.library.register_autograd(copy, lambda _, gradient: gradient)
    return copy


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


# The graph calls the functions below. AOTAutograd traces through them, so they leave only `where` behind.


def no_answers() -> dict[int, torch.Tensor]:
    return {}


@torch.fx.node.has_side_effect
def answer(predicate: torch.Tensor, answers: dict[int, torch.Tensor], index: int) -> None:
    """A gate may lie earlier in the graph than the predicates that it depends on."""
    answers[index] = predicate


def tap(output: torch.Tensor, answers: dict[int, torch.Tensor], index: int) -> torch.Tensor:
    """An output that the program did not use gets a gradient of all zeros."""
    return _on_backward(output, lambda gradient: answers.update({index: (gradient != 0).any()}))


def gate(tensor: torch.Tensor, answers: dict[int, torch.Tensor], steps: Steps) -> torch.Tensor:
    def stop_unless_reached(gradient: torch.Tensor) -> torch.Tensor:
        values = [gradient.new_full((), truth, dtype=torch.bool) for truth in (False, True)]
        for atom, then, otherwise in steps:
            test = answers.get(atom, values[0]).to(gradient.device)
            values.append(torch.where(test, values[then], values[otherwise]))
        return torch.where(values[-1], gradient, 0)

    return _on_backward(tensor, stop_unless_reached)


def with_dense_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """The gradient of a sum has strides of zero, which `cond` cannot merge with the other arm's."""
    return _on_backward(tensor, torch.Tensor.contiguous)


def _on_backward(tensor: torch.Tensor, hook: Any) -> torch.Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda gradient: None if gradient is None else hook(gradient))
    return view
