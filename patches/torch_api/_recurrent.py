"""Eager's recurrent kernels as one operator. Imported at first use.

Stock's `allow_rnn` unrolls the time steps, so each length compiles again, slowly, and cuDNN is lost. Here the
forward operator keeps eager's autograd graph on a carrier tensor, and the backward operator runs it.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, nodes, variables
from dynamo_polyfills.hooks.operators import define
from dynamo_polyfills.hooks.variables import Variable

from ._operators import carrier, emit_opaque, recording, serial, unload


def _kernel(mode: str, values: Any, batch_sizes: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """`values` holds the input, the one or two states, and the weights."""
    packing = () if batch_sizes is None else (batch_sizes,)
    state, weights = (values[1:3], values[3:]) if mode == "LSTM" else (values[1], values[2:])
    layout = () if packing else (False,)
    return getattr(torch, mode.lower())(values[0], *packing, state, weights, *options, *layout)


def _forward(mode: str, values: Any, batch_sizes: Any, wanted: Any, borrowed: Any, *rest: Any) -> Any:
    autocast, _, _, *options = rest
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast(values[0].device.type, autocast, enabled=autocast is not None))
        if not any(wanted):
            return [*(t.contiguous() for t in _kernel(mode, values, batch_sizes, *options)), carrier()]
        stack.enter_context(recording())
        # The graph reuses its buffers, so autograd must hold none of them.
        values = [
            (value.detach().clone() if copy else value.detach()).requires_grad_(bool(flag))
            for value, flag, copy in zip(values, wanted, borrowed, strict=True)
        ]
        results = _kernel(mode, values, None if batch_sizes is None else batch_sizes.clone(), *options)
    copies = [result.detach().clone(memory_format=torch.contiguous_format) for result in results]
    return [*copies, carrier((results, [value for value in values if value.requires_grad]))]


def _fake_forward(mode: str, values: Any, batch_sizes: Any, wanted: Any, borrowed: Any, *rest: Any) -> Any:
    _, dtypes, _, *_, bidirectional = rest
    states = values[1:3] if mode == "LSTM" else values[1:2]
    sizes = [(*values[0].shape[:-1], values[1].shape[-1] * (1 + bidirectional)), *(s.shape for s in states)]
    results = [
        values[0].new_empty(size, dtype=getattr(torch, name))
        for size, name in zip(sizes, dtypes.split(), strict=True)
    ]
    return [*results, torch.empty(1, dtype=torch.uint8, device="cpu")]


def _backward(tape: torch.Tensor, grads: Any, like: Any) -> list[torch.Tensor]:
    results, values = unload(tape)
    with recording():
        found = torch.autograd.grad(results, values, grads, retain_graph=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


# Activation checkpointing looks at `place` to learn whose random state to save.
_rnn = define(
    "rnn(Tensor place, str mode, Tensor[] values, Tensor? batch_sizes, int[] wanted, int[] borrowed, "
    "ScalarType? autocast, str dtypes, int serial, bool bias, int layers, float dropout, bool train, "
    "bool bidirectional) -> Tensor[]",
    lambda place, *args: _forward(*args),
    lambda place, *args: _fake_forward(*args),
    pure=False,
    random=True,
)
_rnn_backward = define(
    "rnn_backward(Tensor tape, Tensor[] grads, Tensor[] like) -> Tensor[]",
    _backward,
    lambda tape, grads, like: [value.new_empty(value.shape) for value in like],
    pure=False,
)


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mode: str, batch_sizes: Any, wanted: Any, rest: Any, *values: Any) -> Any:
        *results, ctx.tape = _rnn(values[0], mode, values, batch_sizes, wanted, *rest)
        ctx.wanted, ctx.like = wanted, [v.detach() for v, flag in zip(values, wanted, strict=True) if flag]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        found = iter(_rnn_backward(ctx.tape, grads, ctx.like))
        return None, None, None, None, *(next(found) if flag else None for flag in ctx.wanted)


@nodes.only_computes
def recurrent(mode: str, values: Any, batch_sizes: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    wanted = [int(value.requires_grad and torch.is_grad_enabled()) for value in values]
    return _Recurrent.apply(mode, batch_sizes, wanted, rest, *values)


def run(mode: str, values: list[torch.Tensor], batch_sizes: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """What the twins call. `trace` takes its place."""
    return _kernel(mode, values, batch_sizes, *options)


def _result_types(mode: str, fakes: list[Any], packed: bool, *options: Any) -> str:
    """Under autocast they depend on the kernel that torch picks, so run one step of it."""
    if not torch.is_autocast_enabled(fakes[0].device.type):
        return " ".join([str(fakes[0].dtype).removeprefix("torch.")] * (3 if mode == "LSTM" else 2))
    states = 2 if mode == "LSTM" else 1
    sizes = [(*(1,) * (fakes[0].dim() - 1), fakes[0].shape[-1])]
    sizes += [(state.shape[0], 1, state.shape[2]) for state in fakes[1 : 1 + states]]
    sizes += [weight.shape for weight in fakes[1 + states :]]
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        values = [
            torch.zeros(list(map(int, size)), dtype=fake.dtype, device=fake.device)
            for size, fake in zip(sizes, fakes, strict=True)
        ]
        bias, layers, _, *flags = options
        steps = torch.ones(1, dtype=torch.int64, device="cpu") if packed else None
        results = _kernel(mode, values, steps, bias, layers, 0.0, *flags)
    return " ".join(str(result.dtype).removeprefix("torch.") for result in results)


def trace(call: calls.Call) -> Variable:
    mode, values, batch_sizes, *options = call.args
    known = [torch._dynamo.utils.guard_if_dyn(option) for option in options]
    items = [item.realize() for item in values.items]
    fakes = list(map(variables.example, items))
    device = fakes[0].device.type
    packed = not batch_sizes.is_python_constant()
    rest = (
        tuple(int(item.as_proxy().node.op != "placeholder" or item.source is None) for item in items),
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        _result_types(mode.as_python_constant(), fakes, packed, *known),
    )
    constants = [*map(variables.constant, rest), serial(call.tx), *map(variables.constant, known)]
    return emit_opaque(call.tx, recurrent, mode, values, batch_sizes, *constants)
