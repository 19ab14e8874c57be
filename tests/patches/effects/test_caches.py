import functools
import logging

import pytest
import torch
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from dynamo_polyfills.probing import assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("make", [float, lambda gain: torch.full((3,), gain)], ids=["number", "tensor"])
def test_first_answer_is_kept_until_cleared(size, make):
    def scenario(wrap):
        settings = {"gain": 2.0}
        gain = functools.lru_cache(size)(lambda name, shift=0: make(settings[name] + shift))
        step = wrap(lambda x: x * gain("gain", shift=1))
        results = [step(X)]
        settings["gain"] = 9.0
        results += [step(X), gain.cache_info()]
        gain.cache_clear()
        return results, step(X), gain.cache_info()

    assert_scenario(scenario)


def test_random_tensor_is_drawn_once():
    def scenario(wrap):
        torch.manual_seed(1)
        projection = functools.cache(lambda width: torch.randn(width))
        step = wrap(lambda x: x * projection(3))
        return step(X), step(X), projection(3), torch.rand(2)

    assert_scenario(scenario)


def test_body_runs_once():
    def scenario(wrap):
        calls = []

        @functools.cache
        def gain(width):
            calls.append(width)
            return width**-0.5

        step = wrap(lambda x: x * gain(4) * gain(9))
        return step(X), step(X), calls

    assert_scenario(scenario)


def test_cached_objects_are_shared():
    def scenario(wrap):
        total, registry = functools.cache(lambda: torch.zeros(3)), functools.cache(lambda: [])

        def fn(x):
            registry().append(1)
            return total().add_(x) * 1

        step = wrap(fn)
        return step(X), step(X), total(), registry()

    assert_scenario(scenario)


def test_methods_of_several_layers_share_a_graph(graphs):
    class Heads(torch.nn.Module):
        power = -0.5

        @functools.lru_cache  # noqa: B019
        def gain(self, width):
            return width**self.power

        @functools.lru_cache  # noqa: B019
        def ramp(self):
            return torch.arange(3) * self.power

        def forward(self, x):
            return x * self.gain(4) + self.ramp()

    def scenario(wrap):
        layers = [Heads() for _ in range(3)]
        results = [wrap(layer)(X) for layer in layers]
        assert len(graphs) <= 1
        layers[0].power = 2.0
        return results, wrap(layers[0])(X)

    assert_scenario(scenario, backend=graphs)


def test_pure_function_of_a_dynamic_size_keeps_one_graph(graphs):
    ramp = functools.cache(lambda rows: torch.arange(rows))
    assert_scenario(
        lambda wrap: [*map(wrap(lambda x: x + ramp(x.shape[0])), map(torch.ones, (3, 4, 5)))],
        dynamic=True,
        backend=graphs,
    )
    assert len(graphs) == 1


def test_body_that_dynamo_cannot_trace():
    is_installed = functools.cache(lambda name: __import__("importlib.util").util.find_spec(name) is not None)
    assert_scenario(lambda wrap: is_installed.cache_clear() or wrap(lambda x: x + is_installed("json"))(X))


def test_logging_once_inside_a_checkpoint():
    def scenario(wrap):
        logger, lines = logging.Logger("once"), []
        logger.addFilter(lambda record: lines.append((record.getMessage(), record.lineno)))
        say = functools.cache(lambda text: logger.warning(text))
        step = wrap(lambda x: checkpoint(lambda y: (say("slow"), y.sin())[1], x, use_reentrant=False))
        for _ in range(2):
            step(X.clone().requires_grad_()).sum().backward()
        return lines

    assert_scenario(scenario)


def test_filling_out_of_order_declines(declines):
    projection = functools.cache(lambda: torch.randn(3))
    declines("beforehand", lambda x: torch.rand(3) + projection(), X)


@profile(max_examples=6)
@given(st.lists(st.sampled_from(["a", "b", "c", "change", "clear"]), max_size=5), st.sampled_from([None, 2]))
def test_any_sequence_of_calls_and_changes(steps, size):
    torch._dynamo.reset()

    def scenario(wrap):
        settings, results = {"gain": 1}, []
        gain = functools.lru_cache(size)(lambda name: settings["gain"] * ord(name))
        step = wrap(lambda x, name: x * gain(name))
        for name in steps:
            if name == "change":
                settings["gain"] += 1
            elif name == "clear":
                gain.cache_clear()
            else:
                results.append(step(X, name))
        return results, gain.cache_info()

    assert_scenario(scenario, backend="eager")
