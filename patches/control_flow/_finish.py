"""Completes the graph once the whole frame is traced, and does what is left after each run of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _raising, _symbols
from ._gradients import Flow
from ._graph import Replan, call, decline, drop_unread_numbers, fake, ledger, notes, planned, tensors
from ._logic import Condition
from ._predicate import flag


@dataclass
class Epilogue:
    """Indices named `flag` point into the last output of the graph, a vector of conditions."""

    results: int
    checks: list[_raising.Check]
    has_flags: bool = False
    unreached: list[tuple[Any, int]] = field(default_factory=list)
    """An input gets no gradient unless the flag is set."""
    detached: list[tuple[int, int]] = field(default_factory=list)
    """A result does not require grad unless the flag is set."""
    untracked: list[tuple[Node, int]] = field(default_factory=list)
    """An input that is written to does not come to require grad unless the flag is set."""
    swaps: list[tuple[int, int, Any, bool]] = field(default_factory=list)
    """A result, a flag, the input or output that it then is, and whether it is only a view of that."""

    def around(self, compiled: Callable[..., Any], inputs: list[Node]) -> Callable[..., Any]:
        place = {node: index for index, node in enumerate(inputs)}
        unreached = [(place[node], index) for node, index in self.unreached if node in place]
        checks = [
            (replace(check, inputs=[]), [place.get(node) for node in check.inputs]) for check in self.checks
        ]
        swaps = [
            (i, f, place[old] if old in place else len(place) + old, view) for i, f, old, view in self.swaps
        ]
        untracked = [(place[node], index) for node, index in self.untracked]
        count, detached, has_flags = self.results, self.detached, self.has_flags

        def run(*args: Any) -> Any:
            stopped, grad_mode = None, torch.is_grad_enabled()
            try:
                outputs = compiled(*args)
            except _raising.Stopped as error:
                stopped = error.index, error.values
            if stopped:
                torch.set_grad_enabled(grad_mode)
                (check, written), values = checks[stopped[0]], stopped[1]
                for index, value in zip(written, values[len(values) - len(written) :], strict=True):
                    args[index].detach().copy_(value)
                check.throw(values)
            results = list(outputs[:count])
            if has_flags:
                flags = outputs[-1].tolist()
                if unused := [args[index] for index, reached in unreached if not flags[reached]]:
                    _withhold_gradients(unused, args, outputs)
                for index, requires_grad in untracked:
                    if not flags[requires_grad] and not args[index]._is_view():
                        args[index].detach_()
                for index, requires_grad in detached:
                    results[index] = results[index] if flags[requires_grad] else results[index].detach()
                for index, applies, source, is_view in swaps:
                    if flags[applies]:
                        old, new = (*args, *outputs)[source], outputs[index]
                        offset = old.storage_offset() + new.storage_offset()
                        results[index] = old.as_strided(new.shape, new.stride(), offset) if is_view else old
            return tuple(results)

        return run


def _withhold_gradients(unused: list[torch.Tensor], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Make this call's part of the autograd graph hand `None` to these inputs."""

    def edges(values: Sequence[Any]) -> set[tuple[Any, int]]:
        found = [v for v in values if isinstance(v, torch.Tensor) and v.requires_grad]
        return {tuple(torch.autograd.graph.get_gradient_edge(tensor))[:2] for tensor in found}

    dropped, boundary = edges(unused), {node for node, _ in edges(inputs)}
    pending, seen = [node for node, _ in edges(outputs)], {None, *boundary}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if any(mask := [edge in dropped for edge in node.next_functions]):
                node.register_hook(
                    lambda grads, _, mask=mask: tuple(
                        None if m else g for m, g in zip(mask, grads, strict=True)
                    )
                )


def finish(tx: Tracer, results: list[Variable]) -> list[Variable]:
    """Returns the outputs that the graph needs besides its results."""
    root, fakes = tx.output.root_tracer, [tensor for result in results for tensor in tensors(result)]
    _check_assertions(tx)
    _aliases.check_writes(tx, root, fakes)
    _finish_foreign_graphs(tx)
    extras: list[Any] = []
    if not variables.is_export(tx):
        epilogue = notes(tx).epilogue = Epilogue(len(results), notes(tx).raises)
        conditions: dict[Condition, int] = {}
        for index, relation in _aliases.swaps(tx, results).items():
            is_view = id(fake(results[index])) not in ledger(tx).origins
            for old, when in reversed(relation):  # The oldest comes last, and so wins.
                if old.node.op != "placeholder":
                    extras.append(_variable(old))
                source = old.node if old.node.op == "placeholder" else len(results) + len(extras) - 1
                epilogue.swaps.append((index, conditions.setdefault(when, len(conditions)), source, is_view))
        _plan_gradients(tx, results, epilogue, conditions)
        extras += _order_after_checks(tx)
        if conditions:
            done: dict[Any, Variable] = {}
            flags = [flag(tx, condition, done) for condition in conditions]
            device = max((fake(value).device for value in flags), key=lambda device: device != _symbols.CPU)
            extras.append(call(tx, torch.stack, [call(tx, "to", value, device) for value in flags]))
            epilogue.has_flags = True
    drop_unread_numbers(tx, root.graph, keep=[result.as_proxy().node for result in results])
    return extras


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
    written = [node for node in flow.inputs if node in notes(tx).arrivals and _raising.was_written(tx, node)]
    for node, when in flow.arrivals(dict.fromkeys([*nodes, *written], True)):
        if when is not True and node.users:
            epilogue.unreached.append((node, conditions.setdefault(when, len(conditions))))
    for index, when in enumerate(flow.requires_grad(nodes)):
        if when is not True:
            epilogue.detached.append((index, conditions.setdefault(when, len(conditions))))
    for node, when in zip(written, flow.requires_grad(written), strict=True):
        if when is not True:
            epilogue.untracked.append((node, conditions.setdefault(when, len(conditions))))
    flow.add_gates([*nodes, *written], is_region=False)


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


def _order_after_checks(tx: Tracer) -> list[Variable]:
    """Only data flow orders a compiled graph. Returns the tokens, which the graph has to output."""
    tracer, entries = tx.output.root_tracer, ledger(tx)
    written = [n for n in tracer.graph.nodes if n in notes(tx).arrivals and _raising.was_written(tx, n)]
    tokens = list(entries.tokens)
    for token, _ in entries.guards if written else ():
        # An input is not overwritten before its readers have run, so make one that waits for the check.
        with tracer.graph.inserting_before(token.as_proxy().node.next):
            tokens.append(
                call(
                    tx, _raising.raise_if(), token, [call(tx, "detach", Proxy(n, tracer)) for n in written], 0
                )
            )
    _raising.hold_back_checked_values(tx, tracer)
    return tokens
