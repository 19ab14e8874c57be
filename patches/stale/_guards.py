"""Guards that several patches install."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks.variables import Tracer


def install(source: Any, kind: str, **options: Any) -> None:
    torch._dynamo.guards.install_guard(source.make_guard(_maker(kind, **options)))


@functools.cache
def _maker(kind: str, **options: Any) -> Any:
    """Dynamo drops a repeated guard only if its maker is the same object."""
    maker = getattr(torch._dynamo.guards.GuardBuilder, kind)
    return functools.partial(maker, **options) if options else maker


def absent_from_instance(source: Any, value: Any, name: str) -> None:
    """Recompile when `name` turns up in an object's `__dict__`."""
    if isinstance(value, torch.nn.Module) or releases.current() >= (2, 9):
        install(source, "NOT_PRESENT_IN_GENERIC_DICT", attr=name)
    else:
        install(torch._dynamo.source.AttrSource(source, "__dict__"), "DICT_CONTAINS", key=name, invert=True)


def presence_of(source: Any, name: str) -> None:
    """Recompile when `hasattr` answers differently."""
    if releases.current() >= (2, 12):
        install(source, "HASATTR", attr=name)
    else:
        install(torch._dynamo.source.AttrSource(source, name), "HASATTR")


def can_pin(tx: Tracer) -> bool:
    """An exported or precompiled program outlives the process, so it cannot refer to objects by identity."""
    return not tx.output.export and getattr(tx.output, "package", None) is None
