"""The operators return new tensors, where an arm in eager mode may hand on an old one.

The difference shows in two ways. One of the two is written to, which is declined. Or both reach the caller,
and then the result is swapped for the old tensor after the graph has run.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import torch
from torch.fx import Node, Proxy

from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import Candidates, Relation, decline, fake, ledger, line, notes, storage, tensors, version
from ._logic import Condition


def family(tx: Tracer, tensor: torch.Tensor) -> dict[int, torch.Tensor]:
    """The storages that a tensor may have in eager mode, its own first."""
    return {storage(tensor): tensor, **notes(tx).aliases.get(storage(tensor), {})}


def note_copy(tx: Tracer, copy: Variable, of: Iterable[torch.Tensor]) -> None:
    """In eager mode, `copy` may share memory with these."""
    if others := {key: member for tensor in of for key, member in family(tx, tensor).items()}:
        notes(tx).aliases[storage(fake(copy))] = others
        watched = {key: (member, version(tx, member)) for key, member in family(tx, fake(copy)).items()}
        ledger(tx).copies.append((copy.as_proxy().node, watched, line(tx)))


def origins(tx: Tracer, tensor: Proxy) -> Relation:
    """The tensors that this one is in eager mode, oldest first and ending with itself."""
    return [*ledger(tx).origins.get(id(fake(tensor)), ()), (tensor, True)]


def all_origins(tx: Tracer, tensor: torch.Tensor) -> dict[int, Condition] | None:
    """As `origins`, by the ids of the fakes, through the enclosing graphs too. None if some are not known."""
    logic, found = notes(tx).logic, dict[int, Condition]({id(tensor): True})
    ledgers = [notes(tx).ledgers[tracer] for tracer in reversed(tx.output.tracers)]
    for origins in (each.origins for each in ledgers):
        for key, when in list(found.items()):
            for old, then in origins.get(key, ()):
                found[id(fake(old))] = logic.either(found.get(id(fake(old)), False), logic.both(when, then))
    known = {key for each in ledgers for key in each.origins}
    return None if (found.keys() & notes(tx).candidates.keys()) - known else found


def note_candidates(tx: Tracer, joined: Variable, older: list[Variable], may_be_new: bool) -> None:
    """In eager mode, `joined` is one of these tensors, or perhaps a new one."""
    found: dict[int, Variable] = {}
    for each in older:
        noted = notes(tx).candidates.get(id(fake(each)))
        found |= {id(fake(other)): other for other in (noted.older if noted else [each])}
        may_be_new |= bool(noted and noted.may_be_new)
    notes(tx).candidates[id(fake(joined))] = Candidates(fake(joined), [*found.values()], may_be_new, line(tx))


def note_twins(tx: Tracer, carry: Variable) -> None:
    """A loop's carry may be the same object as another."""
    if id(fake(carry)) not in notes(tx).candidates:
        note_candidates(tx, carry, [], may_be_new=True)


def is_tracked(tx: Tracer, tensor: torch.Tensor) -> bool:
    """Whether `origins` tells all about which memory a tensor has in eager mode."""
    return storage(tensor) not in notes(tx).aliases or notes(tx).tracked.get(storage(tensor)) is tensor


def note_origins(tx: Tracer, copy: Variable, direct: Relation) -> None:
    notes(tx).tracked[storage(fake(copy))] = fake(copy)
    both = notes(tx).logic.both
    found = [(old, both(when, then)) for tensor, when in direct for old, then in origins(tx, tensor)]
    ledger(tx).origins[id(fake(copy))] = [pair for pair in found if pair[1] is not False]


def check_writes(tx: Tracer, tracer: object, results: Iterable[torch.Tensor]) -> None:
    """Decline if a copy or its original was written to while the other could still be seen."""
    copies = notes(tx).ledgers[tracer].copies
    written = [
        {key for key, (t, before) in watched.items() if version(tx, t) != before} for _, watched, _ in copies
    ]
    if not any(written):
        return
    order = {node: index for index, node in enumerate(tracer.graph.nodes)}  # type: ignore[attr-defined]
    uses = collections.defaultdict(list)
    for node, index in order.items():
        for tensor in (tensor for arg in node.all_input_nodes for tensor in tensors(arg)):
            uses[storage(tensor)].append(index)
    inputs = [tensor for node in order if node.op in ("placeholder", "get_attr") for tensor in tensors(node)]
    for tensor in (*inputs, *results):
        uses[storage(tensor)].append(len(order))
    for (node, watched, where), keys in zip(copies, written, strict=True):
        for key in keys:
            first = min((index for index in uses[key] if index > order.get(node, 0)), default=len(order))
            siblings = {other for other, olds in notes(tx).aliases.items() if olds.keys() & watched.keys()}
            if any(max(uses[other], default=-1) >= first for other in (watched.keys() | siblings) - {key}):
                decline(
                    f"the branch or loop at {where} hands on an existing tensor on one path, and one of "
                    "the two is later changed in place. Use `.clone()` on that path, or a new tensor."
                )


def swaps(tx: Tracer, outputs: list[Variable]) -> dict[int, Relation]:
    """For each result that may be an older tensor, in a way that the caller could see: which, and when."""
    held = collections.Counter(key for key in {storage(t) for node in _inputs(tx) for t in tensors(node)})
    results = {
        index: fake(value) for index, value in enumerate(outputs) if isinstance(fake(value), torch.Tensor)
    }
    for tensor in {storage(tensor): tensor for tensor in results.values()}.values():
        held.update(family(tx, tensor).keys())
    found = {}
    for index, tensor in results.items():
        others = notes(tx).aliases.get(storage(tensor), {})
        copy = notes(tx).tracked.get(storage(tensor), tensor)
        shared = {key for key in others if held[key] > 1}
        if copy is tensor and (id(tensor) in notes(tx).layouts or id(tensor) in notes(tx).cut_off):
            shared |= {storage(fake(old)) for old, _ in ledger(tx).origins.get(id(copy), ())}
        if shared:
            known = [
                (old, when)
                for old, when in ledger(tx).origins.get(id(copy), ())
                if storage(fake(old)) in shared
            ]
            same_layout = all(str(fake(old).stride()) == str(copy.stride()) for old, _ in known)
            if shared - {storage(fake(old)) for old, _ in known} or not (copy is tensor or same_layout):
                decline(
                    "on one path of a data-dependent branch or loop, a result is a view of an input or of "
                    "another result. Return a `.clone()` of it."
                )
            found[index] = known
    return found


def _inputs(tx: Tracer) -> list[Node]:
    return [node for node in tx.output.graph.nodes if node.op == "placeholder"]
