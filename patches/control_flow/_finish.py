"""Completes the graph once the whole frame is traced."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _ordering, _raising, _symbols
from ._epilogue import Epilogue, Swap
from ._gradients import Flow, kept_copy
from ._graph import (
    Replan,
    call,
    decline,
    drop_unread_numbers,
    fake,
    ledger,
    notes,
    planned,
    read_afresh,
    storage,
    tensors,
)
from ._logic import Condition, program
from ._predicate import flag
from ._reach import Reach


def finish(tx: Tracer, results: list[Variable]) -> list[Variable]:
    """Returns the graph's outputs, which start with its results."""
    results = list(results)
    root, fakes = tx.output.root_tracer, [tensor for result in results for tensor in tensors(result)]
    _check_assertions(tx)
    _aliases.check_writes(tx, root, fakes)
    _finish_foreign_graphs(tx)
    extras = [] if variables.is_export(tx) else _plan_epilogue(tx, results)
    drop_unread_numbers(tx, root.graph, keep=[result.as_proxy().node for result in results])
    read_afresh(tx, root.graph)
    return [*results, *extras]


def _plan_epilogue(tx: Tracer, results: list[Variable]) -> list[Variable]:
    epilogue = notes(tx).epilogue = Epilogue(len(results), notes(tx).raises)
    extras, written = [], _raising.written_inputs(tx)
    conditions: dict[Condition, int] = {}
    for index, relation in _aliases.swaps(tx, results).items():
        is_view = id(fake(results[index])) not in ledger(tx).origins
        for old, when in reversed(relation):  # The oldest comes last, and so wins.
            if not (is_input := old.node.op == "placeholder"):
                extras.append(_variable(old))
            other = old.node if is_input else len(results) + len(extras) - 1
            epilogue.swaps.append(
                Swap(index, conditions.setdefault(when, len(conditions)), other, is_input, is_view)
            )
    _plan_gradients(tx, results, epilogue, conditions)
    _test_stored_halves(tx.output.root_tracer.graph)
    extras += [*ledger(tx).tokens, *_ordering.hold_back_writes(tx, written)]
    _ordering.hold_back_checked_values(tx, tx.output.root_tracer)
    for node in ledger(tx).saved if written else ():
        node.target = kept_copy()
    if conditions:
        done: dict[Any, Variable] = {}
        flags = [flag(tx, condition, done) for condition in conditions]
        device = max((fake(value).device for value in flags), key=lambda device: device != _symbols.CPU)
        extras.append(call(tx, torch.stack, [call(tx, "to", value, device) for value in flags]))
        epilogue.has_flags = True
    return extras


def _test_stored_halves(graph: torch.fx.Graph) -> None:
    """Inductor fuses float16 operators in float32, where a guard against overflow would never see one."""
    for node in list(graph.nodes):
        if node.target in ("isinf", "isfinite", torch.isinf, torch.isfinite):
            (source,) = node.all_input_nodes
            is_plain = type(fake(source)) is torch._subclasses.FakeTensor
            if source.op != "placeholder" and is_plain and fake(source).dtype is torch.float16:
                with graph.inserting_before(node):
                    stored = graph.call_function(kept_copy(), (source,))
                stored.meta["example_value"] = fake(source)
                node.replace_input_with(source, stored)


def _variable(tensor: Proxy) -> Variable:
    kind = torch._dynamo.variables.TensorVariable
    return kind(tensor, **{"has_grad_fn": False, **kind.specialize(fake(tensor))})


def _check_assertions(tx: Tracer) -> None:
    for plan, facts in notes(tx).trusted:
        if _symbols.learnt_since(tx, facts):
            if not planned(plan):
                raise Replan(plan, "reading data-dependent sizes again after the checks on them")
            decline(
                "code after a data-dependent `raise` puts a condition on the same number, and torch would "
                "assert that first. Hold the number in a local variable of the function that checks it."
            )


def _plan_gradients(
    tx: Tracer, results: list[Variable], epilogue: Epilogue, conditions: dict[Condition, int]
) -> None:
    if not ledger(tx).links:
        return
    flow, nodes = Flow(tx, tx.output.root_tracer), [result.as_proxy().node for result in results]
    written = epilogue.written = [node for node in _raising.written_inputs(tx) if node in flow.inputs]
    separate = _plan_reach(tx, flow, nodes, epilogue, conditions)
    for index, when in enumerate(flow.requires_grad(nodes)):
        if when is not True:
            epilogue.detached.append((index, conditions.setdefault(when, len(conditions))))
    for node, when in zip(written, flow.requires_grad(written), strict=True):
        if when is not True:
            epilogue.untracked.append((node, conditions.setdefault(when, len(conditions))))
    flow.add_gates([*nodes, *written], is_region=False)
    for index in separate:
        if any(user.op != "output" for user in nodes[index].users):
            results[index] = call(tx, "clone", results[index])  # Or the graph's own use would count.


def _plan_reach(
    tx: Tracer, flow: Flow, results: list[Node], epilogue: Epilogue, conditions: dict[Condition, int]
) -> set[int]:
    """Returns the results of which the backward pass has to find out whether the caller used them."""
    inputs = tx.output.graph.find_nodes(op="placeholder")
    owners = collections.Counter(storage(tensor) for node in (*results, *inputs) for tensor in tensors(node))
    graded = {index: node for index, node in enumerate(results) if _requires_grad(node)}
    alone = {i: [node] for i, node in graded.items() if len(graded) > 1 and owners[storage(fake(node))] == 1}
    others = [*(node for index, node in graded.items() if index not in alone), *epilogue.written]
    seeds: list[tuple[Any, list[Node]]] = [*alone.items(), *[(None, others)] * bool(others)]
    rows: dict[Node, list[Any]] = {node: [] for node in flow.inputs if node.users}
    for result, nodes in seeds:
        for node, when in flow.arrivals(dict.fromkeys(nodes, True)):
            if node in rows and when is not False:
                rows[node].append((result, when))
    groups = collections.defaultdict(list)
    for node, row in rows.items():
        if (None, True) not in row and row != [(result, True) for result, _ in seeds]:
            groups[tuple(row)].append(node)
    if groups:
        steps, places = program(
            (when for row in groups for _, when in row),
            lambda predicate: conditions.setdefault(notes(tx).logic.atom(predicate), len(conditions)),
        )
        placed = [(nodes, {result: places[when] for result, when in row}) for row, nodes in groups.items()]
        epilogue.reach = Reach(steps, placed, len(seeds))
    return {result for row in groups for result, _ in row if result is not None}


def _requires_grad(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors(node))


def _finish_foreign_graphs(tx: Tracer) -> None:
    """Inside another operator, such as a checkpoint, nothing can be handed on to the epilogue."""
    for tracer, entries in list(notes(tx).ledgers.items()):
        if tracer.parent is None or not (ends := [n for n in tracer.graph.nodes if n.op == "output"]):
            continue
        outputs = ends[0].all_input_nodes
        _aliases.check_writes(tx, tracer, [tensor for node in outputs for tensor in tensors(node)])
        flow = Flow(tx, tracer)
        arrivals = flow.arrivals(dict.fromkeys(outputs, True)) if entries.links else []
        passes = flow.reach(dict.fromkeys(outputs, True))[1].values() if entries.links else []
        if entries.tokens or not all(isinstance(when, bool) for when in (*passes, *(w for _, w in arrivals))):
            decline(
                "a data-dependent branch inside a checkpoint or another higher-order operator raises, or "
                "uses a tensor that needs a gradient on one path only. Move the branch out of it."
            )
