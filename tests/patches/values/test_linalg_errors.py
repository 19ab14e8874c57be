from functools import partial

import pytest
import torch

from dynamo_polyfills import explain
from dynamo_polyfills.probing import assert_compiles

GOOD, SINGULAR = (torch.eye(2) * 2,), (torch.zeros(2, 2),)


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    "operator",
    [
        torch.linalg.inv,
        partial(torch.linalg.cholesky, upper=True),
        partial(torch.linalg.solve, B=torch.ones(2)),
    ],
)
def test_the_handler_runs_when_it_does_in_eager(operator, fullgraph):
    def fn(matrix):
        try:
            return operator(matrix * 2)
        except (KeyError, torch.linalg.LinAlgError):
            return matrix - 1

    assert_compiles(fn, GOOD, SINGULAR, GOOD, fullgraph=fullgraph)


def test_a_matrix_that_cannot_be_known_compiles_as_on_stock_torch():
    def fn(matrix):
        try:
            return torch.linalg.inv(matrix + torch.rand(2, 2) / 10)
        except RuntimeError:
            return matrix

    assert_compiles(fn, GOOD)


def test_without_an_except_clause_nothing_changes():
    def fn(matrix):
        try:
            with torch.no_grad():
                return torch.linalg.inv(matrix)
        finally:
            matrix.add_(1)

    found = explain(fn, torch.eye(2))
    assert not found.fired and not found.graph_breaks
