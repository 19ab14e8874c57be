"""`raise` and `assert` that depend on tensor values."""

import runpy
import traceback

import pytest
import torch
import torch.nn.functional as F

from dynamo_polyfills.probing import assert_scenario

pytestmark = pytest.mark.torch("2.6-2.16")

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, -3.0])


class OutOfRange(ValueError):
    def __init__(self, low):
        super().__init__(f"{low} is too low")
        self.low = low


def fail(x):
    raise KeyError(f"sum {x.sum()}")


def constant_message(x):
    if (x < 0).any():
        raise ValueError("negative input")
    return x.sqrt()


def formatted_message(x):
    count = (x < 0).sum().item()
    if count:
        raise ValueError(f"{count} of {len(x)} in {x} are as low as {x.min():.2f}, shape {x.shape}")
    return x.sqrt()


def bare_class(x):
    if x.sum() > 0:
        x = x + 1
    else:
        raise NotImplementedError
    return x


def in_a_helper(x):
    return x + 1 if x.sum() > 0 else fail(x)


def own_class(x):
    if x.min() < 0:
        raise OutOfRange(x.min())
    return x + 1


def in_an_inner_branch(x):
    if x.abs().sum() > 1:
        x = x.cumsum(0)
        if x.min() < 0:
            raise ValueError(f"fell to {x.min()}")
    return x * 2


def in_a_loop(x):
    while x.abs().max() > 0.5:
        x = x / 2
        if x.max() < 0:
            raise ValueError("negative")
    return x + 1


def first_check_wins(x):
    if x[0] < 0:
        raise ValueError("first")
    if x[1] < 0:
        raise TypeError("second")
    return x + 1


def guards_an_index(x):
    index = (x.abs() * (1 + 9 * (x < 0))).long() - 1
    if index.max() > 2:
        raise ValueError("index out of range")
    return x[index]


def guards_a_size(x):
    count = x.sum().long().item()
    if count < 0:
        raise ValueError("negative size")
    return torch.ones(count).sum() + x


def writes_on_both_sides(x):
    x.mul_(2)
    if x.sum() < 0:
        raise ValueError("negative")
    x.add_(1)
    return x * 2


def under_no_grad(x):
    with torch.no_grad():
        return constant_message(x)


def outcomes(fn):
    seen = []
    for x in (UP.clone(), DOWN.clone(), UP.clone()):
        try:
            seen.append((fn(x).tolist(), x.tolist()))
        except Exception as error:
            seen.append((type(error), str(error), x.tolist()))
    return [*seen, torch.is_grad_enabled()]


def check(program, backend="aot_eager"):
    compiled = torch.compile(program, fullgraph=True, backend=backend)
    compiled(UP.clone())
    assert outcomes(compiled) == outcomes(program)


@pytest.mark.parametrize(
    "program",
    [
        constant_message,
        formatted_message,
        bare_class,
        in_a_helper,
        own_class,
        in_an_inner_branch,
        in_a_loop,
        first_check_wins,
        guards_an_index,
        guards_a_size,
        writes_on_both_sides,
        under_no_grad,
    ],
)
def test_raises_as_eager_does(program, backend):
    check(program, backend)


def test_assert(tmp_path):
    # pytest rewrites the assertions of this file, so that its source no longer matches its code.
    path = tmp_path / "checked.py"
    path.write_text('def program(x):\n    assert x.sum() > 0, f"sum is {x.sum()}"\n    return x + 1\n')
    check(runpy.run_path(str(path))["program"])


def test_running_statistics_before_it_are_kept():
    def statistics(wrap):
        norm = torch.nn.BatchNorm1d(1, affine=False)
        with pytest.raises(ValueError, match="negative input"):
            wrap(lambda x: constant_message(norm(x[:, None])))(UP)
        return norm.state_dict()

    assert_scenario(statistics)


def test_writes_before_it_survive_functionalisation():
    check(writes_on_both_sides)


@pytest.mark.parametrize(
    "program",
    [
        guards_an_index,
        writes_on_both_sides,
        in_an_inner_branch,
    ],
)
@pytest.mark.slow
def test_inductor_keeps_the_order(program):
    check(program, "inductor")


@pytest.mark.torch("2.7-2.16")
@pytest.mark.slow
def test_gradients(agrees):
    agrees(in_an_inner_branch, grad=True)


def test_the_traceback_ends_at_the_raise():
    with pytest.raises(ValueError) as caught:
        torch.compile(constant_message, fullgraph=True, backend="aot_eager")(DOWN)
    assert traceback.extract_tb(caught.tb)[-1].line == 'raise ValueError("negative input")'


def test_effects_after_it_do_not_happen(agrees):
    def program(x, log):
        if x.sum() < 0:
            raise ValueError("negative")
        log.append("passed")
        return x * 2

    agrees(program, (UP, []), (DOWN, []))


def test_torchs_own_checks(agrees):
    agrees(lambda variance: F.gaussian_nll_loss(UP, UP * 2, variance))


def test_python_effects_before_it_are_declined(declines):
    def program(x, log):
        log.append("started")
        if x.sum() < 0:
            raise ValueError("negative")
        return x * 2

    declines(program, "would be lost", UP, [])


def test_a_handler_around_it_is_declined(declines):
    def program(x):
        try:
            return constant_message(x)
        except ValueError:
            return x * 0

    declines(program, "would have to handle it")


@pytest.mark.torch("2.6-2.16")
def test_a_write_that_was_taken_back_does_not_stand_in_the_way():
    state = type("State", (), {})()
    state.is_busy = False

    def program(x):
        state.is_busy = True
        x = x * 2
        state.is_busy = False
        if x.sum() < 0:
            raise ValueError("negative")
        return x

    compiled = torch.compile(program, fullgraph=True, backend="eager")
    assert compiled(torch.ones(1)) == 2
    with pytest.raises(ValueError, match="negative"):
        compiled(-torch.ones(1))
    state.is_busy = True  # Now the write would be lost.
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="would be lost"):
        compiled(torch.ones(1))


class Session:
    def __init__(self):
        self.depth = 0


def restores(session, x):
    session.depth += 1
    try:
        return constant_message(x)
    finally:
        session.depth -= 1


def restores_in_two_frames(session, x):
    try:
        return restores(session, x + 0) * 2
    finally:
        print("left", session.depth, x.sum())


def translates(session, x):
    try:
        return constant_message(x)
    except ValueError as error:
        raise KeyError(f"sum {x.sum()}") from error


def handles_another_class(session, x):
    try:
        with torch.no_grad():
            if x.sum() < 0:
                raise ValueError("negative")
    except KeyError:
        x = x * 0
    return x + 1


def reports_and_raises_again(session, x):
    try:
        return in_an_inner_branch(x)
    except ValueError:
        print("failed")
        raise


@pytest.mark.torch("2.7-2.16")
@pytest.mark.parametrize(
    "program",
    [
        restores,
        restores_in_two_frames,
        pytest.param(translates, marks=pytest.mark.torch("2.8-2.16")),
        handles_another_class,
        reports_and_raises_again,
    ],
)
def test_clauses_that_let_it_pass_are_run(program, backend, capsys):
    def scenario(wrap):
        session = Session()
        step = wrap(lambda x: program(session, x))
        step(UP.clone())
        return outcomes(step), session.depth, capsys.readouterr().out

    assert_scenario(scenario, backend=backend)


@pytest.mark.torch("2.7-2.16")
def test_a_lasting_change_in_finally_is_declined(declines):
    def program(x, log):
        try:
            return constant_message(x)
        finally:
            log.append("left")

    declines(program, "would be lost", UP, [])


def test_a_finally_that_drops_it_is_declined(declines):
    def program(x):
        try:
            x = constant_message(x)
        finally:
            return x  # noqa: B012

    declines(program, "would have to handle it")
