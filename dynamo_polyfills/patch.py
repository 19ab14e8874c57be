"""The record that each patch file defines."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

Undo = Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Patch:
    id: str
    summary: str
    torch: str
    """The releases to patch, as closed ranges: `2.5-2.13`."""
    native: str = ""
    """The releases on which stock torch passes the probe."""
    apply: Callable[[], Iterator[Undo]]
    """Makes each change and yields its undo, so that a failure half-way can be rolled back."""
    probe: Callable[[], None]
    """Raises on stock torch and returns with the patch."""
    targets: tuple[str, ...] = ("torch._dynamo",)
    """The modules whose import the patch waits for."""
    mends: str = ""
    """`compiled` or `eager` if the patch changes programs that stock torch runs without complaint there."""
