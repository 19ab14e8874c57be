"""A checkpoint may not assign to an object from outside, even if it puts the old value back before it ends.

Such a pair of writes leaves nothing behind, so it does not matter how often the function runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from dynamo_polyfills.hooks import fixes, objects, tracing, variables
from dynamo_polyfills.hooks.attributes import assign, combine, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


class _Checkpoints(list[dict[tuple[Variable, str], list[Variable]]]):
    """For each checkpoint being traced: the attributes that it has assigned, each with its values in turn."""


def _checkpoint(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    tx = args[0]
    checkpoints = tracing.notes(tx, _Checkpoints)
    checkpoints.append({})
    try:
        result = stock(*args, **kwargs)
    finally:
        assigned = checkpoints.pop()
    for (_, name), values in assigned.items():
        if not _is_same(values[0].realize(), values[-1].realize()):
            variables.decline(
                f"a checkpoint leaves `{name}` changed, and eager runs it twice. Set it outside."
            )
    return result


def _is_same(one: Variable, other: Variable) -> bool:
    if type(one) is type(other) and isinstance(one, torch._dynamo.variables.ConstantVariable):
        return type(one.value) is type(other.value) and repr(one.value) == repr(other.value)
    return one is other


def _store(stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    tx, (owner, name, value) = tracing.current(), args[:3]
    checkpoints = tx and tracing.notes(tx, _Checkpoints)
    if not checkpoints or len(checkpoints) != len(tx.output.tracers) - 1 or not _has(owner, name):
        return stock(*args, **kwargs)
    before = variables.attribute(tx, owner, name)
    for assigned in checkpoints:
        assigned.setdefault((owner, name), [before]).append(value)
    undo = combine(_allowed(tx))
    try:
        stock(*args, **kwargs)
    finally:
        undo()


def _allowed(tx: Tracer) -> Iterator[Undo]:
    yield wrap(torch._dynamo.side_effects.SideEffects, "check_allowed_side_effect", lambda *_: True)
    # Or later releases would make a check of their own, for constants only.
    yield assign(tx.output.current_tracer, "unsafe_allow_externally_visible_side_effects", True)


def _has(owner: Variable, name: str) -> bool:
    """Whether an instance from outside the call already has an attribute of its own by that name."""
    is_instance = isinstance(owner, torch._dynamo.variables.UserDefinedObjectVariable)
    return is_instance and name in getattr(objects.behind(owner), "__dict__", ())


def changes() -> Iterator[Undo]:
    kinds = torch._dynamo.variables.higher_order_ops
    yield wrap(kinds.CheckpointHigherOrderVariable, "call_function", _checkpoint)
    yield wrap(torch._dynamo.side_effects.SideEffects, "store_attr", _store)


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning("Mutating a variable", "Non-nullified side effect")
    yield fixes.when(concerned, "allowing the writes that a checkpoint takes back", changes)


def probe() -> None:
    class State:
        def __init__(self) -> None:
            self.scale: Any = None

    state = State()

    def layer(x: torch.Tensor) -> torch.Tensor:
        previous, state.scale = state.scale, x.sum()
        try:
            return x.sin() * state.scale
        finally:
            state.scale = previous

    assert_compiles(lambda x: checkpoint(layer, x, use_reentrant=False), (torch.ones(2, requires_grad=True),))


PATCH = Patch(
    id="effects.restored_attributes",
    summary="Set an attribute inside a checkpoint that puts the old value back",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
)
