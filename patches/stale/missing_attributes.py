"""A read that raised `AttributeError` in the trace is not guarded, so it goes on failing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import guards
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def _guard_on_failure(stock: Any, holder: Variable, args: Any, kwargs: Any) -> Variable:
    try:
        return stock(*args, **kwargs)
    except torch._dynamo.exc.ObservedAttributeError:
        name, kind = args[1] if args[1:] else kwargs["name"], type(holder.value)
        # A property or `__getattr__` that raises has been traced, with guards of its own.
        is_plain = not hasattr(kind, name) and not hasattr(kind, "__getattr__")
        if (
            holder.source is not None
            and is_plain
            and isinstance(kind.__getattribute__, type(object.__init__))
        ):
            guards.presence_of(holder.source, name)
        raise


def apply() -> Iterator[Undo]:
    kind = torch._dynamo.variables.UserDefinedObjectVariable
    reader = next(name for name in ("tp_getattro_impl", "getattro_impl", "var_getattr") if name in vars(kind))
    yield wrap(kind, reader, _guard_on_failure)


def probe() -> None:
    def scenario(wrap: Any) -> torch.Tensor:
        settings: Any = type("Settings", (), {})()

        def program(x: torch.Tensor) -> torch.Tensor:
            try:
                return x * settings.gain
            except AttributeError:
                return x + 1

        run = wrap(program)
        run(torch.ones(2))
        settings.gain = 3.0
        return run(torch.ones(2))

    assert_scenario(scenario)


PATCH = Patch(
    id="stale.missing_attributes",
    summary="Notice an attribute whose absence the region caught as an `AttributeError`",
    torch="2.5-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
