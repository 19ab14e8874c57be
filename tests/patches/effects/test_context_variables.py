import contextvars
import logging

import pytest
import torch

from dynamo_polyfills.probing import assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


@pytest.mark.parametrize("values", [(7.0, 8.0), (X, -X), ("a", None)], ids=["floats", "tensors", "others"])
def test_read_follows_the_context(values):
    def scenario(wrap):
        gain = contextvars.ContextVar("gain", default=2.0)
        step = wrap(lambda x: (x + 1, gain.get(), gain.get(3)))
        return (
            step(X),
            [(gain.set(value) and step(X)) for value in values],
            contextvars.Context().run(step, X),
        )

    assert_scenario(scenario)


@pytest.mark.torch("2.6-2.16")
def test_missing_value():
    def scenario(wrap):
        gain = contextvars.ContextVar("gain")

        def fn(x):
            try:
                return x * gain.get()
            except LookupError:
                return x

        step = wrap(fn)
        return step(X), gain.set(3) and step(X)

    assert_scenario(scenario)


def test_value_set_for_good():
    class State:
        pass

    def scenario(wrap):
        last = contextvars.ContextVar("last", default=(0,))

        def fn(x):
            old, state = last.get(), State()
            state.y = x + 1
            last.set([state])
            return old

        return wrap(fn)(X), last.get()[0].y

    assert_scenario(scenario)


@pytest.mark.parametrize("breaks", [False, True])
def test_effects_see_the_value_and_reset_restores_it(breaks):
    def scenario(wrap):
        request, logger, seen = contextvars.ContextVar("request", default=0), logging.Logger("context"), []
        logger.addFilter(lambda record: seen.append(request.get()))

        def fn(x):
            token = request.set(5)
            x = x * request.get()
            logger.info("inside")
            if breaks:
                torch._dynamo.graph_break()
            request.reset(token)
            logger.info("outside")
            return x + request.get()

        step = wrap(fn)
        return step(X), step(X), seen, request.get()

    assert_scenario(scenario, fullgraph=not breaks)


def test_collector_that_is_set_and_reset():
    active = contextvars.ContextVar("active", default=None)

    def fn(x):
        token = active.set(found := [])
        try:
            active.get().append(x + 1)
        finally:
            active.reset(token)
        return found, active.get()

    assert_scenario(lambda wrap: (wrap(fn)(X), active.get()))


def test_custom_operator_under_a_set_value(declines):
    gain = contextvars.ContextVar("gain", default=2.0)
    library = torch.library.Library("effects_tests", "DEF")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * gain.get(), "CompositeExplicitAutograd")

    def fn(x):
        token = gain.set(5.0)
        x = torch.ops.effects_tests.scale(x)
        gain.reset(token)
        return x

    declines("could not see", fn, X)
    assert_scenario(lambda wrap: wrap(fn)(X), fullgraph=False)
    library._destroy()
