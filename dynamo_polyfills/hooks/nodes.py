"""What a node of the graph writes, draws and can raise. Every patch asks here.

The answers come from the operators that the node ran on fake tensors, and from its subgraphs. Names and
version counters would not do: `_foreach_add_` bumps no fake's version, and batch norm's name hides a write.
What is not known to be safe counts as unsafe. A patch that asks yields `install()`.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..patch import Undo
from . import schemas, tracing
from .attributes import shared, wrap
from .schemas import Operation
from .variables import Tracer, is_export

Function = TypeVar("Function", bound=Callable[..., Any])

_HOMES = ("torch", "_operator", "operator", "math", "builtins", "einops")
"""The packages whose functions in a graph do nothing but run operators."""
_RUN_THEIR_SUBGRAPHS = frozenset(
    """
    associative_scan autograd_function_apply cond flex_attention hints_wrapper invoke_subgraph map_impl scan
    tag_activation_checkpoint while_loop wrap wrap_activation_checkpoint wrap_with_autocast
    wrap_with_set_grad_enabled
    """.split()
)
_TOTAL_ON_NUMBERS = frozenset(
    "add sub mul neg abs lt le gt ge eq ne and_ or_ sym_not sym_max sym_min size numel getitem".split()
)


@dataclass(frozen=True)
class Behaviour:
    writes: frozenset[int] = frozenset()
    """The `storages` from before the node that it may write to."""
    draws: str = ""
    """An operator in it that moves a generator on."""
    opaque: str = ""
    """Something in it that may have other effects, and so has to run just as often as in eager mode."""
    unknown: str = ""
    """Something in it of which not even the writes are known. It is opaque too."""
    checks: bool = False
    """Whether an operator in it is there only to raise."""

    def __or__(self, other: Behaviour) -> Behaviour:
        return Behaviour(
            self.writes | other.writes,
            self.draws or other.draws,
            self.opaque or other.opaque,
            self.unknown or other.unknown,
            self.checks or other.checks,
        )


def behaviour(tx: Tracer, *nodes: Node) -> Behaviour:
    """Of these nodes together. `tx` may also be the output graph."""
    log, found = tracing.notes(tx, _Log), Behaviour()
    for node in nodes:
        if node not in log.behaviours:
            log.behaviours[node] = _classify(tx, node, log.runs.get(node))
        found |= log.behaviours[node]
    return found


def declare(tx: Tracer, node: Node, known: Behaviour) -> None:
    """For a node that a patch has built out of others, whose behaviour it has asked for."""
    log = tracing.notes(tx, _Log)
    log.behaviours[node] = known
    log.runs.pop(node, None)


def only_computes(function: Function) -> Function:
    """Marks a function of ours that goes into graphs, and does nothing but run operators."""
    vars(function)["only_computes"] = True
    return function


def writes(tx: Tracer, tensor: torch.Tensor) -> int:
    """A number that grows with each write to a fake tensor's memory in this trace. It starts at zero."""
    log = tracing.notes(tx, _Log)
    while log.uncounted:
        log.counts.update(behaviour(tx, log.uncounted.popitem()[0]).writes)
    return sum(log.counts[key] for key in storages(tensor))


def operations(tx: Tracer, node: Node) -> list[Operation]:
    """The operators that a node has run, apart from those in its subgraphs."""
    run = tracing.notes(tx, _Log).runs.get(node)
    return run.operations if run else []


def can_run_anyway(tx: Tracer, node: Node) -> bool:
    """Whether nothing but its result and its writes would show that it ran. So it cannot raise either."""
    run, found = tracing.notes(tx, _Log).runs.get(node), behaviour(tx, node)
    value = node.meta.get("example_value")
    if found.opaque or found.draws or value is None or node.op == "call_module":
        return False
    if not operations(tx, node):  # Arithmetic on numbers, an item of a tuple, or a `to` that changes nothing.
        is_no_op = run and torch.is_tensor(value) and value is _value(next(iter(node.args), None))
        return bool(is_no_op and not _name(node.target).endswith("_")) or (
            _name(node.target) in _TOTAL_ON_NUMBERS
        )
    # Export traces a dynamic size as if it were at least 2, and then accepts 0.
    may_be_empty = is_export(tx)
    return all(schemas.cannot_fail(operation, may_be_empty) for operation in operations(tx, node))


def is_plain_call(node: Node) -> bool:
    """Whether it calls a function or a method on values, and no module or subgraph."""
    is_call = node.op in ("call_function", "call_method")
    return is_call and not isinstance(node.target, torch._ops.HigherOrderOperator)


def storages(value: Any) -> set[int]:
    """Identifies the memory of the fake tensors in a node's value, or in any nest of them."""
    return {storage._cdata for storage in _storage_objects(_value(value))}


def _storage_objects(value: Any) -> Iterator[Any]:
    for leaf in filter(torch.is_tensor, pytree.tree_leaves(value)):
        if torch.utils._python_dispatch.is_traceable_wrapper_subclass(leaf):
            yield from _storage_objects([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif torch._C._functorch.is_functorch_wrapped_tensor(leaf):
            yield from _storage_objects(torch._C._functorch.get_unwrapped(leaf))
        elif torch._C._has_storage(leaf):
            yield leaf.untyped_storage()


def _value(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def _name(target: Any) -> str:
    return str(getattr(target, "__name__", target))


@dataclass
class _Run:
    """A node's run on fake tensors."""

    target: Any
    operations: list[Operation] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    written: list[Any] = field(default_factory=list)
    """Storage objects, which are held so that no later one gets the same address."""


@dataclass
class _Log:
    runs: dict[Node, _Run] = field(default_factory=dict)
    behaviours: dict[Node, Behaviour] = field(default_factory=dict)
    uncounted: dict[Node, None] = field(default_factory=dict)
    counts: collections.Counter[int] = field(default_factory=collections.Counter)


def _classify(tx: Tracer, node: Node, run: _Run | None) -> Behaviour:
    if not node.op.startswith("call_"):
        return Behaviour()
    target = run.target if run else node.target
    name, given = _name(target), frozenset(storages([*map(_value, node.all_input_nodes)]))
    if isinstance(target, torch._ops.HigherOrderOperator):
        return _classify_higher_order(tx, node, name, given)
    found = Behaviour(opaque="" if node.op == "call_method" or _is_transparent(target) else name)
    if run and run.operations:  # On fake tensors, some composite operators leave their `out` alone.
        out = frozenset(storages(torch.fx.map_arg(node.kwargs.get("out"), _value)))
        return found | _classify_operations(run) | Behaviour(out)
    if target is operator.setitem:  # Early releases do not run it.
        return Behaviour(frozenset(storages(node.args[0])))
    is_query = run and _value(node) is not None
    if not given or is_query or target in (operator.getitem, getattr) or _is_marked(target):
        return found
    return Behaviour(given, opaque=name, unknown=name)


def _classify_operations(run: _Run) -> Behaviour:
    found, made = Behaviour(), set[int]()
    for operation, result in zip(run.operations, run.results, strict=True):
        name = str(operation.operator)
        if not isinstance(operation.operator, torch._ops.OpOverload):
            found |= Behaviour(frozenset(storages(operation[1:])), opaque=name, unknown=name)
            continue
        made |= storages(result) - storages(operation[1:]) if run.written else set()
        found |= Behaviour(
            draws=name if schemas.draws(operation) else "",
            opaque="" if schemas.is_pure(operation.operator) else name,
            checks=schemas.is_check(operation.operator),
        )
    return found | Behaviour(frozenset(storage._cdata for storage in run.written) - made)


def _classify_higher_order(tx: Tracer, node: Node, name: str, given: frozenset[int]) -> Behaviour:
    if name == "triton_kernel_wrapper_mutation":
        return Behaviour(given)
    if name not in _RUN_THEIR_SUBGRAPHS:
        return Behaviour(given, opaque=name, unknown=name)
    output: Any = getattr(tx, "output", tx)
    modules, found = output.nn_modules, Behaviour()
    for module in (modules.get(arg.target) for arg in node.all_input_nodes if arg.op == "get_attr"):
        if isinstance(module, torch.fx.GraphModule):
            inner = behaviour(tx, *_originals(tx, module.graph))
            inputs = inner.writes & storages([*map(_value, module.graph.find_nodes(op="placeholder"))])
            # A subgraph may have been traced on copies of the operands, or for another call.
            written = inner.writes & given if inputs <= given else given
            found |= Behaviour(written, inner.draws, inner.opaque, inner.unknown, inner.checks)
    return found


def _originals(tx: Tracer, graph: torch.fx.Graph) -> list[Node]:
    """Dynamo rebuilds some subgraphs from copies of their nodes, which keep the same fake values."""
    runs = tracing.notes(tx, _Log).runs
    unrun = {id(_value(node)) for node in graph.nodes if node not in runs and node.op.startswith("call_")}
    known = {
        (id(_value(node)), node.target): node for node in (runs if unrun else ()) if id(_value(node)) in unrun
    }
    return [
        node if node in runs or _value(node) is None else known.get((id(_value(node)), node.target), node)
        for node in graph.nodes
    ]


def _is_marked(target: Any) -> bool:
    return getattr(target, "__dict__", {}).get("only_computes") is True


def _is_transparent(target: Any) -> bool:
    """Whether the operators that a function runs are all that it does."""
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)) or _is_marked(target):
        return True
    home = getattr(target, "__module__", None) or getattr(target, "__objclass__", type(target)).__module__
    # Dynamo's own functions call the user's, apart from its wrappers of NumPy's.
    is_trampoline = home.startswith("torch._dynamo.") and home != "torch._dynamo.utils"
    return home.partition(".")[0] in _HOMES and not is_trampoline and not isinstance(target, str)


def _recorder(mode: Any, run: _Run) -> Callable[..., Any]:
    """Stands in for `mode.dispatch`. What a fake kernel runs in turn says nothing about the real one."""

    def dispatch(called: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_operator = isinstance(called, torch._ops.OpOverload)
        if is_operator and (called.namespace == "prim" or called._opname.startswith(("sym_s", "sym_numel"))):
            return type(mode).dispatch(mode, called, types, args, kwargs)
        operation = Operation(called, args, kwargs or {})
        written = schemas.written(operation) if is_operator else []
        run.written += _storage_objects(written) if written else ()
        del mode.dispatch
        try:
            result = mode.dispatch(called, types, args, kwargs)
        finally:
            mode.dispatch = dispatch
        if result is not NotImplemented:  # A tensor subclass gets its turn first.
            run.written += _storage_objects(written) if written else ()  # `set_` gives it other memory.
            run.operations.append(operation)
            run.results.append(result)
        return result

    return dispatch


@shared
def install() -> Iterator[Undo]:
    def run_node(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        output, node = args[:2]
        mode = getattr(output, "fake_mode", None)
        if not isinstance(mode, torch._subclasses.FakeTensorMode) or "dispatch" in vars(mode):
            return stock(*args, **kwargs)
        log, run = tracing.notes(output, _Log), _Run(node.target)
        log.behaviours[node] = Behaviour()  # For whoever asks while it runs.
        mode.dispatch = _recorder(mode, run)
        try:
            result = stock(*args, **kwargs)
        finally:
            del mode.dispatch
        log.runs[node], log.uncounted[node] = run, None
        log.behaviours.pop(node, None)
        return result

    def create_node(stock: Any, tracer: Any, args: Any, kwargs: Any) -> Node:
        node = stock(*args, **kwargs)
        tracing.notes(tracer.output_graph, _Log).uncounted[node] = None
        return node

    yield wrap("torch._dynamo.utils", "run_node", run_node)
    yield wrap("torch._dynamo.output_graph", "SubgraphTracer.create_node", create_node)
