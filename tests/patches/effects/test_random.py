import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_polyfills.probing import assert_same, assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


def draws_alike(fn, own=False, calls=4, seed=3, **options):
    def scenario(wrap):
        source, step = random.Random() if own else random, wrap(fn)
        source.seed(seed)
        return [step(X, source) for _ in range(calls)], source.random()

    before = random.getstate()
    try:
        assert_scenario(scenario, **options)
    finally:
        random.setstate(before)


def shuffled(source, members):
    source.shuffle(members)
    return members


def masked(x, source):
    y = x.clone()
    y[source.sample(range(3), 2)] = 0
    return y


PROGRAMS = {
    "assigned": masked,
    "numbers": lambda x, r: (
        x * r.randint(1, 9) + r.gauss(0, 1) * r.random(),
        r.randrange(0, 99, 3),
        x * r.expovariate(2),
    ),
    "shuffle": lambda x, r: (x[shuffled(r, [0, 1, 2])], shuffled(r, [5, 6, 7])),
    "sample": lambda x, r: x.expand(2, 3)[:, r.sample(range(3), k=2)],
    "choices": lambda x, r: x * r.choice((0.5, 2.0)) + sum(r.choices([1, 2, 3], weights=[5, 1, 1], k=2)),
    "tensors": lambda x, r: (r.choice([x, x * 2]), shuffled(r, [x, -x, x + 1])),
    "functions": lambda x, r: r.choice([torch.sin, torch.cos])(x) * r.random(),
    "seeded": lambda x, r: (r.random() * x, r.seed(5), shuffled(r, ["a", "b", "c", "d", "e"])),
}


@pytest.mark.parametrize("own", [pytest.param(False, marks=pytest.mark.slow), True], ids=["module", "object"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_draws(name, own):
    draws_alike(PROGRAMS[name], own)


def test_state_saved_and_restored():
    def fn(x, r):
        state = r.getstate()
        first = r.random()
        r.setstate(state)
        return x * first + r.random()

    draws_alike(fn)


def test_functions_imported_by_name():
    sample, uniform = random.sample, random.uniform
    draws_alike(lambda x, _: x[sample([0, 1, 2], 2)] * uniform(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, r: x * [2, 3, 4][shuffled(r, [0, 1, 2])[0]],
        lambda x, r: x + len(shuffled(r, [*"abcde"])[0] * r.randint(1, 3)),
        lambda x, r: x * 2 if r.gauss(0, 1) > 0 else x,
        lambda x, r: x[: r.choice([1, 2, 3])] * 2,
        lambda x, r: x.repeat(r.choice([1, 2, 3])),
        lambda x, r: x * {1: 5, 2: 6}[r.choice([1, 2])],
        lambda x, r: sum([x for _ in range(r.choice([1, 2, 3]))]),
        lambda x, r: x * int(r.gauss(0, 9)),
        lambda x, r: x * sorted(r.sample(range(50), 3))[0] + max(r.sample(range(50), 2)),
    ],
)
def test_python_that_depends_on_a_draw_is_right_with_breaks(fn):
    draws_alike(fn, own=True, calls=6, fullgraph=False, backend="eager")


def test_new_generator_on_each_call_shares_a_graph(graphs):
    step = torch.compile(lambda x, r: x * r.randint(1, 1000), fullgraph=True, backend=graphs)
    for seed in range(3):
        assert_same(step(X, random.Random(seed)), X * random.Random(seed).randint(1, 1000))
    assert len(graphs) == 1


def test_too_many_outcomes_decline(declines):
    declines("its own graph", lambda x: (x + 1, shuffled(random, [*"abcde"])), X)


def test_unseeded_generator_declines(declines):
    declines("without a seed", lambda x: x * random.Random().random(), X)


@settings(max_examples=6)
@given(
    st.lists(st.sampled_from(["numbers", "shuffle", "choices"]), min_size=1, max_size=2), st.integers(0, 99)
)
def test_any_sequence_of_draws(names, seed):
    torch._dynamo.reset()
    programs = [PROGRAMS[name] for name in names]
    draws_alike(lambda x, r: [program(x, r) for program in programs], True, 2, seed, backend="eager")


class Backwards(list):
    def __getitem__(self, index):
        return list.__getitem__(self, -1 - index)


GAINS, BACKWARDS = {0: 10.0, 1: 20.0, 2: 30.0}, Backwards([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: random.choice(GAINS),
        lambda x: random.choices(GAINS, k=2),
        lambda x: random.sample(GAINS.keys(), 2),
        lambda x: random.choice({1, 2}),
        lambda x: random.choice(BACKWARDS),
        lambda x: random.sample(x, 2),
    ],
)
def test_only_plain_sequences_are_drawn_from(draw, declines):
    declines("Pass a list", lambda x: (x + 1, draw(x)), X)


def test_draws_from_a_string_and_a_tensor():
    draws_alike(lambda x, r: (r.choice("ab"), r.choice(x) * 2), own=True, backend="eager")


def test_a_foreach_write_to_a_drawn_tensor_declines(declines):
    def fn(x):
        pair = [x + 1, x + 2]
        torch._foreach_add_([random.choice(pair)], 1)
        return pair

    declines("in place", fn, X)


class Layers(torch.nn.ModuleList):
    pass


@pytest.mark.parametrize(
    "members",
    [
        np.array([1.0, 2.0], "float32"),
        torch.nn.ParameterList([torch.ones(1), torch.zeros(1)]),
        torch.nn.Parameter(torch.arange(3.0)),
        Layers([torch.nn.Tanh(), torch.nn.ReLU()]),
    ],
    ids=lambda members: type(members).__name__,
)
def test_a_choice_among_what_indexes_as_it_iterates(members):
    def draw(x, r):
        member = r.choice(members)
        return member(x) if isinstance(members, Layers) else x * member

    draws_alike(draw, own=True, backend="eager")
