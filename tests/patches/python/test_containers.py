import collections
import contextlib
import dataclasses
import functools
import gc
import inspect
import sys
import types
import weakref

import pytest
import torch

from dynamo_polyfills import releases
from dynamo_polyfills.probing import assert_compiles, assert_scenario
from tests.patches.python.programs import X, caught, expressions, whole


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    step: int = 1
    tags: list = dataclasses.field(default_factory=list)


class Options(dict):
    gain = 2.0

    def __init__(self):
        for name in type(self).__dict__.keys():
            if not name.startswith("_"):
                setattr(self, name, getattr(self, name))

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        super().__setitem__(name, value)


class Dotted(dict):
    __setattr__, __delattr__ = dict.__setitem__, dict.__delitem__


def affine(x, gain=2.0, *, shift=0.0):
    return x * gain + shift


test_dataclasses = expressions(
    lambda x: dataclasses.replace(Batch(x, 2), values=x + 1),
    lambda x: (dataclasses.asdict(Batch(x, 2, [Batch(-x)])), dataclasses.astuple(Batch(x))),
    lambda x: ([field.name for field in dataclasses.fields(Batch)], dataclasses.is_dataclass(x)),
)


@whole({}, {"gain": 3.0}, {"shift": 1.0})
def test_a_suppressed_key_error(x, options):
    with contextlib.suppress(ValueError, LookupError):
        x = x * options["gain"]
    return x + 1


@pytest.mark.skipif(
    sys.version_info < (3, 11) and releases.current() < (2, 7), reason="Dynamo cannot raise again there"
)
@whole()
def test_suppress_lets_other_errors_through(x):
    def look_up():
        with contextlib.suppress(ValueError):
            return {}["gain"]

    return x + 1, caught(look_up, KeyError)


@whole((X, {}, "a"), (X, {"a": 2}, "a"), (X, {"a": 2}, "b"), (X, {"b": 3}, "b"))
def test_a_missing_key_that_is_an_argument(x, options, key):
    return x + 1, caught(lambda: options[key], KeyError)


@pytest.mark.torch("2.7-2.16")
@whole(["conv", "attn", "conv"], ["attn"] * 3)
def test_counter(x, kinds):
    counts = collections.Counter(kinds)
    counts["pool"] += 1
    return x * counts.most_common(1)[0][1], counts.most_common(2), counts.most_common(), counts.total()


@whole()
def test_chain_map_and_user_dict(x):
    options = collections.UserDict(gain=2)
    options["shift"] = 1
    return x * collections.ChainMap({"a": 1}, {"b": 2})["b"] * options["gain"], len(options)


@pytest.mark.torch("2.7-2.16")
@whole(Dotted(old=1))
def test_dicts_with_attribute_access(x, dotted):
    options = Options()
    options.shift = dotted.shift = 1.0
    del dotted.old
    return affine(x, **options)


@pytest.mark.torch("2.7-2.16")
@whole()
def test_namespace(x):
    state = types.SimpleNamespace(hidden=x + 1)
    state.step = 2
    return state.hidden * state.step, vars(state)["step"]


def test_a_class_dict_follows_the_class():
    def scenario(wrap):
        class Defaults:
            gain = 2

        fn = wrap(lambda x: {name: x * value for name, value in vars(Defaults).items() if "_" not in name})
        first = fn(X)
        Defaults.gain = 3
        second = fn(X)
        Defaults.shift = 1
        return first, second, fn(X)

    assert_scenario(scenario)


def test_dict_views_follow_their_dict():
    def scenario(wrap):
        gains = {"a": 2.0, "b": X}
        fn = wrap(
            lambda x, keys, values, items: (list(keys), [x * v for v in values], dict(items), len(items))
        )
        views = gains.keys(), gains.values(), gains.items()
        first = fn(X, *views)
        gains.update(a=3.0, b=-X)
        second = fn(X, *views)
        return first, second, fn(X, {"c": 1}.keys(), {"c": 1}.values(), {"c": 1}.items())

    assert_scenario(scenario)


def test_a_view_sees_a_write_in_the_same_call():
    def scenario(wrap):
        def fn(x, values, gains):
            before = len(values)
            gains["b"] = 3
            return x * before * sum(values)

        gains = {"a": 2}
        return wrap(fn)(X, gains.values(), gains)

    assert_scenario(scenario, fullgraph=False)


def test_weak_containers_follow_their_contents():
    def scenario(wrap):
        layers = [torch.nn.Tanh(), torch.nn.Tanh()]
        gains, named, seen = weakref.WeakKeyDictionary(), weakref.WeakValueDictionary(), weakref.WeakSet()
        fn = wrap(
            lambda x, layer: (x * gains.get(layer, 1), layer in seen, named.get("a") is None, len(gains))
        )
        results = [fn(X, layers[0])]
        gains[layers[1]] = X
        results += [fn(X, layer) for layer in layers]
        gains[layers[1]], named["a"] = -X, layers[0]
        seen.add(layers[1])
        return [*results, fn(X, layers[1])]

    assert_scenario(scenario)


def test_a_weak_key_is_not_kept_alive():
    class Key:
        pass

    key, gains = Key(), weakref.WeakKeyDictionary()
    gains[key] = 2
    torch.compile(lambda x, key: x * gains[key], backend="eager", fullgraph=True)(X, key)
    del key
    gc.collect()
    assert not gains


def test_single_dispatch_sees_a_later_registration():
    def scenario(wrap):
        @functools.singledispatch
        def double(item):
            return item * 2

        double.register(list, lambda items: [double(item) for item in items])
        fn = wrap(lambda x: double([x, -x]))
        first = fn(X)
        double.register(torch.Tensor, lambda item: item * 3)
        return first, fn(X)

    assert_scenario(scenario)


SIGNATURE = inspect.signature(affine)
SHIFTED = functools.partial(affine, shift=torch.ones(3))


@whole()
def test_signature_binds_arguments(x):
    bound = SIGNATURE.bind(x, shift=1.0)
    bound.apply_defaults()
    return affine(*bound.args, **bound.kwargs), list(bound.arguments)


@pytest.mark.torch("2.8-2.16")
@whole()
def test_signature_of_a_partial_that_holds_a_tensor(x):
    return SHIFTED(x) * len(inspect.signature(SHIFTED).parameters)


@pytest.mark.torch("2.7-2.16")
def test_popping_a_missing_key():
    def fn(x, options):
        return x + 1, caught(lambda: options.pop("gain"), KeyError)

    assert_compiles(fn, (X, {}), (X, {"gain": 3}), fullgraph=False)


@pytest.mark.torch("2.7-2.15")
def test_a_mapping_proxy_never_misses_a_write_to_its_own_dict():
    def fn(x, proxy, table):
        table["gain"] = 5
        return x * proxy.get("gain")

    compiled, own = torch.compile(fn, backend="eager"), {"gain": 2}
    assert compiled(torch.ones(()), types.MappingProxyType(own), {"gain": 2}) == 2
    assert not torch._dynamo.utils.counters["graph_break"]
    assert compiled(torch.ones(()), types.MappingProxyType(own), own) == 5
