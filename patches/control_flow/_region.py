"""Traces one arm or loop body into a graph of its own, and then undoes what it did to the Python state."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch._dynamo import current_scope_id
from torch.fx import Node, Proxy

from dynamo_polyfills.hooks import carried, effects, nodes, retry, schemas
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _layouts, _symbols, _tracking
from ._graph import (
    Replan,
    decline,
    drop_unread_numbers,
    fake,
    is_tensor,
    line,
    notes,
    planned,
    storage,
    tensors,
    version,
)
from ._state import Journal, Local, Slot
from ._strides import dense_order
from ._structure import leaves, rebuild

VALUE = Local("<value>")
"""Holds what a region takes and gives besides variables: the operands of `torch.cond`, or a result."""

ISOLATE_ALL = "isolate all"
"""The plan under which each arm knows its predicate, at the price of copying data-dependent sizes."""

Body = Callable[[], None]

# Dynamo numbers scopes by depth. Numbers that only grow also tell an arm's objects from an earlier arm's.
_scopes = itertools.count(1000, 1000)


class Region:
    def __init__(self, tx: Tracer, site: Hashable) -> None:
        self.tx, self.site, self.scope = tx, site, next(_scopes)
        self.tracer: Any = None
        self.changes: dict[Slot, Any] = {}
        self.raised: Variable | None = None
        self.raised_at: tuple[str, int, str] | None = None
        self.leaves_objects_changed = False
        """Whether Python objects from outside the call differ by the time its exception has left the call."""
        self.written: set[int] = set()
        """The storages from outside that it writes to."""
        self.outputs: list[Node] = []
        self.effects: list[effects.Effect] = []
        """Those of a branch's arm. A loop's body may have none."""
        self.stand_ins = _symbols.StandIns(tx)
        self.journal = Journal(tx)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Send new nodes to this region's graph."""
        with self.tx.output.subtracer(torch.ops.higher_order.cond, self.tracer) as self.tracer:
            self.tracer.unsafe_allow_externally_visible_side_effects = True  # The journal sees to them.
            yield

    def trace(self, body: Body, truth: Variable | None = None) -> Region:
        """`truth` is a `SymBool` that holds whenever the region runs."""
        tx, facts, isolate = self.tx, _symbols.facts(self.tx), ("isolate", self.site)
        if torch._C._are_functorch_transforms_active():
            decline(
                "a data-dependent branch or loop lies inside a `torch.func` transform. Use `torch.where`."
            )
        notes(tx).has_conditions |= truth is not None
        with self.entered(), self._journalled(), carried.joined(tx) as states:
            if planned(isolate) or (truth is not None and planned(ISOLATE_ALL)):
                self.stand_ins.replace_locals(truth)
                _layouts.note_stand_ins(tx, self.stand_ins)
            given = dict(tx.symbolic_locals)
            try:
                body()
            except torch._dynamo.exc.ObservedException as observed:
                self.raised, self.raised_at = _exception(tx, observed), note_raise(observed)
            for name, value in tx.symbolic_locals.items() if self.stand_ins.originals else ():
                untouched = value is given.get(name) and name in self.journal.locals
                tx.symbolic_locals[name] = (
                    self.journal.locals[name] if untouched else self.stand_ins.restore(value)
                )
        self.changes = self.journal.undo()
        self.changes.update(states.items())
        results = [
            leaf for value in self.changes.values() for leaf in leaves(tx, value, self.is_new).values()
        ]
        _aliases.check_writes(tx, self.tracer, [fake(leaf) for leaf in results if is_tensor(leaf)])
        self._undo_writes()
        self._check_addresses()
        self.changes = {slot: self._outward(value) for slot, value in self.changes.items()}
        if _symbols.learnt_since(tx, facts):
            if not planned(isolate):
                raise Replan(isolate, f"giving the code at {line(tx)} its own copies of data-dependent sizes")
            decline(
                "a branch or loop puts a condition on a data-dependent size from outside, which torch would "
                "assert on the other path too. Hold the value in a local variable, or compute it inside."
            )
        return self

    @contextlib.contextmanager
    def _journalled(self) -> Iterator[None]:
        scope = current_scope_id._current_scope_id
        outer, scope.value = scope.value, self.scope
        notes(self.tx).regions.append(self)
        self._forget_memos()
        try:
            yield
        finally:
            self._forget_memos()
            notes(self.tx).regions.pop()
            scope.value = outer

    def _forget_memos(self) -> None:
        """A fake tensor remembers the symbol of its `.item()`, which belongs to the graph that read it."""
        self.tx.output.fake_mode.epoch += 1

    def _outward(self, value: Any) -> Any:
        """After `x += 1`, `x` is still the tensor from outside, though Dynamo has a new node for it."""
        outer = {id(fake(node)): captured for node, captured in self.captures.items() if tensors(node)}
        found = [(p, leaf) for p, leaf in leaves(self.tx, value, self.is_new).items() if self.owns(leaf)]
        known = {
            path: leaf.clone(proxy=outer[id(fake(leaf))]) for path, leaf in found if id(fake(leaf)) in outer
        }
        return rebuild(self.tx, value, known)

    def is_new(self, value: Variable) -> bool:
        """Whether an object was made in this region or a later one."""
        return getattr(value.mutation_type, "scope", 0) >= self.scope

    def owns(self, value: Any) -> bool:
        """Whether a tensor or number is a node of this region's graph."""
        found = value if isinstance(value, Proxy) else vars(value).get("proxy")
        return found is not None and found.node.graph is self.tracer.graph

    @property
    def nodes(self) -> list[Node]:
        drop_unread_numbers(self.tx, self.tracer.graph)
        return [node for node in self.tracer.graph.nodes if node.op != "placeholder"]

    @property
    def captures(self) -> dict[Node, Proxy]:
        """For each input that was taken from outside, the value there."""
        return {inner.node: outer for outer, inner in self.tracer.lifted_freevars.items()}

    def _undo_writes(self) -> None:
        tx, inputs = self.tx, [node for node in self.captures if isinstance(fake(node), torch.Tensor)]
        does, counts = nodes.behaviour(tx, *self.nodes), {}
        if does.unknown:
            decline(f"it is not known what {does.unknown} changes. Move it out of the branch or loop.")
        for node in (node for node in inputs if node in notes(tx).arrivals):
            arrival, tensor = notes(tx).arrivals[node], fake(node)
            is_flipped = tensor.is_leaf and tensor.requires_grad != arrival.requires_grad
            if arrival.layout != layout(tensor) or is_flipped:
                decline(
                    "a data-dependent branch or loop changes a tensor's shape, memory or `requires_grad` in "
                    "place. Make a new tensor."
                )
            if storage(tensor) in does.writes:
                counts[storage(tensor)] = version(tx, tensor) - arrival.version
                _tracking.note_write(tx, tensor, arrival.edge if arrival.requires_grad else None)
        made = nodes.storages([*map(fake, self.tracer.graph.nodes)]) - nodes.storages([*map(fake, inputs)])
        if does.writes - counts.keys() - made:
            decline(
                "a data-dependent branch or loop writes to a tensor subclass, or to the state of a module "
                "that Dynamo does not trace into. Move that out of it."
            )
        notes(tx).undone_writes.update(counts)
        self.written = set(counts)

    def _check_addresses(self) -> None:
        """The region may be given a copy of a view, which lacks the memory around that."""
        views = [fake(node) for node in self.captures if isinstance(fake(node), torch.Tensor)]
        for each in (each for node in self.nodes for each in nodes.operations(self.tx, node)):
            if schemas.addresses_memory(each.operator):
                addressed = [view for view in views if storage(view) in nodes.storages(each.args[0])]
                if any(view._is_view() or dense_order(view) is None for view in addressed):
                    decline(
                        f"a data-dependent branch or loop calls {each.operator} on a view. Call it outside."
                    )


def layout(tensor: torch.Tensor) -> Any:
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return [storage(tensor), *(getattr(getattr(n, "node", n), "_expr", n) for n in numbers)]


def note_raise(observed: Exception) -> tuple[str, int, str] | None:
    """Where a traced exception came from. Must first be asked before the frame is rewound."""
    places = ((frame.code.co_filename, frame.line, frame.code.co_name) for frame in retry.frames(observed))
    return vars(observed).setdefault("raised_at", next(places, None))


def _exception(tx: Tracer, observed: Exception) -> Variable:
    """The exception that is on its way out of the arm."""
    if "FakeTensor" in type(observed).__name__:
        decline(f"an operator fails in a data-dependent branch or loop: {observed}")
    stack = tx.exn_vt_stack
    if isinstance(stack, list):
        return stack.pop()
    raised = stack._current_exception
    stack.clear_current_exception()
    return raised
