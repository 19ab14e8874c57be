import math

import pytest
import torch
import torch._dynamo.testing

from dynamo_polyfills.probing import assert_compiles
from tests.patches.python.programs import ROWS, X, expressions, whole

np = pytest.importorskip("numpy")

test_uses = expressions(
    lambda x: x.repeat(int(round(np.ceil(x.shape[0] / 2)))),
    lambda x: x + 1 if 32 % np.lcm(8, 8) else x - 1,
    lambda x: (int(np.prod(x.shape)), float(np.sqrt(2)), math.ceil(np.log2(5)), bool(np.gcd(2, 4) > 2)),
    lambda x: ([n for n in range(np.lcm(2, 3)) if n], ["a", "b"][np.argmax([1, 2])], not np.sqrt(4)),
    lambda x: (np.linspace(0, 1, 3).tolist(), np.cumsum([1, 2])[-1].item(), (np.sqrt(4) > 1 and 3)),
)


@whole(*ROWS, dynamic=True)
def test_dynamic_sizes(x):
    return x.repeat(int(np.ceil(x.shape[0] / 2)), 1)


def test_an_array_that_was_written_to_is_not_taken_for_new():
    def fn(x):
        sizes = np.array([1, 2])
        sizes[:1][0] = 0
        return x + 1 if sizes[0] else x - 1

    assert_compiles(fn, (X,), fullgraph=False)


def test_a_foreach_write_to_an_array_is_seen():
    def fn(x):
        sizes = np.array([0, 2])
        torch._foreach_add_([torch.from_numpy(sizes)], 1)
        return x + 1 if sizes[0] else x - 1

    assert_compiles(fn, (X,), fullgraph=False)


def test_values_from_tensors_are_not_fixed():
    assert_compiles(lambda x: x + 1 if np.sum(x.numpy()) > 0 else x - 1, (X,), (-X,), fullgraph=False)


def test_a_size_that_stock_keeps_dynamic_stays_so(revert):
    def graphs():
        torch._dynamo.reset()
        counter = torch._dynamo.testing.CompileCounter()
        fn = torch.compile(
            lambda x: x * float(np.sqrt(x.shape[0])), backend=counter, dynamic=True, fullgraph=True
        )
        for args in ROWS:
            fn(*args)
        return counter.frame_count

    patched = graphs()
    revert()
    try:
        assert patched == graphs()
    except torch._dynamo.exc.TorchDynamoException:
        assert patched == len(ROWS)


@pytest.mark.torch("2.6-2.16")
def test_integers_become_the_floats_that_numpy_makes():
    def fn(span):
        first, last = span.numpy()
        roots = np.sqrt(span.numpy()), np.exp(span.to(torch.int16).numpy()), span.numpy() // 2
        weights = [1 - (first - index) / last for index in range(first)]
        return torch.tensor(weights), [torch.from_numpy(root) for root in roots], int(np.ceil(np.sqrt(5)))

    assert_compiles(fn, (torch.tensor([2, 5]),))


@pytest.mark.torch("2.6-2.16")
def test_a_numpy_scalar_leaves_the_dtype_to_the_tensor():
    def fn(x):
        x = x + 1 if x.sum() > 0 else x - 1
        root = np.sqrt(3)
        return x.sum() / root, x.long() / root, x.double().sum() / root, x.sum() * np.array(2.0)

    assert_compiles(fn, (X,))
