"""A model that non-strict export traces twice gives the program that one trace would have given."""

import collections
import importlib.util
import itertools
import sys
import threading
import tracemalloc
import types

import numpy as np
import pytest
import torch
import torch.export._trace
from dynamo_polyfills.patches.control_flow._rewind import Snapshot
from torch import nn

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.probing import assert_exports, assert_same

pytestmark = pytest.mark.torch("2.6-2.16")

ASSIGNS = pytest.mark.torch("2.11-2.16")
UP, DOWN = torch.tensor([1.0, 2.0]), torch.tensor([-1.0, -2.0])


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain = step, torch.zeros(2)
        self.register_buffer("state", torch.zeros(2))
        self.register_buffer("other", torch.ones(2), persistent=False)

    def forward(self, x):
        return self.step(self, x)


def export(step):
    return torch.export.export(Model(step), (UP,), strict=False)


def after_the_branch(self, x):
    x = x * 2 if x.sum() > 0 else x
    self.state = self.state + x
    return self.state * 1


def in_an_arm(self, x):
    if x.sum() > 0:
        self.state = self.state + x
    return self.state * 1


def swapped(self, x):
    self.state, self.other = self.other, self.state
    return x * self.state if x.sum() > 0 else x + self.other


def registered_again(self, x):
    self.register_buffer("state", self.state + 1)
    self.other += 1
    return x * self.state if x.sum() > 0 else x + self.other


def returns_the_old_one(self, x):
    old, self.state = self.state, self.state + (x * 2 if x.sum() > 0 else x)
    return old


@ASSIGNS
@pytest.mark.parametrize("step", [after_the_branch, in_an_arm, swapped, registered_again])
def test_a_reassigned_buffer_is_kept(step):
    exported, eager = export(step).module(), Model(step)
    for x in (UP, DOWN, UP):
        assert_same(exported(x), eager(x))


@pytest.mark.torch("2.6-2.8")
def test_a_reassigned_buffer_is_declined_where_dynamo_cannot_trace_it():
    with pytest.raises(Exception, match="Mutating module attribute"):
        export(after_the_branch)


@ASSIGNS
def test_returning_the_old_buffer_is_declined():
    with pytest.raises(Exception, match="its old value is returned"):
        export(returns_the_old_one)


@ASSIGNS
def test_a_buffer_that_grows_is_declined():
    def step(self, x):
        self.state = torch.cat([self.state, x * 2 if x.sum() > 0 else x])
        return self.state * 1

    with pytest.raises(Exception, match="buffer `state` is assigned another shape"):
        export(step)


@ASSIGNS
def test_a_lost_attribute_is_reported():
    def step(self, x):
        self.plain = self.plain + (x * 2 if x.sum() > 0 else x)
        return self.plain * 1

    with pytest.warns(UserWarning, match="Model.plain"):
        export(step)


CALLS, WARM = 0, False


def count_in_a_global():
    global CALLS
    CALLS += 1
    return CALLS


def only_at_first():
    global WARM
    if WARM:
        return 0
    WARM = True
    return 1


def count_in_a_cell():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def count_deep_in_an_object():
    holder = types.SimpleNamespace(parts=[{"a": [collections.deque()]}])
    return lambda: holder.parts[0]["a"][0].append(1) or len(holder.parts[0]["a"][0])


def count_in_an_instance_and_a_set():
    class Counter:
        def __init__(self):
            self.calls, self.seen = 0, set()

        def count(self):
            self.calls += 1
            self.seen.add(len(self.seen))
            return self.calls * len(self.seen)

    return Counter().count


def counted(count):
    def step(self, x):
        x = x * count()
        return x + 1 if x.sum() > 0 else x

    return export(step).module()(UP)


@pytest.mark.parametrize(
    "make",
    [
        lambda: count_in_a_global,
        lambda: only_at_first,
        count_in_a_cell,
        count_deep_in_an_object,
        count_in_an_instance_and_a_set,
    ],
)
def test_the_second_trace_starts_where_the_first_did(make, monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    monkeypatch.setitem(globals(), "WARM", False)
    count = make()
    assert_same(counted(count), UP + 1)
    assert count() != 1  # The effect has happened.


def count_by_a_computed_name():
    module = sys.modules[__name__]
    module.__dict__["CAL" + "LS".upper()] += 1
    return getattr(module, "calls".upper())


@pytest.mark.parametrize(
    "make",
    [
        lambda: (lambda numbers: lambda: next(numbers))(iter([1, 2, 3])),
        lambda: (lambda numbers: lambda: next(numbers))(itertools.count(1)),
        lambda: count_by_a_computed_name,
    ],
)
def test_state_that_cannot_be_rewound_is_declined(make):
    with pytest.raises(Exception, match="Retried by tracing with Dynamo"):
        counted(make())


def test_a_numpy_array_is_kept_or_declined():
    gains = np.ones(2, dtype="float32")
    try:
        result = counted(lambda: torch.from_numpy(gains))
    except Exception as error:
        assert "Retried by tracing with Dynamo" in str(error)
    else:
        assert type(result) is torch.Tensor and result.tolist() == [2, 3]


def test_the_model_does_not_see_dynamo():
    assert_same(counted(lambda: 2 if torch.compiler.is_dynamo_compiling() else 1), UP + 1)


def test_only_the_exporting_thread_traces_for_export():
    answers = []

    def step(self, x):
        thread = threading.Thread(target=lambda: answers.append(variables.is_exporting()))
        thread.start()
        thread.join()
        answers.append(variables.is_exporting())
        return x + 1

    export(step)
    assert answers == [False, True]


def test_another_thread_compiles_as_ever(monkeypatch):
    log, outcomes = [], []

    def logged(x):
        log.append(1)
        return x + 1

    compiled = torch.compile(logged, fullgraph=True, backend="eager")
    name = "_strict_export_lower_to_aten_ir" if torch.__version__ < "2.7" else "_strict_export"
    stock = getattr(torch.export._trace, name)

    def meanwhile(*args, **kwargs):
        thread = threading.Thread(target=lambda: outcomes.append(compiled(UP)))
        thread.start()
        thread.join()
        return stock(*args, **kwargs)

    monkeypatch.setattr(torch.export._trace, name, meanwhile)
    export(lambda _, x: x * 2 if x.sum() > 0 else x)
    assert_same([outcomes, log], [[UP + 1], [1]])


class Unbound:
    @property
    def __dict__(self):
        raise RuntimeError("working outside of a request")


def test_an_odd_object_does_not_stop_an_export(tmp_path, monkeypatch):
    (path := tmp_path / "optional.py").write_text("raise ImportError")
    spec = importlib.util.spec_from_file_location("optional", path)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    spec.loader.exec_module(optional := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(globals(), "optional_library", optional)
    request = Unbound()

    def step(self, x):
        return x + 1 if x.dim() else globals()["optional_library"].run(request)

    assert_same(export(step).module()(UP), UP + 1)


def test_a_data_set_is_not_copied():
    images = list(np.zeros((1000, 300, 300), "float32"))
    model = Model(lambda _, x: x * len(images))
    tracemalloc.start()
    try:
        Snapshot(model)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_what_the_model_only_holds_is_not_rewound():
    model = Model(lambda _, x: x)
    model.jobs = [1, 2]
    snapshot = Snapshot(model)
    model.jobs.pop()  # As a worker thread would.
    with snapshot.rewound():
        assert model.jobs == [1]


@pytest.mark.torch("2.8-2.16")
def test_a_bool_from_a_tensor_is_true_or_false():
    def program(x):
        return x * 2 if bool(x.sum() > 0) is False else x * 3

    assert_exports(program, (torch.ones(2),), (-torch.ones(2),), strict=False)
