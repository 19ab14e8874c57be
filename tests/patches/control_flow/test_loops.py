"""`while` and `for` whose count depends on tensor values."""

import itertools

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

pytestmark = pytest.mark.torch("2.6-2.16")

X = torch.tensor([1.0, 2.0, 3.0])
CALLS = [(X * scale, torch.tensor([n])) for scale, n in ((1, 3), (0.1, 0), (20, 5), (-1, 1))]


def halve(x, n):
    while x.abs().max() > 0.5:
        x = x / 2
    return x


def counts_its_turns(x, n):
    turns, total = 0, 0.0
    while x.abs().max() > 0.5 and turns < 4:
        x, turns, total = x / 2, turns + 1, total + 0.5
    return x + 0, turns, total


def while_true(x, n):
    while True:
        y = x / 2
        if y.abs().max() < 0.5:
            return y + 1
        x = y


def while_with_every_jump(x, n):
    turns = 0
    while turns < n:
        turns += 1
        if turns == 2:
            continue
        x = x / 2
        if x.sum() > 20:
            break
    else:
        x = x + 100
    return x + turns


def writes_in_place(x, n):
    while x.abs().max() > 0.5:
        x /= 2
    return x + 1


def range_of_an_item(x, n):
    for i in range(n.sum().item()):
        x = x * 2 + i
    return x + 0


def range_of_a_tensor(x, n):
    for i in range(n + 4, 2, -2):
        x = x * 2 + i
    return x + 0


def arange(x, n):
    for j in torch.arange(n.sum().item()):
        x = x + j
    return x + 0


def selected_rows(x, n):
    total = torch.zeros(())
    for i, (a, b) in enumerate(zip(x[x > 1], reversed(range(n)), strict=False), 1):
        total = total * 2 + a * i + b
    return total


def few_turns_with_break(x, n):
    for scale in (2, 3, 4):
        x = x / scale
        if x.abs().max() < 0.6:
            break
    else:
        x = x - 1
    return x * scale


def many_turns_with_break(x, n):
    for i in range(1000):  # noqa: B007
        x = x / 2
        if x.abs().max() < 0.01:
            break
    return x + i


def return_from_a_loop(x, n):
    for i in range(n):
        x = x * 2
        if x.sum() > 20:
            return x - i
    return x + 1


def nested(x, n):
    for i in range(n):
        for _ in range(i):
            x = x + 1
    return x + 0


def swaps(x, n):
    a, b = x, x + 1
    for _ in range(n):
        a, b = b, a + b
    return a


def fills_a_table(x, n):
    table, row = torch.zeros(6, 6), n[0] // 2
    for j in torch.arange(n.sum().item()):
        table[row][j] = x[j % 3]
    return table


def carries_containers(x, n):
    state, pair = {"sum": x * 0}, (x + 1, [x + 2])
    for _ in range(n):
        state["sum"] = state["sum"] + pair[0]
        pair = (pair[1][0] * 2, [pair[0] * 1])
    return state["sum"] + pair[0]


@pytest.mark.parametrize(
    "program",
    [
        halve,
        counts_its_turns,
        while_true,
        while_with_every_jump,
        writes_in_place,
        range_of_an_item,
        range_of_a_tensor,
        arange,
        pytest.param(selected_rows, marks=pytest.mark.torch("2.8-2.16")),
        few_turns_with_break,
        many_turns_with_break,
        return_from_a_loop,
        nested,
        swaps,
        carries_containers,
        pytest.param(fills_a_table, marks=pytest.mark.torch("2.9-2.16")),
    ],
)
def test_matches_eager(program, backend, agrees):
    agrees(program, *CALLS, backend=backend)


def test_dynamic_shapes(agrees):
    agrees(halve, *CALLS, (torch.ones(5), torch.tensor([0])), dynamic=True)


@pytest.mark.torch("2.8-2.16")
@pytest.mark.slow
def test_inductor(agrees):
    agrees(lambda x, n: (halve(x, n), range_of_an_item(x, n)), *CALLS, backend="inductor")


def test_one_graph_serves_every_count(agrees):
    counter = CompileCounter()
    agrees(range_of_an_item, *CALLS, backend=counter)
    assert counter.frame_count == 1


def test_a_long_range_is_not_unrolled(operators):
    assert operators(many_turns_with_break, *CALLS[0]).count("while_loop") == 1


@pytest.mark.torch("2.7-2.16")
@pytest.mark.slow
def test_layers_with_an_early_exit(agrees):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

        def forward(self, x, n):
            for layer in self.layers:
                x = layer(x)
                if x.abs().max() > 2:
                    break
            return x

    agrees(Model(), *CALLS)


@pytest.mark.torch("2.8-2.16")
@pytest.mark.slow
def test_decoding_stops_at_the_end_token(agrees):
    def program(ids, successor):
        for _ in range(3):
            ids = torch.cat([ids, successor[ids[-1:]]])
            if ids[-1] == 0:
                break
        return ids

    agrees(program, *[(torch.tensor([first]), torch.tensor([0, 2, 3, 0])) for first in (1, 3)])


@pytest.mark.torch("2.10-2.16")
@pytest.mark.slow
def test_experts_in_use(agrees):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

        def forward(self, x, route):
            out = torch.zeros_like(x)
            for (index,) in nn.functional.one_hot(route, 3).any(0).nonzero():
                (rows,) = torch.where(route == index)
                out.index_add_(0, rows, self.experts[index](x[rows]))
            return out

    agrees(Model(), *[(torch.rand(4, 2), torch.tensor(route)) for route in ([0, 2, 1, 0], [2, 2, 2, 2])])


def grows(x, n):
    while x.sum() < 10:
        x = torch.cat([x, x])
    return x


def appends(x, n):
    parts = []
    for _ in range(n):
        parts.append(x)
    return parts


def counts_for_ever(x, n):
    for _ in itertools.count():
        x = x / 2
        if x.sum() < 1:
            break
    return x


def shares_its_iterator(x, n):
    scales = iter([2, 3, 4])
    for scale in scales:
        x = x / scale
        if x.sum() < 1:
            break
    return x + sum(scales)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (grows, r"shape \[3\] .* shape \[6\]"),
        (appends, "0 items on one path"),
        (counts_for_ever, "endless"),
        (shares_its_iterator, "used elsewhere"),
    ],
)
def test_declines(program, reason, declines):
    declines(program, reason, *CALLS[0])
