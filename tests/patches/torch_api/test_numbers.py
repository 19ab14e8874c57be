"""Python numbers and bools that come from tensors. One graph has to serve every value."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynamo_polyfills
from dynamo_polyfills.probing import assert_compiles, assert_exports

pytestmark = pytest.mark.torch("2.6-2.16")

LOSSES = [(torch.tensor([loss]),) for loss in (1.0, 0.25, 3.5, math.nan, math.inf)]


@pytest.fixture(autouse=True)
def without_the_fallback(revert):
    revert("values")


def lines(*programs):
    return pytest.mark.parametrize("program", programs, ids=lambda fn: f"line{fn.__code__.co_firstlineno}")


@lines(
    lambda x: x * 0 if math.isnan(x) else x + 1,
    lambda x: x + 1 if math.isfinite(x.item()) else torch.zeros(1),
    lambda x: x + 1 if math.isclose(x.item(), 1.1, rel_tol=0.2) else x - 1,
    lambda x: (x + 1, math.exp(x.sum().item())),
    lambda x: x * math.log(x, 3),
    lambda x: x.new_zeros(1) if np.isnan(x.item()) else x + 1,
    lambda x: x.new_zeros(1) if (loss := x.item()) != loss else x + 1,
)
def test_math(program):
    assert_compiles(program, *LOSSES)


def test_a_domain_error_is_raised():
    compiled = torch.compile(lambda x: x * math.log(x), fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(1)) == 0
    with pytest.raises(ValueError, match="math domain error|expected a positive"):
        compiled(-torch.ones(1))


def test_an_error_reaches_the_handler():
    def perplexity(loss):
        try:
            return loss + 1, math.exp(loss.item())
        except OverflowError:
            return loss + 1, math.inf

    dynamo_polyfills.apply("values")
    assert_compiles(perplexity, *((torch.tensor(float(loss)),) for loss in (*range(10), 1000, 2)))


@pytest.mark.torch("2.10-2.16")
@pytest.mark.slow
def test_inductor():
    assert_compiles(
        lambda x: x.isnan() + 1.0 if math.isnan(x) else x * math.exp(x), *LOSSES, backend="inductor"
    )


@lines(
    lambda x, y: x + 1 if torch.equal(x, y) else x - 1,
    lambda x, y: x + 1 if x.equal(y[:1]) else x - 1,
    lambda x, y: x + 1 if torch.allclose(x, y, atol=0.2, equal_nan=True) else x - 1,
    lambda x, y: (x + 1, x.allclose(y), torch.is_nonzero(x[0] - y[0])),
)
def test_comparisons(program):
    x, nan = torch.ones(2), torch.full((2,), math.nan)
    assert_compiles(program, (x, x + 0), (x, x + 0.1), (x, x + 1), (nan, nan + 0))


@lines(
    lambda x: x * int(x.sum() > 0),
    lambda x: (x + 1, sum((row > 0).item() for row in x) / 2),
    lambda x: (x + 1, 1 - (x.sum() > 0).item()),
    lambda x: x.long() * (x.sum() > 0).item(),
    lambda x: x[: int((x.sum() > 0).item())].sum(),
)
def test_a_bool_counts_as_zero_or_one(program):
    assert_compiles(program, *((torch.tensor(row),) for row in ([1.0, 2.0], [-3.0, 1.0], [-1.0, -1.0])))


@pytest.mark.torch("2.10-2.16")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_bool_as_a_float(backend):
    assert_compiles(lambda x: x * float(x > 0.5), *LOSSES[:3], backend=backend)


def test_a_counted_bool_can_still_be_specialised_on():
    def program(x):
        return torch.stack([x] * (1 + torch.equal(x, x.abs())))

    dynamo_polyfills.apply("values")
    assert_compiles(program, (torch.ones(2),), (-torch.ones(2),))


@pytest.mark.torch("2.8-2.16")
def test_export():
    def program(x, y):
        return x + 1 if torch.equal(x, y) or math.isnan(x.sum().item()) else x - 1

    x = torch.ones(2)
    assert_exports(program, (x, x + 0), (x, x + 1), strict=True)


def test_any_number():
    compiled = torch.compile(lambda x: (x + 1, math.atan2(x.item(), 2)), fullgraph=True, backend="eager")

    @given(st.floats(allow_nan=False))
    def check(number):
        assert compiled(torch.tensor([number], dtype=torch.float64))[1] == math.atan2(number, 2)

    check()
