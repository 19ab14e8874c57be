"""The part of the graph so far that computes some values, as a program that is safe to run on the side."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from dynamo_polyfills.hooks.nodes import behaviour, storages, writes

PATCHES = "dynamo_polyfills.patches"
READERS = tuple(f"{PATCHES}.torch_api.{name}" for name in ("tensor_as_number", "bool_as_number"))
"""The modules whose functions in a graph hand on the number in a tensor."""
_AUTOCAST = (torch.amp._enter_autocast, torch.amp._exit_autocast)


class Impure(Exception):
    """Why the value cannot be computed ahead of the graph."""


def fakes(node: Node) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(node.meta.get("example_value"))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def is_written(output: Any, node: Node) -> bool:
    return any(writes(output, tensor) for tensor in fakes(node))


def is_fixed_size(node: Node) -> bool:
    """Whether a node only measures a computed tensor, with a result that no tensor value decides."""
    value = node.meta.get("example_value")
    if node.target not in ("size", "numel", "stride", "__len__", getattr, len) or fakes(node):
        return False
    sizes = list(value) if isinstance(value, tuple) else [value]
    if not all(isinstance(size, (int, torch.SymInt)) and not free_unbacked_symbols(size) for size in sizes):
        return False
    return node.all_input_nodes[0].op != "placeholder"


def needed(output: Any, wanted: Iterable[Node]) -> list[Node]:
    """The ancestors of the wanted nodes and the writes to any of them, in order, with the inputs first."""
    graph, found = output.root_tracer.graph, set[Node]()
    writers = {node: written for node in graph.nodes if (written := behaviour(output, node).writes)}
    pending, memory = list(wanted), set[int]()
    while pending:
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += () if is_fixed_size(node) else node.all_input_nodes
                memory |= storages(node) | writers.pop(node, frozenset())
        pending = [node for node, written in writers.items() if written & memory]
    found |= {node for node in graph.nodes if node.target in _AUTOCAST}
    return sorted((node for node in graph.nodes if node in found), key=lambda node: node.op != "placeholder")


def roots(nodes: list[Node]) -> set[Node]:
    return {node for node in nodes if node.op in ("placeholder", "get_attr", "call_module") and fakes(node)}


@dataclass
class Slice:
    """A copy of some nodes that writes to no input and leaves the process as it was."""

    graph: Graph
    holder: torch.nn.Module
    inputs: list[Any]
    """Dynamo's `GraphArg` for each placeholder."""
    copies: dict[Node, Node]
    written: frozenset[int]

    @classmethod
    def of(cls, output: Any, nodes: list[Node], after: Any = lambda node, copy: None) -> Slice:
        """`after(node, copy)` may add nodes behind each copy."""
        made = cls(Graph(), torch.nn.Module(), [], {}, behaviour(output, *nodes).writes)
        written = [storage for root in roots(nodes) for storage in storages(root) & made.written]
        if len(written) != len(set(written)):
            raise Impure("it comes from inputs that share memory and are written to")
        for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
            made.copies[node] = made._copy(output, node)
            after(node, made.copies[node])
        return made

    def _copy(self, output: Any, node: Node) -> Node:
        if any(
            type(t) is not torch._subclasses.FakeTensor or t.layout is not torch.strided for t in fakes(node)
        ):
            raise Impure("it comes from a sparse tensor or a tensor subclass")
        if node.op == "placeholder":
            self.inputs.append(argument := node.meta["grapharg"])
            if type(argument.source).__name__ in ("RandomValueSource", "SyntheticLocalSource"):
                raise Impure("it depends on a random draw or on an object made during the call")
            first = next((each for each in self.graph.nodes if each.op != "placeholder"), self.graph._root)
            with self.graph.inserting_before(first):
                copy = self.graph.placeholder(f"input_{len(self.inputs)}")
            return self._protected(node, copy)
        if is_fixed_size(node):  # `int` guards a dynamic size, which is cheaper than computing the tensor.
            value = node.meta["example_value"]
            sizes = tuple(map(int, value)) if isinstance(value, tuple) else None
            return self.graph.call_function(
                *((int, (int(value),)) if sizes is None else (torch.Size, (sizes,)))
            )
        if node.op == "call_module":
            raise Impure(f"it comes from the module {node.target}, which Dynamo does not trace into")
        if node.op == "get_attr":
            setattr(self.holder, node.name, output.nn_modules[node.target])
            return self._protected(node, self.graph.get_attr(node.name))
        if (does := behaviour(output, node)).opaque:
            raise Impure(f"it comes from {does.opaque}, which may have side effects")
        if does.draws:
            raise Impure("it depends on random numbers")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.copies.__getitem__)
        return self.graph.create_node(node.op, node.target, args, kwargs)

    def _protected(self, node: Node, copy: Node) -> Node:
        return self.graph.call_method("clone", (copy,)) if storages(node) & self.written else copy

    def now(self, node: Node) -> Any:
        """The node's value in the call that is being traced."""
        self.graph.output(self.copies[node])
        inputs = [argument.example for argument in self.inputs]
        with torch.utils._python_dispatch._disable_current_modes(), aside():
            return torch.fx.Interpreter(self.holder, graph=self.graph).run(*inputs)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Record no gradients, and undo what a slice that stops inside an autocast block leaves behind."""
    state = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")
    ]
    depth = torch.autocast_increment_nesting()
    try:
        with torch.no_grad():
            yield
    finally:
        while torch.autocast_decrement_nesting() >= depth:
            pass
        for kind, enabled, dtype in state:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        if depth == 1:
            torch.clear_autocast_cache()
