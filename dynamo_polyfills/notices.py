"""Messages for the user, from places that must not raise."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable


class PolyfillWarning(UserWarning):
    """A setting was not understood, or a patch could not be applied."""


def warn(message: str) -> None:
    """Warn, without letting `-W error` turn the warning into a failed `import torch`."""
    try:
        warnings.warn(f"dynamo-polyfills: {message}", PolyfillWarning, stacklevel=2)
    except PolyfillWarning as warning:
        print(warning, file=sys.stderr)


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that a mistyped word most likely meant."""
    import difflib

    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word, choice).ratio())
