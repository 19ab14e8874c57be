import pytest
import torch
from torch import nn

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


def leaf():
    return X.clone().requires_grad_()


def declined(fn, *args, match):
    with pytest.raises(Exception, match=match):
        torch.compile(fn, fullgraph=True, backend="aot_eager")(*args)


def force(x):
    position = x.detach().requires_grad_()
    return -torch.autograd.grad(position.sin().sum(), position)[0]


def test_gradient_of_an_energy():
    assert_compiles(force, (X,), (-X,), (torch.rand(5),))


def test_gradient_under_no_grad():
    def fn(x):
        with torch.enable_grad():
            return force(x)

    assert_scenario(lambda wrap: torch.no_grad()(wrap(fn))(X))


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x):
        x.requires_grad_(True)
        energy = self.net(x)
        (slope,) = torch.autograd.grad([energy], [x], torch.ones_like(energy), create_graph=True)
        return energy, slope, torch.autograd.grad(slope.sum(), x, create_graph=True, retain_graph=True)[0]


def test_training_through_derivatives_of_an_input():
    assert_compiles(Potential(), (torch.rand(2, 3),), (torch.rand(4, 3),), (torch.rand(5, 3),))


def test_gradient_penalty():
    def fn(x, weight, unused):
        total = (x * weight).tanh().sum()
        slope, none = torch.autograd.grad(total, (x, unused), create_graph=True, allow_unused=True)
        return slope.square().sum(), none

    assert_compiles(fn, (leaf(), leaf(), leaf()))


def test_inner_step_on_the_parameters():
    layer = nn.Linear(3, 3)

    def fn(x):
        steps = torch.autograd.grad(layer(x).square().sum(), layer.parameters(), create_graph=True)
        return nn.functional.linear(x, layer.weight - steps[0] / 8, layer.bias - steps[1] / 8)

    assert_compiles(fn, (X,))


def test_requires_grad_reaches_an_input_through_a_conversion_that_changes_nothing():
    def fn(x):
        position = x.float().requires_grad_()
        position.retain_grad()
        return torch.autograd.grad((position * x).sum(), position, create_graph=True), x.requires_grad

    assert_compiles(fn, (X,))


def test_older_ways_to_require_grad():
    def fn(x):
        first, second = torch.autograd.Variable(x * 2, requires_grad=True), x.clone()
        second.requires_grad = True
        return torch.autograd.grad((first * second).sin().sum(), (first, second))

    assert_compiles(fn, (X,))


@pytest.mark.torch("2.7-2.16")
def test_autograd_functional():
    def fn(x):
        functional = torch.autograd.functional
        return functional.hessian(lambda y: y.sin().prod(), x), functional.jvp(
            torch.exp, x, x, create_graph=True
        )

    assert_compiles(fn, (leaf(),))


def test_history_from_before_the_region_is_not_ignored():
    compiled = torch.compile(
        lambda x, y: torch.autograd.grad((x * y).sum(), x), fullgraph=True, backend="aot_eager"
    )
    x = leaf()
    assert torch.equal(compiled(x, leaf())[0], X)
    with pytest.raises(Exception, match="from before the compiled region"):
        compiled(x, x * 2)


def test_factories_and_parameters():
    assert_compiles(lambda x: (x + torch.zeros_like(x, requires_grad=True)).detach(), (X,))
    assert_compiles(lambda x: x * torch.tensor(2.0, requires_grad=True).detach(), (X,))
    assert_scenario(lambda wrap: wrap(lambda x: x * torch.ones(3, requires_grad=True))(X).requires_grad)

    def scenario(wrap):
        x = leaf()
        return torch.autograd.grad(wrap(lambda x: x * nn.Parameter(torch.full((3,), 2.0)))(x).sum(), x)

    assert_scenario(scenario)


def test_a_leaf_that_is_returned_gets_its_gradient():
    def fn(x):
        shift = torch.zeros(3, requires_grad=True)
        return shift, ((x + shift) ** 2).sum()

    def scenario(wrap):
        step = wrap(fn)
        results = [step(X), step(-X)]
        for _, loss in results:
            loss.backward()
        return [(shift.is_leaf, shift.grad) for shift, _ in results]

    assert_scenario(scenario, dynamic=True)


@pytest.mark.torch("2.7-2.13, 2.15-2.16")
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(3, 2), lambda: nn.LayerNorm(3), lambda: nn.Linear(3, 2).double()]
)
def test_layers_built_inside(make):
    def fn(x):
        return make().to(x.dtype)(x)

    def scenario(wrap):
        torch.manual_seed(0)
        x, step = leaf(), wrap(fn)
        results = [step(x), step(x)]
        return results, torch.autograd.grad(results[1].square().sum(), x)

    assert_scenario(scenario)


def test_a_write_that_eager_would_share_is_declined():
    def fn(x):
        position = x.detach().requires_grad_()
        x.add_(1)
        return torch.autograd.grad(position.sin().sum(), position)

    declined(fn, X.clone(), match="changed in place")


def clipped(x, seen):
    hidden = x.exp()
    hidden.register_hook(lambda grad: grad.clamp(max=1.0))
    return hidden * 5


def recorded(x, seen):
    hidden, scale = x.exp(), x.detach() + 1

    def hook(grad):
        seen.append(grad)
        return grad * scale if grad.sum() > 0 else None

    hidden.register_hook(hook)
    hidden.register_hook(seen.append)
    return hidden * x


def hooked_after_use(x, seen):
    hidden = x.exp()
    result = hidden * 5
    hidden.register_hook(lambda grad: grad * 2)
    return result + hidden


def removed(x, seen):
    hidden = x.exp()
    hidden.register_hook(lambda grad: seen.append(grad)).remove()
    return hidden * 5


def hooked(fn):
    def scenario(wrap):
        seen, step, inputs = [], wrap(fn), [leaf(), (X / 2).requires_grad_()]
        for result in [step(x, seen) for x in inputs]:
            result.sum().backward()
        return seen, [x.grad for x in inputs]

    return scenario


@pytest.mark.parametrize("fn", [clipped, recorded, hooked_after_use, removed])
def test_tensor_hooks(fn):
    assert_scenario(hooked(fn))


def test_a_late_hook_is_not_cut_off_by_a_graph_break():
    def fn(x, seen):
        hidden = x.exp()
        early = hidden * 5
        hidden.register_hook(lambda grad: seen.append(grad))
        return early + hidden

    assert_scenario(hooked(fn), fullgraph=False)


def test_retained_gradient_follows_a_change_in_place():
    def fn(x):
        hidden = x * 2
        hidden.retain_grad()
        return hidden.mul_(3), hidden.square().sum()

    def scenario(wrap):
        hidden, loss = wrap(fn)(leaf())
        loss.backward()
        return hidden.grad

    assert_scenario(scenario)


def test_a_handle_works_after_the_call():
    def scenario(wrap):
        seen = []

        def fn(x):
            hidden = x * 2
            return hidden.register_hook(lambda grad: seen.append(grad)), hidden.square().sum()

        handle, loss = wrap(fn)(leaf())
        loss.backward(retain_graph=True)
        handle.remove()
        loss.backward()
        return seen

    with torch._functorch.config.patch(donated_buffer=False):
        assert_scenario(scenario)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_retained_gradients(fullgraph):
    def fn(x, kept):
        hidden = x * 2
        hidden.retain_grad()
        kept.append(hidden)
        return hidden.square().sum()

    def scenario(wrap):
        kept = []
        (wrap(fn)(leaf(), kept) + kept[0].sum()).backward()
        return kept[0].grad

    assert_scenario(scenario, fullgraph=fullgraph)


def module_hooks(needs_grad):
    def scenario(wrap):
        torch.manual_seed(0)
        seen, model = [], nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
        model[0].register_full_backward_hook(lambda module, into, out: seen.append((into, out)))
        model[1].register_full_backward_hook(lambda module, into, out: (into[0] * 0.1,))
        model[2].register_full_backward_pre_hook(lambda module, out: (out[0] * 3,))
        x = X.clone().requires_grad_(needs_grad)
        wrap(lambda x: model(x).sum())(x).backward()
        return seen, x.grad, [parameter.grad for parameter in model.parameters()]

    return scenario


@pytest.mark.parametrize("needs_grad", [True, False])
def test_module_hooks(needs_grad):
    assert_scenario(module_hooks(needs_grad))


@pytest.mark.slow
def test_inductor():
    assert_scenario(hooked(recorded), backend="inductor")
    assert_scenario(module_hooks(True), backend="inductor")
    assert_compiles(Potential(), (torch.rand(2, 3),), backend="inductor")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_retains_grad_is_set_and_gradients_add_up(backend):
    def fn(x):
        hidden = x * 2
        hidden.retain_grad()
        return hidden, hidden.square().sum(), hidden.retains_grad

    def scenario(wrap):
        hidden, loss, inside = wrap(fn)(leaf())
        seen = [inside, hidden.retains_grad]
        for total in (loss + hidden.sum(), loss, hidden.sum()):
            total.backward(retain_graph=True)
            seen.append(hidden.grad.clone())
        return seen

    with torch._functorch.config.patch(donated_buffer=False):
        assert_scenario(scenario, backend=backend)


def test_a_foreach_write_to_the_source_of_a_new_leaf_is_not_lost():
    def fn(x):
        y = x * 2
        made = y.detach().requires_grad_()
        torch._foreach_add_([y], 1)
        return torch.autograd.grad(made.square().sum(), made)

    try:
        got = torch.compile(fn, fullgraph=True, backend="aot_eager")(X)
    except torch._dynamo.exc.Unsupported:
        return
    assert torch.equal(got[0], fn(X)[0])
