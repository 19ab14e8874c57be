import pytest
import torch

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.arange(8.0)


def test_inference_mode_is_guarded():
    def scenario(wrap):
        step = wrap(lambda x: x + torch.is_inference_mode_enabled())
        return [mode()(step)(X) for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode)]

    assert_scenario(scenario)


def test_inference_mode_entered_inside():
    def fn(x):
        with torch.inference_mode():
            inside, made, view = torch.is_inference_mode_enabled(), x + 1, x[1:]
        return x + 1, inside, torch.is_inference_mode_enabled(), made.is_inference(), view.is_inference()

    assert_scenario(lambda wrap: wrap(fn)(X))


def test_inference_tensors():
    with torch.inference_mode():
        frozen = X.clone()

    def scenario(wrap):
        step = wrap(lambda x: (x + x.is_inference(), torch.is_inference(x * 2)))
        return step(X), step(frozen), torch.inference_mode()(step)(X)

    assert_scenario(scenario)


@pytest.mark.parametrize(
    "question",
    [
        lambda x, y: x.data_ptr() % 16 == 0,
        lambda x, y: x[1:].data_ptr() & 7,
        lambda x, y: (x * 2)[1:].data_ptr() % 16,
        lambda x, y: x.data_ptr() == y.data_ptr(),
        lambda x, y: x.data_ptr() != (x + 1).data_ptr(),
        lambda x, y: x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr(),
        lambda x, y: y.untyped_storage().nbytes(),
        lambda x, y: y.untyped_storage().size(),
        lambda x, y: x.is_set_to(y) + x.is_shared(),
    ],
)
def test_addresses(question):
    pairs = [(X[:4], torch.ones(4)), (X[1:5], torch.ones(4)), (X[:4], X[:4]), (X[:4], X[4:])]

    def scenario(wrap):
        step = wrap(lambda x, y: x + question(x, y))
        return [step(*pair) for pair in pairs]

    assert_scenario(scenario)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_products(layout):
    def fn(matrix, x):
        return (
            torch.sparse.mm(matrix, x).relu(),
            matrix @ x / matrix.size(0),
            matrix.t().mm(x[: matrix.shape[0]]),
        )

    def scenario(wrap):
        torch.manual_seed(0)
        step, x = wrap(fn), torch.randn(4, 2, requires_grad=True)
        results = [step(torch.randn(3, 4).relu().to_sparse(layout=layout), x) for _ in range(2)]
        return results, torch.autograd.grad(sum(part.square().sum() for part in results[1]), x)

    assert_scenario(scenario)


def test_a_trainable_sparse_matrix_is_declined():
    matrix = torch.eye(2).to_sparse().requires_grad_()
    with pytest.raises(Exception, match="does not require grad"):
        torch.compile(lambda x: torch.sparse.mm(matrix, x), fullgraph=True, backend="aot_eager")(torch.eye(2))


@pytest.mark.slow
def test_sparse_product_under_inductor():
    matrix = torch.eye(3).roll(1, 0).to_sparse()
    assert_compiles(
        lambda x: (matrix @ x.sin()).relu(), (torch.rand(3, 2, requires_grad=True),), backend="inductor"
    )
