"""The places in which traced Python keeps values, and a journal that undoes an arm's writes to them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import tracing, variables
from dynamo_polyfills.hooks.carried import Carried
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import decline, notes
from ._structure import Unjoinable

UNBOUND = kinds.DeletedVariable()
_LEAVES = (kinds.TensorVariable, kinds.ConstantVariable, kinds.SymNodeVariable)


@dataclass(frozen=True)
class Local:
    name: str

    def __str__(self) -> str:
        return "the result" if self.name in ("_flow_result", "<value>") else f"`{self.name}`"

    def read(self, tx: Tracer) -> Variable:
        return tx.symbolic_locals.get(self.name, UNBOUND)

    def write(self, tx: Tracer, value: Variable) -> None:
        if value is UNBOUND:
            tx.symbolic_locals.pop(self.name, None)
        else:
            tx.symbolic_locals[self.name] = value


@dataclass(frozen=True)
class Attribute:
    """Also a global, or the content of a cell."""

    owner: Variable
    name: str
    how: tuple[Any, Any] = field(default=((), {}), compare=False)
    """The further arguments of the store, which later releases need to replay it."""

    def __str__(self) -> str:
        return "a variable of a closure" if self.name == "cell_contents" else f"the attribute `{self.name}`"

    def read(self, tx: Tracer) -> Variable:
        if self.name in (pending := tx.output.side_effects.store_attr_mutations.get(self.owner, {})):
            return pending[self.name]
        if self.name == "cell_contents":
            return self.owner.pre_existing_contents or UNBOUND
        if isinstance(self.owner, kinds.NewGlobalVariable):
            if self.name not in tx.output.global_scope:
                return UNBOUND
            source = torch._dynamo.source.GlobalSource(self.name)
            return variables.build(tx, tx.output.global_scope[self.name], source)
        if not self._is_its_own(getattr(self.owner, "value", None)):
            return UNBOUND
        return variables.attribute(tx, self.owner, self.name)

    def _is_its_own(self, real: Any) -> bool:
        """A default of the class is not: storing it on the other path would hide later changes to that."""
        found = inspect.getattr_static(real, self.name, UNBOUND)
        return self.name in getattr(real, "__dict__", ()) or hasattr(type(found), "__set__")

    def write(self, tx: Tracer, value: Variable) -> None:
        if isinstance(self.owner, kinds.NewGlobalVariable):
            tx.symbolic_globals.setdefault(self.name, _global_key(tx, self.owner))
        tx.output.side_effects.store_attr(self.owner, self.name, value, *self.how[0], **self.how[1])


def _global_key(tx: Tracer, owner: Variable) -> Any:
    """Dynamo tracks a global that was written through a stand-in object."""
    effects = tx.output.side_effects
    return next(key for key in effects.keepalive if effects.id_to_variable.get(id(key)) is owner)


@dataclass(frozen=True)
class Items:
    """The content of a list or dict."""

    owner: Variable

    def __str__(self) -> str:
        return f"a {self.owner.python_type().__name__} that is changed in place"

    def read(self, tx: Tracer) -> Any:
        return list(self.owner.items) if isinstance(self.owner.items, list) else dict(self.owner.items)

    def write(self, tx: Tracer, items: Any) -> None:
        tx.output.side_effects.mutation(self.owner)
        self.fill(items)

    def fill(self, items: Any) -> None:
        self.owner.items.clear()
        (self.owner.items.extend if isinstance(items, list) else self.owner.items.update)(items)


Slot = Local | Attribute | Items | Carried


def outlives_the_call(slot: Slot) -> bool:
    return isinstance(slot, (Attribute, Items)) and "Existing" in type(slot.owner.mutation_type).__name__


def give_up(tx: Tracer, slot: Slot, problem: Unjoinable, what: str) -> None:
    """A variable without a common value only matters if it is read. Anything else is seen by the caller."""
    reason = f"after {what} at {tx.f_code.co_filename}:{tx.lineno}, {slot} {problem}"
    is_cell = isinstance(slot, Attribute) and slot.name == "cell_contents" and not outlives_the_call(slot)
    if not (is_cell or isinstance(slot, Local)) or str(slot) == "the result":
        decline(f"{reason}. Give it the same type and structure on every path.")
    notes(tx).unbound[slot.name if isinstance(slot, Local) else "cell"] = reason
    slot.write(tx, UNBOUND)


class Journal:
    """Records what an arm overwrites in the objects that were there before it."""

    def __init__(self, tx: Tracer) -> None:
        self.tx = tx
        self.locals, self.globals = dict(tx.symbolic_locals), dict(tx.symbolic_globals)
        self.attributes: dict[Attribute, list[Any]] = {}
        self.items: dict[Items, tuple[Any, Any]] = {}
        self.reported: set[Items] = set()
        self.fixed, self.settings = _fixed_state(tx), torch._C._dynamo.guards.GlobalStateGuard()
        self.positions: dict[int, tuple[Variable, Any]] = {}
        self.watch(_roots(tx))

    def watch(self, roots: Any) -> None:
        """Dynamo reports some changes to a container only afterwards, and some to an iterator not at all."""
        for value in reachable(roots):
            if _is_iterator(value):
                self.positions.setdefault(id(value), (value, _position(value)))
            elif value.mutation_type and isinstance(vars(value).get("items"), (list, dict)):
                was_modified = getattr(value.mutation_type, "is_modified", None)
                self.items.setdefault(Items(value), (Items(value).read(self.tx), was_modified))

    def _tables(self) -> list[dict[Any, dict[str, Any]]]:
        effects = self.tx.output.side_effects
        return [effects.store_attr_mutations, getattr(effects, "attr_mutation_kinds", {})]

    def note_store(self, slot: Attribute) -> None:
        if slot not in self.attributes:
            self.attributes[slot] = [table.get(slot.owner, {}).get(slot.name) for table in self._tables()]

    def note_mutation(self, owner: Variable) -> None:
        if Items(owner) not in self.items:
            kind = type(owner).__name__.removesuffix("Variable")
            decline(f"a data-dependent branch or loop changes a {kind}. Move that out of it.")
        self.reported.add(Items(owner))

    def undo(self) -> dict[Slot, Any]:
        """Restore the state, and return the values that the arm left."""
        tx = self.tx
        for what, value in _fixed_state(tx).items():
            if self.fixed[what] != value:
                decline(f"a data-dependent branch or loop {what}. Move that out of it.")
        if not self.settings.check():
            decline("a data-dependent branch or loop leaves a setting of torch changed. Move that out of it.")
        if any(_position(iterator) != position for iterator, position in self.positions.values()):
            decline("a data-dependent branch or loop advances an iterator from outside. Move that out of it.")
        names = dict.fromkeys((*self.locals, *tx.symbolic_locals))
        slots: list[Slot] = [Local(n) for n in names if self.locals.get(n) is not tx.symbolic_locals.get(n)]
        self.items = {
            slot: before
            for slot, before in self.items.items()
            if slot in self.reported or _identities(slot.read(tx)) != _identities(before[0])
        }
        changes = {slot: slot.read(tx) for slot in (*slots, *self.attributes, *self.items)}
        for table, saved in ((tx.symbolic_locals, self.locals), (tx.symbolic_globals, self.globals)):
            table.clear()
            table.update(saved)
        for attribute, entries in self.attributes.items():
            for table, entry in zip(self._tables(), entries, strict=True):
                if entry is not None:
                    table[attribute.owner][attribute.name] = entry
                elif table.get(attribute.owner, {}).pop(attribute.name, None) and not table[attribute.owner]:
                    del table[attribute.owner]
        for container, (items, was_modified) in self.items.items():
            container.fill(items)
            if was_modified is not None:
                container.owner.mutation_type.is_modified = was_modified
        return changes


def _identities(items: Any) -> list[int]:
    values = [id(value.unwrap()) for value in (items.values() if isinstance(items, dict) else items)]
    return [*values, *map(id, items if isinstance(items, dict) else ())]


AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")


def autocast_dtypes() -> dict[str, torch.dtype]:
    return {
        kind: torch.get_autocast_dtype(kind) for kind in AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    }


def _fixed_state(tx: Tracer) -> dict[str, Any]:
    """What cannot be made conditional, under words for changing it."""
    effects = tx.output.side_effects
    return {
        "leaves grad mode changed": torch.is_grad_enabled(),
        "leaves autocast changed": autocast_dtypes(),
        "draws from Python's `random`": len(tx.output.random_calls),
        "registers a tensor hook": len(effects.tensor_hooks),
        "saves tensors for a custom backward": len(effects.save_for_backward),
        "calls a reorderable logging function": len(tx.output.root_tx.debug_locals),
    }


def reachable(roots: Any) -> Iterator[Variable]:
    """Each realised variable in a nest of variables and containers, and in the attributes stored on them."""
    stores, pending, seen = tracing.current().output.side_effects.store_attr_mutations, [roots], set()
    while pending:
        value = pending.pop()
        if issubclass(type(value), kinds.VariableTracker):
            if value.is_realized() and id(value := value.unwrap()) not in seen:
                seen.add(id(value))
                yield value
                pending += dict.values(stores.get(value, {}))
                pending += () if type(value) in _LEAVES else vars(value).values()
        elif isinstance(value, dict):
            pending += dict.values(value)
        elif type(value) in (list, tuple):
            pending += value


def _roots(tx: Tracer) -> list[Any]:
    """Leads to all that the traced code can get at."""
    frames = [frame for frame in tracing.stack(tx) if not frame.f_code.co_filename.startswith(_POLYFILLS)]
    effects = tx.output.side_effects
    return [
        [frame.symbolic_locals for frame in frames],
        [*effects.store_attr_mutations],
        effects.id_to_variable,
    ]


def _is_iterator(value: Variable) -> bool:
    return (
        issubclass(type(value), kinds.IteratorVariable)
        or "inline_tracer" in vars(value)
        or "Iterator" in type(value).__name__
    )


def iterator_positions(tx: Tracer) -> dict[int, Any]:
    return {id(value): _position(value) for value in reachable(_roots(tx)) if _is_iterator(value)}


def _position(iterator: Any) -> Any:
    if frame := vars(iterator).get("inline_tracer"):
        return frame.instruction_pointer, [
            _position(v) for v in (*frame.stack, *frame.symbolic_locals.values())
        ]
    if not isinstance(iterator, kinds.IteratorVariable):
        return id(iterator)
    parts = [
        part for value in vars(iterator).values() for part in (value if type(value) is list else [value])
    ]
    return [
        _position(p) if isinstance(p, kinds.VariableTracker) else p
        for p in parts
        if isinstance(p, (int, kinds.VariableTracker))
    ]


_POLYFILLS = torch._dynamo.polyfills.__path__[0]
