"""Ten times the layers, and 100,000 calls, with an attention check, a log call and a branch in each layer."""

import gc
import resource
import time
from collections.abc import Callable
from typing import Any

import torch

import dynamo_polyfills  # noqa: F401

from .decoder import step
from .layers import checked_attention, info_log, nan_guard


def hook(x: torch.Tensor) -> torch.Tensor:
    return nan_guard(info_log(x))


def seconds(call: Callable[[], Any], times: int = 1) -> float:
    start = time.process_time()
    for _ in range(times):
        call()
    return (time.process_time() - start) / times


def decoder(layers: int) -> Callable[[], Any]:
    torch._dynamo.reset()
    return step(checked_attention, hook, layers=layers, options={"fullgraph": True, "backend": "aot_eager"})


def compile_branches(count: int) -> float:
    def program(x: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            x = (x.cumsum(0) if x.sum() > 0 else x + 1).sin()  # Too dear to run both arms.
        return x

    torch._dynamo.reset()
    return seconds(lambda: torch.compile(program, fullgraph=True, backend="aot_eager")(torch.ones(8)))


def main() -> None:
    torch.set_num_threads(1)
    decoder(1)()
    print("\nGrowth with depth, aot_eager\n\n| layers | compile, CPU s | µs per call |\n|---|---|---|")
    for layers in (6, 60):
        call = decoder(layers)
        print(f"| {layers} | {seconds(call):.1f} | {seconds(call, 200) * 1e6:,.0f} |", flush=True)

    print("\nGrowth with branches that become `cond`\n\n| branches | compile, CPU s |\n|---|---|")
    compile_branches(1)
    for count in (12, 120):
        print(f"| {count} | {compile_branches(count):.1f} |", flush=True)
    print("\nGrowth with calls, one layer\n\n| calls | µs per call | peak memory, MB |\n|---|---|---|")
    call, done = decoder(1), 0
    call()
    for calls in (10_000, 100_000):
        each, done = seconds(call, calls - done), calls
        gc.collect()
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"| {calls:,} | {each * 1e6:,.0f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
