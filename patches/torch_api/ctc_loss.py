"""`ctc_loss` stops a trace if the lengths are tensors: they decide the size of a buffer of its kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import calls, fixes, retry
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def changes() -> Iterator[Undo]:
    from . import _ctc

    yield calls.redirect(torch.nn.functional.ctc_loss, _ctc.ctc_loss)


def _concerned(failure: retry.Failure) -> bool:
    node = failure.operator()
    return not failure.export and node is not None and node.target is torch.nn.functional.ctc_loss


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "calling eager's CTC loss as one operator", changes)


def probe() -> None:
    log_probs = torch.randn(5, 2, 3).log_softmax(2).requires_grad_()
    given = (log_probs, torch.tensor([1, 2, 1]), torch.tensor([5, 4]), torch.tensor([2, 1]))
    assert_compiles(lambda *given: torch.nn.functional.ctc_loss(*given), given)


PATCH = Patch(
    id="torch_api.ctc_loss",
    summary="Compute `ctc_loss` for lengths that are tensors, with one graph for all lengths",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
