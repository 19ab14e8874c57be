"""Whatever goes wrong, the process goes on with the other patches or with stock behaviour."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import io
import itertools
import pickle
import sys
import warnings

import pytest
import torch
import wrapt
from torch.nn.attention import SDPBackend, sdpa_kernel

import dynamo_polyfills
from dynamo_polyfills import catalog, registry
from dynamo_polyfills.hooks import calls, rules
from dynamo_polyfills.probing import assert_same

X = torch.tensor([1.0, -2.0])


def states():
    return {status.id: status.state for status in dynamo_polyfills.status()}


def patched_program(x):
    with sdpa_kernel(SDPBackend.MATH):
        return x + torch.backends.cuda.flash_sdp_enabled() + torch.cuda.device_count()


def assert_patches_work():
    assert dynamo_polyfills.cross_check(patched_program, X, backend="eager")


def torch_internals():
    """The identity of every function and table entry in torch's modules and their classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(
            ("torch._dynamo", "torch.export", "torch.nn", "torch._higher", "torch._functorch")
        ):
            for key, value in list(getattr(module, "__dict__", {}).items()):
                if isinstance(value, type) and type(value) is not wrapt.FunctionWrapper:
                    found.update({(name, key, k): id(v) for k, v in vars(value).items() if callable(v)})
                if callable(value):
                    found[name, key] = id(value)
    found["constant types"] = frozenset(torch._dynamo.utils.common_constant_types)
    found["polyfills"] = frozenset(map(id, rules._polyfills()))
    return found


def changes(before):
    after = torch_internals()
    modules = {key[0] for key in before}
    return {key for key in {*before, *after} if before.get(key) != after.get(key) and key[0] in modules}


def test_each_patch_rolls_back_from_half_way(revert, monkeypatch):
    applied = [patch_id for patch_id, state in states().items() if state == "applied"]
    revert()
    before = torch_internals()
    monkeypatch.setattr(registry, "_warned", set())

    def half_of(apply):
        steps = list(apply())
        for undo in reversed(steps):
            undo()
        yield from itertools.islice(apply(), (len(steps) + 1) // 2)
        raise RuntimeError("half-way")

    with monkeypatch.context() as change, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for patch_id in applied:
            module = importlib.import_module(f"{catalog.PACKAGE}.{patch_id}")
            broken = dataclasses.replace(module.PATCH, apply=functools.partial(half_of, module.PATCH.apply))
            change.setattr(module, "PATCH", broken)
        dynamo_polyfills.apply(*applied)
        dynamo_polyfills.apply(*applied)
        assert {states()[patch_id] for patch_id in applied} == {"failed"}
    assert len([w for w in caught if "half-way" in str(w.message)]) == len(applied)
    assert not changes(before) and not calls._handlers


def test_a_missing_internal_fails_only_the_patch_that_needs_it(revert, monkeypatch):
    revert()
    with monkeypatch.context() as change, pytest.warns(UserWarning, match="sdpa.params.*SDPAParamsVariable"):
        change.setattr(registry, "_warned", set())
        change.delattr(torch._dynamo.variables.sdpa, "SDPAParamsVariable")
        dynamo_polyfills.apply()
    assert [patch_id for patch_id, state in states().items() if state == "failed"] == ["sdpa.params"]
    assert_patches_work()


def test_a_hundred_rounds_leave_nothing_behind(revert):
    def count_after(rounds):
        for _ in range(rounds):
            dynamo_polyfills.apply()
            revert()
        gc.collect()
        return len(gc.get_objects())

    warm, before = count_after(2), torch_internals()
    assert count_after(100) - warm < len(before) + 500
    assert not changes(before)
    dynamo_polyfills.apply()
    assert changes(before)
    assert_patches_work()


@pytest.mark.parametrize("first", ["theirs", "ours"])
@pytest.mark.parametrize("style", ["wrapt", "closure"])
def test_another_library_wraps_the_same_attribute(revert, monkeypatch, first, style):
    owner, seen = torch._dynamo.variables.TorchInGraphFunctionVariable, []
    revert()
    monkeypatch.setattr(owner, "call_function", vars(owner)["call_function"])
    if first == "ours":
        dynamo_polyfills.apply()
    inner = owner.call_function
    if style == "wrapt":
        wrapt.wrap_function_wrapper(owner, "call_function", lambda f, _, a, k: seen.append(1) or f(*a, **k))
    else:
        owner.call_function = lambda *args: seen.append(1) or inner(*args)
    dynamo_polyfills.apply()
    assert_patches_work()
    revert()
    seen.clear()
    assert dynamo_polyfills.cross_check(torch.sin, X) and seen
    assert dynamo_polyfills.cross_check(lambda x: x + torch.cuda.device_count(), X).compile_error
    monkeypatch.undo()


@pytest.mark.parametrize("first", ["theirs", "ours"])
def test_another_library_registers_the_same_polyfill(first):
    def original(x):
        return x

    with contextlib.ExitStack() as undos:
        if first == "ours":
            undos.callback(rules.substitute(original, lambda x: x + 1))
        torch.compiler.substitute_in_graph(original)(lambda x: x + 2)
        if first == "theirs":
            undos.callback(rules.substitute(original, lambda x: x + 1))
    assert_same(torch.compile(lambda x: original(x), fullgraph=True, backend="eager")(X), X + 2)


THREADS = """
import torch
from concurrent.futures import ThreadPoolExecutor
from dynamo_polyfills.comparison import with_own_cache

def work(shift):
    def fn(x):
        return x + shift + torch.backends.cudnn.is_available() + torch.cuda.device_count()

    x = torch.ones(2)
    return torch.equal(torch.compile(with_own_cache(fn), fullgraph=True, backend="eager")(x), fn(x))

assert work(9)
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(work, range(4)))
"""


def test_four_threads_compile_at_once(python):
    """In a process of its own: threads leave stock torch's process-wide `fullgraph` state set."""
    python(THREADS)


@pytest.mark.parametrize("stage", ["trace", "backend"])
def test_an_interrupted_compile(stage):
    def interrupt(*args):
        raise KeyboardInterrupt

    def marker(x):
        return x

    def fn(x):
        with sdpa_kernel(SDPBackend.MATH):
            return marker(x) + 1

    undo = calls.intercept(marker, interrupt if stage == "trace" else lambda call: None)
    with pytest.raises(KeyboardInterrupt):
        torch.compile(fn, fullgraph=True, backend=interrupt)(X)
    undo()
    assert torch.backends.cuda.flash_sdp_enabled()
    assert_patches_work()


class Scaled(torch.nn.Linear):
    def forward(self, x):
        if torch.backends.mha.get_fastpath_enabled():
            x = x * 2
        return torch.nn.functional.linear(x, self.weight) if x.sum() > 0 else -x


def test_a_compiled_module_still_pickles_and_saves():
    model, stream = Scaled(2, 2), io.BytesIO()
    want = torch.compile(model, fullgraph=dynamo_polyfills.releases.current() >= (2, 10), backend="eager")(-X)
    torch.save(model, stream)
    assert b"polyfills" not in stream.getvalue()
    stream.seek(0)
    for copy in (torch.load(stream, weights_only=False), pickle.loads(pickle.dumps(model))):
        assert_same(copy(-X), want)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_compiled_module_still_scripts():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    want = torch.compile(model, fullgraph=True, backend="eager")(X)
    assert_same(torch.jit.script(model)(X), want)
