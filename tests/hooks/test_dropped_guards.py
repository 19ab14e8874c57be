"""What is right only under a guard of ours stays right, or raises, wherever guards are dropped."""

import functools
import io
import logging
import os
import threading
import types

import pytest
import torch
from torch._dynamo.convert_frame import register_bytecode_hook
from torch.nn.attention import SDPBackend, sdpa_kernel

from dynamo_polyfills.hooks.claims import StaleError
from dynamo_polyfills.probing import assert_same

X, ALL, SOME = torch.tensor([1.0, 2.0]), torch.tensor([True, True]), torch.tensor([True, False])
VALUES = pytest.mark.torch("2.6-2.16")
FILTERS = pytest.mark.torch("2.8-2.16")
AHEAD = pytest.mark.torch("2.13-2.16")
NO_GUARDS = {"guard_filter_fn": lambda guards: [False] * len(guards)}


def masked(x, keep):
    x.add_(1)
    mask = None if keep.all() else keep
    return x * 2 if mask is None else x * mask


MASK_LINE = f"{__file__}:{masked.__code__.co_firstlineno + 2}"


def taken_by_an_engine(function, *args):
    """Compiles by a first call, and returns the compiled bytecode as a function without guards."""
    codes = []
    with register_bytecode_hook(lambda _, new: codes.append(new)):
        torch.compile(function, fullgraph=True, backend="eager")(*args)
    return types.FunctionType(codes[-1], function.__globals__, closure=function.__closure__)


def ahead_of_time(function, *args):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return torch.compile(function, fullgraph=True, backend="aot_eager").aot_compile((args, {}))


def saved_and_loaded(function, *args):
    compiled = ahead_of_time(function, *args)
    saved = type(compiled).serialize(compiled).serialized_data
    return torch.compiler.load_compiled_function(io.BytesIO(saved))


UNGUARDED = pytest.mark.parametrize(
    "build",
    [
        taken_by_an_engine,
        pytest.param(ahead_of_time, marks=AHEAD),
        pytest.param(saved_and_loaded, marks=AHEAD),
    ],
)


@pytest.fixture
def flag(monkeypatch):
    return functools.partial(monkeypatch.setattr, torch.backends.cudnn, "benchmark")


def tuned(x):
    return x + 1 if torch.backends.cudnn.benchmark else x - 1


@FILTERS
def test_a_filter_keeps_a_value():
    compiled = torch.compile(masked, fullgraph=True, backend="eager", options=dict(NO_GUARDS))
    for keep in (ALL, SOME, ALL):
        assert_same(compiled(X.clone(), keep), masked(X.clone(), keep))


@FILTERS
def test_a_filter_keeps_a_query(flag):
    compiled = torch.compile(tuned, fullgraph=True, backend="eager", options=dict(NO_GUARDS))
    for value in (False, True, False):
        flag(value)
        assert_same(compiled(X), tuned(X))


def logged(x, logger):
    return x + 1 if logger.isEnabledFor(logging.INFO) else x - 1


@FILTERS
def test_a_filter_keeps_a_guard_on_an_object():
    compiled = torch.compile(logged, fullgraph=True, backend="eager", options=dict(NO_GUARDS))
    for level in (logging.INFO, logging.ERROR):
        logger = logging.Logger("dropped", level)
        assert_same(compiled(X, logger), logged(X, logger))


@VALUES
@pytest.mark.parametrize(
    ("function", "first", "second"),
    [(masked, ALL, SOME), (logged, logging.Logger("a", logging.INFO), logging.Logger("b", logging.ERROR))],
)
def test_skipping_guards_after_the_warm_up(function, first, second):
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    compiled(X.clone(), first)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert_same(compiled(X.clone(), first), function(X.clone(), first))
        with pytest.raises(RuntimeError, match="Recompilation triggered"):
            compiled(X.clone(), second)
    compiled(X.clone(), second)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        for argument in (first, second, first):
            assert_same(compiled(X.clone(), argument), function(X.clone(), argument))


@VALUES
@UNGUARDED
def test_a_stale_value_raises_before_any_write(build):
    run, x = build(masked, X.clone(), ALL), X.clone()
    with pytest.raises(StaleError, match=MASK_LINE):
        run(x, SOME)
    assert_same(x, X)
    assert_same(run(x, ALL.clone()), masked(X.clone(), ALL))


@UNGUARDED
def test_a_stale_query_raises(build, flag):
    flag(False)
    run = build(tuned, X)
    assert_same(run(X), tuned(X))
    flag(True)
    with pytest.raises(StaleError, match=f"{__file__}:{tuned.__code__.co_firstlineno + 1}.*benchmark"):
        run(X)


def test_objects_in_cells_and_attributes_are_checked():
    holder = types.SimpleNamespace(loggers=[logging.Logger("dropped", logging.INFO)])

    def program(x):
        return logged(x, holder.loggers[0])

    run = taken_by_an_engine(program, X)
    assert_same(run(X), program(X))
    holder.loggers[0] = logging.Logger("dropped", logging.ERROR)
    with pytest.raises(StaleError, match="isEnabledFor"):
        run(X)


def by_storage(x):
    return x + 1 if x.untyped_storage().size() > 8 else x - 1


@UNGUARDED
def test_an_answer_about_an_input_is_checked(build):
    run = build(by_storage, X)
    assert_same(run(X), by_storage(X))
    with pytest.raises(StaleError, match="storage_size"):
        run(torch.ones(4)[:2])


@VALUES
def test_a_guarded_call_computes_the_value_once():
    compiled = torch.compile(masked, fullgraph=True, backend="eager")
    compiled(X.clone(), ALL)
    with torch.profiler.profile() as profile:
        compiled(X.clone(), ALL)
    assert [event.name for event in profile.events()].count("aten::all") <= 2  # The guard's and the graph's.


@VALUES
def test_guards_that_pass_in_one_thread_do_not_vouch_for_another():
    run, errors = taken_by_an_engine(masked, X.clone(), ALL), []
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(masked.__code__)
    checker = threading.Thread(target=lambda: errors.append(entry.guard_manager.check({"x": X, "keep": ALL})))
    checker.start()
    checker.join()
    assert errors == [True]
    with pytest.raises(StaleError):
        run(X.clone(), SOME)


def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


@UNGUARDED
def test_what_stock_compiles_raises_nothing_new(build):
    x = torch.ones(1, 1, 2, 2)
    run = build(attend, x)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(run(x), attend(x))


def by_environment(x):
    return x * int(os.getenv("DROPPED_GUARDS_GAIN", "2"))


@pytest.mark.torch("2.7-2.16")
@UNGUARDED
def test_another_environment_raises_nothing_new(build, monkeypatch):
    run = build(by_environment, X)
    monkeypatch.setenv("DROPPED_GUARDS_GAIN", "02")
    assert_same(run(X), by_environment(X))


@AHEAD
def test_a_capture_for_export_takes_no_value():
    from torch._dynamo.functional_export import dynamo_graph_capture_for_export

    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="None on one path"):
        dynamo_graph_capture_for_export(masked)(X.clone(), ALL)


def checked(x):
    if x.sum() < 0:
        raise ValueError(f"fell to {x.sum().item()}")
    return x * 2


def branched(x):
    return x.cumsum(0) if x.sum() > 0 else x - 1


@AHEAD
def test_ahead_of_time_raises_the_users_error():
    run = ahead_of_time(checked, X)
    assert_same(run(X), checked(X))
    with pytest.raises(ValueError, match="fell to -3.0"):
        run(-X)
    with pytest.raises(Exception, match="cannot be saved"):
        type(run).serialize(run)


@AHEAD
def test_ahead_of_time_leaves_an_unused_gradient_none():
    def program(x, up, down):
        return x * up if x.sum() > 0 else x * down

    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    ahead_of_time(program, X, *weights)(-X, *weights).sum().backward()
    assert_same([weight.grad for weight in weights], [None, -X])


@AHEAD
def test_a_plain_branch_is_saved_and_loaded():
    run = saved_and_loaded(branched, X)
    assert_same([run(X), run(-X)], [branched(X), branched(-X)])


@pytest.mark.slow
@AHEAD
def test_another_process_checks_the_value(python):
    script = """
        import sys, torch
        def masked(x, keep):
            mask = None if keep.all() else keep
            return x * 2 if mask is None else x * mask
        x, keep = torch.ones(2), torch.tensor([True, True])
        if sys.argv[1] == "save":
            torch._dynamo.config.enable_aot_compile = True
            torch.compile(masked, fullgraph=True).aot_compile(((x, keep), {})).save_compiled_function("f")
        else:
            run = torch.compiler.load_compiled_function(open("f", "rb"))
            print(run(x, keep).tolist())
            run(x, ~keep)
    """
    python(script, "save")
    done = python(script, "load", status=1)
    assert "[2.0, 2.0]" in done.stdout and "StaleError" in done.stderr
