"""With `momentum=None`, batch norm reads its counter as a Python float and hands it to the kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from dynamo_polyfills.hooks import calls, fixes, retry, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _is_cumulative(self: Any, input: torch.Tensor) -> bool:
    counts = self.training and self.track_running_stats and self.num_batches_tracked is not None
    return counts and self.momentum is None and self.running_mean is not None and input.numel() > 0


def _cumulative(self: Any, input: torch.Tensor) -> torch.Tensor:
    self._check_input_dim(input)
    self.num_batches_tracked.add_(1)
    # A momentum of one leaves this batch's own statistics, and the counter stays on the device.
    mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
    output = torch.nn.functional.batch_norm(
        input, mean, variance, self.weight, self.bias, True, 1.0, self.eps
    )
    with torch.no_grad():
        share = 1 / self.num_batches_tracked.to(torch.promote_types(mean.dtype, torch.float32))
        self.running_mean.copy_(self.running_mean * (1 - share) + mean * share)
        self.running_var.copy_(self.running_var * (1 - share) + variance * share)
    return output


def _forward(call: calls.Call) -> Variable | None:
    applies = variables.inline(call.tx, _is_cumulative, call.args, call.kwargs)
    if not torch._dynamo.utils.guard_if_dyn(applies):
        return None
    return variables.inline(call.tx, _cumulative, call.args, call.kwargs)


def changes() -> Iterator[Undo]:
    yield calls.intercept(_BatchNorm.forward, _forward)


def _concerned(failure: retry.Failure) -> bool:
    return failure.is_inside("nn/modules/batchnorm.py", "forward")


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "averaging batch statistics with tensor operations", changes)


def probe() -> None:
    assert_compiles(torch.nn.BatchNorm1d(2, momentum=None), (torch.rand(3, 2),), (torch.rand(3, 2),))


PATCH = Patch(
    id="torch_api.cumulative_batch_norm",
    summary="Train batch norm with `momentum=None`",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
