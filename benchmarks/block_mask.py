"""Time and peak memory of building a document mask, in eager mode and compiled."""

import functools
import multiprocessing
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from .decoder import DEVICE
from .timing import Variant, race, report


def step(tokens: int, compiled: bool) -> Callable[[], Any]:
    from torch.nn.attention.flex_attention import create_block_mask

    ids = torch.arange(tokens, device=DEVICE) // 300
    build = torch.compile(create_block_mask, fullgraph=True) if compiled else create_block_mask

    def same_document(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        return (ids[q] == ids[kv]) & (q >= kv)

    return lambda: build(same_document, None, None, tokens, tokens, device=DEVICE)


def peak_megabytes(build: Callable[[], Callable[[], Any]]) -> float:
    """How far memory in use rises during a call after the first. On a CPU this needs Linux."""
    import dynamo_polyfills  # noqa: F401

    call = build()
    call()
    if DEVICE != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    # A fork starts its own high-water mark, which leaves out what compiling took.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _keep, (call,)) as child:
        return child.submit(_resident_growth).result()


_call: Callable[[], Any]


def _keep(call: Callable[[], Any]) -> None:
    global _call
    _call = call


def _resident_growth() -> float:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _call()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for tokens in (1024, 16384):
        builds = {name: functools.partial(step, tokens, name == "compiled") for name in ("eager", "compiled")}
        timings = race({name: Variant(build, patched=True) for name, build in builds.items()}, rounds=5)
        report(f"Document mask, {tokens:,} tokens, torch {torch.__version__}", timings, "eager")
        print()
        for name, build in builds.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                print(f"Peak memory, {name}: {worker.submit(peak_megabytes, build).result():,.0f} MiB")


if __name__ == "__main__":
    main()
