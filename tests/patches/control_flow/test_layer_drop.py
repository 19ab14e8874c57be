"""Branches that draw random numbers, fill a cache, or decide which parameters are used."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dynamo_polyfills
from dynamo_polyfills.probing import assert_same, assert_scenario

pytestmark = pytest.mark.torch("2.7-2.16")

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, -3.0])


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, x):
        x = F.dropout(x, 0.2)
        for layer in self.layers:
            if torch.rand([]) < 0.5:
                continue
            x = x + F.dropout(layer(x), 0.3)
        return x * torch.rand(3)


def train(model, call, seed):
    torch.manual_seed(seed)
    model.zero_grad()
    x = UP.clone().requires_grad_()
    (result := call(x)).square().sum().backward()
    return result, x.grad, [p.grad for p in model.parameters()], torch.get_rng_state()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_dropout_in_a_dropped_layer_has_eagers_numbers_and_gradients(backend):
    model = Dropping()
    compiled = torch.compile(model, fullgraph=True, backend=backend)

    @settings(max_examples=6)
    @given(st.integers(0, 1000))
    def check(seed):
        assert_same(train(model, compiled, seed), train(model, model, seed))

    check()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_draws_in_nested_branches(agrees, backend):
    def program(x):
        if x.sum() > 0:
            x = F.dropout(x, 0.5)
            if x.max() > 3:
                x = x * torch.randn_like(x)
        return x + torch.rand(3)

    agrees(program, grad=True, backend=backend)


@pytest.mark.torch("2.9-2.16")
def test_draws_in_a_loop(agrees, backend):
    def program(x):
        while x.abs().sum() > 1:
            x = x * torch.rand(3)
        return x + torch.rand(3)

    agrees(program, grad=True, backend=backend)


def test_a_generator_advances_on_its_path_only():
    def scenario(wrap):
        generator = torch.Generator().manual_seed(3)
        step = wrap(lambda x: x * torch.rand(3, generator=generator) if x.sum() > 0 else x)
        return [(step(x), generator.get_state()) for x in (DOWN, UP, DOWN, UP)]

    assert_scenario(scenario)


def test_draws_are_declined_without_the_patch_that_carries_the_state(declines, request):
    dynamo_polyfills.revert("torch_api.seeding")
    request.addfinalizer(lambda: dynamo_polyfills.apply("torch_api.seeding"))
    x = UP.clone().requires_grad_()
    declines(lambda x: F.dropout(x, 0.5) if x.sum() > 0 else x + 1, "random numbers", x)


def test_seeding_in_an_arm_is_declined(declines):
    def program(x):
        if x.sum() > 0:
            torch.manual_seed(0)
        return x + torch.rand(3)

    declines(program, "random generator")


class Cache:
    def __init__(self):
        self.keys, self.is_filled = None, False

    def fill(self, keys):
        self.keys, self.dtype, self.parts, self.is_filled = keys, keys.dtype, [keys + 1, (2, keys)], True


@pytest.mark.parametrize("grad", [False, True])
def test_a_new_cache_is_filled_on_its_path_only(agrees, backend, grad):
    def program(x):
        first, second = Cache(), Cache()
        if x.sum() > 0:
            first.fill(x.cumsum(0))
        else:
            second.fill(x * 2)
        return x + 1, first, second

    agrees(program, grad=grad, backend=backend)


@pytest.mark.parametrize(
    "look",
    [
        lambda cache: cache.keys is None,
        lambda cache: hasattr(cache, "dtype"),
        lambda cache: getattr(cache, "dtype", None),
        lambda cache: "dtype" in vars(cache),
        lambda cache: len(vars(cache)),
        lambda cache: list(cache.__dict__),
        lambda cache: copy.copy(cache),
    ],
)
def test_looking_at_such_a_cache_again_is_declined(look):
    def program(x):
        cache = Cache()
        if x.sum() > 0:
            cache.fill(x.cumsum(0))
        return x + 1, look(cache)

    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="dynamo-polyfills"):
        torch.compile(program, fullgraph=True, backend="eager")(UP)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_parameter_that_feeds_only_an_unused_result_gets_no_gradient(backend):
    def scenario(wrap):
        torch.manual_seed(0)
        encoder, decoder = nn.Linear(3, 3), nn.Linear(3, 3)

        def program(x):
            memory, y = encoder(x), decoder(x)
            if x.sum() > 0:
                y = y + memory.cumsum(0)
            return y.sin(), memory

        step, seen = wrap(program), []
        for x, used in [(UP, [0]), (DOWN, [0]), (DOWN, [0, 1])]:
            encoder.zero_grad()
            results = step(x)
            sum(results[index].sum() for index in used).backward()
            seen.append(encoder.weight.grad)
        assert [grad is None for grad in seen] == [False, True, False]
        return seen

    assert_scenario(scenario, backend=backend)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_so_does_one_that_feeds_only_an_unused_result_of_the_arm(backend):
    def scenario(wrap):
        torch.manual_seed(0)
        main, side = nn.Linear(3, 3), nn.Linear(3, 3)

        def program(x):
            y = trend = x
            if x.sum() > 0:
                y, trend = main(x), side(x)
            return y * 2, trend + 1

        wrap(program)(UP)[0].sum().backward()
        return main.weight.grad, side.weight.grad

    assert_scenario(scenario, backend=backend)
