"""Version-gated patches and polyfills that let ordinary PyTorch code compile whole.

Importing this package schedules the patches. It imports neither torch nor Dynamo.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .activation import activate

if TYPE_CHECKING:
    from .comparison import Difference, Report, cross_check
    from .explanation import Explanation, explain
    from .registry import State, Status, apply, revert, status

__version__ = "0.3.0"
__all__ = [
    "Difference",
    "Explanation",
    "Report",
    "State",
    "Status",
    "apply",
    "cross_check",
    "explain",
    "revert",
    "status",
]

_HOMES = {
    "comparison": ("Difference", "Report", "cross_check"),
    "explanation": ("Explanation", "explain"),
    "registry": ("State", "Status", "apply", "revert", "status"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


activate()
