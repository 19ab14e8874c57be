"""Turns a traced region into what the operators accept: a graph that leaves its inputs alone."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy

from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.tensors import here
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _lists, _symbols
from ._gates import with_dense_gradient
from ._graph import (
    ALIGN_GRADIENTS,
    call,
    copy_of,
    decline,
    fake,
    ledger,
    planned,
    proxy,
    read_afresh,
    storage,
    tensors,
)
from ._region import Region
from ._state import autocast_dtypes
from ._strides import Order, dense_order


def node_of(value: Any) -> Node:
    return proxy(value).node


def identity(value: Any) -> Hashable:
    """An in-place operator makes a new node for the same tensor."""
    return id(fake(value)) if isinstance(fake(value), torch.Tensor) else getattr(value, "node", value)


def written_tensors(regions: Sequence[Region]) -> list[Proxy]:
    storages = set().union(*(region.written for region in regions))
    captures = [outer for region in regions for outer in region.captures.values()]
    found = {
        identity(c): c for c in captures if isinstance(fake(c), torch.Tensor) and storage(fake(c)) in storages
    }
    if len(found) > len(storages):
        decline(
            "a data-dependent branch or loop changes a tensor in place and also uses another view of it. "
            "Take the view inside the branch or loop."
        )
    return list(found.values())


def move_constants_out(tx: Tracer, region: Region) -> None:
    """An exported program with a tensor constant inside a subgraph cannot be decomposed."""
    graph = region.tracer.graph
    for node in region.nodes:
        if node.target is torch.tensor and not node.all_input_nodes:
            tx.output.tracers.append(tx.output.root_tracer)
            try:
                constant = call(tx, torch.tensor, *node.args, **node.kwargs)
            finally:
                tx.output.tracers.pop()
            with region.entered():
                node.target, node.args, node.kwargs = torch.clone, (here(tx, constant).node,), {}
        elif node.target is operator.setitem and type(node.args[2]) in (bool, int, float):
            like = fake(node.args[0])
            with region.entered(), graph.inserting_before(node):
                value = call(tx, torch.scalar_tensor, node.args[2], dtype=like.dtype, device=like.device)
            node.update_arg(2, value.as_proxy().node)


class Operands:
    """The values that regions take from outside. Those that are written to come first."""

    def __init__(self, tx: Tracer, regions: Sequence[Region], written: Sequence[Proxy]) -> None:
        self.tx, self.written = tx, len(written)
        for region in regions if variables.is_export(tx) else ():
            move_constants_out(tx, region)
        self.values = {identity(outer): outer for outer in written}
        for region in regions:
            for inner, outer in region.captures.items():
                if inner.users or inner in region.outputs or isinstance(fake(inner), torch.SymInt):
                    self.values.setdefault(identity(outer), outer)

    def arguments(self, differentiable: bool, taken: Sequence[Variable] = ()) -> list[Any]:
        """What to pass. The operators refuse operands that share memory, and numbers other than integers."""
        tx, seen, arguments = self.tx, {storage(fake(value)) for value in taken}, []
        for index, value in enumerate(self.values.values()):
            if dtype := self._scalar_dtype(fake(value)):
                value = call(tx, torch.scalar_tensor, value, dtype=dtype, device=_symbols.CPU)
            elif isinstance(tensor := fake(value), torch.Tensor):
                if tensor.requires_grad and not differentiable and torch.is_grad_enabled():
                    value = call(tx, "detach", value)
                # The backward pass runs the region again, so it needs values that no later write reaches.
                may_change = index < self.written or not (tensor.is_leaf and tensor.requires_grad)
                if storage(tensor) in seen or (differentiable and may_change):
                    value = call(tx, torch.clone, value)
                    ledger(tx).saved += [value.as_proxy().node] * differentiable
                seen.add(storage(tensor))
            arguments.append(value)
        return arguments

    def _scalar_dtype(self, value: Any) -> torch.dtype | None:
        """For a number that is passed as a tensor. ExecuTorch also loses track of data-dependent integers."""
        if isinstance(value, torch.SymInt) and _symbols.is_unbacked(value) and variables.is_export(self.tx):
            sized = any(_symbols.is_unbacked(t) for other in self.values.values() for t in tensors(other))
            return None if sized else torch.int64
        return {torch.SymBool: torch.bool, torch.SymFloat: torch.float64}.get(type(value))

    def module(self, region: Region, own_inputs: Sequence[Node] = ()) -> GraphModule:
        graph, env = Graph(), {}
        for node in own_inputs:
            env[node] = _placeholder(graph, fake(node))
        inputs = {key: _placeholder(graph, fake(value)) for key, value in self.values.items()}
        for index, (key, value) in enumerate(self.values.items()):
            if dtype := self._scalar_dtype(fake(value)):
                inputs[key] = _read_number(self.tx, inputs[key], dtype)
            elif index < self.written:
                inputs[key] = graph.call_method("clone", (inputs[key],))
                inputs[key].meta["example_value"] = fake(value)
            if planned(ALIGN_GRADIENTS) and getattr(fake(value), "requires_grad", False):
                inputs[key] = _with_aligned_gradient(inputs[key])
        env |= {inner: inputs.get(identity(outer)) for inner, outer in region.captures.items()}
        with _autocast(self.tx, graph, enabled=True):
            for node in region.nodes:
                env[node] = graph.node_copy(node, env.__getitem__)
                nodes.declare(self.tx, env[node], nodes.behaviour(self.tx, node))
                _lists.write_one_by_one(env[node], nodes.operations(self.tx, node))
        read_afresh(self.tx, graph, graph.find_nodes(op="placeholder"))
        graph.output(tuple(env[node] for node in region.outputs))
        return GraphModule(self.tx.output.nn_modules, graph)


def _with_aligned_gradient(node: Node) -> Node:
    """The same tensor, by way of a flat view. Its gradient then has its own layout, whichever arm ran."""
    tensor, graph = fake(node), node.graph
    order = dense_order(tensor) or tuple(range(tensor.dim()))
    back = tuple(map(order.index, range(len(order))))
    ordered = graph.call_method("permute", (node, order))
    flat = graph.call_function(with_dense_gradient, (graph.call_method("flatten", (ordered,)),))
    result = graph.call_method("permute", (graph.call_method("view_as", (flat, ordered)), back))
    result.meta["example_value"] = tensor
    return result


def _read_number(tx: Tracer, placeholder: Node, dtype: torch.dtype) -> Node:
    """Make an input a scalar tensor, and return the number in it."""
    graph, number = placeholder.graph, fake(placeholder)
    with tx.output.fake_mode:
        placeholder.meta["example_value"] = torch.empty((), dtype=dtype, device=_symbols.CPU)
    read = graph.call_method("item", (copy_of(placeholder),))
    read.meta["example_value"] = number
    ends = _symbols.bounds(number) if dtype is torch.int64 else ()
    for compare, end in zip((operator.ge, operator.le), ends, strict=False):
        if math.isfinite(end):
            graph.call_function(torch._check, (graph.call_function(compare, (read, end)),))
    return read


def _placeholder(graph: Graph, value: Any) -> Node:
    node = graph.placeholder(f"operand_{len(graph.nodes)}")
    node.meta["example_value"] = value
    return node


def first_input_of(module: GraphModule) -> GraphModule:
    """A graph with the same inputs that returns the first."""
    graph = Graph()
    first, *_ = [_placeholder(graph, fake(node)) for node in module.graph.nodes if node.op == "placeholder"]
    result = graph.call_method("clone", (first,))
    result.meta["example_value"] = fake(first)
    graph.output(result)
    return GraphModule({}, graph)


@contextlib.contextmanager
def _autocast(tx: Tracer, graph: Graph, enabled: bool) -> Iterator[None]:
    """Autocast moves from around the operator into its graphs. Else its backward pass would be cast too."""
    casts = autocast_dtypes() if torch.is_grad_enabled() and not variables.is_export(tx) else {}
    blocks = [
        graph.call_function(torch.amp._enter_autocast, (*cast, enabled, False)) for cast in casts.items()
    ]
    yield
    for block in reversed(blocks):
        graph.call_function(torch.amp._exit_autocast, (block,))


def call_operator(tx: Tracer, regions: Sequence[Region], target: Any, *args: Any) -> list[Variable]:
    """Emit `cond` or `while_loop`, with the regions' graph modules among its arguments."""
    attributes = {}
    for module in (arg for arg in args if isinstance(arg, GraphModule)):
        name = tx.output.install_subgraph(f"{target.name()}_graph", module)
        attributes[module] = tx.output.create_proxy("get_attr", name, (), {})
        attributes[module].node.meta["example_value"] = module  # Where early releases look for it.
    with _autocast(tx, tx.output.graph, enabled=False):
        results = call(tx, target, *(attributes[a] if isinstance(a, GraphModule) else a for a in args))
    for attribute in attributes.values():
        del attribute.node.meta["example_value"]
    inside = nodes.behaviour(tx, *(node for region in regions for node in region.nodes))
    nodes.declare(tx, node_of(results.items[0]).args[0], dataclasses.replace(inside, writes=frozenset()))
    return list(results.items)


def copy_in_order(tx: Tracer, tensor: Any, order: Order | None) -> Variable:
    """A new tensor with its dimensions laid out in this order, by default the plain one."""
    if order is None or list(order) == sorted(order):
        return call(tx, "clone", tensor, memory_format=torch.contiguous_format)
    copy = call(tx, "clone", call(tx, "permute", tensor, order), memory_format=torch.contiguous_format)
    return call(tx, "permute", copy, tuple(order.index(dim) for dim in range(len(order))))
