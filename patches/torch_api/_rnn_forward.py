"""A twin of the `forward` of `nn.RNN`, `nn.GRU` and `nn.LSTM`. Imported at first use."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from . import _packing, _recurrent


def forward(self: Any, input: Any, hx: Any = None) -> Any:
    states = None if hx is None else list(hx) if self.mode == "LSTM" else [hx]
    output, states = (_packed if isinstance(input, PackedSequence) else _dense)(self, input, states)
    return output, tuple(states) if self.mode == "LSTM" else states[0]


def _dense(self: Any, input: torch.Tensor, states: Any) -> Any:
    if input.dim() not in (2, 3):
        raise ValueError(f"{self.mode}: the input has {input.dim()} dimensions, and needs 2 or 3")
    if input.dim() == 2:
        states = None if states is None else [state.unsqueeze(1) for state in states]
        output, states = _run(self, input.unsqueeze(1), None, 1, states)
        return output.squeeze(1), [state.squeeze(1) for state in states]
    steps = input.transpose(0, 1) if self.batch_first else input
    output, states = _run(self, steps, None, steps.size(1), states)
    return output.transpose(0, 1) if self.batch_first else output, states


def _packed(self: Any, input: Any, states: Any) -> Any:
    data, batch_sizes = input.data, input.batch_sizes
    order, inverse = input.sorted_indices, input.unsorted_indices
    batch = _packing.batch_of(input)
    if states is not None and order is not None:
        states = [state.index_select(1, order) for state in states]
    output, states = _run(self, data, batch_sizes, batch, states)
    if inverse is not None:
        states = [state.index_select(1, inverse) for state in states]
    return _packing.sequence(output, batch_sizes, order, inverse), states


def _run(self: Any, data: torch.Tensor, batch_sizes: Any, batch: int, states: Any) -> Any:
    self.check_input(data, batch_sizes)
    depth = self.num_layers * (2 if self.bidirectional else 1)
    widths = [self.proj_size or self.hidden_size] + ([self.hidden_size] if self.mode == "LSTM" else [])
    if states is None:
        states = [data.new_zeros(depth, batch, width) for width in widths]
    if len(states) != len(widths):
        raise RuntimeError("lstm expects two hidden states")
    for place, width in enumerate(widths):
        state = states[place]
        if state.dim() != 3 or state.size(0) != depth or state.size(2) != width:
            raise RuntimeError("the hidden state does not have the size that the module expects")
        torch._check(state.size(1) == batch)
    # By name, because a parametrization or a functional call may have replaced the module's cached list.
    weights = [getattr(self, name) for name in self._flat_weights_names]
    options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
    results = _recurrent.run(self.mode, [data, *states, *weights], batch_sizes, *options)
    return results[0], list(results[1:])
