"""After a branch, a question whose answer depends on the path is converted or declined."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

from dynamo_polyfills.probing import assert_scenario

pytestmark = pytest.mark.torch("2.7-2.16")

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, -3.0])
SQUARE = torch.arange(4.0).view(2, 2)
WEIGHT, OTHER = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))
TAGGED = torch.ones(3)
TAGGED.tag = 2
SHORT, LONG = [1, 2], [1, 3]


def is_the_input(x):
    y = x.clamp(max=1) if x.sum() > 0 else x
    return y + 1 if y is x else y + 100


def is_not_after_two_branches(x):
    y = x * 2 if x[0] > 0 else x
    z = y + 1 if x[1] > 5 else y
    return x * (z is not x) + (z is y) * 10


def is_asked_in_a_later_arm(x):
    y = x * 2 if x[0] > 0 else x
    if x[1] < 5:
        return x + 1 if y is x else x - 1
    return x * 0


def two_results_are_one(x):
    if x.sum() > 0:
        a = b = x * 2
    else:
        a, b = x * 3, x * 4
    return a + 1 if a is b else a - 1


def is_the_input_after_a_loop(x):
    y = x
    while y.sum() > 1:
        y = y / 2
    return y + 1 if y is x else y - 1


def flag_is_true(x):
    done = True if x.sum() > 0 else False
    return x + 1 if done is True else x - 1


def both_are_parameters(x):
    y = WEIGHT if x.sum() > 0 else OTHER
    return x + y if isinstance(y, nn.Parameter) and y.requires_grad and not hasattr(y, "tag") else x


def is_a_tensor_either_way(x):
    y = WEIGHT if x.sum() > 0 else x
    return x + y if isinstance(y, torch.Tensor) and y is not None else x


def requires_grad_through_a_weight(x):
    y = (WEIGHT * x if x.sum() > 0 else x) * OTHER
    return y + 1 if y.requires_grad else y


def nan_is_on_neither_side(x):
    total = (x.sum() * float("nan")).item()
    if total > 0:
        return x + 1
    elif total <= 0:
        return x + 2
    return x + 3 if not total < 1 else x + 4


CONVERTED = [
    is_the_input,
    is_not_after_two_branches,
    is_asked_in_a_later_arm,
    two_results_are_one,
    is_the_input_after_a_loop,
    flag_is_true,
    both_are_parameters,
    is_a_tensor_either_way,
    requires_grad_through_a_weight,
]


@pytest.mark.parametrize("program", CONVERTED)
def test_converted(program, agrees, backend):
    agrees(program, backend=backend)


@pytest.mark.torch("2.8-2.16")
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.torch("2.10-2.16"))]
)
def test_nan_fails_every_comparison(agrees, backend):
    agrees(nan_is_on_neither_side, backend=backend)


SIMPLIFIED = {
    "difference": lambda v: v - v == 0,
    "times zero": lambda v: v * 0 != 0,
    "absolute": lambda v: abs(v) >= 0,
    "infinite": lambda v: v == float("inf"),
    "max": lambda v: max(1.0, v) < 2,
    "min": lambda v: min(v, 1.0) < 2,
}


@pytest.mark.torch("2.8-2.16")
@pytest.mark.parametrize("name", SIMPLIFIED)
def test_a_float_is_not_taken_for_a_real_number(name, agrees):
    holds = SIMPLIFIED[name]

    def program(x, v):
        y = x + 1 if x.sum() > 0 else x
        return y * 2 if holds(v.item()) else y * 3

    agrees(program, *((UP, torch.tensor(v)) for v in (0.5, 7.0, float("nan"), float("inf"))))


def test_a_comparison_of_tensors_is_a_bool(agrees):
    agrees(lambda x: x + 1 if torch.equal(x, x.abs()) is False else x * 2)


CHANGES = {
    "reverse": lambda items: items.reverse(),
    "store": lambda items: items.__setitem__(0, 5),
    "slice": lambda items: items.__setitem__(slice(0, 2), [7, 8]),
    "sort": lambda items: items.sort(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_list_changes_on_its_path_only(name, agrees):
    change = CHANGES[name]

    def program(x, given):
        made = [3, 1, 2]
        if x.sum() > 0:
            change(made)
            change(given["items"])
        return x * made[0]

    agrees(program, *((x, {"items": [3, 1, 2]}) for x in (UP, DOWN)), backend="eager")


def test_transforms_around_and_in_a_branch(agrees):
    def program(x):
        y = torch.vmap(lambda row: row.exp().add_(1))(x)
        return torch.vmap(torch.sin)(y) if x.sum() > 0 else y * 2

    agrees(program, backend="eager")


QUESTIONS = {
    "requires_grad": lambda y: y.requires_grad,
    "requires_grad downstream": lambda y: (y * 2).sum().requires_grad,
    "is_leaf": lambda y: y.is_leaf,
    "grad": lambda y: y.grad is None,
    "isinstance": lambda y: isinstance(y, nn.Parameter),
    "type": lambda y: type(y) is torch.Tensor,
    "class": lambda y: y.__class__ is torch.Tensor,
    "id": lambda y: id(y) == id(WEIGHT),
    "key": lambda y: y in {WEIGHT: 1},
    "hook": lambda y: y.register_hook(lambda gradient: gradient * 2) is None,
    "store": lambda y: setattr(y, "seen", True),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_questions_that_depend_on_the_path(name, declines):
    ask = QUESTIONS[name]

    def program(x):
        y = WEIGHT if x.sum() > 0 else x * 2
        return x + 1 if ask(y) else x

    declines(program, "depends on the path")


def reads_an_attribute(x):
    y = TAGGED if x.sum() > 0 else x
    return x * getattr(y, "tag", 1)


def tags_a_result(x):
    y = x
    if x.sum() > 0:
        y = x * 2
        y.tag = 3
    return y


def asks_in_a_loop(x):
    y = x
    while y.sum() > 1:
        y = y / 2 if y is x else y / 4
    return y + 1


def requires_grad_after_a_write(x):
    y = x.clone()
    if x.sum() > 0:
        y += WEIGHT
    return x + 1 if y.requires_grad else x


def picks_a_parameter_without_grad(x):
    with torch.no_grad():
        y = WEIGHT if x.sum() > 0 else OTHER
    return y * x


def compares_lists(x):
    sizes = SHORT if x.sum() > 0 else LONG
    return x + 1 if sizes is SHORT else x


def returns_a_list(x):
    return SHORT if x.sum() > 0 else LONG


def shares_a_list(x):
    if x.sum() > 0:
        a = b = [x + 1]
    else:
        a = b = [x + 2]
    a.append(x)
    return sum(b)


def scales():
    yield from (1.0, 2.0, 3.0)


def generator_in_an_object(x):
    holder = Holder()
    holder.scales = {"all": scales()}
    if x.sum() > 0:
        x = x + next(holder.scales["all"])
    return x * next(holder.scales["all"])


def counter_in_a_closure(x):
    numbers = itertools.count(1)

    def following():
        return next(numbers)

    if x.sum() > 0:
        x = x + following()
    return x * following()


class Holder:
    gain = 1.0


HOLDER = Holder()


def hides_a_default(x):
    if x.sum() > 0:
        HOLDER.gain = 2.0
    return x * HOLDER.gain


def leaves_a_setting(x):
    if x.sum() > 0:
        torch.use_deterministic_algorithms(True)
    return x + 1


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (reads_an_attribute, "depends on the path"),
        (tags_a_result, "with attributes"),
        (asks_in_a_loop, "depends on the path"),
        (requires_grad_after_a_write, "depends on the path"),
        (picks_a_parameter_without_grad, "gradient would be lost"),
        (compares_lists, "depends on the path"),
        (returns_a_list, "would get a copy"),
        (shares_a_list, "changed in place"),
        (generator_in_an_object, "iterator|changes a"),
        (counter_in_a_closure, "iterator|changes a"),
        (hides_a_default, "`gain`"),
        (leaves_a_setting, "setting of torch"),
    ],
)
def test_declined(program, reason, declines):
    try:
        declines(program, reason)
    finally:
        torch.use_deterministic_algorithms(False)


def transposed_or_not(x):
    return x.t() * 1 if x.sum() > 0 else x * 2


LAYOUTS = {
    "is_contiguous": lambda y: y.is_contiguous(),
    "stride downstream": lambda y: (y + 1).stride(),
    "as_strided": lambda y: y.as_strided((4,), (1,)),
    "view": lambda y: y.view(4),
    "draw": lambda y: torch.rand_like(y).contiguous(),
    "two results": lambda y: (y, y[0]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_strides_that_depend_on_the_path(name, declines):
    use = LAYOUTS[name]
    declines(lambda x: use(transposed_or_not(x)), "strides or offset depend", SQUARE)


SETTLED = {
    "product": lambda y: (y @ y, (y @ y).stride()),
    "contiguous": lambda y: y.contiguous().view(4),
    "reshape": lambda y: y.reshape(4) * 2,
    "sum": lambda y: (y + 1).sum(0),
}


@pytest.mark.parametrize("name", SETTLED)
def test_a_later_operator_may_settle_the_strides(name, agrees):
    use = SETTLED[name]
    agrees(lambda x: use(transposed_or_not(x)), (SQUARE,), (-SQUARE,), backend="eager")


RESULTS = {
    "itself": transposed_or_not,
    "downstream": lambda x: transposed_or_not(x).exp() + transposed_or_not(-x),
    "nested": lambda x: transposed_or_not(x - 1) if x[0, 1] != 0 else x + 1,
    "with gaps": lambda x: (x @ x)[:, -1] if x.sum() > 0 else (x + 1)[0],
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_has_the_strides_of_its_path(name):
    program = RESULTS[name]
    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    for x in (SQUARE, -SQUARE, SQUARE * 0):
        got, wanted = compiled(x), program(x)
        assert torch.equal(got, wanted) and got.stride() == wanted.stride()


def test_a_write_through_what_is_a_view_on_one_path_only(declines):
    def program(x):
        y = transposed_or_not(x)
        y.reshape(4).zero_()
        return y.sum()

    declines(program, "changed in place", SQUARE)


def test_a_result_that_is_an_older_view_keeps_its_strides(agrees):
    def program(x):
        y = x * 2
        return y[:, 0] if x.sum() > 0 else y[:, 1]

    agrees(program, (SQUARE,), (-SQUARE,))


def test_the_fallback_answers_what_conversion_declines():
    import dynamo_polyfills

    def program(x):
        y = transposed_or_not(x)
        return y.is_contiguous(), y.as_strided((4,), (1,))

    with contextlib.ExitStack() as stack:
        dynamo_polyfills.apply("values")
        stack.callback(dynamo_polyfills.revert, "values")
        assert_scenario(lambda wrap: [*map(wrap(program), (SQUARE, -SQUARE))])
