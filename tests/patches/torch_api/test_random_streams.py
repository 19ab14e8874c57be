import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.linspace(0.1, 0.9, 20).view(4, 5)

DRAWS = {
    "randn": lambda x, g: x + torch.randn(x.shape, generator=g),
    "randint": lambda x, g: torch.randint(2, 9, (x.size(0),), generator=g),
    "randperm": lambda x, g: x[torch.randperm(x.size(0), generator=g)],
    "multinomial": lambda x, g: x.multinomial(2, generator=g),
    "bernoulli": lambda x, g: torch.bernoulli(x, generator=g),
    "normal": lambda x, g: torch.normal(x, 2.0, generator=g),
    "in place": lambda x, g: torch.empty_like(x).exponential_(2.0, generator=g),
    "into a view": lambda x, g: x.clone().t()[1:].normal_(generator=g),
    "init": lambda x, g: nn.init.xavier_uniform_(x.clone(), generator=g),
    "truncated": lambda x, g: nn.init.trunc_normal_(x.clone(), a=-0.5, b=1.0, generator=g),
    "twice": lambda x, g: torch.rand(3, generator=g) - torch.rand(3, generator=g),
    "unused": lambda x, g: (torch.rand(3, generator=g), x + 1)[1],
    "its device": lambda x, g: torch.rand(2, generator=g, device=g.device) + (g is not None),
    "reseeded": lambda x, g: torch.rand(2, generator=g.manual_seed(3)) + g.initial_seed(),
    "beside the default": lambda x, g: F.dropout(x) + torch.rand(5, generator=g),
}


def drawing(fn, *inputs):
    def scenario(wrap):
        torch.manual_seed(1)
        generator, step = torch.Generator().manual_seed(5), wrap(fn)
        return [step(x, generator) for x in inputs], generator.get_state(), torch.get_rng_state()

    return scenario


@pytest.mark.parametrize("name", DRAWS)
def test_draws_from_a_generator_that_is_passed_in(name):
    assert_scenario(drawing(DRAWS[name], X, X))


def test_dynamic_sizes():
    assert_scenario(drawing(DRAWS["randn"], X, X[:3], X[:2, :2]), dynamic=True)


def test_a_new_generator_on_each_call_needs_no_recompile():
    step = torch.compile(DRAWS["randn"], fullgraph=True, backend="aot_eager")
    step(X, torch.Generator())
    with torch._dynamo.config.patch(error_on_recompile=True):
        got = step(X, torch.Generator().manual_seed(9))
    assert torch.equal(got, DRAWS["randn"](X, torch.Generator().manual_seed(9)))


def test_generators_may_be_the_same_object_or_the_default():
    def scenario(wrap):
        default = torch.manual_seed(0)
        first, second = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
        step = wrap(lambda g, h: (torch.rand(2, generator=g), torch.rand(2), torch.rand(2, generator=h)))
        return [step(*pair) for pair in ((first, second), (first, first), (default, second), (first, second))]

    assert_scenario(scenario)


def test_generator_made_inside_with_a_changing_seed():
    def shuffled(x, seed):
        return x[torch.randperm(4, generator=torch.Generator(device=x.device).manual_seed(seed))]

    assert_compiles(shuffled, (X, 1), (X, 1), (X, 4), (X, 7))


def test_generator_made_inside_outlives_the_call():
    class Noise(nn.Module):
        generator = None

        def forward(self, x):
            if self.generator is None:
                self.generator = torch.Generator()
                self.generator.manual_seed(2**64 - 1)
            return x + torch.rand(5, generator=self.generator)

    def scenario(wrap):
        noise = Noise()
        step = wrap(noise)
        return step(X), step(X), noise.generator.get_state()

    assert_scenario(scenario)


def seeded(x):
    before = torch.rand(5)
    torch.manual_seed(11)
    torch.cuda.manual_seed_all(11)
    return F.dropout(x, 0.3) + before + torch.initial_seed()


def rewound(x):
    state = torch.get_rng_state()
    first = F.dropout(x, 0.5)
    torch.set_rng_state(state)
    return first, F.dropout(x, 0.5), F.gumbel_softmax(x), F.rrelu(-x, training=True)


def forked(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        fixed = torch.randn_like(x)
    return fixed * x + torch.rand(5)


def not_forked(x):
    with torch.random.fork_rng(enabled=False):
        return x + torch.rand(5)


def defaults(fn, mode=torch.enable_grad):
    def scenario(wrap):
        torch.manual_seed(1)
        step, x = wrap(fn), X.clone().requires_grad_()
        with mode():
            results = [step(x), step(x)]
        total = sum(leaf.sum() for leaf in torch.utils._pytree.tree_leaves(results))
        return results, total.requires_grad and torch.autograd.grad(total, x), torch.get_rng_state()

    return scenario


@pytest.mark.parametrize("fn", [seeded, rewound, forked, not_forked])
def test_default_generator(fn):
    assert_scenario(defaults(fn))


def test_default_generator_in_inference_mode():
    assert_scenario(defaults(seeded, torch.inference_mode))


@pytest.mark.slow
def test_inductor_draws_eagers_numbers():
    assert_scenario(defaults(forked), backend="inductor")
    assert_scenario(drawing(DRAWS["twice"], X, X), backend="inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_cuda(backend):
    def fn(x, g):
        with torch.random.fork_rng(devices=[0]):
            torch.manual_seed(3)
            fixed = F.dropout(x)
        return fixed, torch.rand_like(x), torch.randn(5, device="cuda", generator=g)

    def scenario(wrap):
        torch.manual_seed(1)
        generator, step = torch.Generator("cuda").manual_seed(5), wrap(fn)
        return (
            [step(X.cuda(), generator) for _ in range(2)],
            generator.get_state(),
            torch.cuda.get_rng_state(),
        )

    assert_scenario(scenario, backend=backend)


@pytest.mark.slow
@given(st.lists(st.sampled_from(["own", "default", "seed", "save", "restore"]), min_size=1, max_size=6))
def test_any_order_of_draws_and_changes(steps):
    def fn(x, g):
        drawn, state = [torch.rand(1, generator=g)], None
        for step in steps:
            if step == "seed":
                torch.manual_seed(len(drawn))
            elif step == "save":
                state = torch.get_rng_state()
            elif step == "restore" and state is not None:
                g.set_state(state)
            else:
                drawn.append(torch.rand(2, generator=g if step == "own" else None))
        return drawn

    torch._dynamo.reset()
    assert_scenario(drawing(fn, X, X))


def test_a_draw_inside_a_checkpoint_is_declined():
    def fn(x):
        torch.manual_seed(0)
        return torch.utils.checkpoint.checkpoint(lambda y: F.dropout(y), x, use_reentrant=False)

    with pytest.raises(Exception, match="inside a checkpoint"):
        torch.compile(fn, fullgraph=True, backend="aot_eager")(X.clone().requires_grad_())


@pytest.mark.parametrize("fill", ["uniform_", "normal_", "exponential_", "cauchy_", "log_normal_"])
def test_equal_fills_are_separate_draws(fill):
    def fn(x):
        return [getattr(torch.zeros_like(x), fill)() * x for _ in range(2)]

    assert_compiles(fn, (X.clone().requires_grad_(),))


def test_truncated_normal_draws_afresh():
    def fn(x):
        return [nn.init.trunc_normal_(torch.zeros_like(x), std=0.5, a=-0.5, b=0.5) * x for _ in range(2)]

    assert_compiles(fn, (X.clone().requires_grad_(),), (X.clone().requires_grad_(),))


@pytest.mark.gpu
@pytest.mark.parametrize("fullgraph", [True, False])
def test_cuda_is_seeded_on_every_call(fullgraph):
    def fn(x):
        torch.cuda.manual_seed_all(3)
        return torch.rand_like(x)

    def scenario(wrap):
        step = wrap(fn)
        return step(X.cuda()), step(X.cuda())

    assert_scenario(scenario, fullgraph=fullgraph)
