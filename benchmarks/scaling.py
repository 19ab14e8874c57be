"""Ten times the layers, and 100,000 calls, with an attention check, a log call and a branch in each layer."""

import gc
import resource
import time

import torch

import dynamo_polyfills  # noqa: F401

from .attention import checked_attention
from .control_flow import guard
from .decoder import step
from .effects import enabled


def hook(x: torch.Tensor) -> torch.Tensor:
    return guard(enabled(x))


def seconds(call, times: int = 1) -> float:
    start = time.process_time()
    for _ in range(times):
        call()
    return (time.process_time() - start) / times


def decoder(layers: int):
    torch._dynamo.reset()
    return step(checked_attention, hook, layers=layers, options={"fullgraph": True, "backend": "aot_eager"})


def main() -> None:
    torch.set_num_threads(1)
    decoder(1)()
    print("\nGrowth with depth, aot_eager\n\n| layers | compile, CPU s | µs per call |\n|---|---|---|")
    for layers in (6, 60):
        call = decoder(layers)
        print(f"| {layers} | {seconds(call):.1f} | {seconds(call, 200) * 1e6:,.0f} |", flush=True)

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
