"""The two environment variables, read once for the process."""

from __future__ import annotations

import functools
import os

from .notices import nearest, warn

SWITCH = "DYNAMO_POLYFILLS"
DISABLE = "DYNAMO_POLYFILLS_DISABLE"

_MODES = {
    **dict.fromkeys(("0", "false", "off", "no"), "off"),
    **dict.fromkeys(("1", "true", "on", "yes"), "on"),
    "force": "force",
}


@functools.cache
def mode() -> str:
    """`on`, `off` or `force`."""
    typed = os.environ.get(SWITCH, "")
    word = typed.strip(" \t\r\n'\"").lower() or "on"
    if word not in _MODES:
        warn(
            f"{SWITCH}={typed!r} is not a valid value and is ignored. Did you mean {nearest(word, _MODES)!r}?"
        )
    return _MODES.get(word, "on")


@functools.cache
def disabled() -> frozenset[str]:
    """The ids of the patches that the environment switches off."""
    if not (typed := os.environ.get(DISABLE)):
        return frozenset()
    from . import catalog

    ids: set[str] = set()
    for pattern in catalog.split(typed):
        try:
            ids.update(catalog.select(pattern))
        except ValueError as error:
            warn(f"{DISABLE}: {error}")
    return frozenset(ids)
