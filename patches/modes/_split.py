"""Compiles a graph around the blocks of its dispatch modes, which run operator by operator under the mode.

Modes act below autograd, so tracing through one would differentiate what the mode does to an operator.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from . import _metadata

DEPTH_CHANGE = "polyfills_mode_depth_change"
"""In the meta of our marks: 1 where a mode is entered, -1 where it is left, else 0."""
EXITS = "exits"
"""The slot with the `__exit__` methods of the open modes."""


class Backend:
    """Stands in for the user's backend, and hands it each stretch of the graph that no mode sees."""

    def __init__(self, compiler_fn: Callable[..., Any]) -> None:
        self.compiler_fn = compiler_fn
        self.__name__ = getattr(compiler_fn, "__name__", "backend")

    def __call__(self, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
        graph = module.graph
        slots = next(node for node in graph.nodes if DEPTH_CHANGE in node.meta).args[0]
        position = _placeholders(graph).index(slots)
        _unpack_tuples(graph)
        _hoist_floats(graph)
        in_blocks = set(_nodes_in_blocks(graph))
        pieces = [_outline(module, stretch) for stretch in _stretches(graph, in_blocks)]
        _Compiler(module, self.compiler_fn).run(*map(_as_fake, examples))
        _metadata.insert_checks(graph, in_blocks, [piece.node for piece in pieces])
        graph.lint()
        run_graph = GraphModule(module, graph).forward

        def run(*inputs: Any) -> Any:
            try:
                return run_graph(*inputs)
            except BaseException as error:
                _leave(inputs[position].get(EXITS, []), error)
                raise

        return run


def _leave(exits: list[Callable[..., Any]], error: BaseException) -> None:
    try:
        if exits and exits.pop()(type(error), error, error.__traceback__):
            raise RuntimeError(
                "dynamo-polyfills: a dispatch mode swallowed an exception, but compiled code cannot go on "
                "from the middle of its block. Enter the mode around the compiled call"
            ) from error
    finally:
        if exits:
            _leave(exits, error)


def _as_fake(example: Any) -> Any:
    fake_mode = torch._guards.TracingContext.get().fake_mode
    return torch._dynamo.utils.to_fake_tensor(example, fake_mode) if torch.is_tensor(example) else example


def _placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _unpack_tuples(graph: Graph) -> None:
    """Backends take flat inputs, so a tuple's items are taken out right where it is made."""
    for node in list(graph.nodes):
        if node.op == "placeholder" or not isinstance(_example(node), (tuple, list)):
            continue
        for user in list(node.users):
            if user.target is operator.getitem and user.args[0] is node and type(user.args[1]) is int:
                node.append(user)
            elif isinstance(_example(node), torch.Size):
                sizes = tuple(_size(node, index) for index in range(len(_example(node))))
                user.args, user.kwargs = _substitute((user.args, user.kwargs), node, sizes)


def _substitute(args: Any, old: Node, new: Any) -> Any:
    return torch.fx.map_arg(args, lambda node: new if node is old else node)


def _size(sizes: Node, index: int) -> Node | int:
    if type(size := _example(sizes)[index]) is int:
        return size
    with sizes.graph.inserting_after(sizes):
        node = sizes.graph.call_function(operator.getitem, (sizes, index))
    node.meta["example_value"] = size
    return node


def _is_float_input(node: Node) -> bool:
    """Dynamo passes a dynamic float as a tensor, and reads it with `item` where it is first used."""
    argument = node.target == "item" and node.args[0].meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor)


def _hoist_floats(graph: Graph) -> None:
    last_placeholder = _placeholders(graph)[-1]
    for node in list(filter(_is_float_input, graph.nodes)):
        last_placeholder.append(node)


def _is_repeatable(node: Node) -> bool:
    """What a piece computes again, because a backend cannot take it as an input."""
    if node.op == "get_attr" or _is_float_input(node):
        return True
    return isinstance(_example(node), torch.SymFloat) and all(
        _is_repeatable(arg) or isinstance(_example(arg), torch.SymInt) for arg in node.all_input_nodes
    )


def _nodes_in_blocks(graph: Graph) -> Iterator[Node]:
    depth = 0
    for node in graph.nodes:
        depth += node.meta.get(DEPTH_CHANGE, 0)
        if depth and DEPTH_CHANGE not in node.meta and node.op != "output":
            yield node


def _switches_state(node: Node) -> bool:
    """Such as the two ends of `no_grad` or `autocast`, which may lie in different pieces."""
    return node.op == "call_function" and all(
        not isinstance(_example(each), (torch.Tensor, tuple, list, *torch.types.py_sym_types))
        for each in (node, *node.all_input_nodes)
    )


def _stretches(graph: Graph, in_blocks: set[Node]) -> list[list[Node]]:
    transforms = 0

    def is_compiled(node: Node) -> bool:
        nonlocal transforms
        name = getattr(node.target, "__name__", "")
        transforms += name.endswith(("increment_nesting", "enter_dual_level"))
        in_transform = transforms > 0  # Its wrapped tensors cannot be a backend's inputs.
        transforms -= name.endswith(("decrement_nesting", "exit_dual_level"))
        if node.op in ("placeholder", "output") or node in in_blocks or DEPTH_CHANGE in node.meta:
            return False
        return in_transform or not _switches_state(node)

    nodes = [node for node in graph.nodes if not _is_repeatable(node)]
    stretches = [list(run) for compiled, run in itertools.groupby(nodes, is_compiled) if compiled]
    return [stretch for stretch in stretches if not all(map(_metadata.is_about_sizes, stretch))]


class _Piece:
    """The target of the node that replaces a stretch."""

    __name__ = "compiled_piece"

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.compiled: Callable[..., Any] = module
        self.node: Node

    def __call__(self, *inputs: Any) -> Any:
        return self.compiled(*inputs)


def _outline(module: GraphModule, stretch: list[Node]) -> _Piece:
    graph, inner, members = module.graph, Graph(), set(stretch)
    copies: dict[Node, Node] = {}
    inputs: list[Node] = []

    def take(node: Node) -> None:
        if node in copies or node in members:
            return
        if _is_repeatable(node):
            for arg in node.all_input_nodes:
                take(arg)
            repeated[node] = None
        else:
            inputs.append(node)
            copies[node] = inner.placeholder(node.name)
            copies[node].meta = {
                key: node.meta[key] for key in ("example_value", "tensor_dict") if key in node.meta
            }

    repeated: dict[Node, None] = {}
    # A backend needs each symbol on its own to make sense of sizes such as `2 * s0`.
    symbols = [node for node in _placeholders(graph) if isinstance(_example(node), torch.SymInt)]
    for node in (*symbols, *(arg for member in stretch for arg in member.all_input_nodes)):
        take(node)
    for node in (*repeated, *stretch):
        copies[node] = inner.node_copy(node, copies.__getitem__)
    outputs = [node for node in stretch if not members.issuperset(node.users)]
    inner.output(tuple(copies[node] for node in outputs))

    piece = _Piece(GraphModule(module, inner))
    piece.module.compile_subgraph_reason = module.compile_subgraph_reason
    with graph.inserting_before(stretch[-1].next):
        piece.node = graph.call_function(piece, tuple(inputs))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (piece.node, index))
            result.meta["example_value"] = _example(node)
            node.replace_all_uses_with(result)
    for node in reversed(stretch):
        graph.erase_node(node)
    return piece


class _Compiler(PropagateUnbackedSymInts):
    """Runs the graph on fake tensors, to compile each piece for the inputs and state that it meets."""

    def __init__(self, module: GraphModule, backend: Callable[..., Any]) -> None:
        super().__init__(module)
        self.backend = backend
        self.fake_mode = torch._guards.TracingContext.get().fake_mode

    def run_node(self, node: Node) -> Any:
        if DEPTH_CHANGE in node.meta:
            return None
        if isinstance(piece := node.target, _Piece):
            inputs = list(self.fetch_args_kwargs_from_env(node)[0])
            reference = GraphModule(piece.module, copy.deepcopy(piece.module.graph))
            piece.compiled = self.backend(piece.module, inputs)
            with self.fake_mode, enable_python_dispatcher():
                return PropagateUnbackedSymInts(reference).run(*inputs)
        with self.fake_mode, enable_python_dispatcher():
            return super().run_node(node)
