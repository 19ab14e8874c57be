"""A training step through an LSTM, and a denoising step that draws from a generator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .decoder import DEVICE
from .timing import Variant, race, report

Step = Callable[[], Any]


def _prepared(fn: Callable[..., Any], fullgraph: bool | None) -> Callable[..., Any]:
    return fn if fullgraph is None else torch.compile(fn, fullgraph=fullgraph)


def tagger(fullgraph: bool | None) -> Step:
    before, lstm, after = (m.to(DEVICE) for m in (nn.Linear(64, 64), nn.LSTM(64, 64, 2), nn.Linear(64, 64)))
    x = torch.randn(50, 16, 64, device=DEVICE)
    loss = _prepared(lambda x: after(lstm(before(x).relu())[0]).logsumexp(-1).mean(), fullgraph)
    return lambda: loss(x).backward()


def denoiser(fullgraph: bool | None) -> Step:
    def fn(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        for _ in range(8):
            x = (x * 0.9).tanh() + 0.1 * torch.randn(x.shape, generator=generator, device=x.device)
        return x

    x, generator = torch.randn(64, 64, device=DEVICE), torch.Generator(DEVICE)
    return functools.partial(_prepared(fn, fullgraph), x, generator)


def main() -> None:
    for title, build in (("LSTM, forward and backward", tagger), ("Eight draws from a generator", denoiser)):
        variants = {
            "eager": Variant(functools.partial(build, None)),
            "graph breaks": Variant(functools.partial(build, False)),
            "whole": Variant(functools.partial(build, True), patched=True),
        }
        report(title, race(variants), "eager")


if __name__ == "__main__":
    main()
