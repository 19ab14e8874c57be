"""The part of the graph so far that computes some values, as a program that is safe to run on the side."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

PATCHES = "dynamo_polyfills.patches"
READERS = tuple(f"{PATCHES}.torch_api.{name}" for name in ("tensor_as_number", "bool_as_number", "_padding"))
_HOMES = (
    "torch",
    "_operator",
    "operator",
    "math",
    "builtins",
    "einops",
    f"{PATCHES}.control_flow",
    *READERS,
)
"""The modules whose functions in a graph do nothing but compute."""
_OPERATORS = ("aten.", "prims.", *(f"dynamo_polyfills.{name}" for name in ("raise_if", "assignment", "math")))
"""How the names of such operators begin."""
_AUTOCAST = (torch.amp._enter_autocast, torch.amp._exit_autocast)


class Impure(Exception):
    """Why the value cannot be computed ahead of the graph."""


def fakes(node: Node) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(node.meta.get("example_value"))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _storages(node: Node) -> set[int]:
    tensors = fakes(node)
    if any(type(t) is not torch._subclasses.FakeTensor or t.layout is not torch.strided for t in tensors):
        raise Impure("it comes from a sparse tensor or a tensor subclass")
    return {tensor.untyped_storage()._cdata for tensor in tensors}


def is_written(node: Node) -> bool:
    return any(tensor.is_inference() or tensor._version for tensor in fakes(node))


def _may_write(node: Node, storages: set[int]) -> bool:
    """Whether a node takes one of the storages, and returns nothing or one of its own arguments."""
    plain = [arg for arg in node.all_input_nodes if all(t.layout is torch.strided for t in fakes(arg))]
    given = {t.untyped_storage()._cdata for arg in plain for t in fakes(arg)}
    if not given & storages:
        return False
    return (
        node.meta.get("example_value") is None
        or node.target is operator.setitem
        or bool(_storages(node) & storages)
    )


def is_fixed_size(node: Node) -> bool:
    """Whether a node only measures a computed tensor, with a result that no tensor value decides."""
    value = node.meta.get("example_value")
    if node.target not in ("size", "numel", "stride", "__len__", getattr, len) or fakes(node):
        return False
    sizes = list(value) if isinstance(value, tuple) else [value]
    if not all(isinstance(size, (int, torch.SymInt)) and not free_unbacked_symbols(size) for size in sizes):
        return False
    return node.all_input_nodes[0].op != "placeholder"


def needed(graph: Graph, wanted: Iterable[Node]) -> list[Node]:
    """The ancestors of the wanted nodes and the writes to any of them, in order, with the inputs first."""
    found: set[Node] = set()
    pending, written = list(wanted), set()
    while pending:
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += () if is_fixed_size(node) else node.all_input_nodes
                written |= _storages(node) if is_written(node) else set()
        if written:
            pending = [node for node in graph.nodes if node not in found and _may_write(node, written)]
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

    @classmethod
    def of(cls, output: Any, nodes: list[Node], after: Any = lambda node, copy: None) -> Slice:
        """`after(node, copy)` may add nodes behind each copy."""
        made = cls(Graph(), torch.nn.Module(), [], {})
        written = [storage for n in roots(nodes) if is_written(n) for storage in _storages(n)]
        if len(written) != len(set(written)):
            raise Impure("it comes from inputs that share memory and are written to")
        for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
            made.copies[node] = made._copy(output, node)
            after(node, made.copies[node])
        return made

    def _copy(self, output: Any, node: Node) -> Node:
        if node.op == "placeholder":
            self.inputs.append(argument := node.meta["grapharg"])
            if type(argument.source).__name__ in ("RandomValueSource", "SyntheticLocalSource"):
                raise Impure("it depends on a random draw or on an object made during the call")
            copy = self.graph.placeholder(f"input_{len(self.inputs)}")
            return self._protected(node, copy, argument.example)
        if is_fixed_size(node):  # `int` guards a dynamic size, which is cheaper than computing the tensor.
            value = node.meta["example_value"]
            sizes = tuple(map(int, value)) if isinstance(value, tuple) else None
            return self.graph.call_function(
                *((int, (int(value),)) if sizes is None else (torch.Size, (sizes,)))
            )
        if node.op == "call_module":
            raise Impure(f"it comes from the module {node.target}, which Dynamo does not trace into")
        if node.op == "get_attr":
            setattr(self.holder, node.name, value := output.nn_modules[node.target])
            return self._protected(node, self.graph.get_attr(node.name), value)
        if node.op == "call_function" and not _is_known(node.target):
            raise Impure(f"it comes from {node.target}, which may have side effects")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.copies.__getitem__)
        return self.graph.create_node(node.op, node.target, args, kwargs)

    def _protected(self, node: Node, copy: Node, real: Any) -> Node:
        """Batch norm updates its buffers without a trace in their version, so all of those are cloned."""
        if not isinstance(real, torch.Tensor):
            return copy
        is_safe = isinstance(real, torch.nn.Parameter) or not real.is_floating_point()
        return copy if is_safe and not is_written(node) else self.graph.call_method("clone", (copy,))

    def now(self, node: Node) -> Any:
        """The node's value in the call that is being traced."""
        self.graph.output(self.copies[node])
        inputs = [argument.example for argument in self.inputs]
        devices = {t.device for t in pytree.tree_leaves(inputs) if isinstance(t, torch.Tensor) and t.is_cuda}
        with torch.utils._python_dispatch._disable_current_modes(), torch.random.fork_rng(devices), aside():
            before = _random_state(devices)
            value = torch.fx.Interpreter(self.holder, graph=self.graph).run(*inputs)
            if not all(map(torch.equal, before, _random_state(devices))):
                raise Impure("it depends on random numbers")
        return value


def _is_known(target: Any) -> bool:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target).startswith(_OPERATORS)
    home = getattr(target, "__module__", None) or "torch"
    return any(home == known or home.startswith(f"{known}.") for known in _HOMES)


def _random_state(devices: set[torch.device]) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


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
