"""A small grouped-query decoder with a slot in each layer for the code under test."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
HEADS, KV_HEADS = 4, 2

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Hook = Callable[[torch.Tensor], torch.Tensor]


def repeated_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    k, v = k.repeat_interleave(HEADS // KV_HEADS, 1), v.repeat_interleave(HEADS // KV_HEADS, 1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


class Layer(nn.Module):
    def __init__(self, width: int, attend: Attend, hook: Hook) -> None:
        super().__init__()
        self.attend, self.hook = attend, hook
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, width + 2 * width * KV_HEADS // HEADS)
        self.out = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.before(x)).unflatten(2, (HEADS + 2 * KV_HEADS, -1)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return self.hook(x + self.down(F.gelu(self.up(self.between(x)))))


class Decoder(nn.Module):
    def __init__(self, layers: int, width: int, attend: Attend, hook: Hook) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, attend, hook) for _ in range(layers))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def step(
    attend: Attend = repeated_attention,
    hook: Hook = unchanged,
    *,
    layers: int = 12,
    width: int = 64,
    tokens: int = 1,
    train: bool = False,
    options: dict[str, Any] | None = None,
) -> Callable[[], Any]:
    """One call of the decoder, compiled with `options` unless they are None."""
    dtype = torch.float32 if DEVICE == "cpu" else torch.bfloat16
    model = Decoder(layers, width, attend, hook).to(DEVICE, dtype)
    call = model if options is None else torch.compile(model, **options)
    x = torch.randn(1, tokens, width, device=DEVICE, dtype=dtype)
    torch.set_grad_enabled(train)
    return (lambda: call(x).sum().backward()) if train else (lambda: call(x))
