"""Dynamo refuses `nn.RNN`, `nn.GRU` and `nn.LSTM`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from dynamo_polyfills.hooks import calls, fixes, retry, variables
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _stock_operators() -> Iterator[Undo]:
    yield fixes.setting(allow_rnn=True)
    # It moves the weights into one block of memory and changes no value.
    yield calls.intercept(nn.RNNBase.flatten_parameters, lambda call: variables.constant(None))


def changes() -> Iterator[Undo]:
    from . import _packing, _recurrent, _rnn_forward

    yield from _stock_operators()
    yield _packing.install()
    yield calls.intercept(_recurrent.run, _recurrent.trace)
    for kind in (nn.RNN, nn.GRU, nn.LSTM):
        yield calls.redirect(kind.forward, _rnn_forward.forward)


def _concerned(failure: retry.Failure) -> bool:
    # From 2.14 the module becomes a placeholder that fails in many ways when it is used.
    return failure.mentions("RNN, GRU", "DelayGraphBreakVariable", "UnknownVariable")


def apply() -> Iterator[Undo]:
    yield fixes.when(lambda f: _concerned(f) and not f.export, "calling eager's recurrent kernels", changes)
    yield fixes.when(lambda f: _concerned(f) and f.export, "turning on allow_rnn", _stock_operators)


def probe() -> None:
    lstm = nn.LSTM(2, 2)
    assert_compiles(lambda x: lstm(x), (torch.rand(3, 1, 2),))


PATCH = Patch(
    id="torch_api.rnn",
    summary="Run `nn.RNN`, `nn.GRU` and `nn.LSTM` with eager's kernels, at any length",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
