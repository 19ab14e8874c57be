"""Paired timing: each variant lives in a process of its own, and they take turns."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

_BATCH_SECONDS = 0.02
_step: Callable[[], Any]


@dataclass(frozen=True)
class Variant:
    build: Callable[[], Callable[[], Any]]
    """Returns the step to time. It is pickled: a module-level function, or a `functools.partial` of one."""
    patched: bool = False
    """Whether the process has the patches. Otherwise it runs with `DYNAMO_POLYFILLS=0`."""


@dataclass(frozen=True)
class Timing:
    first_call: float
    """Seconds, with empty on-disk caches."""
    rounds: list[float]
    """Seconds per call in each round."""

    @property
    def microseconds(self) -> float:
        return statistics.median(self.rounds) * 1e6

    def over(self, other: "Timing") -> float:
        """The median of the ratios round by round, in which drift of the machine cancels."""
        return statistics.median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def race(variants: dict[str, Variant], rounds: int = 41) -> dict[str, Timing]:
    with contextlib.ExitStack() as stack:
        workers, first = {}, {}
        for name, variant in variants.items():
            environment = {
                "DYNAMO_POLYFILLS": str(int(variant.patched)),
                "OMP_NUM_THREADS": "1",
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
                "TORCHINDUCTOR_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory()),
            }
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            with mock.patch.dict(os.environ, environment):
                first[name] = workers[name].submit(_start, variant.build).result()
        samples: dict[str, list[float]] = {name: [] for name in variants}
        for turn in range(rounds):
            for name in list(variants)[:: 1 if turn % 2 else -1]:
                samples[name].append(workers[name].submit(_batch).result())
    return {name: Timing(first[name], samples[name]) for name in variants}


def report(title: str, timings: dict[str, Timing], baseline: str) -> None:
    """Print a Markdown table."""
    print(f"\n{title}\n\n| variant | µs per call | times {baseline} | first call, s |\n|---|---|---|---|")
    for name, timing in timings.items():
        ratio = timing.over(timings[baseline])
        print(f"| {name} | {timing.microseconds:,.0f} | {ratio:.2f} | {timing.first_call:.1f} |", flush=True)


def _start(build: Callable[[], Callable[[], Any]]) -> float:
    global _step
    import torch

    import dynamo_polyfills  # noqa: F401

    torch.manual_seed(0)
    _step = build()
    start = time.perf_counter()
    _step()
    seconds = time.perf_counter() - start
    for _ in range(5):
        _step()
    return seconds


def _batch() -> float:
    import torch

    _step()  # Warms the processor's caches after the other variants' turns.
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < _BATCH_SECONDS:
        _step()
        calls += 1
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls
