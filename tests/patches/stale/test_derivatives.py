import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.tensor([1.2, -2.0, 3.7])
GAIN = 1.0


def leaf():
    return X.clone().requires_grad_()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), 2.0))

    def forward(self, x, shift, mask):
        return x.sin() * self.weight + shift, x * mask


@pytest.mark.parametrize("backend", ["aot_eager", "eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("input_takes_grad", [True, False])
def test_backward_hooks_added_later(backend, input_takes_grad):
    def scenario(wrap):
        layer, seen, x = Pair(), [], X.clone().requires_grad_(input_takes_grad)

        def record(module, inputs, outputs):
            seen.append((module is layer, inputs, outputs))
            return (inputs[0] + 1, None, None) if input_takes_grad else None

        run = wrap(lambda x: layer(x * 2, 1.0, X)[0].cos())
        run(x)
        layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 10, grads[1]))
        handle = layer.register_full_backward_hook(record)
        run(x).sum().backward()
        run(x).sum().backward()
        handle.remove()
        run(x).sum().backward()
        return x.grad, layer.weight.grad, seen

    assert_scenario(scenario, backend=backend)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_backward_hook_is_exchanged(fullgraph):
    def scenario(wrap):
        layer, x = nn.Tanh(), leaf()
        run = wrap(lambda x: layer(x))
        run(x)
        for gain in (10, 100):
            with layer.register_full_backward_pre_hook(lambda module, grads, g=gain: (grads[0] * g,)):
                run(x).sum().backward()
                with torch.no_grad():
                    run(x)
        return x.grad

    assert_scenario(scenario, fullgraph=fullgraph)


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0] * GAIN

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def with_duals(x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(RoundThrough.apply(forward_ad.make_dual(x, x + 1))))


def jvp(x):
    return torch.func.jvp(lambda y: RoundThrough.apply(y * 2).sin(), (x,), (x + 1,))


@pytest.mark.parametrize("program", [jvp, with_duals])
def test_a_custom_jvp_is_used(program):
    assert_compiles(program, (X,))


def test_a_function_with_a_jvp_runs_backward():
    assert_compiles(lambda x: RoundThrough.apply(x).sin(), (leaf(),))


def test_a_jvp_follows_the_constants_that_it_reads(monkeypatch):
    def scenario(wrap):
        run, results = wrap(jvp), []
        for gain in (1.0, 4.0):
            monkeypatch.setitem(globals(), "GAIN", gain)
            results.append(run(X))
        return results

    assert_scenario(scenario)


def test_a_jvp_with_side_effects_is_not_compiled():
    calls = []

    class Counted(RoundThrough):
        @staticmethod
        def jvp(ctx, tangent):
            calls.append(1)
            return tangent * 2

    def program(x):
        return torch.func.jvp(Counted.apply, (x,), (x,))

    with pytest.raises(Exception, match="but they use `calls`"):
        torch.compile(program, fullgraph=True, backend="aot_eager")(X)
    assert_compiles(program, (X,), (X,), fullgraph=False)
    assert len(calls) == 4


class Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, c):
        ctx.save_for_backward(a, b, c)
        return a * b + c * 5

    @staticmethod
    def backward(ctx, grad):
        a, b, c = ctx.saved_tensors
        return grad * b, grad * a * 2, grad * 5


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: Blend.apply(x, x, x),
        lambda x, y: Blend.apply(x, y, y),
        lambda x, y: Blend.apply(*[x.sin()] * 2, x),
        lambda x, y: Blend.apply(x, x.contiguous(), y),
    ],
)
def test_one_tensor_given_twice(program):
    assert_compiles(program, (leaf(), X))


@pytest.mark.torch("2.11-2.16")
def test_a_function_that_compares_its_arguments_declines():
    class Careful(Blend):
        @staticmethod
        def forward(ctx, a, b, c):
            ctx.save_for_backward(a, b, c)
            return a + 1 if a is b else a * b

    with pytest.raises(Exception, match="tests its arguments with `is`"):
        torch.compile(lambda x: Careful.apply(x, x, x), fullgraph=True, backend="aot_eager")(leaf())
    assert_compiles(lambda x: Careful.apply(x, x, x), (leaf(),), fullgraph=False)
