"""Says why, when a value that a frame was specialised on has used up Dynamo's recompile limit."""

from __future__ import annotations

from types import CodeType

from dynamo_polyfills.hooks import retry

_places: dict[tuple[str, int], list[str]] = {}


def note(code: CodeType, places: list[str]) -> None:
    """Keyed by position, which a converted function shares with its original."""
    _places[code.co_filename, code.co_firstlineno] = places


def explain_limit(error: Exception, code: CodeType) -> None:
    places = _places.get((code.co_filename, code.co_firstlineno))
    if places and any(word in f"{type(error).__name__}{error}" for word in ("LimitHit", "limit reached")):
        retry.annotate(
            error,
            f"dynamo-polyfills: `{code.co_name}` is compiled once for each value of the tensors read "
            f"at {', '.join(places)}, and they keep changing. Pad or bucket those inputs, raise Dynamo's "
            "recompile limit, or compile without fullgraph=True.",
        )
