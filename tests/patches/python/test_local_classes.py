import pytest
import torch

from dynamo_polyfills import cross_check
from tests.patches.python.programs import X, declined, whole

LIMIT = 2


@whole()
def test_methods_properties_and_constants(x):
    class Pair:
        scale: int = LIMIT

        def __init__(self, value: torch.Tensor, shift=1.0):
            self.low, self.high = value.min() + shift, value.max()

        @property
        def width(self):
            return (self.high - self.low) * self.scale

        @staticmethod
        def unit():
            return 1

    class Wide(Pair):
        def __init__(self, value):
            super().__init__(value * 2)

    return Wide(x).width + Pair.unit(), isinstance(Wide(x), Pair)


@pytest.mark.torch("2.6-2.16")
@whole(2, 3)
def test_methods_see_the_functions_variables(x, gain):
    y = x + 1

    class Scaler:
        def __call__(self):
            return y * gain

    y = y * 2
    return Scaler()()


@whole((X.clone().requires_grad_(),))
def test_an_autograd_function(x):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value * 1

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    return Reverse.apply(x)


@declined("cannot be changed, returned or stored")
def test_an_instance_that_leaves(x):
    class Box:
        def __init__(self, value):
            self.value = value

    return Box(x + 1)


def test_mutable_class_state():
    def fn(x):
        class Log:
            entries = []

        Log.entries.append(1)
        return x * len(Log.entries)

    assert "methods and constants" in str(cross_check(fn, X))
