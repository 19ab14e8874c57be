import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dynamo_polyfills.probing import assert_compiles, assert_same

X = torch.tensor([1.0, -2.0, 3.0])
GRID = torch.arange(24.0).view(2, 3, 4)
FROM_2_6 = pytest.mark.torch("2.6-2.16")
IDS = [(torch.tensor([4, 4, 1, 4]),), (torch.tensor([2, 2, 2, 2]),)]


def masked_assignment(x):
    keep, out = x > 0, torch.zeros_like(x)
    out[keep] = x[keep].sqrt()
    return out


@pytest.mark.parametrize(
    "fn", [lambda x: x.masked_select(x > 0) * 2, pytest.param(masked_assignment, marks=FROM_2_6)]
)
def test_masks(fn):
    assert_compiles(fn, (X.clone().requires_grad_(),), ((-X).requires_grad_(),))


@pytest.mark.parametrize(
    "fn",
    [
        lambda ids: torch.unique_consecutive(ids, return_counts=True),
        lambda ids: ids.view(2, 2).unique_consecutive(return_inverse=True, dim=1),
        lambda ids: torch.unique(ids, return_counts=True),
        pytest.param(lambda ids: torch.bincount(ids), marks=pytest.mark.torch("2.7-2.16")),
        lambda ids: torch.arange(4).repeat_interleave(ids),
        lambda ids: F.one_hot(ids).float(),
        lambda ids: F.one_hot(ids.view(2, 2) * 0, num_classes=-1),
    ],
)
def test_sizes_from_values(fn):
    assert_compiles(fn, *IDS)


def test_the_switches_are_on_for_that_compile_alone():
    assert_compiles(lambda x: x[x > 0], (X,))
    assert not torch._dynamo.config.capture_dynamic_output_shape_ops


def test_tolist():
    assert_compiles(lambda x: [x * gain for gain in x.tolist()], (X,), (-X,))
    assert_compiles(lambda x: (x[None].tolist(), x + 1), (X,), (-X,))


def written_through(x, n):
    copy = x.clone()
    copy[n - 1].mul_(2)
    return copy


def assigned(x, n):
    copy = x.clone()
    copy[:, n - 1] = 7.0
    return copy


NUMBERS = {
    "index": lambda x, n: x[n - 1] * 2,
    "several indices": lambda x, n: x[None, n - 1, ..., n + 1] * 2,
    "view": written_through,
    "padding": lambda x, n: F.pad(x, (1, n + 1)),
    "cropping": lambda x, n: F.pad(x, (n - 1, 0, 1, n), value=3.0),
    "size": lambda x, n: x.new_ones(n + 2, 2) * x.sum(),
    "range": lambda x, n: torch.arange(n + 1) * x.sum(),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_tensors_as_numbers(name):
    assert_compiles(NUMBERS[name], *[(GRID.clone().requires_grad_(), torch.tensor(n)) for n in (0, 2)])


def test_assignment_at_a_computed_index():
    assert_compiles(assigned, *[(GRID.clone().requires_grad_(), torch.tensor(n)) for n in (0, 2)])


@pytest.mark.torch("2.11-2.16")
def test_narrow_at_a_computed_start():
    assert_compiles(lambda x, n: x.narrow(1, n - 1, 2) * 2, *[(GRID, torch.tensor(n)) for n in (1, 2)])


def test_any_padding():
    def fn(x, left, right):
        return F.pad(x, (left + 0, right + 0))

    compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")

    @given(st.integers(-1, 3), st.integers(-2, 3))
    def check(left, right):
        args = (GRID, torch.tensor(left), torch.tensor(right))
        assert_same(compiled(*args), fn(*args))

    check()


def test_an_index_out_of_range_raises():
    with pytest.raises((RuntimeError, IndexError)):
        torch.compile(NUMBERS["index"], fullgraph=True, backend="aot_eager")(GRID, torch.tensor(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["index", "padding"])
def test_inductor(name):
    assert_compiles(NUMBERS[name], *[(GRID, torch.tensor(n)) for n in (0, 2)], backend="inductor")


def test_while_loop_carries_one_tensor_twice_and_reads_it():
    def fn(x):
        body = lambda n, y, z: (n + 1, y / 2 + x, z * 2)  # noqa: E731
        return torch._higher_order_ops.while_loop(lambda n, y, z: n < 3, body, (torch.tensor(0), x, x))[1:]

    assert_same(tuple(torch.compile(fn, fullgraph=True, backend="aot_eager")(X)), (X * 1.875, X * 8))


@pytest.mark.torch("2.6-2.12")
@pytest.mark.parametrize(
    "check, error",
    [
        (lambda ok: torch._check_tensor_all(ok), RuntimeError),
        (lambda ok: torch._check_tensor_all(ok, lambda: "too small"), RuntimeError),
        (lambda ok: torch._check_tensor_all_with(ValueError, ok, lambda: "too small"), ValueError),
    ],
)
def test_a_check_on_a_tensor_holds_on_every_call(check, error):
    def program(x):
        check(x > 0)
        return x + 1

    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(torch.ones(2)), torch.full((2,), 2.0))
    with pytest.raises(error):
        compiled(torch.tensor([1.0, -1.0]))
