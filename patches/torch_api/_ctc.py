"""Eager's CTC loss as one operator that also gives its gradient. Imported at first use."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_polyfills.hooks.operators import define

from ._operators import recording


def _run(log_probs: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    *given, blank, zero_infinity, wants_gradient = rest
    with recording():
        source = log_probs.detach().requires_grad_(wants_gradient)
        losses = torch.nn.functional.ctc_loss(source, *given, blank, "none", zero_infinity)
        slope = torch.autograd.grad(losses.sum(), source)[0] if wants_gradient else source.new_empty(0)
    return losses.detach(), slope.contiguous()


def _fake(log_probs: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return log_probs.new_empty(log_probs.shape[1:-1]), log_probs.new_empty(log_probs.shape if rest[-1] else 0)


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: torch.Tensor, _: Any) -> tuple[Any, ...]:
    return ctx.saved_tensors[0] * gradient.unsqueeze(-1), *[None] * 6


_losses = define(
    "ctc_losses(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, "
    "bool zero_infinity, bool wants_gradient) -> (Tensor, Tensor)",
    _run,
    _fake,
    pure=True,
)
torch.library.register_autograd(_losses, _backward, setup_context=_keep)


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor,
    target_lengths: torch.Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a reduction. Use 'none', 'mean' or 'sum'")
    if torch.is_autocast_enabled(log_probs.device.type) and log_probs.dtype != torch.float64:
        log_probs = log_probs.float()
    wanted = log_probs.requires_grad and torch.is_grad_enabled()
    losses, _ = _losses(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity, wanted)
    if reduction == "mean":
        return (losses / target_lengths.to(losses).clamp_min(1).reshape(losses.shape)).mean()
    return losses.sum() if reduction == "sum" else losses
