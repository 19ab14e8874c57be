"""The entry point: arranges for each patch to apply when the modules that it needs are imported."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from . import settings
from .notices import warn


@functools.cache
def activate() -> None:
    """Register the import hooks. Torch calls this while it is importing, so it never raises."""
    if settings.mode() == "off":
        return
    try:
        import wrapt

        settings.disabled()
        for target in importlib.import_module(f"{__package__}.patches").TARGETS:
            wrapt.register_post_import_hook(_on_import, target)
    except Exception as error:
        warn(f"could not start, so torch is unchanged: {type(error).__name__}: {error}")


def _on_import(module: ModuleType) -> None:
    """An exception here would fail the user's import."""
    try:
        from . import registry

        registry.imported(module.__name__)
    except Exception as error:
        warn(f"could not patch {module.__name__}: {type(error).__name__}: {error}")
