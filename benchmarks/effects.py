"""What logging and the guards against stale results cost a one-token decoder."""

import functools
import logging
import os

import torch

from .decoder import step, unchanged
from .timing import Variant, race, report

log = logging.getLogger("benchmark")
log.setLevel(logging.INFO)
log.addHandler(logging.NullHandler())


def disabled(x: torch.Tensor) -> torch.Tensor:
    log.debug("peak %.3f in %s", x.max(), x.shape)
    return x


def enabled(x: torch.Tensor) -> torch.Tensor:
    log.info("peak %.3f in %s", x.max(), x.shape)
    return x


@functools.lru_cache
def is_enabled(feature: str) -> bool:
    return feature == "fused"


def consulting(x: torch.Tensor) -> torch.Tensor:
    return x if os.getenv("BENCHMARK_SWITCH") is None and is_enabled("fused") else -x


def main() -> None:
    whole = functools.partial(functools.partial, step, options={"fullgraph": True})
    variants = {
        "no logging": Variant(whole(hook=unchanged)),
        "disabled, patched": Variant(whole(hook=disabled), patched=True),
        "disabled, stock": Variant(functools.partial(step, hook=disabled, options={})),
        "enabled, patched": Variant(whole(hook=enabled), patched=True),
    }
    report("A log call in each of 12 layers, width 64, 1 token", race(variants), "no logging")
    variants = {
        name: Variant(whole(hook=consulting), patched=name == "patched") for name in ("stock", "patched")
    }
    report("os.getenv and a cached function in each of 12 layers, width 64, 1 token", race(variants), "stock")


if __name__ == "__main__":
    main()
