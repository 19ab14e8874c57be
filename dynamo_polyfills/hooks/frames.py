"""The moment at which Dynamo starts to compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .attributes import wrap


def before_first_compile(action: Callable[[], None]) -> None:
    """Run `action` once. Dynamo's own start callbacks would be dropped by `torch._dynamo.reset()`."""

    def once(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        undo()
        action()
        return wrapped(*args, **kwargs)

    undo = wrap("torch._dynamo.convert_frame", "_compile", once)
