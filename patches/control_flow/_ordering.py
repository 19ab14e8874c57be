"""Only data flow orders a compiled graph, so what must not run before a check is made to depend on it."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_polyfills.hooks import nodes
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import call, fake, ledger, notes, storage, tensors
from ._raising import raise_if


def hold_back_writes(tx: Tracer, written: list[torch.fx.Node]) -> list[Variable]:
    """An input is not overwritten before its readers have run, so add one that waits for each check.

    Returns their tokens.
    """
    tracer, tokens = tx.output.root_tracer, []
    for token, _ in ledger(tx).guards if written else ():
        with tracer.graph.inserting_before(token.as_proxy().node.next):
            inputs = [call(tx, "detach", torch.fx.Proxy(node, tracer)) for node in written]
            tokens.append(call(tx, raise_if(), token, inputs, 0))
    return tokens


def hold_back_checked_values(tx: Tracer, tracer: Any) -> None:
    """Make the later uses of what a check looked at wait for it: a bad index must not be used first."""
    graph = tracer.graph
    order = {node: index for index, node in enumerate(graph.nodes)}
    for token, predicate in (
        (t.as_proxy().node, p.as_proxy().node) for t, p in notes(tx).ledgers[tracer].guards
    ):
        checked: dict[torch.fx.Node, None] = {}
        pending = [predicate, *(predicate.args[0].all_input_nodes if predicate is token else ())]
        while pending:
            if (node := pending.pop()) not in checked:
                checked[node] = None
                looks_through = nodes.can_run_anyway(tx, node) or (
                    node.op != "placeholder" and not tensors(node)
                )
                pending += node.all_input_nodes if looks_through else ()
        for source in (node for node in checked if isinstance(fake(node), torch.Tensor)):
            for user in _readers(tx, source):
                if order.get(user, -1) > order[token] and (arg := _argument_sharing(user, source)):
                    with graph.inserting_before(user):
                        held = graph.call_function(after, (arg, token))
                    held.meta["example_value"] = fake(arg)
                    user.replace_input_with(arg, held)


def _readers(tx: Tracer, node: torch.fx.Node) -> list[torch.fx.Node]:
    """The nodes that compute something new from a tensor or its views, and could fail.

    One that writes to it is left out, since it cannot be given a copy.
    """
    found = []
    for user in list(node.users):
        written = nodes.behaviour(tx, user).writes
        if any(storage(tensor) == storage(fake(node)) for tensor in tensors(user)):
            found += _readers(tx, user) if isinstance(fake(user), torch.Tensor) else []
        elif (tensors(user) or written) and storage(fake(node)) not in written:
            found.append(user)
    return found


def _argument_sharing(user: torch.fx.Node, source: torch.fx.Node) -> torch.fx.Node | None:
    tensor_args = [arg for arg in user.all_input_nodes if isinstance(fake(arg), torch.Tensor)]
    return next((arg for arg in tensor_args if storage(fake(arg)) == storage(fake(source))), None)


@nodes.only_computes
def after(tensor: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
    """The same values, but not before the token is there. A token is always false."""
    return tensor.masked_fill(token.to(tensor.device), 0)
