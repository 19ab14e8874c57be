import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynamo_polyfills import cross_check

X = torch.arange(6.0).view(2, 3)


def spoiling(spoil):
    """A backend whose graphs give `spoil(outputs, inputs)`."""
    return lambda graph, _: lambda *inputs: spoil(graph(*inputs), inputs)


@pytest.mark.parametrize(
    "spoil, where, what",
    [
        (lambda out, _: [out[0] + 1], "result", "value"),
        (lambda out, _: [out[0].double()], "result", "dtype"),
        (lambda out, _: [out[0].t().contiguous().t()], "result", "strides"),
        (lambda out, _: [torch.cat([out[0], out[0]])[2:]], "result", "storage offset"),
        (lambda out, _: [out[0].requires_grad_()], "result", "requires_grad"),
        (lambda out, _: [out[0].to("meta")], "result", "device"),
        (lambda out, _: [(out[0], out[0])], "result[1]", "value"),
        (lambda _, inputs: [inputs[0]], "result", "aliases"),
        (lambda out, inputs: [out[0], inputs[0].add_(1)][:1], "args[0]", "value"),
        (lambda out, _: 1 / 0, "fn", "exception"),
    ],
)
def test_finds(spoil, where, what):
    report = cross_check(lambda x: x * 1, X, backend=spoiling(spoil))
    assert not report and (where, what) in {(d.where, d.what) for d in report.differences}
    with pytest.raises(AssertionError, match=what):
        report.raise_if_different()


def test_finds_outputs_that_alias_each_other():
    report = cross_check(lambda x: (x + 1, 1 + x), X, backend=spoiling(lambda out, _: [out[0], out[0]]))
    assert {d.what for d in report.differences} == {"aliases"}


@pytest.mark.parametrize("holder", ["argument", "non-leaf", "module", "closure"])
def test_finds_a_wrong_gradient_and_writes_none(holder):
    layer = torch.nn.Linear(3, 3)
    fn, x = {
        "argument": (torch.sin, layer.weight),
        "non-leaf": (torch.sin, layer.weight * 2),
        "module": (layer, X),
        "closure": (lambda x: layer(x), X),
    }[holder]
    assert cross_check(fn, x)
    report = cross_check(fn, x, backend=spoiling(lambda out, _: [out[0] * 2 - out[0].detach()]))
    assert {d.what for d in report.differences} == {"gradient"}
    assert layer.weight.grad is None


def test_leaves_arguments_modules_and_random_streams_alone():
    model, x, state = (
        torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout()),
        X.clone(),
        torch.get_rng_state(),
    )
    assert cross_check(model, x, then=[(x * 2,)]) and cross_check(lambda x: x.mul_(2), x)
    assert (
        model[0].num_batches_tracked == 0 and torch.equal(x, X) and torch.equal(torch.get_rng_state(), state)
    )


def test_reports_a_function_that_does_not_compile():
    def fn(x):
        torch._dynamo.graph_break()
        return x + 1

    assert isinstance(cross_check(fn, X).compile_error, torch._dynamo.exc.Unsupported)
    assert cross_check(fn, X, fullgraph=False)


def test_does_not_use_up_the_recompile_limit():
    def fn(x, *, name):
        return x + len(name)

    assert all(cross_check(fn, X, kwargs={"name": "a" * n}, backend="eager") for n in range(10))


@given(st.integers(0, 2), st.integers(1, 2), st.booleans())
def test_views_of_one_tensor_stay_views(start, step, transposed):
    base = torch.arange(16.0).view(4, 4)
    view = (base.t() if transposed else base)[start::step]
    report = cross_check(
        lambda a, b: b + 0 * a[0, 0], base, view, backend=spoiling(lambda out, i: [out[0], i[0].zero_()][:1])
    )
    assert {d.where for d in report.differences} == {"args[0]", "args[1]"}
