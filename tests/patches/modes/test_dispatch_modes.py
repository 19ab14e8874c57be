import collections
import contextlib
import types

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch._subclasses import CrossRefFakeMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dynamo_polyfills.probing import assert_compiles, assert_scenario

aten = torch.ops.aten
X = torch.tensor([0.5, 1.0, 2.0])


def whole(fn, **options):
    return torch.compile(fn, fullgraph=True, **{"backend": "aot_eager", **options})


class OnSine(TorchDispatchMode):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor

    def change(self, result):
        return result * self.factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return self.change(result) if func is aten.sin.default else result


class Record(TorchDispatchMode):
    def __init__(self, log=None):
        super().__init__()
        self.log = [] if log is None else log
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.log.append(str(func))
        self.count += 1
        return func(*args, **(kwargs or {}))


def scaled(x):
    y = torch.cat([x, x]).cos()
    with OnSine(3.0):
        z = y.sin()
    return (z + y.sin()).view(y.shape)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"backend": "eager"}, {"fullgraph": False}])
def test_values_and_gradients(options):
    assert_compiles(scaled, *[(torch.rand(n, requires_grad=True),) for n in (3, 4, 5)], **options)


@pytest.mark.slow
def test_inductor():
    calls = [(torch.rand(n, 2, requires_grad=True),) for n in (3, 4)]
    assert_compiles(scaled, *calls, backend="inductor", dynamic=True)


def test_only_the_block_is_left_uncompiled():
    compiled = []

    def backend(module, inputs):
        compiled.append(
            [getattr(n.target, "__name__", n.target) for n in module.graph.nodes if "call" in n.op]
        )
        return module

    whole(scaled, backend=backend)(X)
    assert compiled == [["cat", "cos"], ["sin", "add", "view"]]


def test_a_mode_that_is_only_made_stays_in_one_graph():
    assert_compiles(lambda x: x * OnSine(3.0).factor, (X,))


def test_a_mode_from_outside_sees_every_call_without_recompiling():
    def scenario(wrap):
        mode = Record()

        def program(x):
            with mode:
                x[0]
                y = F.softmax(x.sin() + 1, dim=0)
            return y * 2

        run = wrap(program)
        return [run(X) for _ in range(4)], mode.log, mode.count

    assert_scenario(scenario)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_new_mode_is_returned_with_its_state():
    def program(x):
        log = ["start"]
        with Record(log) as mode:
            y = x.sin()
        return y, mode, log

    def scenario(wrap):
        return [(y, mode.count, log, mode.log is log) for y, mode, log in map(wrap(program), (X, X))]

    assert_scenario(scenario)


def test_a_list_from_outside_grows_without_recompiling():
    def scenario(wrap):
        log = []

        def program(x):
            with Record(log):
                return x.sin()

        run = wrap(program)
        return [run(X) for _ in range(4)], log

    assert_scenario(scenario)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_attributes_set_before_the_block():
    def scenario(wrap):
        outer = Record()

        def program(x):
            inner = OnSine()
            inner.factor += 3
            outer.count = 0
            with outer, inner:
                x = x.sin()
            with inner:
                return x.sin()

        run = wrap(program)
        return run(X), run(X), outer.count

    assert_scenario(scenario)


def test_a_tensor_as_argument():
    def program(x):
        with OnSine(x + 1):
            return x.sin()

    assert_compiles(program, (X,), (X * 2,))


def test_dynamic_floats_stay_hidden_from_the_mode():
    def scenario(wrap):
        mode = Record()

        def program(x, gain):
            with mode, OnSine(gain):
                x = x.sin() * gain
            return x + gain

        run = wrap(program)
        return [run(X, gain) for gain in (1.5, 2.5, 3.5)], mode.log

    assert_scenario(scenario)


def test_state_that_dynamo_cannot_build():
    class Tally(TorchDispatchMode):
        def __init__(self):
            self.counts = collections.defaultdict(lambda: 0)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.counts[str(func)] += 1
            return func(*args, **(kwargs or {}))

    def program(x):
        mode = Tally()
        with mode:
            return x.sin().sin(), mode

    assert_scenario(lambda wrap: dict(wrap(program)(X)[1].counts))


def test_own_enter_and_exit():
    class Bracket(Record):
        def __enter__(self):
            self.log.append("in")
            super().__enter__()
            return self.log

        def __exit__(self, *error):
            super().__exit__(*error)
            self.log.append("out")

    def program(x):
        with Bracket() as log:
            return x.sin(), log

    assert_compiles(program, (X,), (X,))


@pytest.mark.torch("2.7-2.16")
def test_behind_other_context_managers():
    @contextlib.contextmanager
    def tripled():
        with OnSine(3.0):
            yield

    class Wrapper:
        def __enter__(self):
            self.mode = OnSine()
            self.mode.__enter__()

        def __exit__(self, *error):
            self.mode.__exit__(*error)

    def program(x):
        with tripled():
            x = x.sin()
        with Wrapper():
            x = x.sin()
        return x.sin()

    assert_compiles(program, (X,))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_inside_a_block_that_switches_global_state(context):
    def program(x):
        with context():
            a = x @ x
            with OnSine():
                b = (x @ x).sin()
            c = (x @ x) + b
        return a.float(), c.float(), x @ x

    assert_compiles(program, (torch.rand(3, 3, requires_grad=True),), rtol=0.02, atol=0)


def test_mutations_and_views_cross_the_block():
    def program(x):
        first, rest = x.split([1, 2])
        with OnSine():
            rest.copy_(rest.sin())
        first.add_(1)
        return x * 2

    assert_compiles(program, (X,))


def test_transforms_and_functions_beside_and_in_the_block():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def program(x):
        x = checkpoint(torch.vmap(torch.cos), x, use_reentrant=False)
        with OnSine():
            x = Twice.apply(x)
        return torch.vmap(torch.exp)(Twice.apply(x))

    assert_compiles(program, (X.clone().requires_grad_(),))


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.lists(st.sampled_from([None, 2.0, -1.0]), min_size=1, max_size=4))
def test_any_sequence_of_blocks(factors):
    def program(x):
        for factor in factors:
            with OnSine(factor) if factor else contextlib.nullcontext():
                x = x.sin() + x
        return x

    assert_compiles(program, (X.clone().requires_grad_(),))


def test_an_error_of_the_mode_leaves_it():
    class Forbid(OnSine):
        def change(self, result):
            raise KeyError("no sines")

    def program(x):
        with Record(), Forbid():
            return x.sin()

    assert_compiles(program, (X,))
    assert _get_current_dispatch_mode() is None


def test_a_mode_may_change_strides():
    class ColumnMajor(OnSine):
        def change(self, result):
            return result.t().contiguous().t()

    def program(x):
        with ColumnMajor():
            y = x.sin()
        return y.reshape(-1) + 1

    assert_compiles(program, (torch.rand(2, 3),))


@pytest.mark.parametrize("change", [lambda y: y.double(), lambda y: y[:2]])
def test_a_mode_that_changes_type_or_shape_raises(change):
    mode = OnSine()
    mode.change = change

    def program(x):
        with mode:
            y = x.sin()
        return y + 1

    with pytest.raises(RuntimeError, match="but the region was compiled for"):
        whole(program)(X)
    assert _get_current_dispatch_mode() is None


TOTAL = 0


def reads_of_state():
    log, stats, outer, seen = [], types.SimpleNamespace(sines=0), Record(), 0

    class Leaky(OnSine):
        def change(self, result):
            global TOTAL
            nonlocal seen
            TOTAL, seen, stats.sines = TOTAL + 1, seen + 1, stats.sines + 1
            log.append(1)
            return result

    reads = {
        "attribute": lambda mode: mode.factor,
        "outer attribute": lambda mode: outer.count,
        "list": lambda mode: len(log),
        "truth": lambda mode: 1 if log else 0,
        "global": lambda mode: TOTAL,
        "cell": lambda mode: seen,
        "other object": lambda mode: stats.sines,
    }
    return Leaky, outer, reads


@pytest.mark.parametrize("also_before", [False, True])
@pytest.mark.parametrize("state", reads_of_state()[2])
def test_reading_state_in_the_region_declines(state, also_before):
    kind, outer, reads = reads_of_state()

    def program(x):
        mode = kind()
        x = x + (reads[state](mode) if also_before else 0)
        with outer, mode:
            y = x.sin()
        return y + reads[state](mode)

    with pytest.raises(Exception, match="state of a dispatch mode"):
        whole(program)(X)


def test_assigning_what_the_mode_reads_declines():
    class Settings:
        factor = 2.0

    settings = Settings()

    class Configured(OnSine):
        def change(self, result):
            return result * settings.factor

    def program(x):
        settings.factor = 5.0
        with Configured():
            return x.sin()

    with pytest.raises(Exception, match="assigns to `factor`"):
        whole(program)(X)


def test_export_declines():
    class Model(torch.nn.Module):
        def forward(self, x):
            return scaled(x)

    with pytest.raises(Exception, match="cannot hold a dispatch mode"):
        torch.export.export(Model(), (X,), strict=True)


def test_a_mode_inside_a_transform_declines():
    with pytest.raises(Exception, match="Enter it around that call"):
        whole(lambda x: torch.vmap(scaled)(x))(torch.rand(2, 3))


def test_flop_counter_counts_by_module_on_every_call():
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.ReLU(), torch.nn.Linear(5, 2))

    def program(x):
        with FlopCounterMode(display=False) as counter:
            y = model(x)
        return y + 1, counter

    def scenario(wrap):
        results = map(wrap(program), (torch.ones(2, 4), torch.ones(3, 4)))
        return [(y, str(sorted(counter.get_flop_counts().items()))) for y, counter in results]

    assert_scenario(scenario)


@torch.library.custom_op("modes_test::column_major", mutates_args=())
def column_major(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


column_major.register_fake(torch.empty_like)
badly_faked = torch.ops.modes_test.column_major.default


def test_cross_ref_accepts_attention():
    def program(q):
        with CrossRefFakeMode(check_strides=True, check_aliasing=True):
            return F.scaled_dot_product_attention(q, q, q)

    assert_compiles(program, (torch.randn(1, 2, 8, 8),))


def test_cross_ref_finds_a_bad_fake_kernel():
    @torch.library.custom_op("modes_test::widen", mutates_args=())
    def widen(x: torch.Tensor) -> torch.Tensor:
        return x.double()

    widen.register_fake(torch.empty_like)

    def program(x):
        with CrossRefFakeMode():
            return widen(x)

    with pytest.raises(Exception, match="mismatched tensor metadata"):
        whole(program)(X)


def test_cross_ref_treats_wrong_fake_strides_as_eager_does():
    def program(x):
        with CrossRefFakeMode():
            return badly_faked(x)

    assert_compiles(program, (torch.rand(3, 4),))


@pytest.mark.torch("2.6-2.16")
def test_a_function_made_in_the_region_keeps_its_closure():
    def program(x):
        mode, offset = OnSine(), x * 2
        mode.change = lambda result, gain=3: result * gain + offset
        with mode:
            return x.sin()

    assert_compiles(program, (X,), (X + 1,))


def test_cross_ref_takes_its_options():
    def program(x):
        with CrossRefFakeMode(lambda op: op is badly_faked):
            y = badly_faked(x)
        with CrossRefFakeMode(ignore_op_fn=lambda op: False, check_strides=False):
            return badly_faked(y) + 1

    assert_compiles(program, (torch.rand(3, 4),))


class Refuse(OnSine):
    def change(self, result):
        raise ValueError("no sines")


def caught_outside(x):
    try:
        with Refuse():
            return x.sin()
    except ValueError:
        return x


def caught_inside(x):
    with Refuse():
        try:
            return x.sin()
        except ValueError:
            return x


@pytest.mark.parametrize("fn", [caught_outside, caught_inside])
def test_a_handler_that_would_miss_the_modes_error_declines(fn):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="could not catch"):
        whole(fn)(X)


STATE = types.ModuleType("mode_state")


class Slotted:
    __slots__ = ("count",)


SLOTTED = Slotted()


def count_by_name(name="count"):
    setattr(STATE, name, getattr(STATE, name) + 1)


def count_in_a_module():
    STATE.count += 1


def count_in_a_slot():
    SLOTTED.count += 1


@pytest.mark.parametrize("count", [count_by_name, count_in_a_module, count_in_a_slot])
def test_state_that_is_reached_indirectly_is_not_read(count):
    class Counting(OnSine):
        def change(self, result):
            count()
            return result

    def fn(x):
        with mode:
            x = x.sin()
        return x * (STATE.count + SLOTTED.count)

    mode, STATE.count, SLOTTED.count = Counting(), 0, 0
    with pytest.raises(torch._dynamo.exc.Unsupported, match="exists only at run time"):
        whole(fn)(X)
