import warnings

import pytest
import torch

from dynamo_polyfills.probing import assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


class Notice(UserWarning):
    pass


def warns_alike(fn, action="always", **options):
    def scenario(wrap):
        step = wrap(fn)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            step(X)  # Compiling resets Python's record of the warnings shown.
            warnings.filterwarnings(action, category=Notice)
            filters = [*warnings.filters]
            results = [step(X * k) for k in range(3)]
            assert warnings.filters == filters
        return results, [(str(w.message), w.filename, w.lineno) for w in caught if w.category is Notice]

    assert_scenario(scenario, **options)


@pytest.mark.parametrize("action", ["always", "default", "ignore"])
def test_filters_and_lines(action):
    def helper():
        warnings.warn("for the caller", Notice, stacklevel=2)

    def fn(x):
        helper()
        warnings.warn(f"sum {x.sum()}", category=Notice, stacklevel=1)
        return x + 1

    warns_alike(fn, action)


def test_stack_level_beyond_the_compiled_function():
    warns_alike(lambda x: (warnings.warn("outer", Notice, stacklevel=2), x + 1))


@pytest.mark.torch("2.7-2.16")
def test_warning_instance():
    warns_alike(lambda x: (warnings.warn(Notice("made here"), stacklevel=1), x + 1))


def test_filters_inside_a_block():
    def fn(x):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "hid.*")
            warnings.warn("hidden", Notice, stacklevel=1)
            warnings.warn("shown", Notice, stacklevel=1)
            x = x + 1
        warnings.warn("hidden no more", Notice, stacklevel=1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return x * 2

    warns_alike(fn)


def test_error_filter_raises():
    step = torch.compile(
        lambda x: (warnings.warn("no", Notice, stacklevel=1), x + 1), fullgraph=True, backend="eager"
    )
    warnings.simplefilter("ignore", Notice)
    step(X)
    warnings.simplefilter("error", Notice)
    with pytest.raises(Notice):
        step(X)


@pytest.mark.parametrize("whole", [True, False])
def test_error_is_caught_where_eager_catches_it(whole):
    def fn(x):
        try:
            warnings.warn("no", UserWarning, stacklevel=1)
        except UserWarning:
            return x * 2
        return x + 1

    def scenario(wrap):
        step, results = wrap(fn), []
        for action in ("ignore", "error"):
            with warnings.catch_warnings():
                warnings.filterwarnings(action, "no$")
                results.append(step(X))
        return results

    assert_scenario(scenario, fullgraph=whole)


def test_recording_inside_declines(declines):
    def fn(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.warn("counted", Notice, stacklevel=1)
        return x + len(caught)

    declines("records", fn, X)


def quiet_deviation(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return x.std()


@pytest.mark.parametrize(
    "fn, whole",
    [(quiet_deviation, True), (quiet_deviation, False), (lambda x: quiet_deviation(x + 1) * 2, False)],
)
def test_a_filter_reaches_the_operators(fn, whole):
    def scenario(wrap):
        step = wrap(fn)
        step(X[:1])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return step(X[:1]).isnan(), len(caught), warnings.filters[0][0]

    assert_scenario(scenario, fullgraph=whole)


def test_an_error_filter_for_a_part_of_the_graph_declines(declines):
    def fn(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error", Notice)
            x = x.std()
        return x + 1

    declines("some operators", fn, X)
