import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_same, assert_scenario


def steps(*size):
    return torch.randn(*size, 4, requires_grad=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, batch_first=True),
        lambda: nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2),
        lambda: nn.GRU(4, 3, 2, dropout=0.5, bias=False),
        lambda: nn.RNN(4, 3, nonlinearity="relu"),
    ],
)
def test_modules(make):
    assert_compiles(make(), (steps(3, 2),), (steps(3),))


def test_given_state_and_flatten_parameters():
    gru, lstm = nn.GRU(4, 4), nn.LSTM(4, 4)

    def fn(x, state):
        gru.flatten_parameters()
        output, hidden = gru(x, hx=state)
        return lstm(output * gru.hidden_size, (hidden, state))

    assert_compiles(fn, (steps(3, 2), steps(1, 2)))


def test_one_graph_serves_every_length():
    lstm = nn.LSTM(4, 3)
    compiled = torch.compile(lambda x: lstm(x)[0], fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(steps(5, 2))
    with torch._dynamo.config.patch(error_on_recompile=True):
        x = steps(9, 6)
        assert_same(compiled(x), lstm(x)[0])


def test_two_calls_get_different_dropout():
    gru = nn.GRU(4, 3, 2, dropout=0.5)
    assert_compiles(lambda x: gru(x)[0] - gru(x)[0], (steps(3, 2),))


def test_inside_a_checkpoint():
    gru = nn.GRU(4, 3, 2, dropout=0.5)
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_compiles(lambda x: checkpoint(lambda y: gru(y)[0], x, use_reentrant=False), (steps(3, 2),))


def test_parametrized_weight():
    gru = parametrizations.weight_norm(nn.GRU(4, 3), "weight_hh_l0")
    assert_compiles(lambda x: gru(x), (steps(3, 2),))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes(mode):
    gru, x = nn.GRU(4, 3), torch.randn(3, 2, 4)

    def scenario(wrap):
        with mode():
            return wrap(lambda x: gru(x))(x)

    assert_scenario(scenario)


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, ordered=False, total_length=None):
        super().__init__()
        self.rnn, self.head = kind(4, 3, batch_first=True, bidirectional=True), nn.Linear(6, 2)
        self.ordered, self.total_length = ordered, total_length

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=self.ordered)
        output, state = self.rnn(packed)
        padded, lengths = pad_packed_sequence(output, True, -1.0, self.total_length)
        return self.head(padded), state, lengths


@pytest.mark.parametrize("total_length", [None, 6])
def test_packed_sequences(total_length):
    calls = [(steps(3, 5), torch.tensor(lengths)) for lengths in ([2, 5, 3], [1, 1, 1])]
    assert_compiles(Tagger(total_length=total_length), *calls)


def test_sorted_lengths_in_a_list():
    assert_compiles(Tagger(nn.GRU, ordered=True, total_length=5), (steps(3, 5), [4, 2, 2]))


def test_packed_sequence_in_and_out():
    lstm = nn.LSTM(4, 3)
    packed = pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    assert_scenario(lambda wrap: wrap(lambda p: lstm(p))(packed))
    assert_compiles(lambda a, b: pack_sequence([a, b], enforce_sorted=False), (steps(2), steps(3)))


def test_bad_lengths_raise_eagers_error():
    compiled = torch.compile(Tagger(ordered=True, total_length=5), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="sorted in decreasing order"):
        compiled(steps(2, 5), torch.tensor([1, 2]))


def test_any_lengths():
    tagger = Tagger(total_length=5)
    compiled = torch.compile(tagger, fullgraph=True, backend="aot_eager")

    @given(st.lists(st.integers(1, 5), min_size=3, max_size=3))
    def check(lengths):
        x = steps(3, 5)
        assert_same(compiled(x, torch.tensor(lengths)), tagger(x, torch.tensor(lengths)))

    check()


def test_export_holds_stock_operators():
    program = assert_exports(nn.GRU(4, 3), (torch.randn(2, 2, 4),), strict=True)
    assert "dynamo_polyfills" not in program.graph_module.code


@pytest.mark.slow
def test_inductor():
    assert_compiles(Tagger(total_length=5), (steps(3, 5), torch.tensor([2, 5, 3])), backend="inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("autocast", [False, True])
def test_cuda(backend, autocast):
    model, x = Tagger(total_length=5).cuda(), torch.randn(3, 5, 4, device="cuda")

    def scenario(wrap):
        own = copy.deepcopy(model)
        own.rnn.flatten_parameters()
        with torch.autocast("cuda", enabled=autocast):
            _, (hidden, _), _ = wrap(own)(x, torch.tensor([2, 5, 3]))
        return hidden, torch.autograd.grad(hidden.sum(), list(own.rnn.parameters()))

    assert_scenario(scenario, backend=backend)
