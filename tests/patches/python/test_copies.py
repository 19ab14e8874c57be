import collections
import copy
import dataclasses
import enum

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_scenario
from tests.patches.python.programs import ROWS, X, declined, whole

Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    FAST = 1


class Settings:
    def __init__(self, gain=2.0, **more):
        self.gain = gain
        self.extra = {"shifts": [1.0]}
        for name, value in more.items():
            setattr(self, name, value)


class Slotted:
    __slots__ = ("sizes", "unset")

    def __init__(self):
        self.sizes = [1]


@dataclasses.dataclass(frozen=True)
class Frozen:
    sizes: list


class Aliased:
    """Renames attributes on the way in and out, as the config classes of model libraries do."""

    aliases = {"width": "d_model"}

    def __init__(self, d_model):
        self.d_model, self.decoder_layers, self.labels, self._kernel = d_model, 3, {0: "a"}, "sdpa"

    def __setattr__(self, key, value):
        super().__setattr__(super().__getattribute__("aliases").get(key, key), value)

    def __getattribute__(self, key):
        if super().__getattribute__("__dict__").get("_kernel") == key:
            return "chosen"
        return super().__getattribute__(super().__getattribute__("aliases").get(key, key))

    @property
    def kernel(self):
        return self._kernel

    def to_dict(self):
        return {**copy.deepcopy(self.__dict__), "kind": self.__class__.__name__}


class OwnCopy(Settings):
    def __deepcopy__(self, memo):
        return OwnCopy(self.gain + 1, extra=copy.deepcopy(self.extra, memo))

    def __copy__(self):
        return OwnCopy(-self.gain)


class OwnState(Settings):
    def __getstate__(self):
        return {"gain": self.gain}

    def __setstate__(self, state):
        self.gain, self.restored = state["gain"], True


@whole(Settings(2.0), Settings(3.0), Settings(3.0, bias=1))
def test_a_deep_copy_is_independent(x, settings):
    mine = copy.deepcopy(settings)
    mine.extra["shifts"].append(5.0)
    return x * mine.gain + sum(mine.extra["shifts"]), mine


@whole(Settings())
def test_a_shallow_copy_shares_its_parts(x, settings):
    mine = copy.copy(settings)
    mine.gain = 5.0
    mine.extra["new"] = 1
    return x * settings.gain, mine, copy.copy([x, 1]), copy.copy({"a": x})


@whole(Settings())
def test_earlier_writes_are_copied(x, settings):
    settings.gain = 7.0
    settings.extra["shifts"].append(2.0)
    return x + 1, copy.deepcopy(copy.deepcopy(settings)), copy.deepcopy(Settings(1.0))


@pytest.mark.torch("2.5-2.13, 2.16")
@whole([{1, 2}, (1, [2]), Point(1, [2]), collections.OrderedDict(a=[1]), Mode.FAST, torch.float16, None, int])
def test_containers_and_atoms(x, value):
    return x + 1, copy.deepcopy(value)


@whole()
def test_shared_parts_stay_shared(x):
    part = [1]
    mine = copy.deepcopy({"a": part, "b": part})
    mine["a"].append(2)
    return x * len(mine["b"]), part


@pytest.mark.torch("2.5-2.13")
@whole((X, Slotted(), Frozen([1])))
def test_slots_and_frozen_dataclasses(x, slotted, frozen):
    mine, other = copy.deepcopy(slotted), copy.deepcopy(frozen)
    mine.sizes.append(2)
    other.sizes.append(3)
    return x + 1, mine.sizes, slotted.sizes, other


@whole((X, OwnCopy(), OwnState()))
def test_classes_that_take_part_in_the_protocol(x, own_copy, own_state):
    return x + 1, copy.deepcopy(own_copy), copy.copy(own_copy), copy.deepcopy(own_state)


@pytest.mark.torch("2.7-2.16")
@whole(Aliased(4), Aliased(8))
def test_a_config_with_aliases(x, config):
    mine = copy.deepcopy(config)
    for key in mine.to_dict():
        if key.startswith("decoder_"):
            setattr(mine, key[8:], getattr(mine, key))
            delattr(mine, key)
    mine.width += 1
    return (
        x * mine.width * mine.layers,
        mine.kernel,
        mine.sdpa,
        hasattr(mine, "decoder_layers"),
        mine.to_dict(),
    )


def test_equal_objects_share_one_graph():
    def scenario(wrap):
        fn = wrap(lambda x, settings: x * copy.deepcopy(settings).gain)
        return [fn(X, settings) for settings in [Settings() for _ in range(12)]]

    assert_scenario(scenario)


@given(
    st.recursive(
        st.none() | st.integers(-3, 3) | st.text("ab", max_size=2),
        lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text("ab"), inner),
        max_leaves=6,
    )
)
def test_any_nesting(value):
    assert_compiles(lambda x, value: (x + 1, copy.deepcopy(value)), (X, value), backend="eager")


@whole(({"h": X, "same": X},), ({"h": -X, "same": X},))
def test_tensors_in_a_dict(state):
    snapshot = copy.deepcopy(state)
    state["h"].add_(1)
    return snapshot


@whole(*ROWS, dynamic=True)
def test_layouts_are_kept(x):
    return copy.deepcopy(x.t()), copy.deepcopy(x[1:, 1]), copy.deepcopy([x * 2, x.shape[0]])


@whole(*ROWS, dynamic=True)
def test_a_copy_of_a_view_has_the_values_around_it(x):
    parts = copy.deepcopy(x[:1]), copy.deepcopy((x * 2).t()[1:, 1])
    return [part.as_strided((x.numel(),), (1,), 0) + 1 for part in parts]


def test_an_input_that_is_part_of_a_larger_tensor():
    def scenario(wrap):
        step = wrap(lambda x: copy.deepcopy(x))
        return [step(x).untyped_storage().tolist() for x in (torch.ones(2), torch.arange(4.0)[:2])]

    assert_scenario(scenario, fullgraph=False)


@whole()
def test_a_shallow_copy_of_a_tensor_shares_memory(x):
    copy.copy(x).add_(1)
    return x * 2


@whole((X.clone().requires_grad_(),))
def test_a_detached_copy_beside_autograd(x):
    return x * copy.deepcopy(x.detach())


@declined("new leaf", (X.clone().requires_grad_(),))
def test_a_tensor_that_requires_grad(x):
    return (x * copy.deepcopy(x)).detach()


@declined("share memory")
def test_views_of_one_tensor(x):
    whole, part = copy.deepcopy([x, x[1:]])
    part.zero_()
    return whole


def test_export():
    assert_exports(lambda x: copy.deepcopy({"h": [x]})["h"][0] + 1, (X,), (-X,), strict=True)


@whole(Settings(), Settings(bias=1))
def test_instance_dict(x, settings):
    mine = Settings()
    mine.__dict__.update(settings.__dict__)
    mine.__dict__["more"] = mine.__dict__.pop("extra")
    return (
        x * len(vars(mine)),
        [name.upper() for name in vars(mine)],
        dict(vars(settings)),
        {**mine.__dict__},
        mine,
    )


def test_inputs_that_share_memory_only_later():
    def scenario(wrap):
        def fn(first, second):
            one, other = copy.deepcopy([first, second])
            one.zero_()
            return other

        fn, shared = wrap(fn), X.clone()
        return fn(X, -X), fn(shared, shared.view(3))

    assert_scenario(scenario, fullgraph=False)
