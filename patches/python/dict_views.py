"""`options.items()` or `.values()` cannot be used if the view was made outside the compiled code."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity, releases
from dynamo_polyfills.hooks import guards, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._tracing import lazy_items

ID = "python.dict_views"
_VIEWS: dict[type, str] = {type({}.items()): "items", type({}.values()): "values"}
if releases.current() < (2, 7):
    _VIEWS[type({}.keys())] = "keys"


class _Viewed(list[dict[Any, Any]]):
    """The dicts behind the views of one trace."""


def _build(stock: Any, builder: Any, args: Any, kwargs: Any) -> Variable:
    view = args[0]
    if type(view) not in _VIEWS:
        return stock(*args, **kwargs)
    tx, kind, keys = builder.tx, type(view), tuple(view.mapping)
    (owner,) = gc.get_referents(view)
    effects = tx.output.side_effects
    is_changed = owner in effects and effects.is_modified(effects[owner])
    if type(owner) is not dict or is_changed or not all(type(key) in (str, int) for key in keys):
        return stock(*args, **kwargs)
    activity.fired(ID)
    guards.that(
        builder.source, lambda now: type(now) is kind and tuple(now.mapping) == keys, f"has keys {keys}"
    )
    tracing.notes(tx, _Viewed).append(owner)
    contents = lazy_items(tx, owner, torch._dynamo.source.AttrSource(builder.source, "mapping"))
    result = contents.call_method(tx, _VIEWS[kind], [], {})
    result.source = builder.source
    return result


def _mutation(stock: Any, effects: Any, args: Any, kwargs: Any) -> None:
    """The view holds a copy of the dict, which would miss the change."""
    if args[0].source is not None:
        viewed = tracing.notes(tracing.current(), _Viewed)
        if any(owner in effects and effects[owner] is args[0] for owner in viewed):
            variables.decline(
                "a view of this dict came from outside the compiled code. Pass the dict instead."
            )
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.variables.builder.VariableBuilder, "_wrap", _build)
    yield wrap(torch._dynamo.side_effects.SideEffects, "mutation", _mutation)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        fn = wrap(lambda x, pairs: {name: x * gain for name, gain in pairs})
        return fn(torch.ones(2), {"a": 2}.items()), fn(torch.ones(2), {"b": 3}.items())

    assert_scenario(scenario)


PATCH = Patch(
    id=ID,
    summary="Take a view of a dict as an argument, a global or an attribute",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
