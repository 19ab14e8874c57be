"""Stands in for the `patches` subpackage in a source checkout, where that folder lies beside the engine.

An installed copy has the real subpackage here, which Python prefers to this file.
"""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(__name__, Path(__file__).parents[1] / "patches/__init__.py")
assert _spec is not None and _spec.loader is not None
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
