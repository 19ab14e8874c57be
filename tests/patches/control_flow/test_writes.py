"""Whatever an arm or a loop writes, draws or could raise happens on its path, and on no other."""

import contextlib
import random

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from dynamo_polyfills.probing import assert_same

pytestmark = pytest.mark.torch("2.7-2.16")

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, -3.0])
BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])


def like_eager(scenario, backend="aot_eager"):
    wanted = scenario(lambda fn: fn)
    assert_same(scenario(lambda fn: torch.compile(fn, fullgraph=True, backend=backend)), wanted)


@BACKENDS
@pytest.mark.parametrize("foreach", [None, False])
def test_gradients_are_clipped_when_the_loss_is_finite(backend, foreach):
    def scenario(wrap):
        model, seen = nn.Linear(2, 1), []

        @wrap
        def clip(loss):
            if loss.isfinite():
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)

        for loss in (1.0, float("nan"), 2.0):
            model.weight.grad, model.bias.grad = torch.tensor([[30.0, 40.0]]), torch.tensor([5.0])
            clip(torch.tensor(loss))
            seen += [model.weight.grad, model.bias.grad]
        return seen

    like_eager(scenario, backend)


@pytest.mark.torch("2.8-2.16")
@BACKENDS
def test_an_averaged_model_follows_the_weights(backend):
    def scenario(wrap):
        model, seen = nn.Linear(1, 1, bias=False), []
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        update = wrap(lambda: average.update_parameters(model))
        for step in range(1, 4):
            nn.init.constant_(model.weight, 10.0 * step)
            update()
            seen.append(average.module.weight.item())
        return seen

    like_eager(scenario, backend)


WRITES = {
    "foreach": lambda state: torch._foreach_add_([state], 1),
    "data": lambda state: state.data.mul_(2),
    "out": lambda state: torch.add(state, 1, out=state),
    "batch norm": lambda state: torch.batch_norm(
        torch.arange(6.0).view(2, 3), None, None, state, torch.ones(3), True, 0.5, 1e-5, False
    ),
    "max_norm": lambda state: nn.functional.embedding(torch.tensor([0]), state.view(1, 3), max_norm=0.5),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_in_an_arm_and_in_a_loop(name, agrees):
    write = WRITES[name]

    def program(x, state, other):
        if x.sum() > 0:
            write(state)
        for _ in range((x > 1).sum()):
            write(other)
        return state + other

    agrees(program, *((x, torch.ones(3), torch.ones(3)) for x in (UP, DOWN)))


RISKS = {
    "max of nothing": lambda x: x + x[:0].max(),
    "division by zero": lambda x: x + x.long() // torch.zeros(3, dtype=torch.int64),
    "overflow": lambda x: x.half().masked_fill(x > 0, -1e9).float(),
}


@pytest.mark.parametrize("name", RISKS)
def test_an_arm_that_is_not_taken_does_not_raise(name):
    risk = RISKS[name]

    def program(x):
        return risk(x) if x.sum() > 100 else x * 2

    try:
        result = torch.compile(program, fullgraph=True, backend="eager")(UP)
    except torch._dynamo.exc.TorchDynamoException:  # Where the fake kernel sees it, no graph has the arm.
        assert name == "max of nothing"
    else:
        assert_same(result, UP * 2)


@BACKENDS
@pytest.mark.parametrize("loops", [False, True])
def test_a_write_counts_for_other_backward_passes_only_if_it_happens(backend, loops):
    def scenario(wrap):
        weight, seen = nn.Parameter(torch.ones(3)), []

        @wrap
        def shrink(x):
            with torch.no_grad():
                for _ in range((x < 5).sum() if loops else 1):
                    if x.sum() > 0:
                        weight.mul_(0.5)

        for x in (DOWN, UP):
            loss = (weight * weight).sum()
            shrink(x)
            try:
                seen.append(torch.autograd.grad(loss, weight))
            except RuntimeError:
                seen.append("modified")
        return seen

    like_eager(scenario, backend)


@BACKENDS
def test_a_parameter_that_an_arm_writes_to(backend):
    def scenario(wrap):
        temperature, scale, seen = nn.Parameter(torch.tensor(9.0)), nn.Parameter(torch.ones(3)), []

        @wrap
        def step(x):
            if x.sum() < 0:
                with torch.no_grad():
                    temperature.sub_(1)
                x = x * temperature * temperature
            return (x * scale).sum()

        for x in (UP, DOWN, UP):
            temperature.grad = None
            step(x).backward()
            seen += [temperature.grad, temperature.item(), scale.grad.clone()]
        return seen

    like_eager(scenario, backend)


@BACKENDS
def test_no_hook_runs_for_the_arm_not_taken(backend):
    def scenario(wrap):
        torch.manual_seed(0)
        first, second, calls = nn.Linear(3, 3), nn.Linear(3, 3), []
        accumulator = torch.autograd.graph.get_gradient_edge(second.bias).node
        second.weight.register_hook(lambda gradient: calls.append(("hook", gradient.sum().item())))
        second.bias.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
        accumulator.register_hook(lambda *_: calls.append("node"))
        step, seen = wrap(lambda x: first(x) if x.sum() > 0 else second(x)), []
        for x, also_outside in ((UP, False), (DOWN, False), (UP, True), (UP, False)):
            (step(x).sum() + (second(x).sum() if also_outside else 0)).backward()
            seen.append(sorted(map(str, calls)))
            calls.clear()
        return seen

    like_eager(scenario, backend)


def test_an_argument_that_lends_only_its_dtype_gets_no_gradient(agrees):
    def program(x, like):
        return x.type_as(like).cumsum(0) if x.sum() > 0 else x.float() * like

    agrees(program, *((x.double().requires_grad_(), UP.clone().requires_grad_()) for x in (UP, DOWN)))


def test_no_gradient_passes_through_a_write_under_no_grad(agrees):
    def program(x, other):
        y = x * 2
        with torch.no_grad():
            y.add_(other)
            y[0] = other[0]
        return y.cumsum(0) if x.sum() > 0 else y * other

    agrees(program, *((x.clone().requires_grad_(), UP.clone().requires_grad_()) for x in (UP, DOWN)))


def test_an_input_with_a_history_that_one_path_leaves_out(declines):
    history = torch.ones(3, requires_grad=True) * 2
    declines(lambda x, h: x * h if x.sum() > 0 else x * 2, "history of its own", UP, history)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return 1 - gradient


def reverses_before(x):
    y = x * 2
    z = Reversed.apply(y)
    return z * 2 if x.sum() > 0 else y * 3


def differentiates_inside(x):
    root = x.sqrt()
    return torch.autograd.grad((root * 2 if x.sum() > 0 else x * 2).sum(), x)


def checkpoints_two_results(x):
    y, z = torch.utils.checkpoint.checkpoint(lambda x: (x.sqrt(), x * 2), x, use_reentrant=False)
    return y * 2 if x.sum() > 0 else z * 3


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (reverses_before, "custom backward pass"),
        (differentiates_inside, "cannot follow"),
        (checkpoints_two_results, "which results"),
        (lambda x: x.norm(0) if x.sum() > 0 else x.sum(), "order 0"),
    ],
)
def test_gradients_that_no_gate_can_stop(program, reason, declines):
    declines(program, reason, UP.clone().requires_grad_())


@pytest.mark.torch("2.9-2.16")
def test_a_loop_does_not_lose_the_gradient_of_a_complex_operand(declines):
    def program(z, turns):
        total = z.real.sum() * 0
        while turns > 0:
            total, turns = total + (z * 1j).real.sum(), turns - 1
        return total

    declines(program, "complex tensor", torch.tensor([1 + 2j], requires_grad=True), torch.tensor(2))


def test_an_autograd_function_in_an_arm(agrees):
    agrees(lambda x: Reversed.apply(x * 2).exp() if x.sum() > 0 else x * 3, grad=True)


def test_each_result_of_a_foreach_operator_has_its_own_gradient(agrees):
    def program(x, a, b):
        y, z = torch._foreach_sqrt([a, b])
        return y * 2 if x.sum() > 0 else z * 3

    agrees(program, *((x, *(torch.tensor([0.0, 1.0], requires_grad=True) for _ in "ab")) for x in (UP, DOWN)))


def test_weights_that_an_arm_ties():
    def scenario(wrap):
        torch.manual_seed(0)
        first, second = nn.Linear(3, 3), nn.Linear(3, 3)

        @wrap
        def step(x):
            y = second(x)
            if x.sum() > 0:
                second.weight = first.weight
            return y

        for x in (UP, DOWN):
            step(x).sum().backward()
        return first.weight.grad

    like_eager(scenario)


def test_a_divisor_that_is_zero_on_the_other_path():
    compiled = torch.compile(lambda i, k: i % k if i.sum() > 0 else i * 2, fullgraph=True, backend="eager")
    for i, k in ((UP.long(), 3), (UP.long(), 2), (DOWN.long(), 0)):
        assert_same(compiled(i, k), i % k if k else i * 2)


def test_a_draw_whose_result_is_not_used_still_happens():
    def scenario(wrap):
        @wrap
        def step(x):
            if x.sum() > 0:
                torch.rand(3)
            return x + 1

        torch.manual_seed(0)
        return [(step(x), torch.get_rng_state()) for x in (UP, DOWN)]

    like_eager(scenario, "eager")


def test_a_write_through_data_between_a_branch_and_its_backward_pass(declines):
    weight = nn.Parameter(torch.ones(3))

    def program(x):
        y = x * weight if x.sum() > 0 else x
        weight.data.add_(1)
        return y + 1

    declines(program, "through `.data`", UP.clone().requires_grad_())


@BACKENDS
def test_the_backward_pass_takes_the_same_arm_after_its_condition_was_overwritten(backend):
    def scenario(wrap):
        sign, weight = torch.ones(1), nn.Parameter(torch.ones(3))

        @wrap
        def step(x):
            y = x + weight if sign[0] > 0 else x - weight * 3
            sign.neg_()
            return y

        return [torch.autograd.grad(step(UP).sum(), weight) for _ in range(2)]

    like_eager(scenario, backend)


def steep(x):
    if x.sum() > 0:
        y, z = x.sqrt(), x * 2
    else:
        y, z = x, x * 3
    return y, z


def zero_times_infinity(x):
    y, z = steep(x)
    return y * 0 + z


def unused(x):
    return steep(x)[1]


def used_on_one_path(x):
    y, z = steep(x)
    return y * 0 + z if x[1] > 1 else z


def unused_in_the_last_turn(x):
    y, z, turns = x * 1, x * 2, 0
    while turns < x[1]:
        y, z, turns = x.sqrt(), z + y * 0, turns + 1
    return z


def feeds_an_unused_result(x):
    root = x.sqrt()
    y, z = (root.cumsum(0), x * 2) if x.sum() > 0 else (x * 1, x * 3)
    return z + y.detach()


@pytest.mark.parametrize(
    "program",
    [
        zero_times_infinity,
        unused,
        used_on_one_path,
        feeds_an_unused_result,
        pytest.param(unused_in_the_last_turn, marks=pytest.mark.torch("2.9-2.16")),
    ],
)
def test_a_gradient_is_nan_just_where_eagers_is(program, agrees):
    agrees(program, *((torch.tensor([0.0, last], requires_grad=True),) for last in (1.0, 2.0, -1.0)))


def test_a_custom_operator_is_not_run_again_for_a_gradient(declines):
    @torch.library.custom_op("writes::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(lambda _, gradient: gradient * 2)
    declines(lambda x: doubled(x) if x.sum() > 0 else x * 3, "second time", UP.clone().requires_grad_())


@BACKENDS
def test_a_raise_keeps_the_draws_before_it_and_makes_none_after(backend):
    def scenario(wrap):
        generator, seen = torch.Generator().manual_seed(0), []

        @wrap
        def step(x):
            x = x + torch.rand(3, generator=generator)
            if x[0] < 5:
                x = x + torch.rand(3, generator=generator) / 9
                if x.sum() < 0:
                    torch.rand(1, generator=generator)
                    raise ValueError("negative")
            return x + torch.rand(3, generator=generator)

        for x in (UP, DOWN, UP):
            with contextlib.suppress(ValueError):
                seen.append(step(x))
            seen.append(generator.get_state())
        return seen

    like_eager(scenario, backend)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_what_a_check_has_looked_at(name, agrees):
    write = WRITES[name]

    def program(state):
        if state.isnan().any():
            raise ValueError("NaN")
        write(state)
        return state + 1

    agrees(program, (UP.clone(),), (UP * float("nan"),))


def test_a_raise_in_a_loop_keeps_the_writes_of_earlier_turns(agrees):
    def program(state):
        while state.sum() < 50:
            if state.sum() > 10:
                raise ValueError("too far")
            state.add_(1)
        return state + 1

    agrees(program, (UP.clone(),), (UP * 100,))


def test_written_inputs_that_come_to_share_memory():
    def program(x, first, second):
        if x.sum() < 0:
            first.add_(1)
        else:
            second.add_(5)

    compiled, shared = torch.compile(program, fullgraph=True, backend="aot_eager"), torch.zeros(2)
    compiled(UP, torch.zeros(2), torch.zeros(2))
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="another view"):
        compiled(DOWN, shared, shared[:])


def test_inductor_with_eagers_numbers_draws_nothing_after_a_raise():
    def scenario(wrap):
        @wrap
        def step(x):
            noise = torch.rand(3)
            if x.sum() < 0:
                raise ValueError("negative")
            return x * noise + torch.rand(3)

        torch.manual_seed(0)
        with contextlib.suppress(ValueError):
            step(DOWN)
        return step(UP)

    with torch._inductor.config.patch(fallback_random=True):
        like_eager(scenario, "inductor")


def test_the_backward_pass_does_not_draw_again_for_an_arm_without_gradients():
    def scenario(wrap):
        weight = nn.Parameter(torch.ones(3))
        torch.manual_seed(0)
        wrap(lambda x: weight * 2 if x.sum() > 0 else torch.rand(3))(DOWN).mul(weight).sum().backward()
        return torch.get_rng_state()

    like_eager(scenario)


def test_a_python_draw_after_a_raise(declines):
    def program(x):
        if x.sum() < 0:
            raise ValueError("negative")
        return x * random.random()

    declines(program, "Draw before the check")


def test_a_raise_is_kept_out_of_cuda_graphs():
    from dynamo_polyfills.patches.control_flow._raising import raise_if

    if not hasattr(torch.Tag, "cudagraph_unsafe"):
        pytest.skip("this torch has no such tag")
    assert torch.Tag.cudagraph_unsafe in raise_if().tags
