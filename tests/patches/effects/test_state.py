"""Environment variables, counters and hooks."""

import os

import pytest
import torch

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])
NAME = "EFFECTS_TESTS_SWITCH"
calls = 0


def by_item():
    try:
        return os.environ[NAME]
    except KeyError:
        return "missing"


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.getenv(NAME),
        lambda: os.getenv(NAME, default="none"),
        lambda: os.environ.get(NAME, "none"),
        lambda: NAME in os.environ,
        by_item,
    ],
)
def test_environment_is_followed(read, monkeypatch):
    def scenario(wrap):
        step, results = wrap(lambda x: (x + 1, read())), []
        for value in (None, "on", "off", None):
            monkeypatch.delenv(NAME, raising=False) if value is None else monkeypatch.setenv(NAME, value)
            results.append(step(X))
        return results

    assert_scenario(scenario)


def test_environment_written_during_the_call(monkeypatch):
    def fn(x):
        os.environ[NAME] = "3"
        return x * int(os.environ[NAME])

    def scenario(wrap):
        step = wrap(fn)
        return [(monkeypatch.setenv(NAME, "1"), step(X), os.environ[NAME]) for _ in range(2)]

    assert_scenario(scenario, fullgraph=False)


def test_counters_pass_the_recompile_limit(graphs):
    class Counted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.tokens, self.stats = 0, 0, {"calls": 0}

        def forward(self, x):
            global calls
            calls += 1
            self.steps += 1
            self.tokens += x.numel()
            self.stats["calls"] += 1
            return x * self.steps if self.steps % 4 else x + 1

    def scenario(wrap):
        global calls
        calls, model = 0, Counted()
        step = wrap(model)
        return [step(X) for _ in range(14)], model.steps, model.tokens, model.stats, calls

    assert_scenario(scenario, backend=graphs)
    assert len(graphs) < 8


def test_hooks_for_one_call():
    layer = torch.nn.Linear(3, 2)
    layer.register_forward_hook(lambda module, args, out: out + 1)

    def fn(x):
        seen = []
        handle = layer.register_forward_hook(lambda module, args, out: seen.append(out), prepend=False)
        with layer.register_forward_pre_hook(
            lambda module, args, kwargs: ((args[0] * 2,), kwargs), with_kwargs=True
        ):
            y = layer(x)
        handle.remove()
        return y, layer(x), seen

    assert_compiles(fn, (X,), (-X,))
    assert (len(layer._forward_hooks), len(layer._forward_pre_hooks)) == (1, 0)


def test_hooks_pile_up_and_handles_work_outside():
    def scenario(wrap):
        layer = torch.nn.Identity()
        step = wrap(lambda x: (layer.register_forward_hook(lambda module, args, out: out + 1), layer(x)))
        (first, one), (_, two) = step(X), step(X)
        first.remove()
        return one, two, layer(X)

    assert_scenario(scenario)
