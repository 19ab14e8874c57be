import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dynamo_polyfills
from dynamo_polyfills.probing import assert_compiles, assert_same

pytestmark = pytest.mark.torch("2.6-2.16")
X = torch.arange(12.0).view(6, 2)
NUMBERS = [(X, torch.tensor([n, 0])) for n in (2, 1, 2, 0)]


@pytest.fixture
def alone(revert):
    """The other patches would handle many of these programs first."""
    revert()
    dynamo_polyfills.apply("values.specialise")


READS = {
    "none or tensor": lambda x, n: None if n > 1 else x + 1,
    "or gives its operand": lambda x, n: n or x,
    "not": lambda x, n: [x + 1] * (not n),
    "int": lambda x, n: (x + 1, str(int(n))),
    "range": lambda x, n: [x + i for i in range(n)],
    "item": lambda x, n: [x + i for i in range(n.item())],
    "list index": lambda x, n: [x + 1, None, "text"][n],
    "list repeat": lambda x, n: [x + 1] * (n + 1),
    "view": lambda x, n: list(x.view(n + 1, -1)),
    "slice": lambda x, n: list(x[: n + 1] * 2),
    "nonzero": lambda x, n: (x[:, 0] > n * 2).nonzero()[:, 0].tolist(),
    "key": lambda x, n: [{"0": x + 1, "1": None, "2": x - 1}[f"{i}"] for i in torch.arange(n + 1)],
    "mask": lambda x, n: [row * 2 for row in x[x[:, 0] > n * 2]],
}


@pytest.mark.parametrize("fn", READS.values(), ids=READS)
def test_ways_to_read_a_value(alone, fn):
    assert_compiles(lambda x, counts: fn(x, counts.sum()), *NUMBERS)


def grid_positions(x, grid):
    rows = [torch.arange(h)[:, None].expand(-1, w).flatten() for h, w in grid]
    return torch.cat([part.mean(0) for part in x.split(grid.prod(1).tolist())]), torch.cat(rows)


def test_sizes_in_a_tensor_with_gradients():
    x = X.clone().requires_grad_()
    assert_compiles(grid_positions, (x, torch.tensor([[1, 2], [2, 2]])), (x, torch.tensor([[3, 1], [1, 3]])))


def test_a_size_is_taken_without_running_what_it_measures():
    def fn(x, amounts):
        padded = F.pad(F.dropout(x), (0, amounts.sum().item()))
        return padded * 2, None if padded.shape[1] > 3 else x

    assert_compiles(fn, *NUMBERS)


def drop_mask(x, keep):
    mask = None if keep.all() else keep[None]
    return F.scaled_dot_product_attention(x[None], x[None], x[None], attn_mask=mask)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"backend": "inductor"}])
def test_one_variant_for_each_truth(options):
    with torch._dynamo.config.patch(cache_size_limit=2):
        assert_compiles(drop_mask, *((X, torch.arange(6) < n) for n in (6, 2, 3, 6, 4)), **options)


def test_a_miss_comes_before_every_effect():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.log = nn.BatchNorm1d(2), []

        def forward(self, x, n):
            n.add_(1)
            view = n[:1]
            view[0] = view[0] * 2
            self.seen = self.norm(x)
            return {"small" if (self.seen[0, 0] + n[0]) < 2 else "large": x + n}, n.tolist() * int(n[0])

    assert_compiles(Counting(), *((X, torch.tensor([n, 0])) for n in (0, 2, 0, 2)))


def test_a_variant_that_raises_does_so_as_in_eager():
    limit = 1

    def fn(x, n, log, *rest, scale=2, **options):
        x.mul_(scale)
        log.append("scaled")
        if n.sum() > limit:
            raise ValueError(f"{n.sum()} is too many")
        return x + 1

    assert_compiles(fn, *((x, n, []) for x, n in NUMBERS[1:]))


def test_autocast_is_seen_and_restored():
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return {True: x + 1, False: None}[bool((x @ x.T).sum() == 1)]

    assert_compiles(fn, *((torch.tensor([[value]]),) for value in (1.001, 2.0, 1.001)))
    assert not torch.is_autocast_enabled("cpu")


def test_a_value_that_keeps_changing_ends_in_a_message():
    def fn(x, n):
        return x + 1, "a" * int(n.sum())

    compiled = torch.compile(fn, fullgraph=True, backend="eager")
    with (
        torch._dynamo.config.patch(cache_size_limit=3),
        pytest.raises(Exception, match="keep changing") as caught,
    ):
        for n in range(5):
            assert_same(compiled(X, torch.tensor([n, 0])), fn(X, torch.tensor(n)))
    assert n == 3 and f"{__file__}:{fn.__code__.co_firstlineno + 1}" in str(caught.value)


def test_a_random_value_is_declined():
    state = torch.get_rng_state()
    report = dynamo_polyfills.cross_check(lambda x: None if torch.rand(()) < 0.5 else x + 1, X)
    assert "depends on random numbers" in str(report.compile_error)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("strict", [True, False])
def test_export_declines(strict):
    class Model(nn.Module):
        def forward(self, x, keep):
            return drop_mask(x, keep)

    with pytest.raises(Exception, match="(?i)data.dependent|control flow"):
        torch.export.export(Model(), (X, torch.arange(6) < 2), strict=strict)


@given(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=2), min_size=2, max_size=3))
def test_any_sequence_of_values_matches_eager(values):
    def fn(x, sizes):
        sizes[0] += 1
        return {size: x[:size].sum() for size in sizes.tolist()}

    assert_compiles(fn, *((X, torch.tensor(sizes)) for sizes in values), backend="eager")


class Padded(torch.nn.Module):
    def __init__(self, counts=False):
        super().__init__()
        self.counts = counts
        self.register_buffer("stride", torch.tensor(4))

    def forward(self, x):
        y = torch.nn.functional.pad(x, (0, -x.shape[0] % self.stride))
        if self.counts:
            self.stride += 1
        return y * 2


def graphs_of(model):
    graphs = []
    return graphs, torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)


@pytest.mark.torch("2.8-2.16")
def test_sizes_from_a_modules_buffers_are_fixed_until_they_keep_changing():
    model, x = Padded(), torch.ones(5)
    graphs, compiled = graphs_of(model)
    for stride in range(4, 16):
        model.stride.fill_(stride)
        assert torch.equal(compiled(x), model(x))
    (result,) = graphs[0].graph.find_nodes(op="output")[0].all_input_nodes
    assert type(result.meta["example_value"].shape[0]) is int
    assert len(graphs) == 3


@pytest.mark.torch("2.8-2.16")
def test_a_size_from_a_buffer_that_counts_is_not_fixed():
    reference, (graphs, compiled) = Padded(counts=True), graphs_of(Padded(counts=True))
    for _ in range(4):
        assert torch.equal(compiled(torch.ones(5)), reference(torch.ones(5)))
    assert len(graphs) == 1


@pytest.mark.torch("2.7-2.16")
def test_a_branch_that_the_backend_rejects_is_specialised():
    def without_cond(graph, _):
        if graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            raise NotImplementedError("this backend has no cond")
        return graph

    def program(x):
        return x.cumsum(0) if x.sum() > 0 else x - 1

    compiled = torch.compile(program, fullgraph=True, backend=without_cond)
    for x in (torch.ones(2), -torch.ones(2)):
        assert torch.equal(compiled(x), program(x))


WRITES = {
    "foreach": lambda state: torch._foreach_add_([state], 1),
    "data": lambda state: state.data.add_(1),
    "batch norm": lambda state: torch.nn.functional.batch_norm(
        torch.full((2, 1), 20.0), state, torch.ones(1), training=True
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_value_is_read_after_the_writes_before_it(name):
    write = WRITES[name]

    def program(x, state):
        write(state)
        extra = None if state[0] > 0.5 else x
        return x + 1 if extra is None else extra * 5

    assert_compiles(program, *((X, torch.tensor([start])) for start in (0.0, -9.0, 0.0)))


def test_a_guard_does_not_run_a_custom_operator_in_an_arm():
    @torch.library.custom_op("values::in_an_arm", mutates_args=())
    def in_an_arm(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    in_an_arm.register_fake(torch.empty_like)

    def program(x):
        y = torch.cond(x.sum() > 0, lambda x: in_an_arm(x), lambda x: x.clone(), (x,))
        return None if (y > 0).all() else y

    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="may have side effects"):
        torch.compile(program, fullgraph=True, backend="eager")(X)


def test_a_parameter_that_only_the_guard_reads_keeps_its_hooks_quiet():
    gate, weight, calls = torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.ones(1)), []
    gate.register_hook(calls.append)

    def program(x):
        extra = None if gate[0] > 0 else x
        return x * weight if extra is None else extra

    torch.compile(program, fullgraph=True, backend="aot_eager")(X).sum().backward()
    assert not calls and weight.grad is not None
