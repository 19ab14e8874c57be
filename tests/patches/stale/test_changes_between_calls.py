"""The world changes between two calls, and the second call has to notice."""

import collections
import enum
import functools
import gc
import weakref

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def assert_follows(setup, **options):
    def scenario(wrap):
        fn, change = setup()
        run = wrap(fn)
        before = run(X), run(X)
        change()
        return before, run(X), run(X)

    assert_scenario(scenario, **options)


class Key(enum.Enum):
    GAIN = 1


class Options(dict):
    pass


@pytest.mark.parametrize(
    "kind, key",
    [(dict, "gain"), (dict, 3), (dict, ("a", 1)), (dict, Key.GAIN), (collections.OrderedDict, "gain")],
)
def test_a_caught_key_error(kind, key):
    def program(x, options):
        try:
            return x * options[key]
        except LookupError:
            return x + 1

    assert_compiles(program, (X, kind()), (X, kind({key: 3.0})), (X, kind()))


@pytest.mark.torch("2.7-2.16")
@pytest.mark.parametrize(
    "kind, take",
    [
        (Options, lambda d: d["gain"]),
        (dict, lambda d: d[Key.GAIN]),
        (dict, lambda d: d["gain", 1]),
        (dict, lambda d: d.pop("gain")),
        (lambda keys=(): set(keys) - {Key.GAIN}, lambda d: d.remove("gain") or 2),
        (dict, lambda d: d.get("gain", 1.0)),
        (functools.partial(collections.defaultdict, None), lambda d: d["gain"]),
    ],
)
def test_other_lookups(kind, take):
    def program(x, options):
        try:
            return x * take(options)
        except KeyError:
            return x + 1

    full = kind(dict.fromkeys(["gain", Key.GAIN, ("gain", 1)], 3.0))
    assert_compiles(program, (X, kind()), (X, full), fullgraph=False)


@pytest.mark.torch("2.7-2.16")
def test_other_keys_do_not_recompile():
    def program(x, options):
        try:
            return x * options["gain"]
        except KeyError:
            return x + 1

    assert_compiles(program, *[(X, {f"other{i}": i}) for i in range(3)])
    assert graphs() == 1


@pytest.mark.parametrize("kind", [type("Plain", (), {}), nn.Module])
def test_a_caught_attribute_error(kind):
    def setup():
        holder = kind()

        def program(x):
            try:
                return x * holder.gain
            except AttributeError:
                return x + 1

        return program, lambda: setattr(holder, "gain", 3.0)

    assert_follows(setup)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("shift", torch.ones(3))

    def forward(self, x):
        return self.act(x) * self.weight + self.shift


HOOKS = {
    "forward": lambda m: m.register_forward_hook(lambda module, args, out: out * 2),
    "pre": lambda m: m.register_forward_pre_hook(lambda module, args: (args[0] + 1,)),
    "keywords": lambda m: m.register_forward_hook(lambda module, a, k, out: out * 2, with_kwargs=True),
}


@pytest.mark.parametrize("where", ["", "0", "0.act"])
@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_a_forward_hook_comes_and_goes(register, where):
    def scenario(wrap):
        model = nn.Sequential(Model())
        run = wrap(model)
        results = [run(X), run(X)]
        with register(model.get_submodule(where)):
            results.append(run(X))
        return results, run(X)

    assert_scenario(scenario)


def double_tanh(module, args, out):
    return out * 2 if isinstance(module, nn.Tanh) else None


def test_a_global_hook_added_later():
    def scenario(wrap):
        model = Model()
        run = wrap(lambda x: model(x))
        run(X)
        with nn.modules.module.register_module_forward_hook(double_tanh):
            return run(X)

    assert_scenario(scenario)


def test_one_of_two_equal_modules_has_a_hook():
    def scenario(wrap):
        plain, hooked = Model(), Model()
        HOOKS["forward"](hooked.act)
        run = wrap(lambda model, x: model(x))
        return run(plain, X), run(hooked, X)

    assert_scenario(scenario)


def test_a_submodule_is_exchanged_for_one_with_a_hook():
    def setup():
        model, hooked = nn.Sequential(Model()), nn.Tanh()
        HOOKS["forward"](hooked)
        return model, lambda: setattr(model[0], "act", hooked)

    assert_follows(setup)


def test_a_hook_goes_into_a_replaced_table():
    def setup():
        model = Model()

        def change():
            model.act._forward_hooks = collections.OrderedDict()
            HOOKS["forward"](model.act)

        return model, change

    assert_follows(setup)


def test_the_guards_do_not_keep_a_model_alive():
    model = nn.Sequential(Model())
    run, child = torch.compile(lambda m, x: m(x), fullgraph=True, backend="eager"), weakref.ref(model[0])
    run(nn.Sequential(Model()), X)
    run(model, X)
    del model
    gc.collect()
    assert child() is None


@pytest.mark.parametrize("name, value", [("act", nn.ReLU()), ("weight", X), ("shift", X)])
def test_a_member_is_shadowed(name, value):
    def setup():
        model = Model()
        return model, lambda: object.__setattr__(model, name, value)

    assert_follows(setup)


def tenfold(self, x):
    return x * 10


def reload(function, new=tenfold):
    function.__code__ = new.__code__


CHANGES = {
    "reloaded": (lambda s, x: s.run(x), lambda s: reload(type(s).run)),
    "replaced": (lambda s, x: s.run(x), lambda s: setattr(type(s), "run", tenfold)),
    "hidden": (lambda s, x: s.run(x), lambda s: setattr(s, "run", torch.sin)),
    "of a new object": (lambda s, x: s.Part().run(x), lambda s: reload(s.Part.run)),
    "replaced for a new object": (lambda s, x: s.Part().run(x), lambda s: setattr(s.Part, "run", tenfold)),
    "inherited": (lambda s, x: s.inherited(x), lambda s: reload(type(s).inherited)),
    "overridden": (lambda s, x: s.inherited(x), lambda s: setattr(type(s), "inherited", tenfold)),
    "class method": (lambda s, x: s.shared(x), lambda s: reload(s.shared.__func__)),
    "static": (lambda s, x: s.static(0, x), lambda s: reload(s.static)),
    "property": (lambda s, x: x * s.gain, lambda s: reload(type(s).gain.fget, lambda self: 7)),
    "called": (lambda s, x: s(x), lambda s: reload(s.forward.__func__)),
}


@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.parametrize("use, change", CHANGES.values(), ids=CHANGES)
def test_a_method_changes(use, change, base):
    def setup():
        class Base(base):
            def inherited(self, x):
                return x + 2

        class Step(Base):
            class Part:
                def run(self, x):
                    return x + 6

            def run(self, x):
                return x + 1

            def forward(self, x):
                return x + 5

            shared = classmethod(lambda cls, x: x + 3)
            static = staticmethod(lambda _, x: x + 4)
            gain = property(lambda self: 2)

        if base is object:
            Step.__call__ = Step.forward
        step = Step()
        return lambda x: use(step, x), lambda: change(step)

    assert_follows(setup, backend="eager")


@hypothesis.settings(max_examples=5)
@hypothesis.given(st.lists(st.integers(-3, 3) | st.booleans() | st.just(0.5), min_size=2, max_size=3))
def test_callbacks_differ_only_in_defaults(shifts):
    calls = [(X, lambda x, shift=shift, *, gain=shift: x * gain + shift) for shift in shifts]
    assert_compiles(lambda x, callback: callback(x), *calls, backend="eager")


def test_defaults_are_replaced():
    def setup():
        def shifted(x, shift=1):
            return x + shift

        return lambda x: shifted(x), lambda: setattr(shifted, "__defaults__", (5,))

    assert_follows(setup)


def test_a_new_object_reads_its_closure():
    def setup():
        settings = {"gain": 2}

        class Scale:
            def __call__(self, x):
                return x * settings["gain"]

        return lambda x: Scale()(x), lambda: settings.update(gain=5)

    assert_follows(setup)


def test_unchanged_programs_compile_once():
    model = nn.Sequential(Model(), Model())
    run = torch.compile(model, fullgraph=True, backend="eager")
    for _ in range(3):
        Model().register_forward_hook(lambda *args: None)
        run(X)
    assert graphs() == 1
