import pytest
import torch
from torch import distributions, nn
from torch.nn.utils import parametrizations, parametrize

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.arange(6.0).view(2, 3)


class Table(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.table = nn.Buffer(torch.ones(3), persistent=persistent)

    def forward(self, x):
        self.table = self.table.to(x.dtype)
        return x + self.table


class Regrown(Table):
    def forward(self, x):
        self.table = nn.Buffer(self.table * 2, persistent=False)
        return x + self.table


@pytest.mark.parametrize("kind", [Table, Regrown])
@pytest.mark.parametrize("persistent", [True, False])
def test_buffer_reassigned(kind, persistent):
    def scenario(wrap):
        model = kind(persistent)
        step = wrap(model)
        return step(X), step(X.double()), dict(model.state_dict()), dict(model.named_buffers())

    assert_scenario(scenario)


@pytest.mark.parametrize(
    "move",
    [
        lambda model, x: model.to(torch.float32),
        lambda model, x: model.to(device=x.device, dtype=x.dtype),
        lambda model, x: model.to(x),
        lambda model, x: model.float().cpu(),
    ],
)
def test_module_moved_to_where_it_is(move):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    assert_compiles(lambda x: move(model, x)(x), (X,))


@pytest.mark.torch("2.5-2.11")
def test_a_real_conversion_of_parameters_is_declined():
    layer = nn.Linear(3, 3)
    compiled = torch.compile(lambda x: layer.to(x.dtype)(x), fullgraph=True, backend="aot_eager")
    compiled(X)
    with pytest.raises(Exception, match="Convert it before"):
        compiled(X.double())


@pytest.mark.parametrize(("kind", "size"), [(nn.BatchNorm1d, (4, 3)), (nn.BatchNorm2d, (2, 3, 2, 2))])
def test_cumulative_batch_norm(kind, size):
    assert_compiles(kind(3, momentum=None), *[(torch.randn(size, requires_grad=True),) for _ in range(3)])


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_cached_parametrization(norm):
    def scenario(wrap):
        torch.manual_seed(0)
        layer = norm(nn.Linear(3, 3))

        def fn(x):
            with parametrize.cached():
                return layer(layer(x))

        step = wrap(fn)
        return step(X), step(-X), layer

    assert_scenario(scenario)


def test_transformer_with_causal_and_other_masks():
    model = nn.Transformer(4, 2, 1, 1, 4, dropout=0.0)
    x, causal = torch.rand(3, 2, 4), nn.Transformer.generate_square_subsequent_mask(3)
    assert_compiles(lambda x, mask: model(x, x, mask, mask), (x, causal), (x, torch.rand(3, 3)))


@pytest.mark.torch("2.8-2.16")
def test_distributions_validate_on_every_call():
    def fn(probs):
        chosen = distributions.Categorical(probs=probs, validate_args=True).log_prob(torch.tensor(1))
        return chosen + distributions.Normal(probs, probs, validate_args=True).log_prob(probs + 1)

    assert_compiles(fn, (X[1],), (X[1] * 2,))
    with pytest.raises((ValueError, RuntimeError), match="Expected parameter"):
        torch.compile(fn, fullgraph=True, backend="aot_eager")(X[0] - 0.5)
