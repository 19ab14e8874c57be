"""The CTC loss, whose kernel sizes a buffer by the values of the lengths."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_polyfills.probing import assert_compiles, assert_same


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_one_graph_gives_eagers_loss_and_gradient_for_all_lengths(reduction):
    loss = torch.nn.CTCLoss(blank=3, reduction=reduction, zero_infinity=True)

    def program(scores, targets, frames, letters):
        return loss(scores.log_softmax(2), targets, frames, letters)

    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")

    @settings(max_examples=8)
    @given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 3)), min_size=2, max_size=2))
    def check(lengths):
        scores, targets = torch.randn(6, 2, 4, requires_grad=True), torch.randint(3, (2, 3))
        frames, letters = map(torch.tensor, zip(*lengths, strict=True))
        got, want = (call(scores, targets, frames, letters) for call in (compiled, program))
        weights = torch.rand(want.shape)
        assert_same(*((value, torch.autograd.grad(value, scores, weights)) for value in (got, want)))

    check()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("grad", [False, True])
def test_without_a_batch(grad):
    log_probs = torch.randn(5, 3).log_softmax(1).requires_grad_(grad)
    given = (log_probs, torch.tensor([1, 2]), torch.tensor(5), torch.tensor(2))
    assert_compiles(lambda *given: torch.nn.functional.ctc_loss(*given), given)
