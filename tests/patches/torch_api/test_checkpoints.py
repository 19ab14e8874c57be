"""Activation checkpoints that draw random numbers or touch outside state."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from dynamo_polyfills.probing import assert_compiles

X = torch.arange(8.0, requires_grad=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_dropout_keeps_its_mask_for_the_backward_pass(backend):
    def program(x):
        return checkpoint(lambda x: F.dropout(x.sin(), 0.5), x, use_reentrant=False) + torch.rand(8)

    assert_compiles(program, (X,), (X,), backend=backend)


@pytest.mark.torch("2.6-2.16")
def test_a_write_that_is_taken_back_is_seen_inside_only():
    state = type("State", (), {})()
    state.gains = None

    def layer(x):
        previous, state.gains = state.gains, {"inner": x * 2}
        try:
            return x.sin() * state.gains["inner"]
        finally:
            state.gains = previous

    def program(x):
        for _ in range(2):
            x = checkpoint(layer, x, use_reentrant=False)
        return x, state.gains

    assert_compiles(program, (X,))
    assert state.gains is None


@pytest.mark.torch("2.6-2.16")
def test_a_write_that_stays_is_declined():
    state = type("State", (), {})()
    state.last = None

    def layer(x):
        state.last = [1]
        return x.sin()

    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="leaves `last` changed"):
        torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="eager")(X)
