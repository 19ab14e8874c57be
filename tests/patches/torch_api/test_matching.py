"""What a detector's loss does: build modules in forward, and match predictions with SciPy."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torch import nn

from dynamo_polyfills.probing import assert_compiles


class Criterion(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.weights = nn.Buffer(torch.arange(1.0, classes + 1), persistent=False)

    def forward(self, scores):
        return (scores * self.weights).sum(), list(self._non_persistent_buffers_set)


class Named(Criterion):
    def __init__(self, classes):
        nn.Module.__init__(self)
        self.weights = torch.ones(classes)


@pytest.mark.torch("2.7-2.16")
@pytest.mark.parametrize("kind", [Criterion, Named])
def test_a_loss_module_is_built_in_forward(kind):
    assert_compiles(lambda scores: kind(3)(scores), (torch.rand(2, 3, requires_grad=True),))


@settings(max_examples=5)
@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.booleans())
def test_the_matching_is_scipys(rows, columns, maximize, as_array):
    def loss(scores):
        costs = scores.detach().numpy() if as_array else scores.detach()
        pairs = [torch.as_tensor(side) for side in linear_sum_assignment(costs, maximize=maximize)]
        return scores[pairs[0], pairs[1]].square().sum(), pairs

    assert_compiles(loss, *[(torch.rand(rows, columns, requires_grad=True),) for _ in range(2)])


def test_scipy_refuses_what_it_refuses_in_eager_mode():
    assert_compiles(
        lambda costs: torch.as_tensor(linear_sum_assignment(costs)[1]),
        (torch.rand(2, 2),),
        (torch.full((2, 2), torch.nan),),
        backend="eager",
    )
