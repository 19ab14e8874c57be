"""Completes the graph once the whole frame is traced."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills.hooks import guards, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _layouts, _ordering, _raising, _symbols, _tracking, _writes
from ._epilogue import Epilogue, Swap
from ._gates import kept_copy
from ._gradients import Flow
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
from ._state import reachable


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


def check_python_state(tx: Tracer) -> None:
    """Call when the trace has ended."""
    _raising.check_early_draws(tx)
    _raising.check_torch_draws(tx)
    if frozen := notes(tx).frozen:
        effects = tx.output.side_effects
        kept = [stores for owner, stores in effects.store_attr_mutations.items() if owner.source]
        kept += [
            vars(each).get("items") for each in effects.id_to_variable.values() if effects.is_modified(each)
        ]
        for value in reachable([tx.stack, kept]):
            if id(value) in notes(tx).chosen:
                decline(
                    f"the data-dependent branch or loop at {frozen[id(value)][1]} picks one of two lists or "
                    "dicts, and the caller would get a copy. Hand on a new one: `list(chosen)`."
                )


def _plan_epilogue(tx: Tracer, results: list[Variable]) -> list[Variable]:
    epilogue = notes(tx).epilogue = Epilogue(len(results), notes(tx).raises)
    extras, written = [], _raising.written_inputs(tx)
    conditions: dict[Condition, int] = {}
    swaps = _aliases.swaps(tx, results)
    held = [key for result in results for t in tensors(result) for key in _aliases.family(tx, t)]
    for index, result in enumerate(results):
        relation = swaps.get(index, [])
        _tracking.refuse_cut_off(tx, [fake(old) for old, _ in relation] or tensors(result))
        for tensor in tensors(result):
            is_alone = held.count(storage(tensor)) == 1 and (not relation or id(tensor) in ledger(tx).origins)
            for recipe, when in _layouts.of_result(tx, tensor, relation, is_alone):
                epilogue.layouts.append((index, conditions.setdefault(when, len(conditions)), recipe))
    moments = _writes.conditions(tx, tx.output.root_tracer) if written else {}
    for node in written:
        when = moments[storage(fake(node))]
        epilogue.versions.append(
            (node, None if when is True else conditions.setdefault(when, len(conditions)))
        )
    if len(_arguments(written)) > 1 and any(when is not None for _, when in epilogue.versions):
        # A copy that stands for no write would undo a real one to the same memory.
        guards.answer(tx, _count_storages, *(each.source for each in _arguments(written)))
    for index, relation in swaps.items():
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
    if written and any(_requires_grad(each) for each in (*results, *epilogue.written)):
        _keep_for_backward(tx, written)
    if conditions:
        done: dict[Any, Variable] = {}
        flags = [flag(tx, condition, done) for condition in conditions]
        device = max((fake(value).device for value in flags), key=lambda device: device != _symbols.CPU)
        extras.append(call(tx, torch.stack, [call(tx, "to", value, device) for value in flags]))
        epilogue.has_flags = True
    return extras


def _keep_for_backward(tx: Tracer, written: list[Node]) -> None:
    """AOTAutograd may compute an operand or a predicate again, from an input that has been overwritten."""
    graph, exposed = tx.output.graph, set(written)
    for node in graph.nodes:
        exposed.update([node] if exposed.intersection(node.all_input_nodes) else [])
    for node in exposed.intersection(ledger(tx).saved):
        node.target = kept_copy()
    for node in (node for node in dict.fromkeys(ledger(tx).predicates) if node in exposed):
        with graph.inserting_after(node):
            kept = graph.call_function(kept_copy(), (node,))
        kept.meta["example_value"] = fake(node)
        node.replace_all_uses_with(kept, lambda user, kept=kept: user is not kept)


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
    flow, nodes = Flow(tx, tx.output.root_tracer), [result.as_proxy().node for result in results]
    arrivals = flow.arrivals(dict.fromkeys(nodes, True)) if any(map(_requires_grad, nodes)) else []
    if not ledger(tx).links and not any(node.users and when is False for node, when in arrivals):
        return
    # A write to a leaf was made under `no_grad`, and leaves no history behind.
    written = [node for node in _raising.written_inputs(tx) if node in flow.inputs and not fake(node).is_leaf]
    epilogue.written = written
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
        by_path = [nodes for row, nodes in groups.items() if any(when is not True for _, when in row)]
        _require_leaves(tx, [node for nodes in by_path for node in nodes])
        steps, places = program(
            (when for row in groups for _, when in row),
            lambda predicate: conditions.setdefault(notes(tx).logic.atom(predicate), len(conditions)),
        )
        placed = [(nodes, {result: places[when] for result, when in row}) for row, nodes in groups.items()]
        epilogue.reach = Reach(steps, placed, len(seeds))
    return {result for row in groups for result, _ in row if result is not None}


def _require_leaves(tx: Tracer, inputs: list[Node]) -> None:
    """Autograd would visit the history of an input that the path did not use, and run its hooks."""
    sources = [each.source for each in _arguments(inputs) if not isinstance(each.example, torch.nn.Parameter)]
    if sources and not guards.answer(tx, _are_leaves, *sources):
        decline(
            "an input with a history of its own gets a gradient on only some paths of a data-dependent "
            "branch or loop. Compute that input inside the compiled function."
        )


def _arguments(inputs: list[Node]) -> list[Any]:
    """Dynamo's record of each, apart from those that are made anew for each call."""
    found = (node.meta["grapharg"] for node in inputs if "grapharg" in node.meta)
    return [each for each in found if not isinstance(each.source, torch._dynamo.source.SyntheticLocalSource)]


def _count_storages(*inputs: torch.Tensor) -> int:
    return len({tensor.untyped_storage()._cdata for tensor in inputs})


def _are_leaves(*inputs: torch.Tensor) -> bool:
    return all(tensor.is_leaf for tensor in inputs)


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
