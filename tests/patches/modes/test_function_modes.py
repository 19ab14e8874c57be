import operator

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from dynamo_polyfills import releases
from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_scenario

X = torch.tensor([0.5, 1.0, 2.0])


class Scale(TorchFunctionMode):
    def __init__(self, target, factor=2.0, *, shift=0.0):
        super().__init__()
        self.target, self.factor, self.shift, self.hits = target, factor, shift, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is self.target:
            self.hits += 1
            return result * self.factor + self.shift
        return result


class Swap(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.mul if func is torch.add else func)(*args, **(kwargs or {}))


class Tracked(Swap):
    depth = 0

    def __enter__(self):
        self.depth += 1
        super().__enter__()
        return self.depth

    def __exit__(self, *error):
        self.depth += 10
        return super().__exit__(*error)


class Names(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


def swapped(x):
    with Swap():
        y = torch.add(x, 3)
    return torch.add(y, 1)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"backend": "eager"}])
def test_a_mode_applies_inside_its_block_only(options):
    assert_compiles(swapped, (X.clone().requires_grad_(),), (torch.ones(5),), **options)


def test_strict_export():
    assert_exports(swapped, (X,), strict=True)


def test_arguments_and_state():
    def program(x):
        with Scale(torch.sin, 3.0, shift=1.0) as mode:
            y = torch.sin(torch.sin(x))
        return y * mode.hits, mode

    assert_scenario(lambda wrap: [(y, mode.hits) for y, mode in map(wrap(program), (X, X))])


def test_the_inner_mode_goes_first():
    def program(x):
        with Scale(torch.mul, shift=1.0), Swap():
            return torch.add(x, 3)

    assert_compiles(program, (X,))


def test_a_mode_made_outside_keeps_its_state():
    def scenario(wrap):
        mode = Scale(torch.sin)

        def program(x):
            with mode as bound:
                return torch.sin(x), bound is mode

        run = wrap(program)
        return run(X), run(X), mode.hits

    assert_scenario(scenario)


@pytest.mark.parametrize("outside", [False, True])
def test_own_enter_and_exit(outside):
    def scenario(wrap):
        made = Tracked()

        def program(x):
            mode = made if outside else Tracked()
            with mode as depth:
                x = torch.add(x, 3)
            return torch.add(x, depth), mode.depth

        return wrap(program)(X), made.depth

    assert_scenario(scenario)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_across_a_graph_break(backend):
    def program(x):
        with Scale(torch.sin) as mode:
            x = torch.sin(x)
            torch._dynamo.graph_break()
            x = torch.sin(x)
        return torch.sin(x), mode.hits

    assert_compiles(program, (X,), (X,), fullgraph=False, backend=backend)
    assert torch._C._len_torch_function_stack() == 0


CALLS = {
    "function": lambda x: torch.cat([x, x], dim=0),
    "method": lambda x: x.sum(dim=0),
    "functional": lambda x: F.relu(F.linear(x, x)),
    "operator": lambda x: -(x + x) * 2 / x,
    "reflected": lambda x: 2 / (1 - 3 * x),
    "power": lambda x: 2 ** (x**2),
    "comparison": lambda x: (x > 1) & (x != 2),
    "index": lambda x: x[1:],
    "in place": lambda x: operator.iadd(x.clone(), 1),
    "store": lambda x: x.clone().__setitem__(0, 1.0),
    "factory": lambda x: (torch.arange(3), torch.zeros_like(x), torch.tensor([1.0]), torch.eye(2)),
    "new": lambda x: x.new_ones(2),
    "aten": lambda x: torch.ops.aten.sin.default(x),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_mode_sees_what_it_sees_in_eager(call):
    if call in ("reflected", "power") and releases.current() == (2, 15):
        pytest.skip("this release traces `__name__` of any wrapped function as that of its wrapper")

    def program(x):
        with Names() as mode:
            y = CALLS[call](x)
        return y, mode.seen

    assert_compiles(program, (X,))


def test_a_mode_changes_the_operands_of_an_operator():
    class Doubled(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.add, torch.Tensor.sub):
                return func(args[0], args[1] * 2)
            return func(*args, **(kwargs or {}))

    def program(x):
        with Doubled():
            return (x + 1).sub(x)

    assert_compiles(program, (X,))
    assert_exports(program, (X,), strict=True)


def test_a_mode_reaches_into_modules():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def forward(self, x):
            with Scale(F.linear):
                return self.layer(x)

    assert_compiles(Model(), (X,))


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.lists(st.tuples(st.sampled_from([torch.sin, torch.cos]), st.integers(2, 4)), max_size=3))
def test_any_nesting(layers):
    def program(x, layers):
        if not layers:
            return torch.sin(torch.cos(x))
        with Scale(*layers[0], shift=0.5):
            return torch.cos(program(x, layers[1:]))

    assert_compiles(lambda x: program(x, layers), (X,), backend="eager")


def test_device_block():
    def program(x):
        with torch.device("meta") as device:
            made = [torch.ones(2), torch.randn(2), torch.arange(3), torch.tensor([1.0]), torch.eye(2)]
            made += [torch.zeros(2, device="cpu"), torch.zeros_like(x), x.new_ones(2)]
            with x.device:
                made.append(torch.full((2,), 1.0))
            made.append(torch.linspace(0, 1, 3, device=None))
        return x + torch.ones(3), device, [tensor.device for tensor in made]

    assert_compiles(program, (X,))


def test_device_block_follows_its_argument():
    def program(x, device):
        with device:
            return x + 1, torch.empty(2).device

    assert_compiles(program, (X, torch.device("meta")), (X, torch.device("cpu")))


def test_device_block_exports():
    def program(x):
        with torch.device("meta"):
            on_meta = torch.ones(3).is_meta
        return x + on_meta

    assert_exports(program, (X,), strict=True)


@pytest.mark.torch("2.8-2.16")
def test_default_device_inside_a_block():
    def program(x):
        with torch.device("meta"):
            return x + 1, torch.get_default_device()

    assert_compiles(program, (X,))


def test_device_block_across_a_graph_break():
    def program(x):
        with torch.device("meta"):
            first = torch.ones(2)
            torch._dynamo.graph_break()
            second = torch.ones(2)
        return x + 1, first.device, second.device, torch.ones(2).device

    assert_compiles(program, (X,), fullgraph=False)


@pytest.mark.gpu
def test_device_block_on_cuda():
    def program(x):
        with torch.device("cuda"):
            return x + torch.arange(3)

    assert_compiles(program, (X.cuda(),), backend="inductor")
