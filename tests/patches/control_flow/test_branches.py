"""`if` and its relatives on tensor values. `cumsum` makes an arm too dear for `where`, so it needs `cond`."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

from dynamo_polyfills import releases

pytestmark = pytest.mark.torch("2.6-2.16")

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, -3.0])
MIXED = torch.tensor([-1.0, 2.0, 0.5])
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Output:
    value: torch.Tensor
    extra: object = None


def if_else(x):
    if x.sum() > 0:
        y = x.cumsum(0)
    else:
        y = x.cos()
    return y * 2


def if_without_else(x):
    if torch.isinf(x).any() or x.max() > 2:
        x = x.clamp(max=2)
    return x + 1


def elif_chain(x):
    if x[0] > 0:
        return x + 1
    elif x[0] < -0.5 and x[1] < 0:
        return x.cumsum(0)
    return x * 0


def return_from_an_inner_branch(x):
    if x.max() > 0:
        if x.min() > 0:
            return x + 1
        y = x * 2
    else:
        y = x.cumsum(0)
    return y - 1


def return_inside_with(x):
    with torch.no_grad():
        if x.sum() > 0:
            return x + 1
        x = x * 2
    return x - 1


def return_inside_try(x):
    try:
        if x.sum() > 0:
            return x + 1
    except KeyError:
        x = x * 0
    else:
        x = x * 2
    finally:
        scale = 3
    return x * scale


def conditional_expression(x):
    return x.exp() if x.mean() > 0 else -x


def in_a_comprehension(x):
    return torch.stack([x * k if x[k] > 0 else x - k for k in range(3)])


def boolean_values(x):
    return (x[0] > 0) and (x[1] > 0), (x[0] > 0) or (x[1] > 0), not x[0] > 0, bool(x[1] > 0)


def chained_comparison(x):
    return x + 1 if -2 < x[0] < 0 < x[1] else x - 1


def none_or_tensor_in_a_condition(x, mask=None):
    return x + 1 if mask is not None and mask.any() or x.sum() > 0 else x - 1


def item_in_a_condition(x):
    return x + 1 if x.sum().item() > 0 else x.cumsum(0)


def size_in_a_condition(x):
    positive = x[x > 0]
    return positive.sum() if len(positive) else x.sum()


def membership(x):
    for value in (1, 2, -3):
        if value not in x:
            x = x + 0.25
    return x + 1 if x.argmax() in (0, 1) else x - 1


def any_and_all(x):
    return x + 1 if any(v > 2 for v in x) or all(v < 0 for v in x) else x - 1


def python_numbers(x):
    steps, scale, seen = 1, 0.5, False
    if x.sum() > 0:
        steps, scale, seen = steps + 2, 0.25, True
    return x * steps * scale, steps, scale, seen


def flag_carried_on(x):
    packed = x is not None and not (x > 0).all()
    y = x * 2
    return y.cumsum(0) if packed else y


def containers(x):
    if x.sum() > 0:
        return Pair(x + 1, [x.cumsum(0), None]), {"a": x * 2, "n": 1}
    return Pair(x - 1, [x * 3, None]), {"a": x * 4, "n": 2}


def records(x):
    if x.sum() > 0:
        return Output(x + 1)
    return Output(x - 1)


def both_arms_append(x):
    parts, state = [x], {"best": x * 0}
    if x.sum() > 0:
        parts.append(x + 1)
        state["best"] = x.cumsum(0)
    else:
        parts.append(x - 1)
    return sum(parts) + state["best"]


def closure_variable(x):
    y = x * 2

    def bump():
        nonlocal y
        y = y + 1

    if x.sum() > 0:
        bump()
    return y + 0


def temporary_of_one_arm(x):
    if x.sum() > 0:
        scratch = x[:2]
        x = x + scratch.sum()
    return x * 1


def writes_to_the_input(x):
    if x.sum() > 0:
        x.mul_(2)
        x[0] = 5
    return x + 1


def writes_to_a_view(x):
    head = x[:2]
    if x.sum() > 0:
        head += 2
    return x + 1


def writes_to_its_own_result(x):
    y = x + 1
    if x.sum() > 0:
        y = y * 2
    y += 1
    return y


def returns_the_input(x):
    return x if x.sum() > 0 else x.cumsum(0)


def returns_the_input_from_deep_inside(x):
    if x.max() > 0:
        if x.min() > 0:
            x = x.cumsum(0)
    return x


def returns_a_view(x):
    return (x if x.sum() > 0 else x * 2)[1:], x[:2] if x.sum() > 0 else x[1:] * 2


def reads_two_views(x):
    head = x[:2]
    return x.cumsum(0) + head.sum() if x.sum() > 0 else x + 1


def picks_from_a_list(x):
    return [x + 1, x * 2, x - 1][x.argmax()] * [1.0, 2.0, 3.0][x.argmin()]


@pytest.mark.parametrize(
    "program",
    [
        if_else,
        if_without_else,
        elif_chain,
        return_from_an_inner_branch,
        return_inside_with,
        return_inside_try,
        conditional_expression,
        in_a_comprehension,
        boolean_values,
        chained_comparison,
        none_or_tensor_in_a_condition,
        item_in_a_condition,
        size_in_a_condition,
        membership,
        any_and_all,
        python_numbers,
        flag_carried_on,
        containers,
        records,
        both_arms_append,
        closure_variable,
        temporary_of_one_arm,
        writes_to_the_input,
        writes_to_a_view,
        writes_to_its_own_result,
        returns_the_input,
        returns_the_input_from_deep_inside,
        returns_a_view,
        reads_two_views,
        picks_from_a_list,
    ],
)
def test_matches_eager(program, backend, agrees):
    agrees(program, (UP,), (DOWN,), (MIXED,), backend=backend)


@pytest.mark.parametrize("program", [elif_chain, writes_to_the_input])
def test_dynamic_shapes(program, agrees):
    agrees(program, (UP,), (-torch.ones(5),), (torch.ones(4),), dynamic=True)


@pytest.mark.slow
def test_inductor(agrees):
    agrees(lambda x: (elif_chain(x), python_numbers(x), writes_to_the_input(x)), backend="inductor")


@pytest.mark.torch("2.8-2.16")
@pytest.mark.slow
def test_inductor_reads_a_number_from_an_operand_of_an_arm(agrees):
    def program(x):
        count, keep = x.sum().long(), x > 0
        return x + 1 if x.sum() > 0 else x * count.item() + x[keep].sum()

    agrees(program, backend="inductor")


def clipped_by_a_float(x):
    norm = x.sum().item()
    return x.cumsum(0) * (2 / norm) if norm > 2 else x + 1


def read_before_and_after_a_check(x):
    loss = x.square().mean()
    if loss.item() > 100:
        raise ValueError(f"the loss is {loss.item()}")
    return x * loss.item()


@pytest.mark.torch("2.10-2.16")
@pytest.mark.slow
@pytest.mark.parametrize("program", [clipped_by_a_float, read_before_and_after_a_check])
def test_inductor_finds_each_read_of_a_float(program, agrees):
    agrees(program, backend="inductor")


@pytest.mark.slow
def test_inductor_sees_an_overflow_of_float16(agrees):
    def program(x):
        x = x * 100
        return x.clamp(-3e4, 3e4) if x.isinf().any() else x

    agrees(program, (UP.half(),), (MIXED.half() * 900,), backend="inductor")


def test_an_item_store_alone_is_a_write(agrees):
    def program(x):
        y = torch.zeros(3)
        if x.sum() > 0:
            y[0] = x[1]
        return y + 1

    agrees(program, grad=releases.current() >= (2, 7))


def test_a_custom_operator_that_writes(agrees):
    with torch.library._scoped_library("control_flow_test", "FRAGMENT") as library:
        library.define("double_(Tensor(a!) x) -> ()")
        library.impl("double_", lambda x: (x.numpy().__imul__(2), None)[1], "CPU")
        library.impl("double_", lambda x: None, "Meta")

        def program(x):
            if x.sum() > 0:
                torch.ops.control_flow_test.double_(x)
            return x + 1

        agrees(program)


def test_shapes_may_differ(agrees):
    agrees(lambda x: x[:2] + 1 if x.sum() > 0 else x + 1)


def test_the_arm_not_taken_does_not_run(agrees):
    def program(x, index):
        return x[index] if (index < 3).all() else x[:1]

    agrees(program, (UP, torch.tensor([1])), (UP, torch.tensor([7])))


def test_the_arm_not_taken_draws_no_random_numbers(agrees):
    agrees(lambda x: (x + torch.rand(3) if x.sum() > 0 else x) + torch.rand(3))


def test_memory_format_survives(agrees):
    image = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    agrees(lambda x: x.relu() if x.sum() > 0 else x.tanh(), (image,), (-image,))
    agrees(lambda x: x.erfinv() if x.sum() > 0 else x.tanh(), (image,), (-image,))


def test_cheap_arms_need_no_cond(operators):
    assert "cond" not in operators(conditional_expression, UP)
    assert "item" not in operators(if_without_else, UP)
    assert operators(if_else, UP).count("cond") == 1


def test_a_check_stays_in_its_arm(agrees):
    def program(x, n):
        k = n.sum().item()
        if x.sum() > 0:
            torch._check(k > 3)
            x = x + 1
        return x * 2 if k > 3 else x * 3

    agrees(program, (UP, torch.tensor([5])), (DOWN, torch.tensor([1])))


@pytest.mark.torch("2.8-2.16")
def test_an_implied_check_stays_in_its_arm(agrees):
    def program(x):
        positive = x[x > 0]
        if positive.numel() > 0:
            return x + positive[0] + positive.max()
        return x * 2

    agrees(program)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))
        self.register_buffer("table", torch.ones(3))
        self.register_buffer("ready", torch.tensor(False))
        self.hits, self.last = 0, torch.zeros(3)

    def forward(self, x):
        if not self.ready:
            self.ready.fill_(True)
            self.table = x * 2
        if x.max() > self.peak:
            self.peak.copy_(x.max())
            self.hits += 1
            self.last = x + 1
        return x + self.peak + self.table + self.last + self.hits


@pytest.mark.slow
@pytest.mark.torch("2.7-2.16")
def test_module_state(agrees):
    agrees(Tracker(), *[(x * k,) for k in range(1, 12) for x in (DOWN, UP)])


def test_batch_norm_in_an_arm(agrees):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, affine=False)

        def forward(self, x):
            return self.norm(x[:, None])[:, 0] * 1 if x.sum() > 0 else x + 1

    agrees(Model())


def test_a_layer_chosen_by_a_tensor(agrees):
    layers = nn.ModuleList([nn.Tanh(), nn.ReLU(), nn.Softmax(0)])
    agrees(lambda x: layers[x.argmax()](x), (UP,), (DOWN,), (MIXED,), backend="eager")


@pytest.mark.torch("2.8-2.16")
def test_inference_mode(agrees):
    with torch.inference_mode():
        agrees(writes_to_the_input)


def test_super_and_private_names(agrees):
    class Base(nn.Module):
        def forward(self, x):
            return x * 2

    class Model(Base):
        __shift = 3

        def forward(self, x):
            __y = x + 1
            if x.sum() > 0:
                __y = super().forward(x) + self.__shift
            return __y + super().forward(x)

    agrees(Model())


SEEN = 0


def test_global_variable():
    def program(x):
        global SEEN
        if x.sum() > 0:
            SEEN += 1
        return x + SEEN

    compiled, start = torch.compile(program, fullgraph=True, backend="aot_eager"), SEEN
    assert [compiled(x)[0].item() - start for x in (UP, DOWN, UP)] == [2, 0, 3]
    assert SEEN == start + 2


def writes_to_what_may_be_the_input(x):
    y = x if x.sum() > 0 else x * 2
    y.add_(1)
    return y + 0


def appends_on_one_path(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x + 1)
    return sum(parts)


def unbound_on_one_path(x):
    if x.sum() > 0:
        y = x + 1
    return y


def dtypes_differ(x):
    y = x
    if x.sum() > 0:
        y = x.long()
    return y + 1


def advances_an_iterator(x):
    numbers = iter(range(5))
    if x.sum() > 0:
        next(numbers)
    return x + next(numbers)


def changes_the_shape_in_place(x):
    y = x + 1
    if x.sum() > 0:
        y.unsqueeze_(0)
    return y


def leaves_grad_off(x):
    if x.sum() > 0:
        torch.set_grad_enabled(False)
    return x + 1


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (writes_to_what_may_be_the_input, "later changed in place"),
        (appends_on_one_path, "2 items on one path"),
        (unbound_on_one_path, "`y` is a .* on one path and undefined"),
        (dtypes_differ, "torch.int64 tensor"),
        (advances_an_iterator, "[iI]terator"),
        (changes_the_shape_in_place, "shape, memory or `requires_grad` in place"),
        (leaves_grad_off, "grad mode"),
    ],
)
def test_declines(program, reason, declines):
    declines(program, reason)
    assert torch.is_grad_enabled()
