"""A decoder with a branch on a tensor in each layer, and how compile time grows with their number."""

import functools
import time

import torch

from .decoder import Hook, four_ways
from .timing import report


def damp(x: torch.Tensor) -> torch.Tensor:
    if x.abs().max() > 4:
        x = x * 0.5
    return x


def damp_by_hand(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs().max() > 4, x * 0.5, x)


def guard(x: torch.Tensor) -> torch.Tensor:
    if torch.isnan(x).any():
        x = torch.nan_to_num(x)
    return x


def guard_by_hand(x: torch.Tensor) -> torch.Tensor:
    return torch.where(torch.isnan(x).any(), torch.nan_to_num(x), x)


def scan(x: torch.Tensor) -> torch.Tensor:
    """Too dear to run both arms, so this one becomes a `cond`."""
    return x.cumsum(0) if x.sum() > 0 else x + 1


def compile_seconds(step: Hook, branches: int) -> float:
    def program(x: torch.Tensor) -> torch.Tensor:
        for _ in range(branches):
            x = step(x).sin()
        return x

    torch._dynamo.reset()
    start = time.process_time()
    torch.compile(program, fullgraph=True, backend="aot_eager")(torch.ones(8))
    return time.process_time() - start


def growth() -> None:
    import dynamo_polyfills  # noqa: F401

    print("\nCPU seconds to compile with aot_eager\n\n| branch | 24 | 240 | ratio |\n|---|---|---|---|")
    for name, step in (("`where`", damp), ("`cond`", scan)):
        _, few, many = map(functools.partial(compile_seconds, step), (1, 24, 240))
        print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.1f} |", flush=True)


def main() -> None:
    for name, written, by_hand in (
        ("A tensor `if`", damp, damp_by_hand),
        ("A NaN guard", guard, guard_by_hand),
    ):
        for train in (False, True):
            title = f"{name} in each of 12 layers, {'training' if train else 'inference'}"
            report(title, four_ways({"hook": written}, {"hook": by_hand}, train=train), "by hand")
    growth()


if __name__ == "__main__":
    main()
