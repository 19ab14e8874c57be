"""`torch.cond` accepts what its plain-Python meaning accepts."""

import pytest
import torch
from functorch.experimental import control_flow

from dynamo_polyfills.probing import assert_same

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, -3.0])
CONVERTS = pytest.mark.torch("2.6-2.16")


def plain(pred, true_fn, false_fn, operands=()):
    return true_fn(*operands) if pred else false_fn(*operands)


def bump(count):
    count += 1


def add_up(x, count):
    for j in torch.arange(count.sum().item()):
        x = x + j
    return x


def writes_and_returns_none(cond, x, count):
    cond(x.sum() > 0, bump, lambda count: None, [count])
    return count * 2


def writes_and_returns_a_tensor(cond, x, count):
    return cond(x.sum() > 0, lambda count: count.add_(1) * 2, lambda count: count * 3, (count,)) + count


def returns_its_operand(cond, x, count):
    return cond(x.sum() > 0, lambda x: x, lambda x: x * 2, (x,)) + 1


def returns_numbers(cond, x, count):
    return x * cond(x.sum() > 0, lambda x: 1, lambda x: 2, (x,))


def strides_differ(cond, x, count):
    return cond(x.sum() > 0, lambda x: x.t() + 1, lambda x: x + 1, (x[:, None] * x.flip(0),))


def loops_over_data(cond, x, count):
    return cond(x.sum() > 0, add_up, lambda x, count: x.clone(), (x, count))


def keywords_and_a_python_bool(cond, x, count):
    cond(pred=x.dim() == 1, true_fn=bump, false_fn=lambda count: None, operands=[count])
    return cond(x.sum().item() > 0, lambda: (x, None, 0.5), lambda: (x * 2, None, 1.5), ())


def outcomes(program):
    counts = [torch.tensor([n]) for n in (4, 2, 0)]
    return [program(x, count) for x, count in zip((UP, DOWN, UP), counts, strict=True)], counts


def check(program, cond, backend="aot_eager"):
    compiled = torch.compile(lambda *args: program(cond, *args), fullgraph=True, backend=backend)
    assert_same(outcomes(compiled), outcomes(lambda *args: program(plain, *args)))


@CONVERTS
@pytest.mark.parametrize(
    "program",
    [
        writes_and_returns_none,
        writes_and_returns_a_tensor,
        returns_its_operand,
        returns_numbers,
        strides_differ,
        loops_over_data,
        keywords_and_a_python_bool,
    ],
)
def test_means_what_an_if_means(program):
    check(program, torch.cond)


@CONVERTS
@pytest.mark.slow
def test_inductor_takes_numbers():
    check(returns_numbers, control_flow.cond, "inductor")


@CONVERTS
def test_in_a_compiled_submodule_of_an_exported_model():
    class Tally(torch.nn.Module):
        @torch.compile(dynamic=True, fullgraph=True)
        def forward(self, absent, count):
            return control_flow.cond(absent, bump, lambda count: None, [count])

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tally = Tally()

        def forward(self, ids):
            counts = [torch.tensor(token) for token in range(3)]
            for token, count in enumerate(counts):
                self.tally((ids == token).int().sum() == 0, count)
            return torch.stack(counts)

    exported = torch.export.export(Model(), (torch.tensor([0, 2]),), strict=False).module()
    assert [exported(torch.tensor(ids)).tolist() for ids in ([0, 2], [1, 7])] == [[0, 2, 2], [1, 1, 3]]


@CONVERTS
def test_a_branch_may_raise():
    def refuse(x):
        raise ValueError("positive")

    compiled = torch.compile(
        lambda x: torch.cond(x.sum() > 0, refuse, lambda x: -x, (x,)), fullgraph=True, backend="eager"
    )
    assert_same(compiled(DOWN), UP)
    with pytest.raises(ValueError, match="positive"):
        compiled(UP)


def test_an_error_names_its_cause():
    def step(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="graph_break") as caught:
        torch.compile(lambda x: torch.cond(x.sum() > 0, step, step, (x,)), fullgraph=True, backend="eager")(
            UP
        )
    assert "Scroll up" not in str(caught.value)


@pytest.mark.torch("2.8-2.16")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "condition",
    [
        lambda image: image.numel() > 0,
        lambda image: image.shape[0] == 1,
        pytest.param(
            lambda image: (image.shape[0] > 0) | (image.long().sum().item() > 9), marks=pytest.mark.slow
        ),
        pytest.param(lambda image: image.shape[0] == 0, marks=pytest.mark.slow),
        pytest.param(lambda image: image.shape[0] * 2 >= 4, marks=pytest.mark.slow),
    ],
)
def test_an_exported_condition_on_a_size_holds_for_0_and_1(condition, strict):
    class Model(torch.nn.Module):
        def forward(self, x, image):
            return torch.cond(condition(image), lambda x: x + 100, lambda x: x, (x,))

    shapes = (None, {0: torch.export.Dim("pixels")})
    program = torch.export.export(Model(), (UP, torch.ones(3)), dynamic_shapes=shapes, strict=strict)
    for exported in (program.module(), program.run_decompositions().module()):
        for image in map(torch.ones, range(4)):
            assert_same(exported(UP, image), UP + 100 if condition(image) else UP)
