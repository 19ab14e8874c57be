"""A decoder that asks in each layer whether flash attention can do its grouped-query attention."""

import torch
import torch.nn.functional as F
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from .decoder import DEVICE, four_ways, repeated_attention
from .timing import report


def grouped_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def checked_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    if can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, True, True)):
        return grouped_attention(q, k, v)
    return repeated_attention(q, k, v)


def main() -> None:
    written = {"attend": checked_attention}
    by_hand = {"attend": repeated_attention if DEVICE == "cpu" else grouped_attention}
    for width, tokens in ((64, 1), (512, 256)):
        title = f"Attention check in each of 12 layers, width {width}, {tokens} tokens"
        report(title, four_ways(written, by_hand, width=width, tokens=tokens), "by hand")


if __name__ == "__main__":
    main()
