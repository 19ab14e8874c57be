"""What the guards against stale results add to a call of a 12-layer decoder on one token."""

import functools
from collections.abc import Callable
from typing import Any

from .decoder import step
from .timing import Variant, race, report


def decoder(guarded: bool) -> Callable[[], Any]:
    import dynamo_polyfills

    if not guarded:
        dynamo_polyfills.revert("stale.*")
    return step(options={"fullgraph": True})


def main() -> None:
    variants = {
        name: Variant(functools.partial(decoder, guarded), patched=True)
        for name, guarded in (("without stale.*", False), ("with stale.*", True))
    }
    report("Guards against stale results", race(variants, rounds=201), "without stale.*")


if __name__ == "__main__":
    main()
