"""Gradients through branches and loops, where `None` is not zero and an unused NaN is no NaN."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.torch("2.7-2.16")

ROWS = [[1.0, 2.0, 3.0], [-1.0, -2.0, -3.0], [-1.0, 2.0, 0.5], [0.1, 0.0, 0.2]]
CALLS = [(torch.tensor(row, requires_grad=True),) for row in ROWS]


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.a, self.b, self.program = nn.Linear(3, 3), nn.Linear(3, 3), program

    def forward(self, x):
        return self.program(x, self.a, self.b)


def root_of_a_negative(x, a, b):
    return x.sqrt() if x.min() > 0 else x * 2


def one_layer_or_the_other(x, a, b):
    return a(x) if x.sum() > 0 else b(x)


def cheap_use_of_a_parameter(x, a, b):
    return x * a.bias if x.sum() > 0 else x + b.bias


def layer_before_the_branch(x, a, b):
    hidden = a(x)
    return hidden * 2 if x.sum() > 0 else x * 3


def nan_guard(x, a, b):
    y = x.log() * a.bias
    if not y.isfinite().all():
        y = b(x)
    return y


def no_gradient_on_one_path(x, a, b):
    loss = a(x).mean()
    if x.min() < 0:
        loss = torch.zeros(())
    return loss


def nested(x, a, b):
    if x.max() > 0:
        x = a(x) if x.min() > 0 else b(x)
    return x * 2


def an_output_goes_unused(x, a, b):
    if x.max() > 0:
        y, root = a(x), x.sqrt()
    else:
        y, root = b(x), x * 1
    return y + root if x.min() > 0 else y


def integers_beside_floats(x, a, b):
    if x.sum() > 0:
        y, best, count = a(x), x.argmax() + 2**60, 1
    else:
        y, best, count = b(x), x.argmin(), 2
    return y * count, best


def writes_in_place(x, a, b):
    y = x * 2
    if x.sum() > 0:
        y.mul_(a(x))
    return y + 1


def shapes_differ(x, a, b):
    return a(x)[:2] * 2 if x.sum() > 0 else b(x)


def loop(x, a, b):
    while x.abs().max() > 0.5:
        x = x / 2
    return x * 1


def loop_into_an_accumulator(x, a, b):
    total, level = torch.zeros(3), x.detach().abs().max()
    while level > 0.5:
        total, level = (total + a(x)).tanh(), level / 2
    return total


def branch_in_a_loop(x, a, b):
    level = x.detach().sum()
    while level.abs() > 1:
        x = a(x) if level > 0 else b(x)
        level = level / 2
    return x * 1


SLOW = pytest.mark.slow
LOOPS = pytest.mark.torch("2.9-2.16")


@pytest.mark.parametrize(
    "program",
    [
        root_of_a_negative,
        one_layer_or_the_other,
        cheap_use_of_a_parameter,
        layer_before_the_branch,
        nan_guard,
        no_gradient_on_one_path,
        *(
            pytest.param(p, marks=SLOW)
            for p in (nested, an_output_goes_unused, integers_beside_floats, writes_in_place)
        ),
        pytest.param(shapes_differ, marks=[pytest.mark.torch("2.8-2.16"), SLOW]),
        pytest.param(loop, marks=LOOPS),
        pytest.param(loop_into_an_accumulator, marks=[LOOPS, SLOW]),
        pytest.param(branch_in_a_loop, marks=[LOOPS, SLOW]),
    ],
)
def test_matches_eager(program, agrees):
    agrees(Model(program), *CALLS)


@pytest.mark.torch("2.7-2.16")
def test_arms_whose_gradients_differ_in_layout(agrees):
    def program(q, x, sign):
        return q @ q.mT @ x if sign.sum() > 0 else x - q

    q, x = torch.rand(2, 4, 8, requires_grad=True), torch.rand(2, 4, 8)
    agrees(program, (q, x, torch.ones(1)), (q, x, -torch.ones(1)))


@pytest.mark.torch("2.9-2.16")
def test_a_loop_that_adds_into_zeros_keeps_every_turns_gradient(agrees):
    def program(x, weights, chosen):
        total = torch.zeros_like(x)
        for (index,) in chosen.nonzero():
            if index == 3:
                continue
            total.add_(x.cumsum(0) * weights[index])
        return total

    x, weights = torch.rand(2, requires_grad=True), torch.rand(4, requires_grad=True)
    agrees(program, (x, weights, torch.tensor([1, 1, 1, 0])), (x, weights, torch.tensor([0, 1, 0, 1])))


@SLOW
def test_autocast(agrees):
    def program(x, a, b):
        with torch.autocast("cpu", torch.float16):
            return (a(x).sin() if x.sum() > 0 else b(x).sin()).float()

    agrees(Model(program), *CALLS[:2])


@SLOW
def test_a_buffer_that_the_arm_writes_to(agrees):
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)

        def forward(self, x):
            return self.norm(x[:, None])[:, 0] * x if x.sum() > 0 else x + 1

    agrees(Normalised(), *CALLS)


def test_an_input_comes_to_require_grad_on_one_path(agrees):
    def program(total, x):
        if x.sum() > 0:
            total += x.cumsum(0)
        return x * 2

    agrees(program, *[(torch.ones(3), x) for (x,) in CALLS[:2]])


def test_eager_backend(agrees):
    agrees(Model(nan_guard), *CALLS, backend="eager")


@SLOW
@pytest.mark.parametrize("program", [nan_guard, cheap_use_of_a_parameter, integers_beside_floats])
def test_inductor(program, agrees):
    agrees(Model(program), *CALLS, backend="inductor")


@pytest.mark.torch("2.8-2.16")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=SLOW)])
def test_a_masked_mean_beside_a_sum(backend, agrees):
    def program(x):
        rows, keep = x.outer(x), x > 0
        return rows[keep].mean() if keep.any() else rows.sum() * 0

    agrees(program, grad=True, backend=backend)


def test_an_optimiser_skips_the_layer_not_taken():
    model = Model(one_layer_or_the_other)
    torch.compile(model, fullgraph=True, backend="aot_eager")(*CALLS[0]).sum().backward()
    assert model.a.weight.grad is not None and model.b.weight.grad is None


def test_layer_drop_that_is_switched_off(agrees):
    def program(x):
        if torch.rand([]) < 0.0:
            return x
        return nn.functional.dropout(x, 0.5)

    agrees(program, grad=True)


@pytest.mark.torch("2.7-2.8")
def test_loop_gradients_are_declined_where_torch_has_none(declines):
    declines(loop, "takes torch 2.9", *CALLS[0], None, None)
