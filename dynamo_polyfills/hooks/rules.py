"""Entries in Dynamo's own rule tables, each with an undo."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..patch import Undo
from .attributes import combine, put, shared, wrap

_substitutes: dict[Any, Callable[..., Any]] = {}


def substitute(function: Any, twin: Callable[..., Any]) -> Undo:
    """Trace `twin` for a function that has no trace rule. `calls.redirect` takes any other callable.

    Dynamo keeps one polyfill for a function, so ours gives way to another library's, earlier or later.
    """
    if function in _polyfills():
        return lambda: None

    def steps() -> Iterator[Undo]:
        yield _upkeep()
        register = torch._dynamo.substitute_in_graph(function, skip_signature_check=True)
        _substitutes[function] = register(twin)
        yield lambda: _withdraw(function)

    return combine(steps())


def _polyfills() -> dict[Any, Any]:
    return torch._dynamo.variables.PolyfilledFunctionVariable._get_polyfill_handlers()


def _withdraw(function: Any) -> None:
    rules = torch._dynamo.trace_rules
    for key in (function, _substitutes.pop(function)) if function in _substitutes else ():
        torch._dynamo.variables.builder.VariableBuilder._id_dispatch().pop(id(key), None)
        rules.get_torch_obj_rule_map().pop(key, None)
        _polyfills().pop(key, None)
        if hasattr(rules, "_polyfilled_function_ids"):
            rules._polyfilled_function_ids.remove(id(key))


@shared
def _upkeep() -> Iterator[Undo]:
    def give_way(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        _withdraw(args[0] if args else kwargs.get("original_fn"))
        return wrapped(*args, **kwargs)

    def restore(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
        """`init_process_group` rebuilds the rule map."""
        wrapped(*args, **kwargs)
        rule = torch._dynamo.variables.PolyfilledFunctionVariable
        for function, stand_in in _substitutes.items():
            torch._dynamo.trace_rules.get_torch_obj_rule_map().update({function: rule, stand_in: rule})

    yield wrap(torch._dynamo, "substitute_in_graph", give_way)
    yield wrap(torch._dynamo.decorators, "substitute_in_graph", give_way)
    yield wrap(torch._dynamo.trace_rules, "clear_lru_cache", restore)


def constant_type(kind: type) -> Undo:
    """Treat the instances of an immutable type as Dynamo treats strings: folded, and guarded by equality."""
    kinds, builder = (
        torch._dynamo.utils.common_constant_types,
        torch._dynamo.variables.builder.VariableBuilder,
    )
    if kind in kinds:
        return lambda: None

    def steps() -> Iterator[Undo]:
        kinds.add(kind)
        yield lambda: kinds.discard(kind)
        yield lambda: builder._type_dispatch().pop(kind, None)
        yield put(builder._type_dispatch(), kind, builder.wrap_literal)

    return combine(steps())
