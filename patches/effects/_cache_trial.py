"""Traces the body of a cached function, and reports what it does besides computing its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dynamo_polyfills.hooks import effects, nodes, objects, tensors
from dynamo_polyfills.hooks.variables import Tracer, Variable


@dataclass
class Trial:
    result: Variable | None
    """None if Dynamo cannot trace the body."""
    effects: bool
    """Whether it has ordered effects. These are not kept."""
    impure: bool
    """Whether it draws random numbers or writes to something from outside."""
    overtakes: str
    """What the trace has passed that running the body now would be out of order with."""


def attempt(tx: Tracer, body: Callable[[], Variable], may_fail: bool) -> Trial:
    book, output = effects.ledger(tx), tx.output
    start, draws, locks = len(output.graph.nodes), len(output.random_calls), len(book.locks)
    seen, before = set(output.side_effects.id_to_variable), _writes(tx)
    guards = list(output.guards)
    result = None
    arms, book.arms = book.arms, effects.nesting(tx)
    try:
        with effects.arm(tx) as found:
            result = body()
    except torch._dynamo.exc.Unsupported as error:
        if not may_fail:
            raise
        error.remove_from_stats()
    finally:
        book.arms = arms
    loud = any(not effect.quiet for effect in found)
    writes = [place for place, value in _writes(tx).items() if before.get(place) != value]
    graph = list(output.graph.nodes)
    is_random = len(output.random_calls) > draws or bool(nodes.behaviour(tx, *graph[start:]).draws)
    overtakes = ""
    if is_random and (draws or nodes.behaviour(tx, *graph[:start]).draws):
        overtakes = "the random draws"
    elif loud and any(not effect.quiet for effect in book.effects):
        overtakes = "the side effects"
    elif any(
        key in seen and (not name or any(name in guard.name for guard in guards)) for key, name in writes
    ):
        overtakes = "a read of what it changes"
    inputs = nodes.storages([node.meta["example_value"] for node in tensors.graph_inputs(tx)])
    updates = nodes.behaviour(tx, *graph[start:]).writes & inputs
    impure = is_random or bool(writes or updates) or len(book.locks) > locks
    return Trial(result, loud, impure, overtakes)


def _writes(tx: Tracer) -> dict[tuple[int, str], Any]:
    """A mark of each attribute and container that the trace has written, which changes with each write."""
    marks: dict[tuple[int, str], Any] = {}
    for key, variable in objects.written(tx).items():
        stores = objects.stores(tx, variable)
        marks |= {(key, name): id(value) for name, value in stores.items()}
        if not stores:
            items = getattr(variable, "items", ())
            marks[key, ""] = list(map(id, items.values() if isinstance(items, dict) else items))
    return marks


def is_immutable(variable: Variable) -> bool:
    def holds(value: Any) -> bool:
        if isinstance(value, (tuple, frozenset)):
            return all(map(holds, value))
        return type(value).__hash__ is not None

    is_instance = isinstance(variable, torch._dynamo.variables.UserDefinedObjectVariable)
    return (
        not (is_instance and variable.source is None)
        and variable.is_python_constant()
        and holds(variable.as_python_constant())
    )


def same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
        return alike and (one.is_meta or torch.equal(one, other))
    if isinstance(one, (tuple, list, dict)):
        (mine, shape), (theirs, other_shape) = pytree.tree_flatten(one), pytree.tree_flatten(other)
        if not shape.is_leaf():
            return shape == other_shape and all(map(same, mine, theirs))
    equal = one == other
    return equal is True or (type(one) is float and one != one and other != other)
